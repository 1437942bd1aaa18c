// Calls a user's function on at::Tensors, and holds what it gives to the signature.
#pragma once

#include <c10/core/GradMode.h>

#include "services.h"

namespace tto {

class ExtensionCall {
 public:
  ExtensionCall(Frame& frame, const char* name, const TtoOutput* outputs)
      : frame_(frame), title_(frame.signature.title), name_(name), outputs_(outputs, frame.signature.num_outputs) {}

  void run(TtoTorchFunction* function, const TVMFFIAny* operands) {
    const auto plain = plain_dispatch();
    const c10::AutoGradMode without_gradient(false);
    std::vector<at::Tensor> results;
    {
      // It gets handles of its own, since one that takes `Tensor& x` may say `x = x.contiguous()`.
      c10::SmallVector<at::Tensor, 8> tensors = frame_.tensors;
      invoke([&] { function(operands, tensors.data(), &results); });
      check_count(results);
      for (size_t i = 0; i < outputs_.size(); ++i)
        if (!outputs_[i].is_returned) results.insert(results.begin() + i, std::move(tensors[outputs_[i].slot]));
    }
    for (const TtoOutput& output : outputs_) frame_.tensors[output.slot].reset();
    for (size_t i = 0; i < outputs_.size(); ++i) adopt(outputs_[i], std::move(results[i]));
  }

 private:
  template <typename Body>
  void invoke(Body body) const {
    try {
      body();
    } catch (c10::Error& error) {  // Its class decides Python's, such as OutOfMemoryError.
      error.add_context("in " + title_);
      throw;
    } catch (const std::exception& error) {
      TORCH_CHECK(false, title_, "\n", name_, " threw: ", error.what());
    } catch (const char* text) {
      TORCH_CHECK(false, title_, "\n", name_, " threw: ", text);
    } catch (const std::string& text) {
      TORCH_CHECK(false, title_, "\n", name_, " threw: ", text);
    } catch (...) {
      TORCH_CHECK(false, title_, "\n", name_, " threw something that is not a std::exception");
    }
  }

  // A function that writes a tensor it was given often returns it too. That is no further result.
  void check_count(std::vector<at::Tensor>& results) const {
    const size_t count = results.size();
    const size_t wanted = std::count_if(outputs_.begin(), outputs_.end(), [](auto& o) { return o.is_returned; });
    const auto is_written = [&](const at::Tensor& result) {
      for (size_t i = 0; result.defined() && i < frame_.tensors.size(); ++i)
        if (result.is_same(frame_.tensors[i]) &&
            (int(i) >= frame_.signature.num_arguments || frame_.signature.operands[i].mutated))
          return true;
      return false;
    };
    if (count > wanted) results.erase(std::remove_if(results.begin(), results.end(), is_written), results.end());
    TORCH_CHECK(results.size() == wanted, title_, "\n", name_, " returned ", count, " tensor(s), but should return ",
                wanted);
  }

  void adopt(const TtoOutput& output, at::Tensor tensor) {
    const Operand& operand = frame_.signature.operands[output.slot];
    const auto gave = [&] { return c10::str(title_, "\n", name_, " gave '", operand.name, "' as "); };
    TORCH_CHECK(tensor.defined(), gave(), "an undefined tensor");
    TORCH_CHECK(tensor.layout() == c10::kStrided && !tensor.is_nested(), gave(), "a sparse or nested tensor");
    TORCH_CHECK(tensor.device() == frame_.device, gave(), "a tensor on ", tensor.device(),
                ", but the arguments are on ", frame_.device);
    Sizes shape = frame_.full_shape(output.slot);
    for (size_t back = 0; output.free_axes >> back && shape.size() == size_t(tensor.dim()); ++back)
      if (output.free_axes >> back & 1) shape.rbegin()[back] = tensor.sizes().rbegin()[back];
    TORCH_CHECK(tensor.scalar_type() == frame_.dtype(operand) && tensor.sizes() == c10::IntArrayRef(shape), gave(),
                tensor.scalar_type(), tensor.sizes(), ", but the signature says ", frame_.dtype(operand),
                c10::IntArrayRef(shape));
    frame_.tensors[output.slot] = is_fresh(tensor) ? std::move(tensor) : frame_.allocate(shape, tensor.scalar_type()).copy_(tensor);
  }

  // Nothing else holds it or its memory: no argument, other result or static. What from_blob gives is not resizable.
  static bool is_fresh(const at::Tensor& tensor) {
    return tensor.use_count() == 1 && tensor.has_storage() && tensor.storage().use_count() == 1 &&
           tensor.storage().resizable() && !tensor.is_neg() && !tensor.is_conj() && !tensor._is_zerotensor() &&
           !tensor.requires_grad() && tensor.is_contiguous() && tensor.storage_offset() == 0 && is_aligned(tensor);
  }

  Frame& frame_;
  const std::string& title_;
  const char* name_;
  c10::ArrayRef<TtoOutput> outputs_;
};

inline int call_extension(const char* name, TtoTorchFunction* function, const TVMFFIAny* operands,
                          const TtoOutput* outputs) {
  return guarded([&](Frame& frame) { ExtensionCall(frame, name, outputs).run(function, operands); });
}

}  // namespace tto
