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

#include <functional>
#include <iostream>
#include <memory>

using Model = std::function<at::Tensor(const at::Tensor&)>;

// Loading is slow, so a program does it once and keeps the result for every call.
Model load_package(const std::string& path) {
  const auto model = std::make_shared<torch::inductor::AOTIModelPackageLoader>(path);
  return [model](const at::Tensor& x) { return model->run({x})[0]; };
}

Model load_bundle(const std::string& path) {
  tto::load(path);
  const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("served::softmax", "");
  return [softmax = op.typed<at::Tensor(const at::Tensor&)>()](const at::Tensor& x) { return softmax.call(x); };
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
    const Model model = is_package ? load_package(path) : load_bundle(path);
    const at::Tensor y = model(x).cpu();
    std::cout << c10::ArrayRef<float>(y.const_data_ptr<float>(), y.numel()) << "\n";
  } catch (const c10::Error& error) {
    std::cerr << error.what_without_backtrace() << "\n";
    return 1;
  } catch (const std::exception& error) {  // AOTInductor's are not c10::Errors.
    std::cerr << error.what() << "\n";
    return 1;
  }
}
