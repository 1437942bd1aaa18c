// Whether strided tensors share an element.
//
// That is whether sum(stride[i] * x[i]) = distance has a solution in bounded integers. The search
// is exact within a budget of steps, which views made by slicing never come near. Past the budget
// the answer is no: only provable overlap is refused.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <numeric>

namespace tto {

class Overlap {
 public:
  static bool within(const at::Tensor& tensor) {
    if (tensor.numel() == 0 || tensor.is_non_overlapping_and_dense()) return false;
    // Two indices first differ along some axis, the later one by 1 or more.
    for (int64_t first = 0; first < tensor.dim(); ++first) {
      if (tensor.size(first) < 2) continue;
      Overlap search;
      int64_t distance = -tensor.stride(first);
      search.add(tensor.stride(first), tensor.size(first) - 2);
      for (int64_t axis = first + 1; axis < tensor.dim(); ++axis) {
        search.add(tensor.stride(axis), 2 * (tensor.size(axis) - 1));
        distance += tensor.stride(axis) * (tensor.size(axis) - 1);
      }
      if (search.reaches(distance)) return true;
    }
    return false;
  }

  static bool between(const at::Tensor& a, const at::Tensor& b) {
    if (a.numel() == 0 || b.numel() == 0) return false;
    const int64_t a_first = address(a), b_last = address(b) + span(b);
    if (b_last < a_first || a_first + span(a) < address(b)) return false;
    Overlap search;
    for (const at::Tensor* tensor : {&a, &b}) {
      search.add(1, tensor->itemsize() - 1);
      for (int64_t axis = 0; axis < tensor->dim(); ++axis)
        search.add(tensor->stride(axis) * tensor->itemsize(), tensor->size(axis) - 1);
    }
    return search.reaches(b_last - a_first);
  }

  // Calls `visit(i, j)`, with i < j, for the tensors whose ranges of addresses meet. An optimizer has a thousand.
  template <typename Visit>
  static void for_each_near_pair(c10::ArrayRef<at::Tensor> tensors, Visit visit) {
    c10::SmallVector<std::pair<int64_t, int>, 8> starts;
    for (size_t i = 0; i < tensors.size(); ++i)
      if (tensors[i].defined() && tensors[i].numel()) starts.emplace_back(address(tensors[i]), i);
    std::sort(starts.begin(), starts.end());
    for (auto own = starts.begin(); own != starts.end(); ++own) {
      const int64_t last = own->first + span(tensors[own->second]);
      for (auto other = own + 1; other != starts.end() && other->first <= last; ++other)
        visit(std::min(own->second, other->second), std::max(own->second, other->second));
    }
  }

 private:
  struct Term {
    int64_t stride, limit;  // stride * x, for 0 <= x <= limit
    int64_t reach = 0, divisor = 0;  // of this term and all that follow
  };

  static int64_t address(const at::Tensor& t) { return intptr_t(t.const_data_ptr()); }

  // From a tensor's first byte to its last.
  static int64_t span(const at::Tensor& t) {
    int64_t elements = 1;
    for (int64_t axis = 0; axis < t.dim(); ++axis) elements += t.stride(axis) * (t.size(axis) - 1);
    return elements * t.itemsize() - 1;
  }

  void add(int64_t stride, int64_t limit) {
    if (stride == 0 || limit == 0) return;
    for (Term& term : terms_)
      if (term.stride == stride) return void(term.limit += limit);
    terms_.push_back({stride, limit});
  }

  bool reaches(int64_t distance) {
    std::sort(terms_.begin(), terms_.end(), [](auto& a, auto& b) { return a.stride > b.stride; });
    terms_.push_back({0, 0});
    for (int i = int(terms_.size()) - 2; i >= 0; --i) {
      terms_[i].reach = terms_[i + 1].reach + terms_[i].stride * terms_[i].limit;
      terms_[i].divisor = std::gcd(terms_[i + 1].divisor, terms_[i].stride);
    }
    return solve(0, distance);
  }

  bool solve(size_t i, int64_t distance) {
    const Term& term = terms_[i];
    if (distance == 0) return true;
    if (distance < 0 || distance > term.reach || distance % term.divisor) return false;
    for (int64_t x = std::min(term.limit, distance / term.stride); x >= 0 && budget_-- > 0; --x) {
      const int64_t rest = distance - x * term.stride;
      if (rest > terms_[i + 1].reach) break;
      if (solve(i + 1, rest)) return true;
    }
    return false;
  }

  c10::SmallVector<Term, 12> terms_;
  int budget_ = 10000;
};

}  // namespace tto
