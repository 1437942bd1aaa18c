// What the runtime does for a library during a call. abi.h describes each service.
#pragma once

#include <ATen/ops/from_blob.h>
#include <tvm/ffi/extra/c_env_api.h>

#include "operators.h"

namespace tto {

template <typename Body>
int guarded(Body body) noexcept {
  Frame& frame = *current_frame;
  try {
    TORCH_CHECK(!frame.call.fault, frame.signature.title,
                "\na size or launch expression divides by zero or overflows for these arguments");
    body(frame);
    return 0;
  } catch (...) {
    frame.error = std::current_exception();
    return -1;
  }
}

inline void check_launch(const Frame& frame, const TtoLaunch& launch) {
  const c10::IntArrayRef grid(launch.grid), block(launch.block);
  TORCH_CHECK(grid[0] > 0 && grid[0] <= INT32_MAX && grid[1] > 0 && grid[1] <= 65535 &&
                  grid[2] > 0 && grid[2] <= 65535,
              frame.signature.title, "\nthe grid ", grid, " is outside CUDA's limits of [2147483647, 65535, 65535]");
  TORCH_CHECK(block[0] > 0 && block[0] <= 1024 && block[1] > 0 && block[1] <= 1024 && block[2] > 0 &&
                  block[2] <= 64 && block[0] * block[1] * block[2] <= 1024,
              frame.signature.title, "\nthe block ", block, " is outside CUDA's limits of 1 to 1024 threads, 64 along z");
  TORCH_CHECK(launch.shared_bytes >= 0 && launch.shared_bytes <= INT32_MAX, frame.signature.title,
              "\nshared memory of ", launch.shared_bytes, " bytes is out of range");
  if (!is_clustered(launch)) return;
  const c10::IntArrayRef cluster(launch.cluster);
  for (int axis = 0; axis < 3; ++axis)
    TORCH_CHECK(cluster[axis] > 0 && grid[axis] % cluster[axis] == 0, frame.signature.title, "\nthe grid ", grid,
                " is not a whole number of clusters of ", cluster);
}

inline int launch(TtoKernel* kernel, const TtoLaunch* launch, void** parameters) {
  return guarded([&](Frame& frame) {
    if (!launch->grid[0] || !launch->grid[1] || !launch->grid[2]) return;
    check_launch(frame, *launch);
    try {
      Driver::get().launch(*kernel, *launch, parameters, frame.device.index(), frame.stream);
    } catch (c10::Error& error) {
      error.add_context("in " + frame.signature.title);
      throw;
    }
  });
}

inline int allocate(int slot, int dtype, int ndim, const int64_t* shape, int zeroed, void** data) {
  return guarded([&](Frame& frame) {
    frame.slot(slot) = frame.allocate({shape, size_t(ndim)}, c10::ScalarType(dtype), zeroed);
    *data = frame.slot(slot).mutable_data_ptr();
  });
}

inline int constant(int slot, int dtype, TtoBlob* blob, void** data) {
  return guarded([&](Frame& frame) {
    const auto type = c10::ScalarType(dtype);
    *data = frame.device.is_cuda() ? Driver::get().upload(*blob, frame.device.index())
                                   : const_cast<void*>(blob->bytes);
    const int64_t count = blob->size / c10::elementSize(type);
    frame.slot(slot) = at::for_blob(*data, {count})
                           .options(c10::TensorOptions(type).device(frame.device))
                           .target_device(frame.device)
                           .make_tensor();
  });
}

inline void release(int slot) { current_frame->slot(slot).reset(); }

inline int call(const char* name, const char* overload, const TtoArgument* arguments,
                int num_arguments, TtoResult* results, int num_results) {
  return guarded([&](Frame& frame) {
    call_operator(frame, name, overload, {arguments, size_t(num_arguments)}, results, num_results);
  });
}

inline at::Tensor allocate_bytes(const Frame& frame, int device_type, int64_t bytes) {
  if (device_type == kDLCPU) return at::Tensor(at::detail::empty_cpu({bytes}, c10::kByte));
  TORCH_CHECK(device_type == kDLCUDA && frame.device.is_cuda(), frame.signature.title,
              "\nthe kernel can allocate only on the CPU and on its arguments' device");
  return frame.allocate({bytes}, c10::kByte);
}

inline void* allocate_workspace(int device_type, int, uint64_t bytes, int, int) {
  void* data = nullptr;
  guarded([&](Frame& frame) {  // TVM takes a null pointer for failure, so never zero bytes.
    frame.workspaces.push_back(allocate_bytes(frame, device_type, std::max<uint64_t>(bytes, 1)));
    data = frame.workspaces.back().mutable_data_ptr();
  });
  return data;
}

inline int free_workspace(int, int, void* data) {
  auto& held = current_frame->workspaces;
  const auto is_it = [&](const at::Tensor& tensor) { return tensor.const_data_ptr() == data; };
  held.erase(std::remove_if(held.begin(), held.end(), is_it), held.end());
  return 0;
}

// Serves TVMFFIEnvTensorAlloc, which is how a host function gets temporaries.
inline int allocate_managed(DLTensor* prototype, DLManagedTensorVersioned** out, void* context,
                            void (*set_error)(void*, const char*, const char*)) {
  struct Holder {
    at::Tensor bytes;
    Sizes shape, strides;
    DLManagedTensorVersioned managed{};
  };
  const int status = guarded([&](Frame& frame) {
    auto holder = std::make_unique<Holder>();
    holder->shape.assign(prototype->shape, prototype->shape + prototype->ndim);
    holder->strides.resize(prototype->ndim);
    int64_t count = 1;
    for (int axis = prototype->ndim - 1; axis >= 0; count *= holder->shape[axis--])
      holder->strides[axis] = count;
    const int64_t bits = count * prototype->dtype.bits * prototype->dtype.lanes;
    holder->bytes = allocate_bytes(frame, prototype->device.device_type, (bits + 7) / 8);
    DLManagedTensorVersioned& managed = holder->managed;
    managed.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
    managed.dl_tensor = {holder->bytes.mutable_data_ptr(), prototype->device, prototype->ndim,
                         prototype->dtype, holder->shape.data(), holder->strides.data(), 0};
    managed.deleter = [](DLManagedTensorVersioned* self) { delete static_cast<Holder*>(self->manager_ctx); };
    managed.manager_ctx = holder.release();
    *out = &managed;
  });
  if (status) set_error(context, "MemoryError", "torch could not allocate the tensor");
  return status;
}

constexpr TtoServices kServices{launch, allocate, constant, release, call, allocate_workspace, free_workspace};

// For the length of a call, points the services at this frame, and tvm-ffi's environment if the library may read it.
class Environment {
 public:
  Environment(Frame& frame, bool with_ffi) : with_ffi_(with_ffi), outer_(std::exchange(current_frame, &frame)) {
    if (!with_ffi_) return;
    device_ = to_dlpack(frame.device);
    TVMFFIEnvSetStream(device_.device_type, device_.device_id, frame.stream, &stream_);
    TVMFFIEnvSetDLPackManagedTensorAllocator(allocate_managed, 0, &allocator_);
  }

  ~Environment() {
    current_frame = outer_;
    if (!with_ffi_) return;
    TVMFFIEnvSetDLPackManagedTensorAllocator(allocator_, 0, nullptr);
    TVMFFIEnvSetStream(device_.device_type, device_.device_id, stream_, nullptr);
  }

 private:
  bool with_ffi_;
  Frame* outer_;
  DLDevice device_{};
  void* stream_ = nullptr;
  DLPackManagedTensorAllocator allocator_ = nullptr;
};

}  // namespace tto
