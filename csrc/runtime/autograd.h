// The kernel that every op has for torch's autograd keys.
//
// It records a call that needs a gradient by itself, once pytorch/autograd.py has told it how. Python
// still gets the first call of each kind, any with a tangent or a wrapped tensor, and any that a
// dispatch mode would see under another op's name. It is reached through a key that has no C++ kernel,
// as in kernels.h.
#pragma once

#include <ATen/core/grad_mode.h>

#include "frame.h"
#include "leaves.h"

namespace tto {

class AutogradKernel final : public c10::OperatorKernel {
 public:
  explicit AutogradKernel(const CurrentOp& op) : op_(op) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const Op& op = *op_.load();
    const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(*stack, op.num_arguments);
    Needs needs;
    for (const c10::IValue& argument : arguments) {
      if (argument.isTensor()) needs.add(argument.toTensor());
      else if (C10_UNLIKELY(argument.isList())) needs.add_all(argument.toListRef());
    }
    // DTensor may have been imported since a traced op was defined, and must be given its rule first.
    if (needs.tangent || (op.is_traced && keys.has(c10::DispatchKey::Python))) in_python(handle, stack);
    else if (!needs.gradient) below_autograd(handle, keys, stack);
    else if (op.is_traced) call_and_record_traced(op, handle, stack);
    else call_and_record(op, handle, keys, stack);
  }

 private:
  struct Needs {
    bool tangent = false, gradient = false;

    void add(const at::Tensor& tensor) {
      if (!tensor.defined() || !tensor.unsafeGetTensorImpl()->autograd_meta()) return;
      tangent |= tensor._fw_grad(0).defined();
      gradient |= at::GradMode::is_enabled() && tensor.requires_grad();
    }

    C10_NOINLINE void add_all(c10::ArrayRef<c10::IValue> values) {
      for (const c10::IValue& value : values)
        if (value.isTensor()) add(value.toTensor());
    }
  };

  // Inlined, it would slow the calls that need no gradient.
  C10_NOINLINE void call_and_record(const Op& op, const c10::OperatorHandle& handle, c10::DispatchKeySet keys,
                                    torch::jit::Stack* stack) {
    const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(*stack, op.num_arguments);
    const c10::OperatorHandle* recorder = op.recorder;
    const bool is_plain = std::none_of(arguments.begin(), arguments.end(), is_wrapped);
    const DerivedGradient* derived = is_plain && !recorder ? find(op, arguments.data()) : nullptr;
    const bool would_hide_op = derived && derived->forward && keys.has(c10::DispatchKey::Python);
    if (!is_plain || !(recorder || derived) || would_hide_op) return in_python(handle, stack);

    const c10::SmallVector<c10::IValue, 8> given(arguments.begin(), arguments.end());
    const size_t base = stack->size() - given.size();
    below_autograd(derived && derived->forward ? *derived->forward : handle, keys, stack);
    if (C10_UNLIKELY(op_.load() != &op)) {  // It was redefined meanwhile, so the results may be the new one's.
      stack->resize(base);
      stack->insert(stack->end(), given.begin(), given.end());
      return (*this)(handle, keys, stack);
    }
    const c10::ArrayRef<c10::IValue> results = torch::jit::last(*stack, stack->size() - base);
    if (recorder) return record_in_python(*recorder, given, results);
    derived->record(*derived, given, results);
    stack->resize(base + derived->num_outputs);
  }

  // A trace's forward always runs in the op's place, and is of the same definition as its backward.
  C10_NOINLINE static void call_and_record_traced(const Op& op, const c10::OperatorHandle& handle,
                                                  torch::jit::Stack* stack) {
    Leaves leaves(*stack, op.num_arguments);
    const c10::ArrayRef<c10::IValue> given = leaves.values();
    const bool is_plain = std::none_of(given.begin(), given.end(), is_wrapped);
    for (Signature* signature = op.signatures; is_plain && signature; signature = signature->next) {
      const DerivedGradient* derived = leaves.may_fit(*signature) ? find(*signature, given.data()) : nullptr;
      if (!derived) continue;
      torch::jit::Stack results = given.vec();
      {
        const c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset);
        call_packed(*derived->forward, results);
      }
      derived->record(*derived, given, results);
      stack->resize(leaves.base());
      stack->insert(stack->end(), results.begin(), results.begin() + derived->num_outputs);
      return leaves.group_results(*signature);
    }
    leaves.undo();
    in_python(handle, stack);
  }

  static void in_python(const c10::OperatorHandle& handle, torch::jit::Stack* stack) {
    handle.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::AutogradPrivateUse3), stack);
  }

  static void below_autograd(const c10::OperatorHandle& handle, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
    const c10::impl::ExcludeDispatchKeyGuard below(c10::autograd_dispatch_keyset);
    handle.redispatchBoxed(keys & c10::after_autograd_keyset, stack);
  }

  // As `is_wrapped` in pytorch/internals.py.
  static bool is_wrapped(const c10::IValue& argument) {
    constexpr c10::DispatchKeySet kWrappers({c10::DispatchKey::Python, c10::DispatchKey::Functionalize,
                                             c10::DispatchKey::FuncTorchGradWrapper, c10::DispatchKey::FuncTorchBatched,
                                             c10::DispatchKey::Batched});
    return argument.isTensor() && argument.toTensor().key_set().has_any(kWrappers);
  }

  static const DerivedGradient* find(const Op& op, const c10::IValue* arguments) {
    for (Signature* signature = op.signatures; signature; signature = signature->next) {
      if (!signature->gradients.load() || !signature->may_fit(arguments)) continue;
      if (const DerivedGradient* gradient = find(*signature, arguments)) return gradient;
    }
    return nullptr;
  }

  static const DerivedGradient* find(Signature& signature, const c10::IValue* arguments) {
    for (const DerivedGradient* gradient = signature.gradients; gradient; gradient = gradient->next) {
      if (!gradient->may_serve(arguments)) continue;
      // The op checks the sizes anyway. Another in its place would too, but under its own name.
      if (!gradient->forward && signature.specialized.empty()) return gradient;
      Frame frame(signature);
      if (!frame.bind(arguments) || !frame.has_key(gradient->key)) continue;
      if (!signature.is_traced || !frame.needs_copies) return gradient;  // A trace holds only for its strides.
    }
    return nullptr;
  }

  // The user's `setup_context` runs there, and the results get a Python node.
  static void record_in_python(const c10::OperatorHandle& recorder, c10::ArrayRef<c10::IValue> arguments,
                               c10::ArrayRef<c10::IValue> results) {
    torch::jit::Stack stack;
    stack.reserve(arguments.size() + results.size());
    stack.insert(stack.end(), arguments.begin(), arguments.end());
    stack.insert(stack.end(), results.begin(), results.end());
    recorder.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  }

  const CurrentOp& op_;
};

}  // namespace tto
