// Runs a package, or an op from a bundle, with no Python. `python -m examples.serve` writes one of each.
//
//   serve model.pt2 [cuda]
//   serve ops.tto [cuda]
//
// docs/deployment.md says how to build it.
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/arange.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch_tvm_ops.h>  // only for bundles

#include <iostream>

at::Tensor run_package(const std::string& path, const at::Tensor& x) {
  torch::inductor::AOTIModelPackageLoader model(path);
  return model.run({x})[0];
}

at::Tensor run_bundle(const std::string& path, const at::Tensor& x) {
  tto::load(path);
  const auto softmax = c10::Dispatcher::singleton().findSchemaOrThrow("served::softmax", "");
  return softmax.typed<at::Tensor(const at::Tensor&)>().call(x);
}

int main(int count, char** arguments) {
  if (count < 2) {
    std::cerr << "usage: serve FILE [DEVICE]\n";
    return 2;
  }
  try {
    const c10::InferenceMode inference;
    const std::string path = arguments[1];
    const c10::Device device(count > 2 ? arguments[2] : "cpu");
    const at::Tensor x = at::arange(6, at::TensorOptions(at::kFloat).device(device)).view({2, 3});
    const bool is_package = path.substr(path.rfind('.') + 1) == "pt2";
    const at::Tensor y = (is_package ? run_package(path, x) : run_bundle(path, x)).cpu();
    std::cout << c10::ArrayRef<float>(y.const_data_ptr<float>(), y.numel()) << "\n";
  } catch (const c10::Error& error) {
    std::cerr << error.what_without_backtrace() << "\n";
    return 1;
  }
}
