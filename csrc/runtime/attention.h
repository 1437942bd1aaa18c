// Attention as two operators, a forward that also gives each row's logsumexp and a backward that takes it.
//
// ATen has such a pair for each of its fused kernels, and chooses among them inside
// scaled_dot_product_attention, which keeps the logsumexp for torch's autograd alone. These make the
// same choice, and give all kernels one form: the logsumexp is [batch, heads, queries].
#pragma once

#include <ATen/SDPBackend.h>
#include <ATen/core/grad_mode.h>

#include <cmath>

#include "operators.h"

namespace tto {

class Attention {
 public:
  // The arguments of aten::scaled_dot_product_attention. The mask is additive, and there is no dropout.
  explicit Attention(const c10::IValue* a)
      : q_(a[0].toTensor()), k_(a[1].toTensor()), v_(a[2].toTensor()), mask_(a[3]), is_causal_(a[5].toBool()),
        scale_(a[6].isNone() ? 1 / std::sqrt(double(q_.size(3))) : a[6].toDouble()), is_grouped_(a[7].toBool()) {}

  // (output, logsumexp)
  torch::jit::Stack forward() const {
    torch::jit::Stack r;
    switch (kernel()) {
      case Kernel::kCpu:
        r = call("_scaled_dot_product_flash_attention_for_cpu", {q_, k_, v_, 0.0, is_causal_, mask_, scale_});
        return {r[0], r[1]};
      case Kernel::kFlash:
        r = call("_scaled_dot_product_flash_attention", {deep(q_), deep(k_), deep(v_), 0.0, is_causal_, false, scale_});
        return {shallow(r[0]), r[1]};
      case Kernel::kCudnn:
        r = call("_scaled_dot_product_cudnn_attention", {q_, k_, v_, mask_, true, 0.0, is_causal_, false, scale_});
        return {r[0], r[1].toTensor().squeeze(3)};
      case Kernel::kEfficient:
        r = call("_scaled_dot_product_efficient_attention", {q_, k_, v_, aligned_mask(), true, 0.0, is_causal_, scale_});
        return {r[0], r[1].toTensor().narrow(2, 0, q_.size(2))};
      default: {
        const at::Tensor s = scores(), logsumexp = s.logsumexp(3);
        return {weights(s).matmul(for_each_head(v_)).to(q_.scalar_type()), logsumexp.masked_fill(logsumexp.isneginf(), 0)};
      }
    }
  }

  // The gradients of q, k and v.
  torch::jit::Stack backward(const at::Tensor& grad, const at::Tensor& output, const at::Tensor& logsumexp) const {
    const at::Tensor none;
    const auto unused_seed = [&](c10::ScalarType type) { return q_.new_empty({}, type); };
    torch::jit::Stack r;
    switch (kernel()) {
      case Kernel::kCpu:
        return call("_scaled_dot_product_flash_attention_for_cpu_backward",
                    {grad, q_, k_, v_, output, logsumexp, 0.0, is_causal_, mask_, scale_});
      case Kernel::kFlash:
        r = call("_scaled_dot_product_flash_attention_backward",
                 {deep(grad), deep(q_), deep(k_), deep(v_), deep(output), logsumexp.contiguous(), none, none, q_.size(2),
                  k_.size(2), 0.0, is_causal_, q_.new_empty({2}, c10::kUInt64), unused_seed(c10::kUInt64), scale_});
        return {shallow(r[0]), shallow(r[1]), shallow(r[2])};
      case Kernel::kCudnn:
        return call("_scaled_dot_product_cudnn_attention_backward",
                    {grad, q_, k_, v_, output, logsumexp.contiguous().unsqueeze(3), unused_seed(c10::kLong),
                     unused_seed(c10::kLong), or_undefined(mask_), none, none, q_.size(2), k_.size(2), 0.0, is_causal_, scale_});
      case Kernel::kEfficient:
        r = call("_scaled_dot_product_efficient_attention_backward",
                 {grad, q_, k_, v_, or_undefined(aligned_mask()), output, padded(logsumexp, 32, INFINITY).contiguous(),
                  unused_seed(c10::kLong), unused_seed(c10::kLong), 0.0, c10::List<bool>({true, true, true, false}), is_causal_, scale_});
        return {r[0], r[1], r[2]};
      default: {
        const at::Tensor p = weights(scores()), g = wide(grad), of_p = g.matmul(for_each_head(v_).mT());
        const at::Tensor of_products = p.mul(of_p.sub(p.mul(of_p).sum(3, true))).mul(scale_);
        return {of_products.matmul(for_each_head(k_)).to(q_.scalar_type()),
                for_shared_heads(of_products.mT().matmul(wide(q_))), for_shared_heads(p.mT().matmul(g))};
      }
    }
  }

