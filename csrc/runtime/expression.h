// Integer expressions in postfix form, and the token stream that builder/encoding.py sends them in.
#pragma once

#include <c10/util/Exception.h>

#include <array>
#include <cstdint>
#include <sstream>
#include <string>
#include <vector>

#include "../reals.h"

namespace tto {

class Tokens {
 public:
  explicit Tokens(const char* text) : stream_(text) {}

  template <typename T = int64_t>
  T next() {
    T value;
    TORCH_CHECK(stream_ >> value, "torch_tvm_ops: malformed op description");
    return value;
  }

  template <typename T>
  std::vector<T> list() {
    std::vector<T> items;
    for (int64_t count = next(); count > 0; --count) items.emplace_back(*this);
    return items;
  }

 private:
  std::istringstream stream_;
};

class Expression {
 public:
  explicit Expression(Tokens& tokens) : steps_(tokens.list<Step>()) {
    for (size_t i = 1; is_chain_ && i < steps_.size(); i += 2)
      is_chain_ = steps_[i].is_leaf() && i + 1 < steps_.size() && steps_[i + 1].is_binary();
  }

  // False when it divides by zero or overflows.
  bool evaluate(const int64_t* values, int64_t& result) const {
    if (C10_UNLIKELY(!is_chain_)) return evaluate_on_stack(values, result);
    int64_t value = steps_[0].value(values);
    for (size_t i = 1; i < steps_.size(); i += 2)
      if (!combine(steps_[i + 1].op, value, steps_[i].value(values))) return false;
    result = value;
    return true;
  }

  bool holds(const int64_t* values) const {
    int64_t result;
    return evaluate(values, result) && result != 0;
  }

 private:
  C10_NOINLINE bool evaluate_on_stack(const int64_t* values, int64_t& result) const {
    int64_t stack[kMaxStack];
    int top = 0;
    for (size_t i = 0; i < steps_.size(); ++i) {
      const auto [op, operand] = steps_[i];
      if (op == kNumber || op == kSymbol) {
        if (top == kMaxStack) return false;
        stack[top++] = op == kSymbol ? values[operand] : operand;
      } else if (op == kAnd || op == kOr) {  // `operand` steps hold the right-hand side
        if ((stack[top - 1] != 0) == (op == kOr)) i += operand;
        else --top;
      } else if (op == kUnless || op == kSkip) {  // past one branch of `a if c else b`
        if (op == kSkip || stack[--top] == 0) i += operand;
      } else if (op == kNot || op == kTruth) {
        stack[top - 1] = (stack[top - 1] != 0) == (op == kTruth);
      } else if (op == kNextPow2) {
        int64_t& a = stack[top - 1];
        if (a > int64_t{1} << 62) return false;
        a = a <= 1 ? 1 : int64_t{1} << (64 - __builtin_clzll(a - 1));
      } else {
        --top;
        if (!combine(op, stack[top - 1], stack[top])) return false;
      }
    }
    result = stack[0];
    return true;
  }

  static constexpr int kMaxStack = 256;
  enum Op { kNumber, kSymbol, kAdd, kSub, kMul, kDiv, kMod, kCeilDiv, kMin, kMax, kEq, kNe, kLt,
            kLe, kGt, kGe, kAnd, kOr, kNot, kTruth, kNextPow2, kUnless, kSkip, kFirstReal };

  struct Step {
    explicit Step(Tokens& tokens) : op(Op(tokens.next())), operand(tokens.next()) {}
    bool is_leaf() const { return op == kNumber || op == kSymbol; }
    bool is_binary() const { return op >= kAdd && op <= kGe; }
    int64_t value(const int64_t* values) const { return op == kSymbol ? values[operand] : operand; }
    Op op;
    int64_t operand;
  };

  C10_ALWAYS_INLINE static bool combine(Op op, int64_t& a, int64_t b) {
    switch (op) {
      case kAdd: return !__builtin_add_overflow(a, b, &a);
      case kSub: return !__builtin_sub_overflow(a, b, &a);
      case kMul: return !__builtin_mul_overflow(a, b, &a);
      case kMin: a = a < b ? a : b; return true;
      case kMax: a = a > b ? a : b; return true;
      case kEq: a = a == b; return true;
      case kNe: a = a != b; return true;
      case kLt: a = a < b; return true;
      case kLe: a = a <= b; return true;
      case kGt: a = a > b; return true;
      case kGe: a = a >= b; return true;
      default: break;
    }
    if (op >= kFirstReal) return combine_reals(op, a, b);
    if (b == 0 || (b == -1 && a == INT64_MIN)) return false;
    int64_t quotient = a / b, rest = a % b;
    if (rest != 0 && (rest < 0) != (b < 0)) --quotient, rest += b;
    a = op == kMod ? rest : quotient + (op == kCeilDiv && rest != 0);
    return true;
  }

  C10_NOINLINE static bool combine_reals(Op op, int64_t& a, int64_t b) {
    static constexpr std::array kFunctions{tto_ratio,    tto_real_add,         tto_real_mul,  tto_real_div,
                                           tto_real_pow, tto_real_floor_ratio, tto_real_less, tto_real_equal};
    TtoCall call{};
    a = kFunctions[op - kFirstReal](&call, a, b);
    return !call.fault;
  }

  std::vector<Step> steps_;
  bool is_chain_ = true;  // Most are like `2 * n * d <= 1024`, where each operation takes the one before and a leaf.
};

}  // namespace tto
