// A Python function that calls one op through the dispatcher, for the graphs that Inductor compiles.
//
// `torch.ops` matches arguments of any kind to the schema, which takes a few tenths of a µs. A compiled graph
// gives them all, in order, so they need only be read. pytorch/direct.py hands over the few functions of
// Python and of torch's bindings that this takes, so that the runtime needs neither's headers.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <exception>

namespace tto {

struct Object;  // a PyObject

// In the order of `_FUNCTIONS` in pytorch/direct.py.
struct Python {
  Object* (*attribute)(Object*, Object*);
  void* (*as_pointer)(Object*);
  long long (*as_integer)(Object*);
  double (*as_double)(Object*);
  int (*is_true)(Object*);
  Object* (*error)();
  Object* (*new_tuple)(ptrdiff_t);
  int (*set_item)(Object*, ptrdiff_t, Object*);
  void (*increment)(Object*);
  void (*decrement)(Object*);
  void* (*release_lock)();
  void (*take_lock)(void*);
  Object* (*wrap)(const at::TensorBase&);
  void (*raise)(const std::exception_ptr&);
  Object* none;
  Object* cdata;  // the name of the attribute that gives a tensor's TensorImpl
};

inline Python python;

// False, with Python's error set, if the object is not of the argument's type.
inline bool push_argument(torch::jit::Stack& stack, c10::TypeKind kind, Object* object) {
  if (object == python.none) {
    stack.emplace_back();
  } else if (kind == c10::TypeKind::IntType || kind == c10::TypeKind::SymIntType) {
    stack.emplace_back(int64_t{python.as_integer(object)});
  } else if (kind == c10::TypeKind::FloatType) {
    stack.emplace_back(python.as_double(object));
  } else if (kind == c10::TypeKind::BoolType) {
    stack.emplace_back(python.is_true(object) > 0);
  } else if (Object* address = python.attribute(object, python.cdata)) {
    auto* tensor = static_cast<c10::TensorImpl*>(python.as_pointer(address));
    python.decrement(address);
    using Pointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
    if (tensor) stack.emplace_back(at::Tensor(Pointer::reclaim_copy(tensor)));
  }
  return !python.error();
}

// As the op returns them: None, a tensor or a tuple.
inline Object* wrap_results(const torch::jit::Stack& results) {
  if (results.empty()) return python.increment(python.none), python.none;
  if (results.size() == 1) return python.wrap(results[0].toTensor());
  Object* tuple = python.new_tuple(results.size());
  for (size_t i = 0; tuple && i < results.size(); ++i) {
    Object* result = python.wrap(results[i].toTensor());
    if (!result) return python.decrement(tuple), nullptr;
    python.set_item(tuple, i, result);
  }
  return tuple;
}

struct WithoutLock {
  void* const thread = python.release_lock();
  ~WithoutLock() { python.take_lock(thread); }
};

// It has Python's METH_FASTCALL convention. `self` is the address of an OperatorHandle, as an int.
inline Object* call_directly(Object* self, Object* const* objects, ptrdiff_t count) {
  try {
    const auto& handle = *static_cast<const c10::OperatorHandle*>(python.as_pointer(self));
    const std::vector<c10::Argument>& parameters = handle.schema().arguments();
    TORCH_CHECK(size_t(count) == parameters.size(), handle.schema(), " was given ", count, " arguments");
    torch::jit::Stack stack;
    stack.reserve(count);
    for (ptrdiff_t i = 0; i < count; ++i)
      if (!push_argument(stack, parameters[i].type()->kind(), objects[i])) return nullptr;
    {
      const WithoutLock unlocked;
      handle.callBoxed(stack);
    }
    return wrap_results(stack);
  } catch (const std::exception&) {  // Not `...`: as Python exits, it ends a thread by unwinding it.
    python.raise(std::current_exception());
    return nullptr;
  }
}

}  // namespace tto
