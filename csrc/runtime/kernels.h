// The kernel that every op has in torch's dispatcher for the CPU and CUDA.
//
// It handles the common case alone. For the rest (a wrong call, or a variant not yet built) it hands
// the call to the op's Python kernel. That one is registered for all back ends, so redispatching to a
// back end that has no C++ kernel reaches it, and Python's exceptions pass through unchanged.
#pragma once

#include <c10/core/DeviceGuard.h>

#include "leaves.h"
#include "overlap.h"
#include "services.h"

namespace tto {

// Runs calls under one signature of an op.
class Backend {
 public:
  explicit Backend(Signature& signature) : signature_(signature) {}

  // False, with nothing done, if the arguments do not fit or no variant serves them. Otherwise the results
  // replace the stack from `base` on.
  bool call(const c10::IValue* arguments, torch::jit::Stack* stack, size_t base) const {
    Frame frame(signature_);
    const Variant* variant = frame.bind(arguments) ? frame.find_variant() : nullptr;
    if (!variant) return false;

    c10::OptionalDeviceGuard guard;
    if (frame.device.is_cuda()) {
      TORCH_CHECK(frame.device.index() < TTO_MAX_DEVICES, "ops run on the first 64 GPUs only");
      const c10::impl::VirtualGuardImpl cuda(c10::kCUDA);
      if (cuda.getDevice() != frame.device) guard.reset_device(frame.device);  // Even an idle guard asks CUDA twice.
      frame.stream = cuda.getStream(frame.device).native_handle();
      Driver::get().ensure_context(frame.device.index());
    }
    if (signature_.mutates) begin_mutation(frame);
    if (frame.needs_copies) make_dense(frame);
    // The library lets go of an argument after its last use, which frees one that nothing else holds.
    if (!signature_.mutates) stack->erase(stack->begin() + base, stack->end());
    if (allocate_results(frame, *variant)) run(frame, *variant);
    for (int i = 0; signature_.mutates && i < signature_.num_arguments; ++i) {
      if (!signature_.operands[i].mutated || !frame.tensors[i].defined()) continue;
      if (!frame.tensors[i].is_same(arguments[i].toTensor())) arguments[i].toTensor().copy_(frame.tensors[i]);
    }
    if (signature_.mutates) stack->erase(stack->begin() + base, stack->end());
    for (size_t i = 0; i < signature_.layouts.size(); ++i) lay_out(frame, i);
    for (int i = signature_.num_arguments; i < signature_.num_arguments + signature_.num_outputs; ++i)
      stack->emplace_back(std::move(frame.tensors[i]));
    return true;
  }

 private:
  static constexpr int64_t kQuietCopyBytes = 1 << 20;

  void begin_mutation(Frame& frame) const {
    const std::vector<Operand>& operands = signature_.operands;
    for (int i = 0; i < signature_.num_arguments; ++i) {
      const at::Tensor& tensor = frame.tensors[i];
      TORCH_CHECK(!operands[i].mutated || !tensor.defined() || !Overlap::within(tensor), signature_.title,
                  "\nargument '", operands[i].name, "' is mutated, but it overlaps itself (shape ", tensor.sizes(),
                  ", strides ", tensor.strides(), "); clone it first");
    }
    Overlap::for_each_near_pair({frame.tensors.data(), size_t(signature_.num_arguments)}, [&](int i, int j) {
      if (!operands[i].mutated) std::swap(i, j);
      TORCH_CHECK(!operands[i].mutated || !Overlap::between(frame.tensors[i], frame.tensors[j]), signature_.title,
                  "\nargument '", operands[i].name, "' is mutated, but it overlaps argument '", operands[j].name,
                  "'; clone one of them first");
    });
    for (int i = 0; i < signature_.num_arguments; ++i)
      if (signature_.operands[i].mutated && frame.tensors[i].defined())
        frame.tensors[i].unsafeGetTensorImpl()->bump_version();
  }