 private:
  enum class Kernel { kCpu, kFlash, kCudnn, kEfficient, kFormula };

  // By name, so that a torch which changes one of these fails here and not while the runtime is built.
  static torch::jit::Stack call(const std::string& name, torch::jit::Stack stack) {
    const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(("aten::" + name).c_str(), "");
    add_defaults(op.schema(), stack);
    op.schema().checkAndNormalizeInputs(stack);
    op.callBoxed(stack);
    return stack;
  }

  Kernel kernel() const {
    if (!q_.numel() || !k_.numel() || !v_.numel()) return Kernel::kFormula;
    const at::AutoGradMode training(true);  // Some kernels have a forward for more sizes than a backward.
    const at::Tensor q = q_.variable_data().set_requires_grad(true);
    switch (at::SDPBackend(call("_fused_sdp_choice", {q, k_, v_, mask_, 0.0, is_causal_, scale_, is_grouped_})[0].toInt())) {
      case at::SDPBackend::flash_attention: return q_.is_cpu() ? Kernel::kCpu : Kernel::kFlash;
      case at::SDPBackend::cudnn_attention: return Kernel::kCudnn;
      case at::SDPBackend::efficient_attention: return Kernel::kEfficient;
      default: return Kernel::kFormula;
    }
  }

  // What the fused kernels ask of their arguments.

  static at::Tensor padded(const at::Tensor& x, int64_t multiple, double fill = 0) {
    const int64_t missing = (multiple - x.size(-1) % multiple) % multiple;
    return missing ? call("constant_pad_nd", {x, std::vector<int64_t>{0, missing}, fill})[0].toTensor() : x;
  }
  static at::Tensor deep(const at::Tensor& x) { return padded(x, 8); }
  at::Tensor shallow(const c10::IValue& x) const { return x.toTensor().narrow(3, 0, q_.size(3)); }
  static at::Tensor or_undefined(const c10::IValue& x) { return x.isNone() ? at::Tensor() : x.toTensor(); }

  c10::IValue aligned_mask() const {
    if (mask_.isNone()) return mask_;
    at::Tensor mask = mask_.toTensor();
    bool is_ready = mask.stride(-1) == 1 && is_aligned(mask);
    for (int64_t axis = 0; axis + 1 < mask.dim(); ++axis) is_ready = is_ready && mask.stride(axis) % 16 == 0;
    if (!is_ready) mask = padded(mask.clone(c10::MemoryFormat::Contiguous), 16).narrow(-1, 0, k_.size(2));
    return mask.expand({q_.size(0), q_.size(1), q_.size(2), k_.size(2)});
  }

  // The plain formula, where no fused kernel serves. Like ATen's, it holds all the scores.

  at::Tensor wide(const at::Tensor& x) const { return x.to(c10::promoteTypes(q_.scalar_type(), c10::kFloat)); }
  int64_t group() const { return k_.size(1) ? q_.size(1) / k_.size(1) : 1; }
  at::Tensor for_each_head(const at::Tensor& x) const { return group() == 1 ? wide(x) : wide(x).repeat_interleave(group(), 1); }
  at::Tensor for_shared_heads(const at::Tensor& x) const {
    return (group() == 1 ? x : x.unflatten(1, {k_.size(1), group()}).sum(2)).to(q_.scalar_type());
  }
  static at::Tensor weights(const at::Tensor& scores) { return call("_safe_softmax", {scores, 3})[0].toTensor(); }

  at::Tensor scores() const {
    at::Tensor s = wide(q_).matmul(for_each_head(k_).mT()).mul_(q_.size(3) ? scale_ : 0);
    if (is_causal_) s.add_(s.new_full({q_.size(2), k_.size(2)}, -INFINITY).triu_(1));
    return mask_.isNone() ? s : s.add_(mask_.toTensor());
  }

  at::Tensor q_, k_, v_;
  c10::IValue mask_;
  bool is_causal_;
  double scale_;
  bool is_grouped_;
};

inline void attention(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const torch::jit::Stack a = torch::jit::pop(*stack, op.schema().arguments().size());
  for (c10::IValue& result : Attention(a.data()).forward()) stack->push_back(std::move(result));
}

inline void attention_backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const torch::jit::Stack a = torch::jit::pop(*stack, op.schema().arguments().size());
  for (c10::IValue& result : Attention(&a[3]).backward(a[0].toTensor(), a[1].toTensor(), a[2].toTensor()))
    stack->push_back(std::move(result));
}

}  // namespace tto
