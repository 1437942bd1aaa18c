"""`args` as a mapping, and the expressions that ask about the GPU, a dtype or an absent tensor."""

import json
import zipfile

import pytest
import torch
from support import languages

import torch_tvm_ops as tto
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.reader import Options, read_signature

SIGNATURE = "(x: T[*n], bias: T[*n] | None = None) -> T[*n]"
BLOCKS = "min(num_sms, ceildiv(n, BLOCK))"
PERSISTENT = """
template <class T>
__global__ void persistent(T* __restrict__ result, long step, const T *source /* , more */, int n,
                           bool has_bias, const T* bias) {
  for (long i = blockIdx.x * BLOCK + threadIdx.x; i < n; i += step)
    result[i] = T(2 * float(source[i]) + (has_bias ? float(bias[i]) : 0));
}"""


def cuda(name, source=PERSISTENT, **changes):
    args = {"source": "x", "result": "out", "has_bias": "bias is not None", "step": f"{BLOCKS} * BLOCK"}
    return tto.cuda_op(
        name, source, signature=SIGNATURE, grid=BLOCKS, block="BLOCK", constants={"BLOCK": "512 // sizeof(T)"},
        args={key: value for key, value in (args | changes).items() if value},
    )  # fmt: skip


def triton(name, **changes):
    args = {
        "x_ptr": "x",
        "out_ptr": "out",
        "HAS_BIAS": "0 if bias is None else 1",
        "step": f"{BLOCKS} * BLOCK",
    }
    return tto.triton_op(
        name, languages.Triton.kernels().persistent, signature=SIGNATURE, grid=BLOCKS,
        constants={"BLOCK": "512 // sizeof(T)"}, args={key: v for key, v in (args | changes).items() if v},
    )  # fmt: skip


def cute(name, **changes):
    args = {
        key: value for key, value in ({"left": "x", "result": "out", "y": "bias"} | changes).items() if value
    }
    return tto.cute_op(name, languages.Cute.kernels().on_pointers, signature=SIGNATURE, args=args)


@pytest.mark.parametrize("define", [cuda, triton, cute])
def test_arguments_go_by_name(define, name, has_gpu):
    op, x = define(name), torch.empty(1000, dtype=torch.float16, device="meta")
    build = op.build(x, x, arch="sm_90")
    assert b"sm_90" in build.path.read_bytes()
    assert define is cute or "min(num_sms, ceildiv(n, 256))" in build.explain()
    for size, dtype in [(1, torch.float16), (300_001, torch.float16), (4096, torch.float32)] * has_gpu:
        x, bias = (torch.randint(9, (size,), device="cuda").to(dtype) for _ in range(2))
        assert op(x, bias).equal(2 * x + bias) and op(x).equal((2 + (define is cute)) * x)
    if has_gpu:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = op(x, bias)
        x.fill_(1)
        graph.replay()
        assert y.equal(2 + bias)


@pytest.mark.parametrize(
    ("define", "source", "result"),
    [(cuda, "source", "result"), (triton, "x_ptr", "out_ptr"), (cute, "left", "result")],
)
def test_a_mapping_that_does_not_fit_is_refused(define, source, result, name):
    with pytest.raises(tto.DefinitionError, match=f"args names 'typo', but the parameters .*{source}"):
        define(name, typo="n")
    with pytest.raises(tto.DefinitionError, match=f"nothing is called '{result}'"):
        define(name, **{result: None})
    with pytest.raises(tto.DefinitionError, match="args leaves out 'out'"):
        define(name, **{result: "x"})


@pytest.mark.parametrize(
    "source",
    [
        "__global__ void persistent(float* result,\n#if A\n int n,\n#endif\n int step) {}",
        "__global__ void persistent(float* result, int) {}",
        "#define MAKE(T) __global__ void persistent(T* result) {}\nMAKE(float)",
    ],
)
def test_names_that_cannot_be_read_are_not_guessed(source, name):
    with pytest.raises(tto.DefinitionError, match="give `args` as a sequence"):
        cuda(name, source)


def test_or_does_not_choose_between_numbers(name):
    for step in ("n or 1", "2 * (bias is None and 64)", "n % 4 or 4"):
        with pytest.raises(tto.DefinitionError, match="would be 0 or 1"):
            cuda(name, step=step)
    cuda(name, step="1 if n or num_sms else 2", has_bias="n and bias is not None")


def test_a_pointer_is_refused_where_32_bits_cannot_count_its_tensor(name):
    op = tto.cute_op(
        name, languages.Cute.kernels().on_pointers, signature="(left: strided[int8[n, d]]) -> int8[n]",
        args={"result": "out", "y": "left"},
    )  # fmt: skip
    with pytest.raises(tto.CallError, match="'left' is too large"):
        op.build(torch.empty(2**20, 4096, dtype=torch.int8, device="meta"), arch="sm_90")


