// A traced op takes lists, strings and None, where a signature has only tensors and numbers. These are the leaves
// of a call, and all else about it is its structure. spec/arrangement.py splits a call the same way.
#pragma once

#include "description.h"

namespace tto {

class Leaves {
 public:
  // It puts the leaves on top of the stack, unless the call's arguments are all leaves, and so are there already.
  Leaves(torch::jit::Stack& stack, size_t num_arguments) : stack_(stack), base_(stack.size() - num_arguments) {
    if (C10_LIKELY(std::all_of(stack.begin() + base_, stack.end(), is_leaf))) return;
    first_ = stack.size();
    for (size_t i = base_; i < first_; ++i) add(c10::IValue(stack[i]));
  }

  c10::ArrayRef<c10::IValue> values() const { return torch::jit::last(stack_, stack_.size() - first_); }

  bool may_fit(const Signature& signature) const {
    const auto is_same = [](int64_t a, Number b) { return a == b.value; };
    return values().size() == size_t(signature.num_arguments) &&
           std::equal(structure_.begin(), structure_.end(), signature.structure.begin(), signature.structure.end(),
                      is_same) &&
           signature.may_fit(values().data());
  }

  // Where the call's arguments start on the stack, and so where its results go.
  size_t base() const { return base_; }

  // Leaves the stack as it was.
  void undo() {
    if (first_ != base_) stack_.resize(first_);
  }

  // Gathers the results into the lists that the op returns.
  void group_results(const Signature& signature) {
    for (size_t i = 0; i < signature.groups.size(); ++i) {
      if (signature.groups[i].value < 0) continue;
      const auto first = stack_.begin() + base_ + i, last = first + signature.groups[i].value;
      c10::List<at::Tensor> list;
      list.reserve(last - first);
      for (auto result = first; result != last; ++result) list.push_back(std::move(*result).toTensor());
      stack_.insert(stack_.erase(first, last), std::move(list));
    }
  }

 private:
  enum { kNone = -1, kText = -2 };

  static bool is_leaf(const c10::IValue& value) {
    return value.isTensor() ? value.toTensor().defined() : value.isInt() || value.isDouble() || value.isBool();
  }

  void add(const c10::IValue& value) {
    if (is_leaf(value)) return stack_.push_back(value);
    structure_.push_back(stack_.size() - first_);
    if (value.isList()) {
      structure_.push_back(value.toListRef().size());
      for (const c10::IValue& item : value.toListRef()) add(item);
    } else if (value.isString() || value.isDevice()) {
      const std::string text = value.isString() ? value.toStringRef() : value.toDevice().str();
      structure_.append({kText, int64_t(text.size())});
      for (const unsigned char byte : text) structure_.push_back(byte);
    } else {
      structure_.push_back(kNone);
    }
  }

  torch::jit::Stack& stack_;
  size_t base_, first_ = base_;
  c10::SmallVector<int64_t, 8> structure_;
};

// The ops that serve a traced op's gradient have more arguments than a schema can, so they take one list for each
// kind, (Tensor?[] tensors, SymInt[] ints, float[] floats), and return one. This replaces all of a stack.
inline void call_packed(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  {
    c10::List<std::optional<at::Tensor>> tensors;
    std::vector<c10::SymInt> ints;
    c10::List<double> floats;
    for (c10::IValue& value : stack) {
      if (value.isDouble()) floats.push_back(value.toDouble());
      else if (value.isBool()) ints.emplace_back(value.toBool());
      else if (value.isInt() || value.isSymInt()) ints.push_back(value.toSymInt());
      else tensors.push_back(std::move(value).toOptional<at::Tensor>());
    }
    stack.clear();
    torch::jit::push(stack, std::move(tensors), std::move(ints), std::move(floats));
  }
  op.callBoxed(stack);
  stack = stack[0].toListRef().vec();
}

}  // namespace tto
