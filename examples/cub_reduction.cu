#include <cub/device/device_reduce.cuh>

using tvm::ffi::TensorView;

template <typename T>
void arg_max(TensorView x, TensorView largest, TensorView position) {
  const DLDevice device = x.device();
  const auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(device.device_type, device.device_id));
  size_t bytes = 0;
  const auto reduce = [&](void* storage) {
    const cudaError_t status = cub::DeviceReduce::ArgMax(
        storage, bytes, static_cast<const T*>(x.data_ptr()), static_cast<T*>(largest.data_ptr()),
        static_cast<int64_t*>(position.data_ptr()), x.size(0), stream);
    if (status != cudaSuccess) TVM_FFI_THROW(RuntimeError) << cudaGetErrorString(status);
  };
  reduce(nullptr);  // With no storage, CUB only says how much it needs.
  const auto storage = tvm::ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, {int64_t(bytes)}, {kDLUInt, 8, 1}, device);
  reduce(storage.data_ptr());
}
