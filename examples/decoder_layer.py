"""A whole Llama decoder layer as one op: one call from Python, forward or backward."""

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_tvm_ops as tto


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    h = x.float()
    return weight * (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat((-high, low), -1) * sin


def layer(x: Tensor, weights: list[Tensor], cos: Tensor, sin: Tensor, eps: float = 1e-5) -> Tensor:
    """x is [batch, tokens, width], and `cos` and `sin` are [tokens, a head's depth]."""
    first_norm, wq, wk, wv, wo, second_norm, gate, up, down = weights
    h, depth = rms_norm(x, first_norm, eps), int(cos.shape[-1])
    q, k, v = (F.linear(h, w).unflatten(-1, (-1, depth)).transpose(1, 2) for w in (wq, wk, wv))
    q, k = rotate(q, cos, sin), rotate(k, cos, sin)
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    x = x + F.linear(attended.transpose(1, 2).flatten(2), wo)
    h = rms_norm(x, second_norm, eps)
    return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)


# The weights' sizes and the depth never change, and it is traced sooner with numbers than with symbols.
decoder_layer = tto.torch_op("examples::decoder_layer", layer, specialize="weights")


def weights_of(module: torch.nn.Module) -> list[Tensor]:
    """Of a LlamaDecoderLayer from transformers."""
    attention, mlp = module.self_attn, module.mlp
    projections = (attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj)
    parts = (module.input_layernorm, *projections, module.post_attention_layernorm)
    return [part.weight for part in (*parts, mlp.gate_proj, mlp.up_proj, mlp.down_proj)]


if __name__ == "__main__":
    from .llama_ops import random_model

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, x = random_model(layers=1).model.to(device), torch.randn(2, 16, 576, device=device)
    cos, sin = model.rotary_emb(x, torch.arange(16, device=device)[None])
    ours = decoder_layer(x, weights_of(model.layers[0]), cos[0], sin[0])
    print(
        "largest difference:", (ours - model.layers[0](x, position_embeddings=(cos, sin))).abs().max().item()
    )
