// Kernel launches through the CUDA driver, which is found at run time: no CUDA header is needed.
#pragma once

#include <c10/util/Exception.h>
#include <dlfcn.h>

#include <atomic>
#include <mutex>

#include "../abi.h"

namespace tto {

inline bool is_clustered(const TtoLaunch& l) {
  return l.flags & TTO_CLUSTERED || l.cluster[0] * l.cluster[1] * l.cluster[2] > 1;
}

class Driver {
 public:
  static Driver& get() {
    static Driver* driver = new Driver;
    return *driver;
  }

  // A thread on which torch has only reused cached memory has no CUDA context yet.
  void ensure_context(int device) {
    void* context = nullptr;
    check(cuCtxGetCurrent(&context), "cuCtxGetCurrent");
    if (context) return;
    check(cuDevicePrimaryCtxRetain(&context, device), "cuDevicePrimaryCtxRetain");
    check(cuCtxSetCurrent(context), "cuCtxSetCurrent");
  }

  int count_sms(int device) {
    int count = 0;
    check(cuDeviceGetAttribute(&count, kMultiprocessorCount, device), "cuDeviceGetAttribute");
    return count;
  }

  void launch(TtoKernel& kernel, const TtoLaunch& l, void** parameters, int device, void* stream) {
    auto& loaded = kernel.loaded[device];
    if (!__atomic_load_n(&loaded.function, __ATOMIC_ACQUIRE) ||
        l.shared_bytes > __atomic_load_n(&loaded.shared_bytes, __ATOMIC_RELAXED))
      prepare(kernel, l.shared_bytes, device);
    Attribute attributes[4];
    Config config{{unsigned(l.grid[0]), unsigned(l.grid[1]), unsigned(l.grid[2])},
                  {unsigned(l.block[0]), unsigned(l.block[1]), unsigned(l.block[2])},
                  unsigned(l.shared_bytes), stream, attributes, 0};
    unsigned& count = config.num_attributes;
    if (l.flags & TTO_REQUIRED_BLOCK) {  // CUDA then counts the grid in clusters, and a block of 1 means "its own".
      for (int axis = 0; axis < 3; ++axis) config.grid[axis] /= l.cluster[axis], config.block[axis] = 1;
    } else if (is_clustered(l)) {
      attributes[count++] = {kClusterDimension, {int(l.cluster[0]), int(l.cluster[1]), int(l.cluster[2])}};
      const auto preferred = [&](int axis) { return TTO_PREFERRED_CLUSTER(l.flags, axis); };
      if (preferred(0)) attributes[count++] = {kPreferredCluster, {preferred(0), preferred(1), preferred(2)}};
    }
    if (l.flags & TTO_COOPERATIVE) attributes[count++] = {kCooperative, {1}};
    if (l.flags & TTO_DEPENDENT) attributes[count++] = {kProgrammaticSerialization, {1}};
    const int status = cuLaunchKernelEx(&config, loaded.function, parameters, nullptr);
    TORCH_CHECK(status == 0, "CUDA refused to launch ", kernel.name, " with grid (", l.grid[0], ", ",
                l.grid[1], ", ", l.grid[2], "), block (", l.block[0], ", ", l.block[1], ", ",
                l.block[2], "), cluster (", l.cluster[0], ", ", l.cluster[1], ", ", l.cluster[2], ") and ",
                l.shared_bytes, " bytes of shared memory: ", describe(status));
  }

  void zero(void* data, size_t bytes, void* stream) {
    check(cuMemsetD8Async(data, 0, bytes, stream), "cuMemsetD8Async");
  }

  // A constant is part of the code: like a module it is loaded once, outside torch's allocator,
  // where a CUDA graph's private pool would otherwise take it for a leak.
  void* upload(TtoBlob& blob, int device) {
    if (void* data = __atomic_load_n(&blob.loaded[device], __ATOMIC_ACQUIRE)) return data;
    Loading loading(*this);
    if (blob.loaded[device]) return blob.loaded[device];
    void *data, *stream;
    check(cuMemAlloc_v2(&data, blob.size + 1), "cuMemAlloc");
    check(cuStreamCreate(&stream, kNonBlocking), "cuStreamCreate");
    check(cuMemcpyHtoDAsync_v2(data, blob.bytes, blob.size, stream), "cuMemcpyHtoDAsync");
    check(cuStreamSynchronize(stream), "cuStreamSynchronize");
    check(cuStreamDestroy_v2(stream), "cuStreamDestroy");
    __atomic_store_n(&blob.loaded[device], data, __ATOMIC_RELEASE);
    return data;
  }

 private:
  enum { kNonBlocking = 1, kRelaxedCapture = 2, kOutOfMemory = 2, kMultiprocessorCount = 16 };
  enum { kMaxDynamicShared = 8, kNonPortableClusters = 14 };
  enum { kCooperative = 2, kClusterDimension = 4, kProgrammaticSerialization = 6, kPreferredCluster = 11 };

