// The state of one call: the arguments matched to the signature, and the tensors in use.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/empty_ops.h>  // empty.h takes seconds to parse.

#include <atomic>
#include <cstring>
#include <exception>

#include "description.h"
#include "dlpack.h"
#include "driver.h"

namespace tto {

using Sizes = c10::SmallVector<int64_t, 6>;

inline bool is_aligned(const at::Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
}

// How many callers want to see allocations. While any does, they go through the dispatcher, and so reach the
// dispatch mode in tools/fence.py. A thread with no such mode gets ordinary memory either way.
inline std::atomic<int> allocation_watchers{0};

// A tensor as the kernel sees it, with any leading dimensions flattened into one.
struct View {
  Sizes shape, strides;
  DLTensor dlpack;
  bool is_opaque = false;  // an output that is handed on as an operator gave it
};

struct Frame {
  explicit Frame(Signature& signature)
      : signature(signature), tensors(signature.operands.size()), views(signature.operands.size()),
        values(signature.num_values, 0), key(signature.num_dtypes, -1), leading(signature.num_stars) {}

  // False when the arguments do not fit. spec/binding.py then says why.
  bool bind(const c10::IValue* arguments) {
    uint64_t absent = 0;
    for (int i = 0; i < signature.num_arguments; ++i) {
      const Operand& operand = signature.operands[i];
      const c10::IValue& argument = arguments[i];
      if (operand.kind != Kind::kTensor) {
        if (!bind_scalar(operand, argument)) return false;
      } else if (argument.isTensor() && argument.toTensor().defined()) {
        if (!bind_tensor(i, argument.toTensor())) return false;
      } else if (operand.optional) {
        absent |= uint64_t{1} << i;
      } else {
        return false;
      }
    }
    if (C10_UNLIKELY(device.is_meta())) device = c10::kCPU;  // A traced function may take no tensor.
    if (signature.num_sms_slot >= 0) values[signature.num_sms_slot] = device.is_cuda() ? num_sms(device.index()) : 1;
    for (const Trait& trait : signature.traits)
      values[trait.slot] = trait.is_absence ? absent >> trait.subject & 1 : size_of(trait.subject);
    if (!bind_dimensions()) return false;
    for (const Expression& condition : signature.conditions)
      if (!condition.holds(values.data())) return false;
    for (size_t i = signature.num_arguments; i < signature.operands.size(); ++i) {
      for (const Expression& dim : signature.operands[i].shape) {
        int64_t& size = views[i].shape.emplace_back();
        if (!dim.evaluate(values.data(), size) || size < 0) return false;
      }
    }
    key.push_back(absent);
    key.push_back(device.is_cuda() ? device.index() : -1);
    for (const Number& slot : signature.specialized) key.push_back(values[slot.value]);
    return true;
  }

  bool has_key(const std::vector<Number>& other) const {
    return std::equal(key.begin(), key.end(), other.begin(), [](int64_t a, Number b) { return a == b.value; });
  }

  const Variant* find_variant() const {
    for (const Variant* variant = signature.variants; variant; variant = variant->next) {
      bool fits = (!is_loose || variant->copies) && has_key(variant->key);
      for (const Expression& guard : variant->guards) fits = fits && guard.holds(values.data());
      if (fits) return variant;
    }
    return nullptr;
  }

  c10::ScalarType dtype(const Operand& operand) const {
    return c10::ScalarType(operand.dtype < 0 ? key[-1 - operand.dtype] : operand.dtype);
  }

  // The shape that torch sees for an operand that the op allocates.
  Sizes full_shape(int i) const {
    const int star = signature.operands[i].star;
    if (star < 0) return views[i].shape;
    Sizes shape(leading[star]->begin(), leading[star]->end());
    shape.append(views[i].shape.begin() + 1, views[i].shape.end());
    return shape;
  }

  at::Tensor allocate(c10::IntArrayRef shape, c10::ScalarType type, bool zeroed = false) const {
    const bool cuda = device.is_cuda();
    const c10::DispatchKeySet keys(cuda ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU);
    // c10::GetAllocator does not follow torch.cuda.memory.change_current_allocator; the hooks do.
    c10::Allocator* allocator =
        cuda ? at::detail::getCUDAHooks().getCUDADeviceAllocator() : c10::GetAllocator(c10::kCPU);
    at::Tensor tensor = C10_UNLIKELY(allocation_watchers.load(std::memory_order_relaxed))
                            ? allocate_visibly(shape, type)
                            : at::Tensor(at::detail::empty_generic(shape, allocator, keys, type, std::nullopt));
    if (zeroed && tensor.numel()) {
      if (cuda) Driver::get().zero(tensor.mutable_data_ptr(), tensor.nbytes(), stream);
      else std::memset(tensor.mutable_data_ptr(), 0, tensor.nbytes());
    }
    return tensor;
  }

  at::Tensor& slot(int i) {
    if (size_t(i) >= tensors.size()) tensors.resize(i + 1);
    return tensors[i];
  }