  // Under torch.ops, TORCH_WARN only prints, and Python's warning filters would not see it.
  static void warn(std::string message) {
    torch::jit::Stack stack{std::move(message)};
    c10::Dispatcher::singleton().findSchemaOrThrow("torch_tvm_ops::warn", "")
        .redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  }

  void make_dense(Frame& frame) const {
    for (int i = 0; i < signature_.num_arguments; ++i) {
      at::Tensor& tensor = frame.tensors[i];
      if (!tensor.defined() || signature_.operands[i].strided) continue;
      if (tensor.is_contiguous() && is_aligned(tensor)) continue;
      const uint64_t bit = uint64_t{1} << i;
      if (tensor.nbytes() > kQuietCopyBytes && !(signature_.reported_copies.fetch_or(bit) & bit))
        warn(c10::str(signature_.title, "\nargument '", signature_.operands[i].name, "' (", tensor.nbytes(),
                      " bytes) is copied on each call like this one, because it is not contiguous and aligned ",
                      "to 16 bytes. Declare it strided[...] to pass it as it lies."));
      const c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
      tensor = frame.allocate(tensor.sizes(), tensor.scalar_type()).copy_(tensor);
    }
  }

  // Returns whether the kernel has any element to write.
  bool allocate_results(Frame& frame, const Variant& variant) const {
    const int first = signature_.num_arguments, scratch = first + signature_.num_outputs;
    bool has_work = signature_.is_traced;  // Its operators may still raise, or draw random numbers.
    for (int i = 0; i < scratch && !has_work; ++i)
      if (i >= first || (signature_.operands[i].mutated && frame.tensors[i].defined()))
        has_work = signature_.operands[i].dynamic || c10::multiply_integers(frame.views[i].shape) != 0;
    for (int i = first; i < int(signature_.operands.size()); ++i) {
      if (has_work && i < scratch && variant.supplies[i - first].value) continue;
      const Operand& operand = signature_.operands[i];
      frame.tensors[i] = frame.allocate(frame.full_shape(i), frame.dtype(operand), operand.zeros);
    }
    return has_work;
  }

  void run(Frame& frame, const Variant& variant) const {
    c10::SmallVector<TVMFFIAny, 12> operands(signature_.operands.size());
    for (size_t i = 0; i < operands.size(); ++i) describe(frame, i, operands[i]);
    frame.call.values = frame.values.data();
    TVMFFIAny result{};
    const Environment environment(frame, variant.uses_ffi);
    if (variant.entry(&frame.call, operands.data(), operands.size(), &result)) raise(frame);
    if (result.type_index >= kTVMFFIStaticObjectBegin) TVMFFIObjectDecRef(result.v_obj);
    for (int i = signature_.num_arguments; i < signature_.num_arguments + signature_.num_outputs; ++i)
      if (frame.views[i].is_opaque) compare_dtype(frame.tensors[i].scalar_type(), frame.dtype(signature_.operands[i]));
      else if (variant.supplies[i - signature_.num_arguments].value && !signature_.operands[i].dynamic)
        frame.tensors[i].unsafeGetTensorImpl()->set_sizes_contiguous(frame.full_shape(i));
  }

  // For a fault that frontends/traced/fakes.py does not know. The result is right unless the function cast it.
  void compare_dtype(c10::ScalarType real, c10::ScalarType traced) const {
    if (real == traced || signature_.reported_dtype.exchange(true)) return;
    warn(c10::str(signature_.title, "\nan operator gave a result of ", real, ", where torch's fake tensors said ", traced,
                  ". If the function casts it to ", traced, ", that was lost: cast the result afterwards."));
  }

