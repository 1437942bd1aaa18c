// A torch extension, written as those for load_inline are.
#include <ATen/cuda/CUDAContext.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda_runtime.h>
#include <torch/extension.h>

#include <vector>

#define CHECK_CUDA(x) TORCH_CHECK(x.is_cuda(), #x " must be a CUDA tensor")

namespace {

template <typename scalar_t>
__global__ void scale_kernel(const scalar_t* __restrict__ x, const scalar_t* bias, scalar_t* out, float factor,
                             int64_t size, int width) {
  const int64_t i = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
  if (i < size) out[i] = x[i] * factor + (bias ? bias[i % width] : scalar_t(0));
}

__global__ void count_kernel(const float* x, int* out, int n) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n && x[i] > 0) atomicAdd(out, 1);
}

__global__ void first_kernel(const torch::PackedTensorAccessor32<float, 1, torch::RestrictPtrTraits> x, float* out) {
  *out = x[0];
}

void check_input(const torch::Tensor& x) { CHECK_CUDA(x); }

}  // namespace

// Its launches and its memset name no stream, but the operators between them run on torch's.
std::vector<torch::Tensor> scale(torch::Tensor x, const c10::optional<torch::Tensor>& bias, double factor, int threads) {
  check_input(x);
  TORCH_CHECK(factor != 0, "a factor of ", factor, " loses everything");
  const at::cuda::OptionalCUDAGuard guard(device_of(x));
  auto out = torch::empty_like(x);
  const int blocks = (x.numel() + threads - 1) / threads;
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, x.scalar_type(), "scale", [&] {
    scale_kernel<scalar_t><<<blocks, threads>>>(x.data_ptr<scalar_t>(), bias ? bias->data_ptr<scalar_t>() : nullptr,
                                                out.data_ptr<scalar_t>(), factor, x.numel(), x.size(-1));
  });
  const auto wide = out.to(torch::kFloat32);
  auto count = torch::empty({}, x.options().dtype(torch::kInt32));
  cudaMemset(count.data_ptr(), 0, sizeof(int));
  count_kernel<<<blocks, threads, 0, at::cuda::getCurrentCUDAStream()>>>(wide.data_ptr<float>(), count.data_ptr<int>(),
                                                                        wide.numel());
  return {out, count};
}

TORCH_LIBRARY(never_registered, m) { m.def("scale", &scale); }

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("forward", &scale, "Scales {x}", py::arg("x"), py::arg("bias") = py::none(), py::arg("factor"), py::arg("threads"));
}
