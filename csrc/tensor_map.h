/* Host code that describes a tensor to the GPU's copy engine (TMA). The driver is found at run time. */
#include <dlfcn.h>

typedef struct {
  _Alignas(64) uint64_t words[16];
} TtoDescriptor;

/* As the driver's enums number them. */
typedef struct {
  int element, swizzle, fills_with_nan;
} TtoTensorFormat;

/* The arrays go from the innermost dimension out. `strides` is in bytes, and leaves the innermost out. */
static int tto_tensor_map(TtoDescriptor* map, const char* label, void* base, TtoTensorFormat format, int rank,
                          const uint64_t* sizes, const uint64_t* strides, const uint32_t* box, uint64_t bytes) {
  typedef int (*Encode)(void*, int, unsigned, void*, const uint64_t*, const uint64_t*, const uint32_t*,
                        const uint32_t*, int, int, int, int);
  enum { kNoInterleave = 0, kPromoteTo128Bytes = 2, kLastFaultyDriver = 13010 };
  static Encode found;
  static int version;
  Encode encode = __atomic_load_n(&found, __ATOMIC_ACQUIRE);
  if (!encode) {
    void* driver = dlopen("libcuda.so.1", RTLD_NOW);
    if (!driver || !(encode = (Encode)dlsym(driver, "cuTensorMapEncodeTiled")))
      return tto_fail("RuntimeError", "the NVIDIA driver is too old for tensor descriptors");
    ((int (*)(int*))dlsym(driver, "cuDriverGetVersion"))(&version);
    __atomic_store_n(&found, encode, __ATOMIC_RELEASE);
  }
  static const uint32_t every_element[5] = {1, 1, 1, 1, 1};
  if (encode(map, format.element, rank, base, sizes, strides, box, every_element, kNoInterleave, format.swizzle,
             kPromoteTo128Bytes, format.fills_with_nan)) {
    char message[512];
    __builtin_snprintf(message, sizeof message,
                       "CUDA refuses the tensor descriptor %s: its address and strides must be multiples of 16 "
                       "bytes, and its sizes from 1 to 2^32", label);
    return tto_fail("ValueError", message);
  }
  /* These drivers set a bit that is wrong for a small tensor. CUTLASS and Triton clear it too. */
  if (version <= kLastFaultyDriver && bytes < 128 * 1024) map->words[1] &= ~((uint64_t)1 << 21);
  return 0;
}
