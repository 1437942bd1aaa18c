/* Stands in for the NVIDIA driver, and prints how it is asked to launch. */
#include <stdio.h>

typedef struct { int id; _Alignas(8) int value[16]; } Attribute;
typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  Attribute* attributes;
  unsigned count;
} Config;

int cuLaunchKernelEx(const Config* c, void* function, void** parameters, void** extra) {
  printf("grid %u %u %u block %u %u %u", c->grid[0], c->grid[1], c->grid[2], c->block[0], c->block[1], c->block[2]);
  for (const Attribute* a = c->attributes; a < c->attributes + c->count; ++a)
    printf(" [%d: %d %d %d]", a->id, a->value[0], a->value[1], a->value[2]);
  printf("\n");
  return 0;
}

int cuFuncSetAttribute(void* function, int attribute, int value) { return printf("set %d: %d\n", attribute, value), 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  return *value = 100 + device, printf("get %d of %d\n", attribute, device), 0;
}
int cuModuleLoadData(void** module, const void* image) { return *module = module, 0; }
int cuModuleGetFunction(void** function, void* module, const char* name) { return *function = module, 0; }

#define SUCCEEDS(name) int name() { return 0; }
SUCCEEDS(cuGetErrorString) SUCCEEDS(cuCtxGetCurrent) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuThreadExchangeStreamCaptureMode) SUCCEEDS(cuMemsetD8Async) SUCCEEDS(cuMemAlloc_v2)
SUCCEEDS(cuMemcpyHtoDAsync_v2) SUCCEEDS(cuStreamCreate) SUCCEEDS(cuStreamSynchronize) SUCCEEDS(cuStreamDestroy_v2)
