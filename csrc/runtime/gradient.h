// The autograd node of a derived gradient. It saves what spec/gradient.py's `Saves` lists, and its backward
// is one call of another op. Going through the dispatcher, that call is itself recorded for a second
// derivative, and seen by vmap, dispatch modes and compiled autograd.
#pragma once

#include <ATen/ops/empty_strided.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/dynamo/compiled_autograd.h>

#include "leaves.h"

namespace tto {

class DerivedBackward final : public torch::autograd::Node {
  using Gradients = torch::autograd::variable_list;
  using Shape = std::vector<c10::SymInt>;
  using Pointer = decltype(torch::autograd::Edge::function);

  // One of the backward op's arguments. A tensor that is not saved is made up from its shape.
  struct Slot {
    enum class Holds { kScalar, kTensor, kShape } holds = Holds::kScalar;
    c10::IValue scalar;
    torch::autograd::SavedVariable tensor;
    Shape shape;
    // An output that the caller also has. If the caller changes it, it is computed again.
    c10::VariableVersion version{c10::VariableVersion::DISABLED};
    uint32_t saved_version = 0;

    bool is_stale() const { return version.enabled() && version.current_version() != saved_version; }
  };

 public:
  // Makes a node the history of a call's results, which are those of `gradient.forward` if there is one.
  static void record(const DerivedGradient& gradient, c10::ArrayRef<c10::IValue> arguments,
                     c10::ArrayRef<c10::IValue> results) {
    auto* node = new DerivedBackward(gradient, edges_of(arguments));
    const Pointer owner = own<Node>(node, static_cast<Pointer*>(nullptr));
    for (size_t i = 0; i < results.size(); ++i) {
      const at::Tensor& tensor = results[i].toTensor();
      if (!tensor.defined()) node->add_input_metadata(undefined_input());
      else if (gradient.constant[i].value || !torch::autograd::isDifferentiableType(tensor.scalar_type()))
        node->add_input_metadata(tensor);
      else torch::autograd::set_history(tensor, owner);
    }
    node->slots_.reserve(arguments.size() + gradient.saved.size() + gradient.fills_zeros * results.size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (!arguments[i].isTensor()) node->slots_.emplace_back().scalar = arguments[i];
      else if (gradient.unread[i].value) node->save_shape(arguments[i].toTensor());
      else node->save(arguments[i].toTensor(), false);
    }
    for (const Number& position : gradient.saved) {
      const at::Tensor& tensor = results[position.value].toTensor();
      Slot& slot = node->save(tensor, true);
      if (position.value >= gradient.num_outputs) continue;
      slot.version = tensor.unsafeGetTensorImpl()->version_counter();
      slot.saved_version = slot.version.current_version();
    }
    for (size_t i = 0; gradient.fills_zeros && i < results.size(); ++i)
      node->save_shape(results[i].toTensor());
  }

  std::string name() const override { return gradient_.name; }

  void will_release_variables() override { runs_once_ = true; }

  void release_variables() override {
    const std::lock_guard<std::mutex> lock(mutex_);
    for (Slot& slot : slots_) slot.tensor.reset_data();
  }

  // Compiled autograd keys its graph on all that the first collects, and the second traces a call of `compute`.

  void compiled_args(torch::autograd::CompiledNodeArgs& args) const override {
    args.collect(uint64_t(reinterpret_cast<uintptr_t>(&gradient_)));
    for (size_t i = 0; i < slots_.size(); ++i) {
      const Slot& slot = slots_[i];
      if (args.cond(slot.is_stale())) continue;
      if (slot.holds == Slot::Holds::kTensor) args.collect(slot.tensor, i >= gradient_.num_arguments);
      else if (slot.holds == Slot::Holds::kShape) args.collect(slot.shape);
      else if (args.cond(slot.scalar.isInt())) args.collect(slot.scalar);
      else if (slot.scalar.isScalar()) args.collect(slot.scalar.toScalar());
    }
  }

  Gradients apply_with_saved(const Gradients& grads, torch::autograd::SwapSavedVariables& proxies) override {
    namespace compiled = torch::dynamo::autograd;
    const auto for_each_collected = [&](auto swap) {
      for (Slot& slot : slots_) {
        if (slot.holds == Slot::Holds::kTensor && !slot.is_stale()) swap(slot.tensor);
        if (slot.holds == Slot::Holds::kShape) swap(slot.shape);
        if (slot.scalar.isInt() || slot.scalar.isSymInt()) swap(slot.scalar);
      }
    };
    for_each_collected([&](auto& value) { proxies.before(value); });
    const torch::jit::Stack values = unpack();
    std::vector<c10::TypePtr> types;
    for (const c10::IValue& value : values) {
      if (value.isTensor()) types.push_back(c10::TensorType::get());
      else if (value.isList()) types.push_back(compiled::IValuePacker<Shape>::packed_type());
      else if (value.isInt()) types.push_back(c10::SymIntType::get());
      else types.push_back(value.type());
    }
    const auto& python = compiled::getPyCompilerInterface();
    const std::string bound = python->bind_function(
        proxies.get_py_compiler(), name(),
        [&gradient = gradient_](const Gradients& g, const torch::jit::Stack& v) { return compute(gradient, v, g); },
        types, /*is_custom_function=*/true, /*is_traceable=*/true);
    const auto metadata = compiled::get_input_metadata(next_edges());
    Gradients results = python->call_function(proxies.get_py_compiler(), "apply_functional", bound, grads, values,
                                              compiled::IValuePacker<std::decay_t<decltype(metadata)>>::pack(metadata));
    for_each_collected([&](auto& value) { proxies.after(value); });
    return results;
  }