def test_num_sms_is_read_at_each_call_unless_it_is_compiled_in(name, tmp_path):
    x, path = torch.empty(10**6, device="meta"), tmp_path / "ops.tto"
    build = cuda(name).build(x, arch="sm_80")
    assert build.variant.facts.guards == ["num_sms > 0"] and "108LL" not in build.source
    tto.save(path, [build])
    with zipfile.ZipFile(path) as archive:
        assert json.loads(archive.read("manifest.json"))["version"] == 1.3
    assert tto.load(path)[name].build(x[:5], arch="sm_80").path.read_bytes() == build.path.read_bytes()
    source = "__global__ void k(const float* x, float* out, int n) { *out = SMS; }"
    options = {"signature": "(x: float32[n]) -> float32[n]", "grid": 1, "block": 1}
    op = tto.cuda_op(f"{name}_fixed", source, constants={"SMS": "2 * num_sms"}, **options)
    assert op.build(x, arch="sm_80").variant.facts.guards == ["2 * num_sms == 216"]
    op = tto.cuda_op(f"{name}_own", source, constants={"num_sms": 5, "SMS": "2 * num_sms"}, **options)
    assert "SMS = 10LL" in op.build(x, arch="sm_80").source


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_num_sms_in_a_signature_is_that_of_the_builds_target(name, device):
    source = "__global__ void k(const float* x, float* out, int n) { *out = SMS; }"
    signature = "(x: float32[n]) -> float32[num_sms]"
    op = tto.cuda_op(name, source, signature=signature, constants={"SMS": "num_sms"}, grid=1, block=1)
    assert "SMS = 108LL" in op.build(torch.empty(4, device=device), arch="sm_80").source


@pytest.mark.gpu
def test_a_kernel_sees_its_gpus_count(name):
    source = """__global__ void k(int* out, int* partial, int num_sms, int width, int pick) {
      partial[blockIdx.x] = 1, out[blockIdx.x] = gridDim.x * 1000000 + num_sms * 1000 + width * 10 + pick;
    }"""
    op = tto.cuda_op(
        name, source, signature="(x: T[n], w: T[n] | None, k: int) -> int32[num_sms]", grid="num_sms", block=1,
        scratch={"partial": "int32[num_sms * sizeof(T)]"}, requires="num_sms > 1 or w is None",
        args={"width": "sizeof(T)", "pick": "6 // k if k else 7"},
    )  # fmt: skip
    x, count = torch.ones(3, device="cuda"), torch.cuda.get_device_properties().multi_processor_count
    assert op(x, x, 0).tolist() == [count * 1001000 + 47] * count
    assert (
        torch.compile(lambda x: op(x, None, 2), fullgraph=True)(x.half()).tolist()
        == [count * 1001000 + 23] * count
    )


FILL = """
@T.prim_func(s_tir=True)
def fill(a: T.handle, b: T.handle):
    n, m = T.int64(), T.int64()
    x, y = T.match_buffer(a, (n,), "int16"), T.match_buffer(b, (m,), "int16")
    for i in range(m):
        y[i] = T.int16(1)
"""


def test_cpp_and_python_agree_on_the_new_expressions(name):
    size = "(12 // (n - 2) if n > 2 else 5 if n == 1 else 7) * sizeof(T) + num_sms"
    op = tto.tvm_op(
        name, FILL, signature=f"(x: T[n]) -> T[{size}]", requires="n != 4 if sizeof(T) == 2 else 0"
    )
    for n, expected in [(1, 11), (2, 15), (3, 25), (8, 5)]:
        assert op(torch.ones(n, dtype=torch.int16)).tolist() == [1] * expected
    with pytest.raises(tto.CallError, match=r"requires \(n != 4 if sizeof\(T\) == 2 else 0\)"):
        op(torch.ones(4, dtype=torch.int16))


@pytest.mark.parametrize(
    "text",
    ["1 + (a if b else c) * 2", "a if (b if c else d) else e or f", "(x is None) + 1", "x is not None"],
)
def test_an_expression_reads_back_as_it_was(text):
    assert expr.parse(expr.text(value := expr.parse(text))) == value
    values = dict(zip("abcdef", range(6), strict=True))
    assert expr.evaluate(value, values | {"(x is None)": 1}) == eval(text, values | {"x": None})


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("x is None", "is for optional tensors; those are: w"),
        ("sizeof(x) == 2", "takes a dtype or a dtype variable; those are: T"),
        ("w is x", "not allowed in an expression"),
    ],
)
def test_an_expression_that_means_nothing_is_refused(condition, message):
    with pytest.raises(tto.DefinitionError, match=message):
        read_signature("(x: T[n], w: T[n] | None) -> T[n]", Options(requires=condition))
