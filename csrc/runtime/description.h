// An op as C++ knows it: its signatures, and under each the variants and gradients that have been made for it.
// Each constructor reads what builder/encoding.py writes, field by field.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/ivalue.h>

#include <atomic>

#include "../abi.h"
#include "expression.h"

namespace tto {

// A lazy tensor is negated, conjugated or zero by one of these keys alone, and not in its memory.
constexpr c10::DispatchKeySet kLazyKeys({c10::DispatchKey::Negative, c10::DispatchKey::Conjugate,
                                         c10::DispatchKey::ZeroTensor});

struct Number {
  explicit Number(Tokens& tokens) : value(tokens.next()) {}
  int64_t value;
};

enum class Kind { kTensor, kInt, kFloat, kBool };

// An argument, an output or a scratch tensor.
struct Operand {
  explicit Operand(Tokens& t)
      : name(t.next<std::string>()), kind(Kind(t.next())), slot(t.next()), dtype(t.next()),
        star(t.next()), strided(t.next()), optional(t.next()), mutated(t.next()), zeros(t.next()),
        dynamic(t.next()), on_cpu(t.next()), shape(t.list<Expression>()) {}

  std::string name;
  Kind kind;
  int slot;   // in the call's values: of a scalar, or of a strided tensor's strides and address
  int dtype;  // a c10::ScalarType; variable v is -1 - v
  int star;   // which *name its leading dimensions are, or -1
  bool strided, optional, mutated, zeros;
  bool dynamic;  // its shape depends on data
  bool on_cpu;   // though the call is on a GPU
  std::vector<Expression> shape;
};

struct Solution {
  explicit Solution(Tokens& t)
      : slot(t.next()), operand(t.next()), axis(t.next()), scale(t.next()), offset(t) {}
  int slot, operand, axis;
  int64_t scale;
  Expression offset;
};

// `x is None` of an operand, or `sizeof(T)` of a dtype variable.
struct Trait {
  explicit Trait(Tokens& t) : slot(t.next()), is_absence(t.next()), subject(t.next()) {}
  int slot;
  bool is_absence;
  int subject;
};

// How a trace's output is seen by its caller: see spec/arrangement.py.
struct Layout {
  explicit Layout(Tokens& t) : axes(t.list<Number>()), shape(t.list<Expression>()), strides(t.list<Expression>()) {}
  std::vector<Number> axes;
  std::vector<Expression> shape, strides;
};

struct Variant {
  explicit Variant(Tokens& t)
      : general(t.next()), copies(t.next()), key(t.list<Number>()), guards(t.list<Expression>()),
        supplies(t.list<Number>()) {}

  bool general;                  // tried last
  bool copies;                   // It serves calls with loose arguments too: see Frame::is_loose.
  std::vector<Number> key;       // as Frame::key
  std::vector<Expression> guards;
  std::vector<Number> supplies;  // for each output, whether the library allocates it
  TVMFFISafeCallType entry = nullptr;
  bool uses_ffi = true;  // for its stream or its allocator
  std::atomic<Variant*> next{nullptr};
};

inline c10::OperatorHandle find_operator(const std::string& name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.c_str(), "");
}

// How to record the calls with one key in which the same arguments require a gradient.
struct DerivedGradient {
  explicit DerivedGradient(Tokens& t)
      : name(t.next<std::string>()), wanted(t.list<Number>()), key(t.list<Number>()),
        backward(find_operator(t.next<std::string>())), num_arguments(t.next()), num_outputs(t.next()),
        unread(t.list<Number>()), saved(t.list<Number>()), fills_zeros(t.next()), dtypes(t.list<Number>()),
        places(t.list<Number>()), constant(t.list<Number>()), is_packed(t.next()) {
    if (is_packed || !saved.empty()) forward = find_operator(t.next<std::string>());
  }

  // Whether the arguments have its dtypes, and the same ones require a gradient.
  bool may_serve(const c10::IValue* arguments) const {
    for (size_t i = 0; i < num_arguments; ++i) {
      const bool is_given = arguments[i].isTensor() && arguments[i].toTensor().defined();
      if (dtypes[i].value != (is_given ? int(arguments[i].toTensor().scalar_type()) : -1)) return false;
      if (wanted[i].value != (is_given && arguments[i].toTensor().requires_grad())) return false;
    }
    return true;
  }

