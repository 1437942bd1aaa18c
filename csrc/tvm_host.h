/* The runtime that host code from TVM's LLVM back end expects, supplied without TVM's own. */

typedef struct {
  _Alignas(64) char bytes[128];
} TtoTensorMap;

static void* tto_allocate_workspace(int type, int id, uint64_t bytes, int code, int bits) {
  return tto_services.allocate_workspace(type, id, bytes, code, bits);
}

static int tto_free_workspace(int type, int id, void* data) {
  return tto_services.free_workspace(type, id, data);
}

typedef struct {
  void* barrier;
  int32_t num_tasks;
} TtoTaskGroup;

/* T.parallel loops run as one task, on the calling thread. */
static int tto_parallel(int (*task)(int, TtoTaskGroup*, void*), void* closure, int num_tasks) {
  TtoTaskGroup group = {0, 1};
  return task(0, &group, closure);
}

static int tto_barrier(int task, TtoTaskGroup* group) { return 0; }

static int tto_find_function(void* context, const char* name, TVMFFIObjectHandle* function) {
  TVMFFIByteArray key = {name, __builtin_strlen(name)};
  TTO_TRY(TVMFFIFunctionGetGlobal(&key, function));
  if (*function) return 0;
  const char* parts[] = {"the kernel calls the packed function '", name, "', which is not registered"};
  TVMFFIErrorSetRaisedFromCStrParts("RuntimeError", parts, 3);
  return -1;
}

void* __TVMBackendAllocWorkspace = tto_allocate_workspace;
void* __TVMBackendFreeWorkspace = tto_free_workspace;
void* __TVMBackendParallelLaunch = tto_parallel;
void* __TVMBackendParallelBarrier = tto_barrier;
void* __TVMBackendGetFuncFromEnv = tto_find_function;
void* __TVMFFIFunctionCall = TVMFFIFunctionCall;
void* __TVMFFIErrorSetRaisedFromCStr = TVMFFIErrorSetRaisedFromCStr;
void* __TVMFFIErrorSetRaisedFromCStrParts = TVMFFIErrorSetRaisedFromCStrParts;
