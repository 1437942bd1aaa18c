// Calls from a library to torch operators: ATen's, and other ops of this package.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "frame.h"

namespace tto {

inline c10::IValue to_ivalue(Frame& frame, const TtoArgument& argument) {
  const int64_t* list = argument.list;
  const size_t count = argument.count;
  switch (argument.kind) {
    case TTO_INT: return argument.i;
    case TTO_FLOAT: return argument.f;
    case TTO_BOOL: return argument.i != 0;
    case TTO_INTS: return c10::IntArrayRef(list, count);
    case TTO_BOOLS: {
      c10::List<bool> flags;
      for (size_t i = 0; i < count; ++i) flags.push_back(list[i] != 0);
      return flags;
    }
    case TTO_TENSOR: {
      const at::Tensor& base = frame.slot(argument.i);
      const c10::IntArrayRef sizes(list + 1, count), strides(list + 1 + count, count);
      if (list[0] == 0 && base.sizes() == sizes && base.strides() == strides) return base;
      return base.as_strided(sizes, strides, base.storage_offset() + list[0]);
    }
    default: return {};
  }
}

// Puts a result in its slot: dense, aligned, and shared with nothing.
inline void adopt(Frame& frame, const char* name, at::Tensor tensor, TtoResult& result) {
  TORCH_CHECK(tensor.defined(), frame.signature.title, "\n", name, " returned no tensor");
  if (result.order) tensor = tensor.permute({result.order, size_t(result.ndim)});
  bool fits = tensor.dim() == result.ndim && int(tensor.scalar_type()) == result.dtype;
  for (int axis = 0; fits && axis < result.ndim; ++axis) {
    if (result.shape[axis] < 0) result.shape[axis] = tensor.size(axis);
    fits = result.shape[axis] == tensor.size(axis);
  }
  TORCH_CHECK(fits, frame.signature.title, "\n", name, " returned ", tensor.scalar_type(), tensor.sizes(),
              ", but the function declares ", c10::ScalarType(result.dtype),
              c10::IntArrayRef(result.shape, result.ndim));
  bool reusable = tensor.is_contiguous() && tensor.storage_offset() == 0 && is_aligned(tensor);
  for (const at::Tensor& other : frame.tensors)
    reusable = reusable && !(other.defined() && other.is_alias_of(tensor));
  if (!reusable) tensor = frame.allocate(tensor.sizes(), tensor.scalar_type()).copy_(tensor);
  result.data = tensor.mutable_data_ptr();
  frame.slot(result.slot) = std::move(tensor);
}

inline void add_defaults(const c10::FunctionSchema& schema, torch::jit::Stack& stack) {
  const auto& formals = schema.arguments();
  while (stack.size() < formals.size() && formals[stack.size()].default_value())
    stack.push_back(*formals[stack.size()].default_value());
}

inline void call_operator(Frame& frame, const char* name, const char* overload,
                          c10::ArrayRef<TtoArgument> arguments, TtoResult* results, int num_results) {
  const c10::impl::ExcludeDispatchKeyGuard plain(c10::autocast_dispatch_keyset |
                                                 c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(name, overload);
  const auto& formals = op.schema().arguments();
  torch::jit::Stack stack;
  stack.reserve(formals.size());
  for (const TtoArgument& argument : arguments) stack.push_back(to_ivalue(frame, argument));
  add_defaults(op.schema(), stack);
  TORCH_CHECK(stack.size() == formals.size() && size_t(num_results) <= op.schema().returns().size(),
              frame.signature.title, "\nits call does not fit ", op.schema(), "; was that redefined?");
  op.callBoxed(stack);
  for (int i = 0; i < num_results; ++i) {
    if (results[i].slot < 0) continue;
    if (stack[i].isTensor()) adopt(frame, name, std::move(stack[i]).toTensor(), results[i]);
    else results[i].shape[0] = stack[i].toScalar().toLong();
  }
}

}  // namespace tto
