// The kernel for lazy tensors, where there is no Python. `with_lazy_tensors` in pytorch/definition.py says why.
#pragma once

#include "../runtime/description.h"

namespace tto {

inline c10::IValue plain(const c10::FunctionSchema& schema, const c10::Argument& parameter, const c10::IValue& value) {
  if (value.isList()) {
    c10::impl::GenericList items(value.toList().elementType());
    for (const c10::IValue& item : value.toListRef()) items.push_back(plain(schema, parameter, item));
    return items;
  }
  if (!value.isTensor() || !value.toTensor().key_set().has_any(kLazyKeys)) return value;
  TORCH_CHECK(!parameter.alias_info(), schema.name(), ": argument '", parameter.name(),
              "' is mutated, but it is negated, conjugated or zero lazily; pass a clone, and copy that back");
  return value.toTensor().clone();
}

inline void with_lazy_tensors(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = handle.schema();
  c10::IValue* value = stack->data() + stack->size() - schema.arguments().size();
  for (const c10::Argument& parameter : schema.arguments()) {
    *value = plain(schema, parameter, *value);
    ++value;
  }
  handle.callBoxed(stack);
}

}  // namespace tto
