"""Swaps a Hugging Face Llama's norms, activations and rotary embedding for Relax ops.

Each op is a few lines with no schedule and no backward: both are derived.
Run this file to compare SmolLM2-135M with and without them.
"""

import copy
import inspect
import types

import torch
import transformers
from transformers.models.llama import modeling_llama as llama

import torch_tvm_ops as tto

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

rms_norm = tto.tvm_op(
    "llama::rms_norm",
    """
    @R.function
    def rms_norm(x: R.Tensor(("n", "d"), F), weight: R.Tensor(("d",), F), given: T.float64):
        return R.nn.rms_norm(x, weight, epsilon=eps)
    """,
    signature="(x: F[*n, d], weight: F[d], eps: float) -> F[*n, d]",
    specialize="eps",  # Relax takes only a constant epsilon.
)

swiglu = tto.tvm_op(
    "llama::swiglu",
    """
    @R.function
    def swiglu(gate: R.Tensor(("n",), F), up: R.Tensor(("n",), F)):
        return R.nn.silu(gate) * up
    """,
    signature="(gate: F[*n], up: F[*n]) -> F[*n]",
)

rotary = tto.tvm_op(
    "llama::rotary",
    """
    @R.function
    def rotary(q: R.Tensor(None, F, ndim=4), k: R.Tensor(None, F, ndim=4),
               cos: R.Tensor(None, F, ndim=4), sin: R.Tensor(None, F, ndim=4)):
        qs, ks = R.split(q, 2, axis=3), R.split(k, 2, axis=3)
        return q * cos + R.concat((-qs[1], qs[0]), 3) * sin, k * cos + R.concat((-ks[1], ks[0]), 3) * sin
    """,
    signature="""(q: F[b, s, h, 2 * e], k: F[b, s, g, 2 * e], cos: F[c, s, 1, 2 * e], sin: F[c, s, 1, 2 * e])
                 -> (F[b, s, h, 2 * e], F[b, s, g, 2 * e])""",
)


def _norm_forward(self, x):
    return rms_norm(x, self.weight, self.variance_epsilon)


def _mlp_forward(self, x):
    return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))


def _apply_rotary(q, k, cos, sin):
    """Queries and keys arrive as transposed views of dense tensors, so nothing here is copied."""
    q, k = rotary(q.transpose(1, 2), k.transpose(1, 2), cos.unsqueeze(2), sin.unsqueeze(2))
    return q.transpose(1, 2), k.transpose(1, 2)


def with_our_ops(model, with_rotary=True):
    """A copy of `model` that uses the ops above."""
    forwards = {llama.LlamaRMSNorm: _norm_forward, llama.LlamaMLP: _mlp_forward}
    if with_rotary:  # Attention looks its rotary function up by name, so its forward gets other globals.
        stock = inspect.unwrap(llama.LlamaAttention.forward)
        scope = {**stock.__globals__, "apply_rotary_pos_emb": _apply_rotary}
        del scope["__name__"]  # torch.compile would look the globals up in the module of that name.
        forwards[llama.LlamaAttention] = types.FunctionType(stock.__code__, scope, None, stock.__defaults__)
    classes = {base: type(base.__name__, (base,), {"forward": forward}) for base, forward in forwards.items()}
    model = copy.deepcopy(model)
    for module in model.modules():
        module.__class__ = classes.get(type(module), type(module))
    return model


def random_model(layers=30, **options):
    """SmolLM2-135M's architecture, with no download."""
    sizes = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": layers}
    heads = {"num_attention_heads": 9, "num_key_value_heads": 3}
    config = transformers.LlamaConfig(
        **sizes, **heads, rms_norm_eps=1e-5, tie_word_embeddings=True, **options
    )
    return transformers.LlamaForCausalLM(config)


if __name__ == "__main__":
    stock = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)("A kernel is", return_tensors="pt").input_ids
    difference = with_our_ops(stock)(tokens).logits - stock(tokens).logits
    print("largest difference in the logits:", difference.abs().max().item())
