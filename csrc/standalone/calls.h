// The loader's side of model.h: one call from a packaged model, through the dispatcher.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include "../include/torch_tvm_ops.h"
#include "model.h"

namespace tto::model {

inline c10::IValue take(const Value*& next, const c10::TypePtr& type) {
  const Value& value = *next++;
  const auto text = [&] { return std::string(static_cast<const char*>(value.pointer), value.integer); };
  switch (value.kind) {
    case Value::kTensor: return *static_cast<const at::Tensor*>(value.pointer);
    case Value::kInt: return value.integer;
    case Value::kFloat: return value.real;
    case Value::kBool: return value.integer != 0;
    case Value::kText: return text();
    case Value::kDevice: return c10::Device(text());
    case Value::kList: {
      const bool is_optional = type->kind() == c10::TypeKind::OptionalType;
      const c10::TypePtr item = (is_optional ? type->containedType(0) : type)->containedType(0);
      c10::impl::GenericList items(item);
      for (int64_t i = 0; i < value.integer; ++i) items.push_back(take(next, item));
      return items;
    }
    default: return {};
  }
}

// The model was compiled for one trace of an op, and another may have served this call.
inline at::Tensor as_expected(const std::string& title, at::Tensor tensor, const Result& expected) {
  const c10::IntArrayRef sizes(expected.sizes), strides(expected.strides);
  TORCH_CHECK(int(tensor.scalar_type()) == expected.dtype && tensor.sizes() == sizes, title, "\nit gave ",
              tensor.scalar_type(), tensor.sizes(), ", where the model was exported for ",
              c10::ScalarType(expected.dtype), sizes);
  for (size_t axis = 0; axis < sizes.size(); ++axis)
    if (sizes[axis] > 1 && tensor.stride(axis) != strides[axis] && tensor.numel())
      return at::empty_strided(sizes, strides, tensor.options()).copy_(tensor);
  if (tensor.strides() != strides) tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
  return tensor;
}

struct Callee {
  c10::OperatorHandle handle;
  std::string title;

  void call(std::initializer_list<Value> arguments, std::initializer_list<Result> results) const {
    const c10::impl::ExcludeDispatchKeyGuard plain(c10::autocast_dispatch_keyset |
                                                   c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    const std::vector<c10::Argument>& parameters = handle.schema().arguments();
    torch::jit::Stack stack;
    stack.reserve(parameters.size());
    const Value* next = arguments.begin();
    for (const c10::Argument& parameter : parameters) stack.push_back(take(next, parameter.type()));
    handle.callBoxed(stack);

    c10::SmallVector<at::Tensor, 4> tensors;
    for (c10::IValue& value : stack) {
      if (!value.isList()) tensors.push_back(std::move(value).toTensor());
      else for (const c10::IValue& item : value.toListRef()) tensors.push_back(item.toTensor());
    }
    TORCH_CHECK(tensors.size() == results.size(), title, "\nit gave ", tensors.size(),
                " tensor(s), where the model was exported for ", results.size());
    const Result* expected = results.begin();
    for (size_t i = 0; i < tensors.size(); ++i)
      if (expected[i].dtype >= 0) tensors[i] = as_expected(title, std::move(tensors[i]), expected[i]);
    for (size_t i = 0; i < tensors.size(); ++i)  // Nothing throws from here on, so no handle leaks.
      *expected[i].handle = reinterpret_cast<AtenTensorHandle>(new at::Tensor(std::move(tensors[i])));
  }
};

}  // namespace tto::model