  // Gives a trace's output, which the library wrote as a contiguous tensor, the strides that it has in eager.
  void lay_out(Frame& frame, size_t output) const {
    const Layout& layout = signature_.layouts[output];
    const size_t i = signature_.num_arguments + output;
    if ((layout.axes.empty() && layout.shape.empty()) || frame.views[i].is_opaque) return;
    Sizes shape, strides;
    for (const Number& axis : layout.axes) {
      shape.push_back(frame.tensors[i].size(axis.value));
      strides.push_back(frame.tensors[i].stride(axis.value));
    }
    for (size_t axis = 0; axis < layout.shape.size(); ++axis)
      TORCH_CHECK(layout.shape[axis].evaluate(frame.values.data(), shape.emplace_back()) &&
                      layout.strides[axis].evaluate(frame.values.data(), strides.emplace_back()),
                  signature_.title, "\nan output's strides overflow");
    frame.tensors[i].unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides);
  }

  void describe(Frame& frame, size_t i, TVMFFIAny& any) const {
    const Operand& operand = signature_.operands[i];
    any = TVMFFIAny{};
    if (operand.kind != Kind::kTensor) {
      any.type_index = operand.kind == Kind::kInt ? kTVMFFIInt : operand.kind == Kind::kFloat ? kTVMFFIFloat : kTVMFFIBool;
      any.v_int64 = frame.values[operand.slot];
      return;
    }
    const at::Tensor& tensor = frame.tensors[i];
    if (!tensor.defined()) return;
    View& view = frame.views[i];
    if (!operand.strided) {
      view.strides.resize(view.shape.size());
      int64_t stride = 1;
      for (int axis = int(view.shape.size()) - 1; axis >= 0; stride *= view.shape[axis--])
        view.strides[axis] = stride;
    }
    void* data = operand.mutated ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
    view.dlpack = {data, to_dlpack(frame.device), int(view.shape.size()), to_dlpack(tensor.scalar_type()),
                   view.shape.data(), view.strides.data(), 0};
    any.type_index = kTVMFFIDLTensorPtr;
    any.v_ptr = &view.dlpack;
  }

  [[noreturn]] void raise(Frame& frame) const {
    TVMFFIObjectHandle error = nullptr;
    TVMFFIErrorMoveFromRaised(&error);
    std::string kind, message = "the kernel failed";
    if (error) {
      const TVMFFIErrorCell* cell = TVMFFIErrorGetCellPtr(error);
      kind.assign(cell->kind.data, cell->kind.size);
      message.assign(cell->message.data, cell->message.size);
      TVMFFIObjectDecRef(error);
    }
    if (frame.error) std::rethrow_exception(frame.error);
    TORCH_CHECK_INDEX(kind != "IndexError", signature_.title, "\n", message);
    TORCH_CHECK(false, signature_.title, "\n", message);
  }

  Signature& signature_;
};

class BackendKernel final : public c10::OperatorKernel {
 public:
  explicit BackendKernel(const CurrentOp& op) : op_(op) {}

  void operator()(const c10::OperatorHandle& handle, c10::DispatchKeySet, torch::jit::Stack* stack) {
    const Op& op = *op_.load();
    if (op.is_traced ? call_traced(op, stack) : call(op, stack)) return;
    handle.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::PrivateUse3), stack);
  }

 private:
  static bool call(const Op& op, torch::jit::Stack* stack) {
    const size_t base = stack->size() - op.num_arguments;
    const c10::IValue* arguments = stack->data() + base;
    for (Signature* signature = op.signatures; signature; signature = signature->next) {
      if (signature->next.load() && !signature->may_fit(arguments)) continue;  // The last is just tried.
      if (Backend(*signature).call(arguments, stack, base)) return true;
    }
    return false;
  }

  C10_NOINLINE static bool call_traced(const Op& op, torch::jit::Stack* stack) {
    Leaves leaves(*stack, op.num_arguments);
    for (Signature* signature = op.signatures; signature; signature = signature->next) {
      if (!signature->variants.load() || !leaves.may_fit(*signature)) continue;
      if (!Backend(*signature).call(leaves.values().data(), stack, leaves.base())) continue;
      leaves.group_results(*signature);
      return true;
    }
    leaves.undo();
    return false;
  }

  const CurrentOp& op_;
};

}  // namespace tto
