// Calls from a library to torch operators: ATen's, and other ops of this package.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "frame.h"

namespace tto {

inline const char* (*renamed)(const char* name) = nullptr;  // see tto_start

// While it lives, torch's operators run with no autocast and no autograd. Lazy tensors keep their meaning, though a
// Python dispatch mode turns their keys off, and torch.compile runs each graph's first call under such a mode.
inline c10::impl::ForceDispatchKeyGuard plain_dispatch() {
  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  keys.excluded_ = (keys.excluded_ - kLazyKeys) | c10::autocast_dispatch_keyset |
                   c10::autograd_dispatch_keyset_with_ADInplaceOrView;
  return {keys};
}

// Makes an operator's arguments from what abi.h's TtoArgument says.
class Arguments {
 public:
  explicit Arguments(Frame& frame) : frame_(frame) {}

  c10::IValue make(const TtoArgument& argument, const c10::TypePtr& type) {
    const int64_t* list = argument.list;
    const size_t count = argument.count;
    const auto* items = reinterpret_cast<const TtoArgument*>(list);
    const auto text = [&] { return std::string(reinterpret_cast<const char*>(list), count); };
    switch (argument.kind) {
      case TTO_INT: return number(argument.i, type);
      case TTO_FLOAT: return number(argument.f, type);
      case TTO_BOOL: return number(argument.i != 0, type);
      case TTO_COMPLEX: return number(c10::complex<double>(argument.f, tto_real(argument.i)), type);
      case TTO_TEXT: return text();
      case TTO_DEVICE: return count ? c10::Device(text()) : frame_.device;
      case TTO_INTS: return c10::IntArrayRef(list, count);
      case TTO_BOOLS: {
        c10::List<bool> flags;
        for (size_t i = 0; i < count; ++i) flags.push_back(list[i] != 0);
        return flags;
      }
      case TTO_LIST: {
        const c10::TypePtr item = required(type)->containedType(0);
        c10::impl::GenericList values(item);
        for (size_t i = 0; i < count; ++i) values.push_back(make(items[i], item));
        return values;
      }
      case TTO_TENSOR: {
        const at::Tensor& base = frame_.slot(argument.i);
        const c10::IntArrayRef sizes(list + 1, count), strides(list + 1 + count, count);
        if (list[0] == 0 && base.sizes() == sizes && base.strides() == strides) return base;
        return base.as_strided(sizes, strides, base.storage_offset() + list[0]);
      }
      case TTO_SLOT: return frame_.slot(argument.i);
      case TTO_COPY: return copies.emplace_back(make(items[0], type).toTensor().clone());
      default: return type->kind() == c10::TypeKind::TensorType ? c10::IValue(at::Tensor()) : c10::IValue();
    }
  }

  torch::jit::Stack copies;

 private:
  static c10::TypePtr required(const c10::TypePtr& type) {
    return type->kind() == c10::TypeKind::OptionalType ? type->containedType(0) : type;
  }

  // As in Python, `add(x, 2)` takes its 2 as a tensor.
  template <typename T>
  static c10::IValue number(T value, const c10::TypePtr& type) {
    if (type->kind() != c10::TypeKind::TensorType) return c10::Scalar(value);
    at::Tensor tensor = at::detail::empty_cpu({}, c10::CppTypeToScalarType<T>::value);
    *static_cast<T*>(tensor.mutable_data_ptr()) = value;
    tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
    return tensor;
  }

