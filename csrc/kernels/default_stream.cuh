// Sends a host function's work on the default stream, such as `kernel<<<grid, block>>>`, to torch's current one.
// Left there, it would race with a side stream, and be missing from a captured graph.
//
// The linker is told to --wrap each function that has a __wrap_ here: see frontends/cuda/streams.py.
#pragma once

#include <cuda_runtime.h>
#include <tvm/ffi/extra/c_env_api.h>

namespace tto {

inline cudaStream_t or_current(cudaStream_t stream) {
  if (stream && stream != cudaStreamLegacy && stream != cudaStreamPerThread) return stream;
  int device = 0;
  cudaGetDevice(&device);
  return static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, device));
}

inline bool is_empty(dim3 grid) { return !grid.x || !grid.y || !grid.z; }

// What a copy with no stream does: it waits, unless both of its sides are on the device.
inline cudaError_t finish_copy(cudaError_t status, cudaMemcpyKind kind) {
  return status || kind == cudaMemcpyDeviceToDevice ? status : cudaStreamSynchronize(or_current(nullptr));
}

}  // namespace tto

#define TTO_WRAP(result, name, parameters, arguments) \
  extern "C" result __real_##name parameters;         \
  extern "C" result __wrap_##name parameters { return __real_##name arguments; }
#define TTO_ON_STREAM tto::or_current(stream)

TTO_WRAP(cudaError_t, cudaLaunchCooperativeKernel,
         (const void* kernel, dim3 grid, dim3 block, void** values, size_t shared, cudaStream_t stream),
         (kernel, grid, block, values, shared, TTO_ON_STREAM))
TTO_WRAP(cudaError_t, cudaMemsetAsync, (void* to, int value, size_t bytes, cudaStream_t stream),
         (to, value, bytes, TTO_ON_STREAM))
TTO_WRAP(cudaError_t, cudaMemset2DAsync,
         (void* to, size_t pitch, int value, size_t width, size_t height, cudaStream_t stream),
         (to, pitch, value, width, height, TTO_ON_STREAM))
TTO_WRAP(cudaError_t, cudaMemcpyAsync,
         (void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream),
         (to, from, bytes, kind, TTO_ON_STREAM))
TTO_WRAP(cudaError_t, cudaMemcpy2DAsync,
         (void* to, size_t to_pitch, const void* from, size_t pitch, size_t width, size_t height, cudaMemcpyKind kind,
          cudaStream_t stream),
         (to, to_pitch, from, pitch, width, height, kind, TTO_ON_STREAM))
TTO_WRAP(cudaError_t, cudaMemcpyToSymbolAsync,
         (const void* to, const void* from, size_t bytes, size_t offset, cudaMemcpyKind kind, cudaStream_t stream),
         (to, from, bytes, offset, kind, TTO_ON_STREAM))
TTO_WRAP(cudaError_t, cudaMemcpyFromSymbolAsync,
         (void* to, const void* from, size_t bytes, size_t offset, cudaMemcpyKind kind, cudaStream_t stream),
         (to, from, bytes, offset, kind, TTO_ON_STREAM))
TTO_WRAP(cudaError_t, cudaMemcpy3DAsync, (const cudaMemcpy3DParms* copy, cudaStream_t stream), (copy, TTO_ON_STREAM))
TTO_WRAP(cudaError_t, cudaMemset3DAsync, (cudaPitchedPtr to, int value, cudaExtent extent, cudaStream_t stream),
         (to, value, extent, TTO_ON_STREAM))
TTO_WRAP(cudaError_t, cudaMemcpyPeerAsync,
         (void* to, int to_device, const void* from, int device, size_t bytes, cudaStream_t stream),
         (to, to_device, from, device, bytes, TTO_ON_STREAM))
TTO_WRAP(cudaError_t, cudaLaunchHostFunc, (cudaStream_t stream, cudaHostFn_t function, void* data),
         (TTO_ON_STREAM, function, data))
TTO_WRAP(cudaError_t, cudaGraphLaunch, (cudaGraphExec_t graph, cudaStream_t stream), (graph, TTO_ON_STREAM))
TTO_WRAP(cudaError_t, cudaMallocAsync, (void** data, size_t bytes, cudaStream_t stream), (data, bytes, TTO_ON_STREAM))
TTO_WRAP(cudaError_t, cudaFreeAsync, (void* data, cudaStream_t stream), (data, TTO_ON_STREAM))
TTO_WRAP(cudaError_t, cudaEventRecord, (cudaEvent_t event, cudaStream_t stream), (event, TTO_ON_STREAM))
TTO_WRAP(cudaError_t, cudaEventRecordWithFlags, (cudaEvent_t event, cudaStream_t stream, unsigned flags),
         (event, TTO_ON_STREAM, flags))
TTO_WRAP(cudaError_t, cudaStreamWaitEvent, (cudaStream_t stream, cudaEvent_t event, unsigned flags),
         (TTO_ON_STREAM, event, flags))
TTO_WRAP(cudaError_t, cudaStreamSynchronize, (cudaStream_t stream), (TTO_ON_STREAM))
TTO_WRAP(cudaError_t, cudaStreamQuery, (cudaStream_t stream), (TTO_ON_STREAM))

#undef TTO_ON_STREAM
#undef TTO_WRAP

extern "C" {

// An empty grid launches nothing, as in every other language. Any result but 0 makes <<<...>>> skip its call.
unsigned __real___cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t);
unsigned __wrap___cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  return tto::is_empty(grid) || __real___cudaPushCallConfiguration(grid, block, shared, tto::or_current(stream));
}

cudaError_t __real_cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t);
cudaError_t __wrap_cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** values, size_t shared,
                                    cudaStream_t stream) {
  if (tto::is_empty(grid)) return cudaSuccess;
  return __real_cudaLaunchKernel(kernel, grid, block, values, shared, tto::or_current(stream));
}

cudaError_t __real_cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**);
cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* given, const void* kernel, void** values) {
  if (tto::is_empty(given->gridDim)) return cudaSuccess;
  cudaLaunchConfig_t config = *given;
  config.stream = tto::or_current(config.stream);
  return __real_cudaLaunchKernelExC(&config, kernel, values);
}

cudaError_t __wrap_cudaMemset(void* to, int value, size_t bytes) {
  return __wrap_cudaMemsetAsync(to, value, bytes, nullptr);
}

cudaError_t __wrap_cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return tto::finish_copy(__wrap_cudaMemcpyAsync(to, from, bytes, kind, nullptr), kind);
}

cudaError_t __wrap_cudaMemcpyToSymbol(const void* to, const void* from, size_t bytes, size_t offset, cudaMemcpyKind kind) {
  return tto::finish_copy(__wrap_cudaMemcpyToSymbolAsync(to, from, bytes, offset, kind, nullptr), kind);
}

cudaError_t __wrap_cudaMemcpyFromSymbol(void* to, const void* from, size_t bytes, size_t offset, cudaMemcpyKind kind) {
  return tto::finish_copy(__wrap_cudaMemcpyFromSymbolAsync(to, from, bytes, offset, kind, nullptr), kind);
}

}  // extern "C"
