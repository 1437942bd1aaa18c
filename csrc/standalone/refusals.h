// The kernels behind the runtime's, where there is no Python. They get what it hands back, and say why.
#pragma once

#include "../runtime/frame.h"
#include "../runtime/leaves.h"
#include "index.h"
#include "machine.h"

namespace tto {

inline void print(std::ostream& out, const c10::IValue& value) {
  if (value.isList()) {
    const char* separator = "";
    out << "[";
    for (const c10::IValue& item : value.toListRef()) print(out << std::exchange(separator, ", "), item);
    out << "]";
  } else if (!value.isTensor()) {
    out << value;
  } else if (const at::Tensor& tensor = value.toTensor(); !tensor.defined()) {
    out << "an undefined tensor";
  } else if (tensor.layout() != c10::kStrided || tensor.is_nested()) {
    out << "a sparse or nested tensor";
  } else {
    out << c10::getDtypeNames(tensor.scalar_type()).first << tensor.sizes() << " on " << tensor.device();
    if (!tensor.is_contiguous()) out << " with strides " << tensor.strides();
  }
}

class RefuseCall final : public c10::OperatorKernel {
 public:
  RefuseCall(const stored::Op& stored, const Op& op, std::string archs)
      : stored_(stored), op_(op), archs_(std::move(archs)) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    if (keys.highestPriorityTypeId() == c10::DispatchKey::Undefined)  // A traced function may take no tensor.
      return handle.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
    std::ostringstream given;
    const std::vector<c10::Argument>& parameters = handle.schema().arguments();
    for (size_t i = 0; i < parameters.size(); ++i)
      print(given << (i ? ", " : "") << parameters[i].name() << " = ", torch::jit::peek(*stack, i, parameters.size()));
    TORCH_CHECK(keys.has(c10::DispatchKey::PrivateUse3), stored_.title,
                "\nops run on dense tensors, on CUDA and on the CPU, but got ", given.str());
    TORCH_CHECK(fits(*stack), stored_.title, "\nthe arguments do not fit: ", given.str(), stored_.takes);
    const bool is_packaged = stored_.registered_as != stored_.name;
    TORCH_CHECK(false, stored_.title, "\nits bundle has no variant for ", given.str(), ". This machine runs ", archs_,
                ". It has: ", stored_.has,
                is_packaged ? ". A package serves only the devices, dtypes and ranges of sizes that it was exported for"
                            : ". Save it again with a build for a call like this one");
  }

 private:
  bool fits(torch::jit::Stack stack) const {
    if (!op_.is_traced) {
      for (Signature* signature = op_.signatures; signature; signature = signature->next)
        if (Frame(*signature).bind(&stack.back() + 1 - op_.num_arguments)) return true;
      return false;
    }
    const Leaves leaves(stack, op_.num_arguments);
    for (Signature* signature = op_.signatures; signature; signature = signature->next)
      if (leaves.may_fit(*signature) && Frame(*signature).bind(leaves.values().data())) return true;
    return false;
  }

  const stored::Op& stored_;
  const Op& op_;
  std::string archs_;
};

inline void refuse_gradient(const c10::OperatorHandle& handle, torch::jit::Stack*) {
  TORCH_CHECK(false, handle.schema().name(), " has no gradient in C++, but an argument requires one. Call it under ",
              "c10::InferenceMode or torch::NoGradGuard");
}

}  // namespace tto
