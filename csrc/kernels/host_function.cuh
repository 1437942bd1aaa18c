// Makes a tvm-ffi function of a user's host function.
#pragma once

#include <cuda_runtime.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/optional.h>

#include "default_stream.cuh"
#include "parameters.cuh"

namespace tto {

template <> struct Parameter<tvm::ffi::TensorView> : Type<void> { static constexpr char passing = 't'; };
template <> struct Parameter<DLTensor*> : Type<void> { static constexpr char passing = 't'; };
template <> struct Parameter<tvm::ffi::Optional<tvm::ffi::TensorView>> : Type<void> { static constexpr char passing = 'o'; };

// A failed <<<...>>> launch only sets CUDA's last error, which would otherwise go unseen.
template <class R, class... P>
auto checked(R (*function)(P...)) {
  return [function](std::decay_t<P>... arguments) {
    function(arguments...);
    if (const cudaError_t error = cudaGetLastError()) TVM_FFI_THROW(RuntimeError) << "CUDA error: " << cudaGetErrorString(error);
  };
}

}  // namespace tto