  std::string name;            // of its autograd node
  std::vector<Number> wanted;  // for each argument, whether it requires a gradient
  std::vector<Number> key;     // as Frame::key
  c10::OperatorHandle backward;
  size_t num_arguments;
  int64_t num_outputs;
  std::vector<Number> unread;  // for each argument, whether it is a tensor of which the backward needs only the shape
  std::vector<Number> saved;   // the positions, among the results of `forward`, of those that the backward takes
  bool fills_zeros;            // The backward needs a gradient for every result, used or not.
  std::vector<Number> dtypes;  // of the backward's arguments; -1 for a scalar, and for one that the call left out
  std::vector<Number> places;  // for each tensor argument, which of the backward's results is its gradient, or -1
  std::vector<Number> constant;  // for each result of `forward`, whether it has no gradient whatever its dtype
  bool is_packed;                // Its two ops take and give lists: see `call_packed`.
  std::optional<c10::OperatorHandle> forward;  // It runs in the op's place, and may give more results.
  // Makes a node the history of a call's results: see gradient.cc.
  void (*record)(const DerivedGradient&, c10::ArrayRef<c10::IValue> arguments, c10::ArrayRef<c10::IValue> results);
  const DerivedGradient* next = nullptr;
};

struct Signature {
  explicit Signature(Tokens& t, const char* title)
      : title(title), num_arguments(t.next()), num_outputs(t.next()), num_values(t.next()),
        num_dtypes(t.next()), num_stars(t.next()), operands(t.list<Operand>()),
        solutions(t.list<Solution>()), conditions(t.list<Expression>()),
        specialized(t.list<Number>()), is_traced(t.next()), structure(t.list<Number>()), groups(t.list<Number>()),
        layouts(t.list<Layout>()), num_sms_slot(t.next()), traits(t.list<Trait>()) {
    for (const Operand& operand : operands) mutates |= operand.mutated;
  }

  // Whether the ranks and dtypes that it names are the arguments'. That rules out most of an op's
  // signatures for far less than Frame::bind, which checks everything.
  bool may_fit(const c10::IValue* arguments) const {
    for (int i = 0; i < num_arguments; ++i) {
      if (!arguments[i].isTensor() || !arguments[i].toTensor().defined()) continue;
      const at::Tensor& tensor = arguments[i].toTensor();
      const Operand& operand = operands[i];
      if (operand.star < 0 && size_t(tensor.dim()) != operand.shape.size()) return false;
      if (operand.dtype >= 0 && int(tensor.scalar_type()) != operand.dtype) return false;
    }
    return true;
  }

  // Calls read the list with no lock, so a variant is complete before it is linked in.
  // Python adds one at a time.
  void add(Variant* variant) {
    std::atomic<Variant*>* link = &variants;
    while (link->load() && (variant->general || !link->load()->general)) link = &link->load()->next;
    variant->next = link->load();
    link->store(variant);
  }

  std::string title;  // the name and signature, which start every message
  int num_arguments, num_outputs, num_values, num_dtypes, num_stars;
  std::vector<Operand> operands;
  std::vector<Solution> solutions;
  std::vector<Expression> conditions;
  std::vector<Number> specialized;
  bool is_traced;  // Its arguments are then the leaves of a call, and it has spec/arrangement.py's three lists.
  std::vector<Number> structure, groups;
  std::vector<Layout> layouts;
  int num_sms_slot;  // in the call's values, or -1
  std::vector<Trait> traits;
  bool mutates = false;
  std::atomic<uint64_t> reported_copies{0};  // a bit for each argument
  std::atomic<bool> reported_dtype{false};
  std::atomic<Variant*> variants{nullptr};
  std::atomic<const DerivedGradient*> gradients{nullptr};
  std::atomic<Signature*> next{nullptr};
};

// One definition of a name. Nothing in it is ever freed: another thread may be inside a call while
// the op is redefined.
struct Op {
  Op(int num_arguments, bool is_traced) : num_arguments(num_arguments), is_traced(is_traced) {}

  // At the end, so that meeting a new kind of call never slows the first.
  void add(Signature* signature) {
    std::atomic<Signature*>* link = &signatures;
    while (link->load()) link = &link->load()->next;
    link->store(signature);
  }

  int num_arguments;                            // all that is needed of its schema
  bool is_traced;                               // Its signatures are for the leaves of a call: see leaves.h.
  std::atomic<Signature*> signatures{nullptr};  // those that have been called; most ops have one
  std::atomic<const c10::OperatorHandle*> recorder{nullptr};  // for a backward from `register_autograd`
};

// The definition that a name's kernels run. Each call reads it once.
using CurrentOp = std::atomic<Op*>;

}  // namespace tto
