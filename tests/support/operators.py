"""Every Relax operator beside the torch code that it should match."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from tvm import relax, tirx
from tvm.relax import op as R

from .graphs import emit

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
NO_BFLOAT16 = (torch.float32, torch.float16, torch.float64)  # Relax's own type check refuses it
INTEGERS = (torch.int32, torch.int64, torch.uint8)
NUMBERS = (*FLOATS, *INTEGERS)
BITS = (*INTEGERS, torch.bool)
ALL = (*NUMBERS, torch.bool)
# Under symbolic shapes, these sizes become variables.
SYMBOLIC = {5: "a", 7: "b", 12: "c", 9: "e"}


@dataclass
class Data:
    shape: tuple
    low: float = -3
    high: float = 3
    dtype: torch.dtype | None = None  # else the case's
    make: Callable | None = None

    def sample(self, dtype):
        dtype = self.dtype or dtype
        if self.make:
            return self.make().to(dtype)
        if dtype == torch.bool:
            return torch.rand(self.shape) < 0.5
        if dtype.is_floating_point:
            return (torch.rand(self.shape, dtype=torch.float64) * (self.high - self.low) + self.low).to(dtype)
        return torch.randint(
            math.ceil(self.low) if dtype.is_signed else max(math.ceil(self.low), 0),
            math.ceil(self.high),
            self.shape,
        ).to(dtype)


@dataclass
class Case:
    name: str  # the operator, and after a slash what is special
    ours: Callable
    theirs: Callable
    inputs: list
    dtypes: tuple = FLOATS
    differentiable: bool = True


CASES = []


def case(name, ours, theirs, *inputs, dtypes=FLOATS, differentiable=True):
    inputs = [item if isinstance(item, Data) else Data(item) for item in inputs]
    CASES.append(Case(name, ours, theirs, inputs, dtypes, differentiable))


def operator(name):
    return getattr(R.nn, name[3:]) if name.startswith("nn.") else getattr(R, name)


def places(shape, high, low=0):
    return Data(shape, low, high, torch.int64)


def distinct(*shape):
    return Data(shape, make=lambda: torch.randperm(math.prod(shape)).view(shape))


def like(x, value):
    return relax.const(value, str(x.ty.dtype))


M, CUBE, POSITIVE = (5, 7), (5, 7, 12), Data((5, 7), 1, 4)

# Elementwise
for n in ["asinh", "atan", "cos", "cosh", "erf", "exp", "sigmoid", "sin", "sinh", "tanh"]:
    case(n, operator(n), getattr(torch, n), M)
for n in ["acos", "asin", "atanh", "tan"]:
    case(n, operator(n), getattr(torch, n), Data(M, -0.9, 0.9))
for n in ["acosh", "log", "rsqrt", "sqrt"]:
    case(n, operator(n), getattr(torch, n), POSITIVE)
for n in ["abs", "ceil", "floor", "negative", "round", "sign", "square", "trunc"]:
    case(n, operator(n), getattr(torch, n), M, dtypes=NUMBERS)
SPECIAL = Data((2, 3), make=lambda: torch.tensor([[0, math.nan, -math.inf], [math.inf, -1, 2]]))
for n in ["isfinite", "isinf", "isnan"]:
    case(n, operator(n), getattr(torch, n), SPECIAL, differentiable=False)
for n in ["gelu", "relu", "relu6", "selu", "silu", "softplus"]:
    case(f"nn.{n}", operator(f"nn.{n}"), getattr(F, n), Data(M, -8, 8))
case("nn.relu/special", R.nn.relu, F.relu, SPECIAL, differentiable=False)
case("nn.gelu_tanh", R.nn.gelu_tanh, partial(F.gelu, approximate="tanh"), M)
case("nn.leakyrelu", lambda x: R.nn.leakyrelu(x, 0.2), lambda x: F.leaky_relu(x, 0.2), M)
case("nn.prelu", R.nn.prelu, F.prelu, CUBE, (7,), dtypes=NO_BFLOAT16)
case("nn.dropout", lambda x: R.nn.dropout(x)[0], torch.clone, M)
for n, theirs in {
    "add": torch.add,
    "multiply": torch.mul,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
}.items():
    case(n, operator(n), theirs, (5, 1, 12), (7, 12), dtypes=ALL)
case(
    "maximum/special",
    lambda x: R.maximum(x, R.flip(x, 1)),
    lambda x: x.maximum(x.flip(1)),
    SPECIAL,
    differentiable=False,
)
case("subtract", R.subtract, torch.sub, M, (), dtypes=NUMBERS)
case("divide", R.divide, torch.div, M, POSITIVE)
case(
    "divide/integers",
    R.divide,
    partial(torch.div, rounding_mode="trunc"),
    Data(M, -20, 20),
    POSITIVE,
    dtypes=INTEGERS,
)
for n, theirs in {
    "floor_divide": torch.floor_divide,
    "floor_mod": torch.remainder,
    "mod": torch.fmod,
}.items():
    case(n, operator(n), theirs, Data(M, -20, 20), POSITIVE, dtypes=NUMBERS)
    case(
        f"{n}/negative",
        operator(n),
        theirs,
        Data(M, -20, 20),
        Data(M, -4, -1),
        dtypes=(torch.float32, torch.int64),
    )
case("power", R.power, torch.pow, POSITIVE, Data(M, 0, 4), dtypes=NUMBERS)
for p in (2, 3, -1, 0.5, 4):
    case(
        f"power/{p}",
        lambda x, p=p: R.power(x, like(x, p)),
        lambda x, p=p: x**p,
        POSITIVE if p == 0.5 else M,
        dtypes=FLOATS[:2],
    )
case("atan2", R.atan2, torch.atan2, M, M)
case("log_add_exp", R.log_add_exp, torch.logaddexp, Data(M, -99, 99), M)
for n in ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"]:
    case(n, operator(n), torch.eq if n == "equal" else getattr(torch, n), M, (7,), dtypes=ALL)
for n in ["and", "or", "xor", "not"]:
    operands = [M] if n == "not" else [M, M]
    case(
        f"logical_{n}",
        operator(f"logical_{n}"),
        getattr(torch, f"logical_{n}"),
        *operands,
        dtypes=(torch.bool,),
    )
    case(f"bitwise_{n}", operator(f"bitwise_{n}"), getattr(torch, f"bitwise_{n}"), *operands, dtypes=BITS)
for n in ("left_shift", "right_shift"):
    case(n, operator(n), getattr(torch, f"bitwise_{n}"), Data(M, -99, 99), Data(M, 0, 70), dtypes=INTEGERS)
MASK = Data(M, dtype=torch.bool)
case("where", R.where, torch.where, MASK, M, (7,), dtypes=ALL)
case("masked_fill", lambda x, m: R.masked_fill(x, m, like(x, 2)), lambda x, m: x.masked_fill(m, 2), M, MASK)
case("clip", lambda x: R.clip(x, 1, 2), lambda x: x.clamp(1, 2), M, dtypes=NUMBERS)
case("clip/open", lambda x: R.clip(x, -math.inf, 1), lambda x: x.clamp(max=1), M, dtypes=NUMBERS)
case("ewise_fma", R.ewise_fma, lambda a, b, c: a * b + c, M, M, M)
for target in (torch.int32, torch.bool):
    case(
        f"astype/{target}",
        lambda x, t=target: R.astype(x, str(t)[6:]),
        lambda x, t=target: x.to(t),
        M,
        dtypes=ALL,
    )
case("wrap_param", lambda x: R.wrap_param(x, str(x.ty.dtype)), torch.clone, M, dtypes=FLOATS[:1])

# Reductions and scans
for axis in (None, 0, 1, -1, (0, 2)):
    dims = (0, 1, 2) if axis is None else axis
    kinds = ALL if axis == -1 else FLOATS[:2]
    case(f"sum/{axis}", partial(R.sum, axis=axis), lambda x, d=dims: x.sum(d).to(x.dtype), CUBE, dtypes=kinds)
    case(
        f"max/{axis}",
        partial(R.max, axis=axis, keepdims=True),
        partial(torch.amax, dim=dims, keepdim=True),
        CUBE,
        dtypes=kinds,
    )
case("max/special", partial(R.max, axis=1), partial(torch.amax, dim=1), SPECIAL, differentiable=False)
case("min/1", partial(R.min, axis=1), partial(torch.amin, dim=1), CUBE, dtypes=ALL)
case("prod", partial(R.prod, axis=1), lambda x: x.prod(1).to(x.dtype), M, dtypes=NUMBERS)
case("mean", partial(R.mean, axis=(1, 2)), partial(torch.mean, dim=(1, 2)), CUBE)
# A large mean defeats a one-pass formula. It costs torch digits too, so the reference subtracts it, exactly.
case("variance", partial(R.variance, axis=1), lambda x: (x - 100).var(1, correction=0), Data(CUBE, 100, 103))
case("std", R.std, partial(torch.std, correction=0), CUBE)
for n in ("argmax", "argmin"):
    case(n, partial(operator(n), axis=1), partial(getattr(torch, n), dim=1), CUBE, dtypes=NUMBERS)
    case(f"{n}/special", operator(n), getattr(torch, n), SPECIAL, dtypes=FLOATS[:1])
case("median", lambda x: R.median(x, 1), lambda x: tuple(x.median(1)), distinct(5, 12), dtypes=NUMBERS)
case("median/all", R.median, torch.median, M)
case(
    "collapse_sum_to", lambda x: R.collapse_sum_to(x, (1, x.ty.shape[2])), lambda x: x.sum((0, 1))[None], CUBE
)
case("collapse_sum_like", R.collapse_sum_like, lambda x, y: x.sum_to_size(y.shape), CUBE, (7, 1))
for axis in (0, 2):
    case(
        f"cumsum/{axis}",
        partial(R.cumsum, axis=axis),
        lambda x, a=axis: x.cumsum(a).to(x.dtype),
        CUBE,
        dtypes=NUMBERS,
    )
case(
    "cumsum/exclusive", partial(R.cumsum, exclusive=True), lambda x: F.pad(x.flatten().cumsum(0), (1, -1)), M
)
case("cumprod", partial(R.cumprod, axis=1), lambda x: x.cumprod(1).to(x.dtype), M, dtypes=NUMBERS)

# Softmax, norms and losses
for axis in (-1, 1):
    case(
        f"nn.softmax/{axis}",
        partial(R.nn.softmax, axis=axis),
        partial(F.softmax, dim=axis),
        Data(CUBE, -90, 90),
    )
case("nn.log_softmax", R.nn.log_softmax, partial(F.log_softmax, dim=-1), CUBE)
case(
    "nn.layer_norm",
    partial(R.nn.layer_norm, axes=(1, 2)),
    lambda x, w, b: F.layer_norm(x, w.shape, w, b),
    CUBE,
    (7, 12),
    (7, 12),
)
case("nn.rms_norm", R.nn.rms_norm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-5), CUBE, (12,))
IMAGE, CHANNELS = (5, 4, 9, 12), (4,)
case(
    "nn.group_norm",
    lambda *a: R.nn.group_norm(*a, 2, 1, (2, 3)),
    lambda x, w, b: F.group_norm(x, 2, w, b),
    IMAGE,
    CHANNELS,
    CHANNELS,
    dtypes=NO_BFLOAT16,
)
case(
    "nn.instance_norm",
    lambda *a: R.nn.instance_norm(*a, 1, (2, 3)),
    lambda x, w, b: F.instance_norm(x, None, None, w, b),
    IMAGE,
    CHANNELS,
    CHANNELS,
)


def _batch_norm(x, weight, bias, mean, variance, training):
    mean, variance = mean.clone(), variance.clone()
    return F.batch_norm(x, mean, variance, weight, bias, training), mean, variance


for flag in (True, False):
    case(
        f"nn.batch_norm/{flag}",
        partial(R.nn.batch_norm, axis=1, training=flag),
        partial(_batch_norm, training=flag),
        IMAGE,
        *[CHANNELS] * 3,
        Data(CHANNELS, 1, 2),
    )
case(
    "nn.cross_entropy_with_logits", R.nn.cross_entropy_with_logits, lambda p, y: -(p * y).sum() / len(p), M, M
)
for how in ("mean", "sum", "none"):
    options = {"reduction": how, "ignore_index": 2}
    case(
        f"nn.nll_loss/{how}",
        partial(R.nn.nll_loss, **options),
        partial(F.nll_loss, **options),
        CUBE,
        places((5, 12), 7),
        Data((7,), 1, 2),
    )
case("nn.nll_loss/plain", R.nn.nll_loss, F.nll_loss, M, places((5,), 7))

# Products
for label, shapes in {
    "2d": (M, (7, 12)),
    "vector": ((7,), (5, 7, 12)),
    "dot": ((7,), (7,)),
    "batch": ((3, 1, 5, 7), (9, 7, 12)),
    "folded": (CUBE, (12, 9)),
}.items():
    case(
        f"matmul/{label}",
        R.matmul,
        torch.matmul,
        *shapes,
        dtypes=NUMBERS if label in ("2d", "batch") else FLOATS[:2],
    )
case("linear", R.linear, F.linear, CUBE, (9, 12), (9,))
case("outer", R.outer, torch.outer, (5,), (7,), dtypes=NUMBERS)
for text, *shapes in (
    ("bij,bjk->bik", CUBE, (5, 12, 9)),
    ("ii", (5, 5)),
    ("...i,i", CUBE, (12,)),
    ("ij,jk,kl->li", M, (7, 9), (9, 12)),
    ("iij->ji", (5, 5, 7)),
):
    case(
        f"einsum/{text}",
        lambda *a, t=text: R.einsum(a, t),
        partial(torch.einsum, text),
        *shapes,
        dtypes=(*FLOATS[:2], torch.int64),
    )


def _attention(q, k, v, mask=None, **options):
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options).transpose(1, 2)


def _band(q, k, upto, since=-99):
    return torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device).tril(upto).triu(since)


def _packed(q, k, v, starts, *_):
    segment = torch.bucketize(torch.arange(7, device=q.device), starts, right=True)
    return _attention(q, k, v, segment[:, None] == segment)


QKV = ((5, 7, 4, 8), (5, 9, 4, 8), (5, 9, 4, 16))
STARTS, LONGEST = (
    Data(t.shape, dtype=torch.int32, make=t.clone) for t in (torch.tensor([0, 3, 4, 7]), torch.tensor(3))
)
case("nn.attention", R.nn.attention, _attention, *QKV)
case(
    "nn.attention/grouped",
    partial(R.nn.attention, causal_mask="TopLeft", scale=0.25),
    partial(_attention, is_causal=True, scale=0.25),
    QKV[0],
    *[(5, 9, 2, 8)] * 2,
)
case(
    "nn.attention/window",
    partial(R.nn.attention, causal_mask="BottomRight", window_size=3),
    lambda q, k, v: _attention(q, k, v, _band(q, k, 2, 0)),
    *QKV,
)
case("nn.attention_bias", R.nn.attention_bias, _attention, *QKV, (5, 1, 7, 9))
case(
    "nn.attention_var_len",
    lambda q, k, v, s, m: R.nn.attention_var_len(q, k, v, s, m),
    _packed,
    *[(1, 7, 4, 8)] * 3,
    STARTS,
    LONGEST,
)

# Convolution and pooling
for rank, size in ((1, (12,)), (2, (9, 12)), (3, (7, 9, 12))):
    x, d = (5, 4, *size), f"{rank}d"
    case(
        f"nn.conv{d}",
        partial(operator(f"nn.conv{d}"), strides=2, padding=1, groups=2),
        partial(getattr(F, f"conv{d}"), stride=2, padding=1, groups=2),
        x,
        (6, 2, *[3] * rank),
    )
    case(
        f"nn.conv{d}_transpose",
        partial(operator(f"nn.conv{d}_transpose"), strides=2, padding=1, output_padding=1),
        partial(getattr(F, f"conv_transpose{d}"), stride=2, padding=1, output_padding=1),
        x,
        (4, 2, *[3] * rank),
    )
    case(
        f"nn.max_pool{d}",
        partial(operator(f"nn.max_pool{d}"), pool_size=3, strides=2, padding=1, ceil_mode=True),
        partial(getattr(F, f"max_pool{d}"), kernel_size=3, stride=2, padding=1, ceil_mode=True),
        x,
    )
    for flag in (True, False):
        options = {"padding": 1, "ceil_mode": True, "count_include_pad": flag}
        case(
            f"nn.avg_pool{d}/{flag}",
            partial(operator(f"nn.avg_pool{d}"), pool_size=3, strides=2, **options),
            partial(getattr(F, f"avg_pool{d}"), kernel_size=3, stride=2, **options),
            x,
            dtypes=FLOATS[:2],
        )
    case(
        f"nn.adaptive_avg_pool{d}",
        partial(operator(f"nn.adaptive_avg_pool{d}"), output_size=5),
        partial(getattr(F, f"adaptive_avg_pool{d}"), output_size=5),
        x,
    )
case(
    "nn.conv2d/uneven",
    partial(R.nn.conv2d, padding=(0, 2, 1, 1), data_layout="NHWC", kernel_layout="HWIO"),
    lambda x, w: F.conv2d(F.pad(x.permute(0, 3, 1, 2), (2, 1, 0, 1)), w.permute(3, 2, 0, 1)).permute(
        0, 2, 3, 1
    ),
    (5, 9, 12, 4),
    (3, 3, 4, 6),
    dtypes=(torch.float32, torch.int64),
)
case(
    "nn.max_pool2d/dilated",
    partial(R.nn.max_pool2d, pool_size=2, dilation=2, layout="NHWC"),
    lambda x: F.max_pool2d(x.permute(0, 3, 1, 2), 2, 1, 0, 2).permute(0, 2, 3, 1),
    (5, 9, 12, 4),
    dtypes=(torch.float32, torch.int64),
)

# Layout
SOME = (torch.float32, torch.bfloat16, torch.int64, torch.bool)
layout = partial(case, dtypes=SOME)
layout("reshape", lambda x: R.reshape(x, (x.ty.shape[1], -1)), lambda x: x.reshape(7, -1), CUBE)
layout("flatten", R.flatten, torch.flatten, CUBE)
layout("nn.batch_flatten", R.nn.batch_flatten, lambda x: x.flatten(1), CUBE)
layout("expand_dims", lambda x: R.expand_dims(x, (0, -1)), lambda x: x[None, ..., None], M)
layout("squeeze", lambda x: R.squeeze(x, 1), lambda x: x.squeeze(1), (5, 1, 7))
layout("permute_dims", lambda x: R.permute_dims(x, (2, 0, 1)), lambda x: x.permute(2, 0, 1), CUBE)
layout(
    "broadcast_to", lambda x: R.broadcast_to(x, (3, x.ty.shape[0], 4)), lambda x: x.expand(3, 5, 4), (5, 1)
)
layout("flip", lambda x: R.flip(x, 1), lambda x: x.flip(1), CUBE)
layout("concat", lambda *a: R.concat(a, 1), lambda *a: torch.cat(a, 1), M, (5, 12), (5, 3))
layout("stack", lambda *a: R.stack(a, 1), lambda *a: torch.stack(a, 1), M, M, M)
layout("split", lambda x: R.split(x, [2, 8], 2), lambda x: x.tensor_split([2, 8], 2), CUBE)
layout("split/sections", lambda x: R.split(x, 3, 1), lambda x: x.chunk(3, 1), CUBE)
layout(
    "strided_slice",
    lambda x: R.strided_slice(x, (1, 2), (1, -9), (-1, 2**63 - 1), (2, 3)),
    lambda x: x[:, 1:-1:2, -9::3],
    CUBE,
)
layout(
    "strided_slice/backward",
    lambda x: R.strided_slice(x, (1,), (-2,), (0,), (-2,)),
    lambda x: x.flip(1)[:, 1:6:2],
    CUBE,
)
ENDS = [relax.const(values, "int64") for values in ([1, -1], [4, -9], [2, -3])]
layout(
    "dynamic_strided_slice", lambda x: R.dynamic_strided_slice(x, *ENDS), lambda x: x.flip(1)[1:4:2, ::3], M
)
layout(
    "slice_scatter",
    lambda x, y: R.slice_scatter(x, y, 1, 6, 2, 1),
    lambda x, y: x.slice_scatter(y, 1, 1, 6, 2),
    M,
    (5, 3),
)
layout("repeat", lambda x: R.repeat(x, 3, 1), lambda x: x.repeat_interleave(3, 1), CUBE)
layout("tile", lambda x: R.tile(x, (2, 1, 3)), lambda x: x.tile(2, 1, 3), M)
layout("tril", lambda x: R.tril(x, 1), lambda x: x.tril(1), CUBE)
layout("triu", lambda x: R.triu(x, -1), lambda x: x.triu(-1), CUBE)
for mode in ("constant", "reflect", "replicate", "circular"):
    case(
        f"nn.pad/{mode}",
        partial(R.nn.pad, pad_width=(0, 0, 0, 0, 1, 2, 3, 0), pad_mode=mode),
        partial(F.pad, pad=(3, 0, 1, 2), mode=mode),
        IMAGE,
        dtypes=FLOATS[:2],
    )
case("nn.pixel_shuffle", lambda x: R.nn.pixel_shuffle(x, 2), lambda x: F.pixel_shuffle(x, 2), IMAGE)
layout("meshgrid", lambda *a: R.meshgrid(a), lambda *a: torch.meshgrid(*a, indexing="ij"), (5,), (7,))
case(
    "layout_transform",
    lambda x: R.layout_transform(x, lambda i, j: (j // 4, i, j % 4)),
    lambda x: x.view(5, 2, 4).transpose(0, 1),
    (5, 8),
)
LENGTHS = Data((3,), dtype=torch.int64, make=lambda: torch.tensor([7, 2, 4]))
case(
    "reverse_sequence",
    lambda x, n: R.reverse_sequence(x, n, 1, 0),
    lambda x, n: torch.stack([torch.cat([r[:k].flip(0), r[k:]]) for r, k in zip(x, n, strict=True)]),
    (3, 7),
    LENGTHS,
)

# Creation
for n, value in (("zeros", 0), ("ones", 1)):
    layout(
        n,
        lambda x, n=n: operator(n)(x.ty.shape, str(x.ty.dtype)),
        partial(torch.full_like, fill_value=value),
        M,
    )
    layout(f"{n}_like", operator(f"{n}_like"), partial(torch.full_like, fill_value=value), M)
layout("full", lambda x, v: R.full(x.ty.shape, v), lambda x, v: v.expand(x.shape), M, ())
layout("full_like", R.full_like, lambda x, v: v.expand(x.shape), M, ())
case(
    "arange",
    lambda x: R.arange(2, x.ty.shape[1], 2, str(x.ty.dtype)),
    lambda x: torch.arange(2, 7, 2).to(x),
    M,
    dtypes=NUMBERS,
)
case("eye", lambda x: R.eye(*x.ty.shape, dtype=str(x.ty.dtype)), lambda x: torch.eye(5, 7).to(x), M)
case("eye_like", R.eye_like, lambda x: torch.eye(5, 7).to(x), M)
case(
    "hamming_window",
    lambda x: R.hamming_window(8, True, 0.54, 0.46, "float32"),
    lambda x: torch.hamming_window(8).to(x),
    M,
    dtypes=FLOATS[:1],
    differentiable=False,
)
case(
    "one_hot",
    lambda i: R.one_hot(i, tirx.const(1, "int64"), tirx.const(0, "int64"), 4),
    lambda i: F.one_hot(i, 4),
    places(M, 4),
    dtypes=(torch.int64,),
)
case(
    "shape_of",
    lambda x: R.shape_to_tensor(emit(R.shape_of(x))),
    lambda x: torch.tensor(x.shape),
    M,
    dtypes=FLOATS[:1],
)
case(
    "shape_to_tensor",
    lambda x: R.shape_to_tensor(x.ty.shape),
    lambda x: torch.tensor(x.shape),
    M,
    dtypes=FLOATS[:1],
)
case("size", R.size, lambda x: torch.tensor(x.numel()), M, dtypes=FLOATS[:1])
case(
    "tensor_to_shape",
    lambda x: R.reshape(x, emit(R.tensor_to_shape(relax.const([7, 5], "int64")))),
    lambda x: x.view(7, 5),
    M,
    dtypes=FLOATS[:1],
)
STEP, ZERO = relax.const(0.25, "float32"), relax.const(3, "int8")
case(
    "quantize",
    lambda x: R.quantize(x, STEP, ZERO),
    lambda x: (x * 4).round().to(torch.int8) + 3,
    M,
    dtypes=FLOATS[:1],
    differentiable=False,
)
case("dequantize", lambda x: R.dequantize(x, STEP, ZERO), lambda x: (x - 3) / 4, M, dtypes=(torch.int8,))

# Indexing
layout("take", lambda x, i: R.take(x, i, 1), lambda x, i: x[:, i], CUBE, places((9, 2), 7, -7))
case(
    "take/clip", lambda x, i: R.take(x, i, 0, "clip"), lambda x, i: x[i.clamp(0, 4)], M, places((9,), 20, -20)
)
case("take/wrap", lambda x, i: R.take(x, i, 0, "wrap"), lambda x, i: x[i % 5], M, places((9,), 20, -20))
layout(
    "gather_elements",
    lambda x, i: R.gather_elements(x, i, 1),
    lambda x, i: x.gather(1, i),
    M,
    places((5, 9), 7),
)
layout("gather_nd", R.gather_nd, lambda x, i: x[i[:, 0], i[:, 1]], CUBE, places((9, 2), 5))
layout(
    "index_tensor",
    lambda x, i, j: R.index_tensor(x, [i, j]),
    lambda x, i, j: x[i, j],
    CUBE,
    places((9, 1), 5),
    places((3,), 7),
)
UNIQUE = Data((5, 3), dtype=torch.int64, make=lambda: torch.rand(5, 7).argsort(1)[:, :3])
layout(
    "scatter_elements",
    partial(R.scatter_elements, axis=1),
    lambda x, i, u: x.scatter(1, i, u),
    M,
    UNIQUE,
    (5, 3),
)
for how, theirs in {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}.items():
    case(
        f"scatter_elements/{how}",
        partial(R.scatter_elements, axis=1, reduction=how),
        lambda x, i, u, r=theirs: x.scatter_reduce(1, i, u, r),
        M,
        places((5, 9), 7),
        (5, 9),
        dtypes=(*FLOATS, torch.int32),
    )
case(
    "scatter_nd",
    partial(R.scatter_nd, reduction="add"),
    lambda x, i, u: x.index_put((i[:, 0],), u, True),
    M,
    places((9, 1), 5),
    (9, 7),
    dtypes=NUMBERS,
)
case(
    "index_put",
    lambda x, i, j, v: R.index_put(x, (i, j), v, True),
    lambda x, i, j, v: x.index_put((i, j), v, True),
    M,
    places((9,), 5),
    places((9,), 7, -7),
    (9,),
    dtypes=NUMBERS,
)
CHANCES = Data(M, make=lambda: torch.rand(M).softmax(1))
case(
    "multinomial_from_uniform",
    R.multinomial_from_uniform,
    lambda p, u, i: (p.cumsum(1)[i[:, 0], :-1] <= u).sum(1, True),
    CHANCES,
    Data((9, 1), 0, 1),
    places((9, 1), 5),
    dtypes=FLOATS[:1],
)

# Order, and shapes from data
case("sort", partial(R.sort, axis=0, descending=True), lambda x: x.sort(0, True)[0], M, dtypes=ALL)
case("argsort", R.argsort, partial(torch.argsort, stable=True), M, dtypes=NUMBERS)
case(
    "topk",
    lambda x: R.topk(x, 3, largest=False),
    lambda x: tuple(x.topk(3, largest=False)),
    distinct(5, 12),
    dtypes=NUMBERS,
)
case(
    "bucketize",
    lambda x, b: R.bucketize(x, R.sort(b), right=True),
    lambda x, b: torch.bucketize(x, b.sort()[0], right=True),
    M,
    (9,),
    dtypes=NUMBERS,
)
case(
    "nonzero", R.nonzero, lambda x: x.nonzero().T, Data(CUBE, make=lambda: torch.rand(CUBE) < 0.3), dtypes=ALL
)
REPEATS = Data(M, make=lambda: torch.randint(0, 9, M))
case(
    "unique",
    lambda x: R.unique(x, True, False, True, True),
    lambda x: x.flatten().unique(True, True, True),
    REPEATS,
    dtypes=NUMBERS,
    differentiable=False,
)
case(
    "unique/rows",
    lambda x: R.unique(x, axis=0),
    lambda x: x.unique(dim=0),
    Data((12, 2), 0, 2),
    dtypes=INTEGERS,
)
case(
    "unique/unsorted",
    lambda x: R.unique(x, False),
    lambda x: x.new_tensor(list(dict.fromkeys(x.flatten().tolist()))),
    REPEATS,
    dtypes=INTEGERS[:1],
)

# Beyond tvm.relax.op and tvm.relax.op.nn, through TVM's own lowering
case(
    "image.resize2d",
    lambda x: R.image.resize2d(x, (6, 20)),
    lambda x: F.interpolate(x, (6, 20), mode="bilinear"),
    IMAGE,
    dtypes=FLOATS[:1],
    differentiable=False,
)