  struct Attribute {  // CUlaunchAttribute
    int id;
    alignas(8) int value[16];
  };

  struct Config {  // CUlaunchConfig
    unsigned grid[3], block[3], shared_bytes;
    void* stream;
    Attribute* attributes;
    unsigned num_attributes;
  };

  // One thread loads at a time, and may do so while a graph is being captured.
  struct Loading {
    explicit Loading(Driver& driver) : driver(driver), lock(driver.loading_) { swap(); }
    ~Loading() { swap(); }
    void swap() { driver.cuThreadExchangeStreamCaptureMode(&mode); }
    Driver& driver;
    std::lock_guard<std::mutex> lock;
    int mode = kRelaxedCapture;
  };

  void prepare(TtoKernel& kernel, int64_t shared_bytes, int device) {
    Loading loading(*this);
    auto& loaded = kernel.loaded[device];
    void*& module = kernel.image->loaded[device];
    if (!module) check(cuModuleLoadData(&module, kernel.image->bytes), "loading the op's CUDA module");
    void* function = loaded.function;
    if (!function) {
      check(cuModuleGetFunction(&function, module, kernel.name), kernel.name);
      // Clusters of more than 8 blocks need leave. Every kernel gets it, since __cluster_dims__ sets a
      // size that no launch shows. A GPU without clusters may say no, and loses nothing.
      cuFuncSetAttribute(function, kNonPortableClusters, 1);
    }
    if (shared_bytes > loaded.shared_bytes) {
      const int status = cuFuncSetAttribute(function, kMaxDynamicShared, int(shared_bytes));
      TORCH_CHECK(status == 0, kernel.name, " asks for ", shared_bytes,
                  " bytes of dynamic shared memory, more than this GPU gives a block");
      __atomic_store_n(&loaded.shared_bytes, shared_bytes, __ATOMIC_RELAXED);
    }
    __atomic_store_n(&loaded.function, function, __ATOMIC_RELEASE);
  }

  const char* describe(int status) {
    const char* text = "unknown error";
    cuGetErrorString(status, &text);
    return text;
  }

  void check(int status, const char* what) {
    TORCH_CHECK_WITH(OutOfMemoryError, status != kOutOfMemory, "CUDA out of memory in ", what);
    TORCH_CHECK(status == 0, "CUDA error in ", what, ": ", describe(status));
  }

  void* find(const char* name) {
    void* symbol = library_ ? dlsym(library_, name) : nullptr;
    TORCH_CHECK(symbol, "the NVIDIA driver (libcuda.so.1) is missing or too old: it has no ", name);
    return symbol;
  }

  std::mutex loading_;
  void* library_ = dlopen("libcuda.so.1", RTLD_NOW);

#define TTO_DRIVER(name, ...) \
  int (*const name)(__VA_ARGS__) = reinterpret_cast<int (*)(__VA_ARGS__)>(find(#name))
  TTO_DRIVER(cuGetErrorString, int, const char**);
  TTO_DRIVER(cuDeviceGetAttribute, int*, int, int);
  TTO_DRIVER(cuCtxGetCurrent, void**);
  TTO_DRIVER(cuCtxSetCurrent, void*);
  TTO_DRIVER(cuDevicePrimaryCtxRetain, void**, int);
  TTO_DRIVER(cuThreadExchangeStreamCaptureMode, int*);
  TTO_DRIVER(cuModuleLoadData, void**, const void*);
  TTO_DRIVER(cuModuleGetFunction, void**, void*, const char*);
  TTO_DRIVER(cuFuncSetAttribute, void*, int, int);
  TTO_DRIVER(cuLaunchKernelEx, const Config*, void*, void**, void**);
  TTO_DRIVER(cuMemsetD8Async, void*, unsigned char, size_t, void*);
  TTO_DRIVER(cuMemAlloc_v2, void**, size_t);
  TTO_DRIVER(cuMemcpyHtoDAsync_v2, void*, const void*, size_t, void*);
  TTO_DRIVER(cuStreamCreate, void**, unsigned);
  TTO_DRIVER(cuStreamSynchronize, void*);
  TTO_DRIVER(cuStreamDestroy_v2, void*);
#undef TTO_DRIVER
};

// Every call on a GPU reads it, so the driver is asked once for each.
inline int num_sms(int device) {
  static std::atomic<int> known[TTO_MAX_DEVICES];
  TORCH_CHECK(device < TTO_MAX_DEVICES, "ops run on the first 64 GPUs only");
  int count = known[device].load(std::memory_order_relaxed);
  if (C10_UNLIKELY(!count)) known[device] = count = Driver::get().count_sms(device);
  return count;
}

}  // namespace tto