  Frame& frame_;
};

// Whether a tensor shares its memory with one in a slot that `counts`.
template <typename Counts>
bool is_shared(const Frame& frame, const at::Tensor& tensor, Counts counts) {
  if (!tensor.has_storage() || (tensor.use_count() == 1 && tensor.storage().use_count() == 1)) return false;
  for (size_t i = 0; i < frame.tensors.size(); ++i)
    if (frame.tensors[i].defined() && counts(i) && frame.tensors[i].is_alias_of(tensor)) return true;
  return false;
}

// Puts a result in its slot as it is, unless it is an output that shares memory, or a view of a mutated argument.
inline void keep(Frame& frame, at::Tensor tensor, TtoResult& result) {
  const std::vector<Operand>& operands = frame.signature.operands;
  const bool is_output = size_t(result.slot) < operands.size();
  if (is_output && !tensor.defined())  // as attention leaves out what it has no use for
    tensor = frame.allocate(frame.full_shape(result.slot), frame.dtype(operands[result.slot]), true);
  else if (is_output) frame.views[result.slot].is_opaque = true;
  if (tensor.defined()) {
    for (int axis = 0; axis < result.ndim; ++axis)
      if (result.shape[axis] < 0) result.shape[axis] = tensor.size(result.order ? result.order[axis] : axis);
    const auto counts = [&](size_t i) { return is_output || (i < operands.size() && operands[i].mutated); };
    if (is_shared(frame, tensor, counts)) tensor = tensor.clone();
  }
  frame.slot(result.slot) = std::move(tensor);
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
  const bool reusable = tensor.device() == frame.device && !tensor.is_neg() && !tensor._is_zerotensor() &&
                        tensor.is_contiguous() && tensor.storage_offset() == 0 && is_aligned(tensor) &&
                        !is_shared(frame, tensor, [](size_t) { return true; });
  if (!reusable) tensor = frame.allocate(tensor.sizes(), tensor.scalar_type()).copy_(tensor);
  result.data = tensor.mutable_data_ptr();
  frame.slot(result.slot) = std::move(tensor);
}

inline void add_defaults(const c10::FunctionSchema& schema, torch::jit::Stack& stack) {
  const auto& formals = schema.arguments();
  while (stack.size() < formals.size() && formals[stack.size()].default_value())
    stack.push_back(*formals[stack.size()].default_value());
}

inline void spread_lists(torch::jit::Stack& stack) {
  for (size_t i = stack.size(); i-- > 0;) {
    if (!stack[i].isList()) continue;
    const c10::IValue list = std::move(stack[i]);
    stack.insert(stack.erase(stack.begin() + i), list.toListRef().begin(), list.toListRef().end());
  }
}

// `toOptional` would leave a reference behind, and `is_shared` would then search every slot for each result.
inline at::Tensor take_tensor(c10::IValue& value) { return value.isNone() ? at::Tensor() : std::move(value).toTensor(); }

inline void call_operator(Frame& frame, const char* name, const char* overload,
                          c10::ArrayRef<TtoArgument> arguments, TtoResult* results, int num_results) {
  const auto plain = plain_dispatch();
  const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(renamed ? renamed(name) : name, overload);
  const auto& formals = op.schema().arguments();
  torch::jit::Stack stack;
  stack.reserve(formals.size());
  const auto require = [&](bool fits) {
    TORCH_CHECK(fits, frame.signature.title, "\nits call does not fit ", op.schema(), "; was that redefined?");
  };
  require(arguments.size() <= formals.size());
  Arguments maker(frame);
  for (size_t i = 0; i < arguments.size(); ++i) stack.push_back(maker.make(arguments[i], formals[i].type()));
  add_defaults(op.schema(), stack);
  require(stack.size() == formals.size());
  op.callBoxed(stack);
  spread_lists(stack);
  std::move(maker.copies.begin(), maker.copies.end(), std::back_inserter(stack));
  for (int i = 0; i < num_results; ++i) {
    if (results[i].slot < 0) continue;
    require(size_t(i) < stack.size());
    if (stack[i].isDouble()) results[i].shape[0] = tto_real_bits(stack[i].toDouble());
    else if (stack[i].isScalar()) results[i].shape[0] = stack[i].toScalar().toLong();
    else if (results[i].dtype == TTO_OPAQUE) keep(frame, take_tensor(stack[i]), results[i]);
    else adopt(frame, name, take_tensor(stack[i]), results[i]);
  }
}

}  // namespace tto