  Signature& signature;
  c10::SmallVector<at::Tensor, 8> tensors;  // the operands, then the library's temporaries
  c10::SmallVector<View, 8> views;
  c10::SmallVector<int64_t, 16> values;
  c10::SmallVector<int64_t, 8> key;  // dtype variables, absent arguments, device, specialised values
  c10::SmallVector<std::optional<Sizes>, 2> leading;
  c10::Device device{c10::DeviceType::Meta};
  bool needs_copies = false;  // An argument that is declared dense is not.
  bool is_loose = false;      // And it could be read where it lies, as spec/loosening.py arranges.
  void* stream = nullptr;
  TtoCall call{};
  std::vector<at::Tensor> workspaces;
  std::exception_ptr error;  // thrown by a service; it cannot unwind through the library

 private:
  C10_NOINLINE at::Tensor allocate_visibly(c10::IntArrayRef shape, c10::ScalarType type) const {
    return at::_ops::empty_memory_format::call(c10::fromIntArrayRefSlow(shape), type, {}, device, {}, {});
  }

  // A variable that only absent arguments have is float32, as in spec/binding.py.
  size_t size_of(int variable) const {
    return c10::elementSize(key[variable] < 0 ? c10::kFloat : c10::ScalarType(key[variable]));
  }

  bool bind_scalar(const Operand& operand, const c10::IValue& argument) {
    int64_t& value = values[operand.slot];
    if (operand.kind == Kind::kFloat && (argument.isDouble() || argument.isInt())) {
      const double number = argument.isInt() ? argument.toInt() : argument.toDouble();
      std::memcpy(&value, &number, sizeof number);
    } else if (operand.kind != Kind::kFloat && (argument.isInt() || argument.isBool())) {
      value = argument.isInt() ? argument.toInt() : argument.toBool();
    } else {
      return false;
    }
    return true;
  }

  bool bind_tensor(int i, const at::Tensor& tensor) {
    const Operand& operand = signature.operands[i];
    if (device.is_meta() && !operand.on_cpu) device = tensor.device();
    if (tensor.device() != (operand.on_cpu ? c10::kCPU : device) || tensor.layout() != c10::kStrided) return false;
    if (operand.dtype < 0 && key[-1 - operand.dtype] < 0)
      key[-1 - operand.dtype] = int(tensor.scalar_type());
    if (tensor.scalar_type() != dtype(operand)) return false;

    const c10::IntArrayRef sizes = tensor.sizes();
    const bool starred = operand.star >= 0;
    const int64_t lead = int64_t(sizes.size()) - int64_t(operand.shape.size()) + starred;
    if (starred ? lead < 0 : lead != 0) return false;
    View& view = views[i];
    if (starred) {
      auto& expected = leading[operand.star];
      if (!expected) expected.emplace(sizes.begin(), sizes.begin() + lead);
      else if (c10::IntArrayRef(*expected) != sizes.slice(0, lead)) return false;
      view.shape.push_back(c10::multiply_integers(*expected));
    }
    view.shape.append(sizes.begin() + lead, sizes.end());
    tensors[i] = tensor;
    if (operand.strided) return bind_layout(operand, tensor, lead, view);
    if (C10_UNLIKELY(!tensor.is_contiguous() || !is_aligned(tensor))) {
      needs_copies = true;
      is_loose |= leading_stride(tensor, lead).has_value();
    }
    return true;
  }

  // The stride of the first `lead` dimensions viewed as one, if they can be.
  static std::optional<int64_t> leading_stride(const at::Tensor& tensor, int64_t lead) {
    int64_t stride = 0;
    for (int64_t axis = 0, kept = 0; axis < lead; ++axis) {
      if (tensor.size(axis) == 1) continue;
      if (kept++ && stride != tensor.size(axis) * tensor.stride(axis) && tensor.numel()) return std::nullopt;
      stride = tensor.stride(axis);
    }
    return stride;
  }

  bool bind_layout(const Operand& operand, const at::Tensor& tensor, int64_t lead, View& view) {
    if (operand.star >= 0) {
      const std::optional<int64_t> stride = leading_stride(tensor, lead);
      if (!stride) return false;
      view.strides.push_back(*stride);
    }
    view.strides.append(tensor.strides().begin() + lead, tensor.strides().end());
    int64_t* next = std::copy(view.strides.begin(), view.strides.end(), &values[operand.slot]);
    *next = reinterpret_cast<intptr_t>(tensor.const_data_ptr());
    return true;
  }

  bool bind_dimensions() {
    // Of two optional tensors with one dimension, the later one sets it; both are checked below.
    for (const Solution& solution : signature.solutions) {
      if (!tensors[solution.operand].defined()) continue;
      int64_t offset, size = views[solution.operand].shape[solution.axis];
      if (!solution.offset.evaluate(values.data(), offset)) return false;
      size = std::max<int64_t>(size - offset, 0);
      values[solution.slot] = solution.scale == 1 ? size : size / solution.scale;
    }
    for (int i = 0; i < signature.num_arguments; ++i) {
      for (size_t axis = 0; axis < views[i].shape.size(); ++axis) {
        int64_t size;
        if (!signature.operands[i].shape[axis].evaluate(values.data(), size)) return false;
        if (size != views[i].shape[axis]) return false;
      }
    }
    return true;
  }
};

inline thread_local Frame* current_frame = nullptr;

}  // namespace tto