 private:
  DerivedBackward(const DerivedGradient& gradient, torch::autograd::edge_list&& edges)
      : Node(std::move(edges)), gradient_(gradient) {}

  // torch 2.11 holds a node by shared_ptr, and 2.13 by intrusive_ptr.
  template <typename N>
  static std::shared_ptr<N> own(N* node, std::shared_ptr<N>*) {
    return {node, [](N* n) { deleteNode(n); }};
  }
  template <typename N>
  static c10::intrusive_ptr<N> own(N* node, c10::intrusive_ptr<N>*) {
    return c10::intrusive_ptr<N>::unsafe_steal_from_new(node);
  }

  static torch::autograd::edge_list edges_of(c10::ArrayRef<c10::IValue> arguments) {
    torch::autograd::edge_list edges;
    edges.reserve(arguments.size());
    for (const c10::IValue& argument : arguments)
      if (argument.isTensor()) edges.push_back(torch::autograd::impl::gradient_edge(argument.toTensor()));
    return edges;
  }

  Slot& save(const at::Tensor& tensor, bool is_result) {
    Slot& slot = slots_.emplace_back();
    slot.holds = Slot::Holds::kTensor;
    slot.tensor = torch::autograd::SavedVariable(tensor, is_result);
    return slot;
  }

  void save_shape(const at::Tensor& tensor) {
    Slot& slot = slots_.emplace_back();
    slot.holds = Slot::Holds::kShape;
    slot.shape = tensor.sym_sizes().vec();
  }

  // A value for each slot: None for a stale tensor.
  torch::jit::Stack unpack() {
    const std::lock_guard<std::mutex> lock(mutex_);
    torch::jit::Stack values;
    values.reserve(slots_.size() + num_inputs());
    for (size_t i = 0; i < slots_.size(); ++i) {
      const Slot& slot = slots_[i];
      if (slot.holds == Slot::Holds::kShape) values.emplace_back(slot.shape);
      else if (slot.holds == Slot::Holds::kScalar) values.push_back(slot.scalar);
      else if (slot.is_stale()) values.emplace_back();
      else values.emplace_back(slot.tensor.unpack(i < gradient_.num_arguments ? nullptr : getptr()));
    }
    return values;
  }

  Gradients apply(Gradients&& grads) override {
    torch::jit::Stack values = unpack();
    // A second derivative saves them in turn, and the caller may yet change an output.
    for (size_t i = 0; at::GradMode::is_enabled() && i < slots_.size(); ++i)
      if (slots_[i].version.enabled() && values[i].isTensor()) values[i] = values[i].toTensor().clone();
    // The op then holds the last references, and frees each tensor after its last use, as a chain of nodes would.
    if (runs_once_) release_variables();
    return compute(gradient_, std::move(values), std::move(grads));
  }

  // Turns the slots' values into the backward op's arguments, in place, and calls it:
  //   arguments (an unread one as its shape), saved values (a stale one as None), with `fills_zeros` the results' shapes
  //   arguments,                              saved values,                       the results' gradients
  static Gradients compute(const DerivedGradient& gradient, torch::jit::Stack stack, Gradients grads) {
    Gradients results(gradient.places.size());
    const auto given = std::find_if(grads.begin(), grads.end(), [](const at::Tensor& g) { return g.defined(); });
    if (given == grads.end()) return results;
    const auto options = [&, device = given->device()](size_t i) {
      return c10::TensorOptions(c10::ScalarType(gradient.dtypes[i].value)).device(device);
    };
    const size_t first_grad = gradient.num_arguments + gradient.saved.size();
    for (size_t i = 0; i < gradient.num_arguments; ++i) {
      if (!gradient.unread[i].value) continue;
      const Shape shape = stack[i].toSymIntVector();
      stack[i] = at::empty_strided_symint(shape, Shape(shape.size(), 0), options(i));
    }
    recompute_stale(gradient, stack);
    stack.resize(first_grad + grads.size());
    for (size_t i = first_grad; i < stack.size(); ++i) {
      at::Tensor& grad = grads[i - first_grad];
      if (grad.defined()) stack[i] = grad.layout() == c10::kStrided ? std::move(grad) : grad.to_dense();
      else if (!gradient.fills_zeros || gradient.constant[i - first_grad].value) stack[i] = c10::IValue();
      else stack[i] = at::zeros_symint(stack[i].toSymIntVector(), options(i));
    }
    call(gradient, gradient.backward, stack);
    for (size_t i = 0; i < results.size(); ++i) {
      if (gradient.places[i].value < 0) continue;
      at::Tensor result = std::move(stack[gradient.places[i].value]).toTensor();
      if (result.scalar_type() != c10::kBool) results[i] = std::move(result);  // A trace's way to say None.
    }
    return results;
  }

  static void call(const DerivedGradient& gradient, const c10::OperatorHandle& op, torch::jit::Stack& stack) {
    if (gradient.is_packed) call_packed(op, stack);
    else op.callBoxed(stack);
  }

  static void recompute_stale(const DerivedGradient& gradient, torch::jit::Stack& stack) {
    torch::jit::Stack results;
    for (size_t i = 0; i < gradient.saved.size(); ++i) {
      c10::IValue& value = stack[gradient.num_arguments + i];
      if (!value.isNone()) continue;
      if (results.empty()) {
        results.assign(stack.begin(), stack.begin() + gradient.num_arguments);
        call(gradient, *gradient.forward, results);
      }
      value = results[gradient.saved[i].value];
    }
  }

  const DerivedGradient& gradient_;
  c10::SmallVector<Slot, 2> slots_;  // the arguments, the saved values, and with `fills_zeros` the results' shapes
  bool runs_once_ = false;
};

}  // namespace tto
