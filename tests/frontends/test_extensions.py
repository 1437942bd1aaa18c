"""Sources that were written for `load_inline` or a torch extension. Those with no CUDA in them run here."""

import json
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch
from support import processes

import torch_tvm_ops as tto
from torch_tvm_ops.builder import locate, nvidia
from torch_tvm_ops.frontends.cuda import cuda_kernels, declarations, outline, streams

EXTENSION = Path(__file__).parents[1] / "support/extension.cu"
X = torch.empty(8, device="meta")
COPY = "(x: float32[n]) -> float32[n]"
needs_nvcc = pytest.mark.skipif(locate.nvcc() is None, reason="needs nvcc")

# One function does everything, since each costs seconds to compile.
PLAIN = """\ufeff#include <torch/extension.h>\r
static void check(const at::Tensor& x) { TORCH_CHECK_VALUE(x.dim() > 1, "x has ", x.dim(), " dimension"); }
template <class Number> Number run(Number overloaded) { return overloaded; }
#define NOTHING(x)
std::vector<torch::Tensor> run(torch::Tensor& x, std::optional<at::Tensor> bias, at::Tensor total, int mode,
\t                           float factor, bool negate = 1 > 2) {
  check(x);
  static const at::Tensor kept = torch::ones({2, 3, 4});
  auto y = x * (negate ? -factor : factor);
  if (bias) y += *bias;
  *total.data_ptr<int64_t>() += x.dim();
  switch (mode) {
    case 1: return {x, x};
    case 2: return {kept, at::from_blob(x.data_ptr(), x.sizes())};
    case 3: return {y.transpose(0, 1).contiguous().transpose(0, 1), at::_neg_view(y)};
    case 4: x = x + 1; return {x, total, y};
    case 5: return {y};
    case 6: return {y, y.to(torch::kFloat64)};
    case 7: return {y.flatten(), y};
    case 8: return {y, at::Tensor()};
    case 9: return {y, y.to(at::kMeta)};
    case 10: throw std::out_of_range("too far");
    case 11: throw "bare text";
    case 12: throw 12;
    case 13: return {y, y.masked_select(y > 0)};
    case 14: TORCH_CHECK(x.size(-1) % 4 == 0, "no whole vectors"); return {y, at::empty({1}).resize_as_(x).zero_()};
    case 15: y = y.to(at::kDouble).to(at::kFloat), y.data_ptr<float>()[y.numel()] = 0; break;
  }
  return {y, torch::zeros_like(x)};
}
NOTHING(before a block)
TORCH_LIBRARY(never_registered, m) { m.def("run", &run); }
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run, py::arg("x") = "}"); }
"""
ARGUMENTS = (
    "x: T[*n, d], bias: T[d] | None, total: int64[()], mode: int, factor: float = 2, negate: bool = False"
)


def plain(name, results="(T[*n, d], T[*n, d])", arguments=ARGUMENTS, **options):
    return tto.cuda_op(name, PLAIN, signature=f"({arguments}) -> {results}", mutates_args="total", **options)


@pytest.fixture(scope="module")
def op():
    return plain("test::plain_extension")


def test_a_function_on_tensors_gets_its_arguments(op):
    x, bias, total = torch.randn(2, 3, 4), torch.randn(4), torch.tensor(0)
    torch.testing.assert_close(op(x, None, total, 0), (x * 2, x * 0))
    torch.testing.assert_close(op(x.mT.contiguous().mT, bias, total, 0, 0.5, True)[0], bias - x / 2)
    assert op(x.double()[0], None, total, 0)[0].equal(x.double()[0] * 2)
    assert total == 3 + 3 + 2 and total._version == 3
    assert not hasattr(torch.ops.never_registered, "run")
    with pytest.raises(RuntimeError, match="'mode' is 4294967296, which does not fit"):
        op(x, None, total, 2**32)


@pytest.mark.parametrize("mode", [1, 2, 3, 4])
def test_results_are_dense_and_share_no_memory(op, mode):
    x = torch.randn(2, 3, 4)
    before = x.clone()
    expected = {1: (before, before), 2: (x**0, before), 3: (x * 2, x * -2), 4: (x + 1, x * 2)}[mode]
    for _ in range(2):
        results = op(x, None, torch.tensor(0), mode)
        torch.testing.assert_close(results, expected)
        assert all(y.is_contiguous() and not y.is_neg() for y in results)
        assert len({y.data_ptr() for y in (x, *results)}) == 3
        results[0].zero_()
    assert x.equal(before)


@pytest.mark.parametrize(
    ("mode", "message"),
    [
        (5, r"run returned 1 tensor\(s\), but should return 2"),
        (6, r"gave 'out1' as Double\[2, 4\], but the signature says Float\[2, 4\]"),
        (7, r"gave 'out0' as Float\[8\], but the signature says Float\[2, 4\]"),
        (8, "gave 'out1' as an undefined tensor"),
        (9, "gave 'out1' as a tensor on meta, but the arguments are on cpu"),
        (10, "run threw: too far"),
        (11, "run threw: bare text"),
        (12, "not a std::exception"),
    ],
)
def test_wrong_results_and_exceptions_are_errors(op, mode, message):
    with pytest.raises(RuntimeError, match=message):
        op(torch.ones(2, 4), None, torch.tensor(0), mode)


def test_torch_check_keeps_its_class_and_message(op):
    with pytest.raises(ValueError, match=r"(?s)x has 1 dimension.*test::plain_extension\("):
        op(torch.ones(4), None, torch.tensor(0), 0)


def test_check_takes_torch_check_as_a_refusal_and_fences_what_the_function_makes(name):
    def reference(x, bias, total, mode):
        total += x.dim()
        return x * 2, x * 0

    op = plain(name, arguments=ARGUMENTS.replace("mode", "which"))  # torch cannot functionalise a `mode`.
    x, total = torch.randn(3, 8), torch.tensor(0)
    coverage = tto.check(op, reference, x, None, total, 14)
    assert "no whole vectors" in str(coverage) and any("[3, 148]" in call for call in coverage.calls)
    with pytest.raises(AssertionError, match="no whole vectors"):
        tto.check(op, reference, x[:, :3], None, total, 14)
    with pytest.raises(AssertionError, match=r"1 element\(s\) past the end"):
        tto.check(op, reference, x.repeat(1, 2), None, total, 15)


def test_a_shape_may_follow_an_absent_tensor(name):
    op = plain(name, "(T[*n, d], T[*n, d if bias is None else sizeof(T)])")
    x, total = torch.ones(2, 3), torch.tensor(0)
    assert op(x, None, total, 0)[1].shape == op(x.to("meta"), None, total.to("meta"), 0)[1].shape == (2, 3)
    with pytest.raises(RuntimeError, match=r"the signature says Float\[2, 4\]"):
        op(x, x[0], total, 0)


def test_a_returned_size_may_depend_on_data(name):
    select = plain(name, "(T[*n, d], T[dynamic])")
    assert select(torch.tensor([[1.0, -1, 3]]), None, torch.tensor(0), 13)[1].tolist() == [2, 6]


def test_outputs_may_be_passed_in_and_arguments_go_by_name(name):
    signature = "(x: T[*n, d]) -> (T[*n, d], zeros[int64[()]], T[*n, d])"
    args = {"bias": "x", "total": "out1", "mode": 0, "factor": "sizeof(T)", "negate": "d > 3"}
    y, total, _ = tto.cuda_op(name, PLAIN, signature=signature, args=args)(torch.ones(2, 4))
    assert (y == -3).all() and total == 2
    shuffled = "total: int64[()], negate: bool, factor: float, mode: int, bias: T[d] | None, x: T[*n, d]"
    assert plain(name, arguments=shuffled)(total, False, 3.0, 0, None, y)[0].equal(y * 3)


def test_what_does_not_fit_the_function_is_refused(name, op):
    x, total = torch.ones(2, 4), torch.tensor(0)
    swapped = "bias: T[d] | None, x: T[*n, d], total: int64[()], which: int, factor: float, negate: bool"
    with pytest.raises(
        tto.CompileError, match=":5: parameter 1 of run is called 'x', but would be passed 'bias'"
    ):
        plain(name, arguments=swapped)(None, x, total, 0, 1.0, False)
    with pytest.raises(tto.CompileError, match="allocates 'out1' itself"):
        plain(name, "(T[*n, d], zeros[T[*n, d]])")(x, None, total, 0)
    with pytest.raises(tto.CallError, match="runs only on the CPU"):
        op.build(x, None, total, 0, arch="sm_90")


def test_a_bundle_is_tied_to_its_torch(op, tmp_path, monkeypatch):
    x, total, path = torch.ones(2, 4), torch.tensor(0), tmp_path / "ops.tto"
    tto.save(path, [plain("test::saved_extension").build(x, None, total, 0)])
    with zipfile.ZipFile(path) as archive:
        assert json.loads(archive.read("manifest.json"))["version"] == 1.3
    assert tto.load(path)["saved_extension"](x, None, total, 0)[0].equal(x * 2)
    case, built_with = op.build(x, None, total, 0), locate.torch_build()
    assert case.variant.facts.torch == built_with
    monkeypatch.setattr(locate, "torch_build", lambda: f"3.0.0 {built_with.partition(' ')[2]}")
    with pytest.raises(tto.BundleError, match=r"test::saved_extension uses torch's C.*This is torch 3\.0\.0"):
        tto.load(path)


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("at::Tensor f(at::Tensor x) {\n py::print(1);\n return x; }", {}, ">:2: f uses Python"),
        ("at::Tensor f(at::Tensor x) {}\nat::Tensor g(at::Tensor x) {}", {}, "`entry`.* are: f, g"),
        ("at::Tensor f(at::Tensor x) {}", {"flags": ["--default-stream", "per-thread"]}, "per-thread"),
        ("__global__ void k(float* x) {}", {"grid": 1, "block": 1, "signature": "(x: T[n]) -> T[dynamic]"}, "dynamic"),
    ],
)  # fmt: skip
def test_definitions_that_are_refused(source, options, message, name):
    with pytest.raises(tto.DefinitionError, match=message):
        tto.cuda_op(name, source, **{"signature": COPY} | options)


def test_only_libraries_go_to_the_linker():
    flags = ["-lineinfo", "-O3", "-lcublas", "-L", "/opt/lib"]
    assert cuda_kernels.libraries(flags) == ["-lcublas", "-L/opt/lib"]


def test_the_outline_of_a_source():
    source = """
    #define OPEN {
    namespace a { extern "C" {
    template <class T, int N = (1 > 0)> __global__ void __launch_bounds__(32) k(
        const T* __restrict__ x, /* y, */ Array<T, 2> pair, float table[4], unsigned long n = 1 << 3) {}
    } }
    void unnamed(int, const float*, unsigned int);
    void unnamed(int, const float*, unsigned int) { for (;;) {} }
    std::tuple<at::Tensor, at::Tensor> f(at::Tensor x, std::vector<int> v = {1, 2}) noexcept {
    #if A  /* two
      lines */
      return g(x);
    }
    at::Tensor g(const at::Tensor &x) { return x; }
    #endif
    """
    names = [declarations.parameters(name, {"": source}) for name in ("k<float>", "unnamed", "f", "absent")]
    assert names == [("x", "pair", "table", "n"), ("", "", ""), ("x", "v"), None]
    assert declarations.outermost(source) == ["f"]
    rest = outline.without(source, outline.items(source))
    assert rest.count("\n") == source.count("\n")
    assert " ".join(rest.split()) == '#define OPEN { namespace a { extern "C" { } } #if A #endif'


def test_a_kernel_that_names_nothing_of_torchs_needs_no_toolkit(name, monkeypatch):
    if nvidia.nvrtc() is None:
        pytest.skip("needs NVRTC")
    monkeypatch.setattr(locate, "nvcc", lambda: None)
    head, _, rest = EXTENSION.read_text().partition("__global__ void first_kernel")
    launchers = "#define LAUNCHER(f) at::Tensor f(at::Tensor x) { return x; }\nLAUNCHER(a)\nLAUNCHER(b)\n"
    source = head + launchers + rest.partition("}")[2]
    options = {"signature": "(x: float32[n]) -> zeros[int32[()]]", "grid": 1, "block": 32}
    flags = ["-gencode", "arch=compute_80,code=sm_80", "-O3", "-arch=sm_80"]
    build = tto.cuda_op(name, source, entry="count_kernel", flags=flags, **options).build(X, arch="sm_90")
    assert b"sm_80" not in build.path.read_bytes()
    assert "launch _Z" in build.explain() and not build.variant.facts.torch


def scale_kernel(name):
    return tto.cuda_op(
        name, EXTENSION, entry="scale_kernel", grid="ceildiv(n * d, 128)", block=128,
        signature="(x: T[*n, d], bias: T[d] | None, factor: float) -> T[*n, d]",
        args={"size": "n * d", "width": "d"},
    )  # fmt: skip


@needs_nvcc
def test_a_kernel_gets_torchs_half(name, has_gpu):
    op, x = scale_kernel(name), torch.ones(3, 5, dtype=torch.float16, device="cuda" if has_gpu else "meta")
    build = op.build(x, x[0], 2.0, arch="sm_90")
    assert "N3c104Half" in build.explain() and "torch_tensors.h" not in build.source
    assert not has_gpu or (op(x, x[0], 2.0) == 3).all()


FAKE_RUNTIME = """
#include <cstdio>
#include "default_stream.cuh"
extern "C" void* TVMFFIEnvGetStream(int32_t, int32_t device) { return (void*)(70L + device); }
int main() {
  __wrap___cudaPushCallConfiguration(1, 1, 0, nullptr);
  __wrap___cudaPushCallConfiguration(1, 1, 0, cudaStreamLegacy);
  __wrap___cudaPushCallConfiguration(1, 1, 0, (cudaStream_t)9);
  if (!__wrap___cudaPushCallConfiguration(dim3(1, 0), 1, 0, nullptr)) return 1;
  __wrap_cudaMemset(nullptr, 0, 0);
  __wrap_cudaMemcpy(nullptr, nullptr, 0, cudaMemcpyDeviceToDevice);
  __wrap_cudaMemcpy(nullptr, nullptr, 0, cudaMemcpyDeviceToHost);
}
#define SHOW(...) (__VA_ARGS__ cudaStream_t s) { return printf("%s %ld\\n", __func__ + 7, (long)s), cudaSuccess; }
extern "C" {
cudaError_t cudaGetDevice(int* device) { return *device = 3, cudaSuccess; }
unsigned __real___cudaPushCallConfiguration SHOW(dim3, dim3, size_t,)
cudaError_t __real_cudaMemsetAsync SHOW(void*, int, size_t,)
cudaError_t __real_cudaMemcpyAsync SHOW(void*, const void*, size_t, cudaMemcpyKind,)
cudaError_t cudaStreamSynchronize(cudaStream_t s) { return printf("wait %ld\\n", (long)s), cudaSuccess; }
}
"""


@needs_nvcc
def test_work_with_no_stream_goes_to_the_current_one(tmp_path):
    folders = (locate.CSRC / "kernels", locate.tvm_ffi_dir() / "include", *locate.cuda_includes())
    command = [
        *locate.cxx(),
        "-xc++",
        "-",
        "-ffunction-sections",
        "-Wl,--gc-sections",
        "-o",
        tmp_path / "main",
    ]
    subprocess.run([*command, *(f"-I{path}" for path in folders)], input=FAKE_RUNTIME, text=True, check=True)
    assert subprocess.check_output(tmp_path / "main", text=True).splitlines() == [
        *(f"__cudaPushCallConfiguration {stream}" for stream in (73, 73, 9)),
        *("cudaMemsetAsync 73", "cudaMemcpyAsync 73", "cudaMemcpyAsync 73", "wait 73"),
    ]


@pytest.mark.parametrize(
    ("name", "where"), [("cudaMemcpy2D", "k.cu:4"), ("cublasCreate", "k.cu:5"), ("cudaMemset2D", "a header")]
)
def test_a_refusal_names_the_line_that_calls_the_function(name, where):
    code = """// cudaMemcpy2D is slow, and so is cudaMemset2D.
    puts("cudaMemcpy2D");
    cudaMemcpy2DAsync(a), my_cudaMemcpy2D(a);
    cudaMemcpy2D(a);
    cublasCreate_v2(&handle);"""
    assert streams._where(name, code, "k.cu") == where


def expected(x, bias, factor):
    y = x * factor + (0 if bias is None else bias)
    return y, (y > 0).sum().int()


@pytest.mark.gpu
@needs_nvcc
def test_an_extension_runs_by_its_host_function(name, tmp_path):
    signature = "(x: T[*n, d], bias: T[d] | None, factor: float, threads: int = 128) -> (T[*n, d], int32[()])"
    op = tto.cuda_op(name, EXTENSION, signature=signature)
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        x, bias = (torch.randint(-9, 9, shape, device="cuda").to(dtype) for shape in ((2, 70, 33), (33,)))
        torch.testing.assert_close(op(x, bias, 2.0), expected(x, bias, 2.0))
    with pytest.raises(RuntimeError, match="a factor of 0 loses everything"):
        op(x, None, 0.0)
    with pytest.raises(RuntimeError, match="CUDA error: invalid"):
        op(x, None, 1.0, 5000)
    with pytest.raises(tto.CallError, match="only on CUDA"):
        op(x.cpu(), None, 1.0)
    torch.testing.assert_close(op(x, None, 3.0), expected(x, None, 3.0))
    assert op(x[:0], None, 1.0)[1] == 0  # Its grids are empty.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(x)
        torch.cuda._sleep(200_000_000)  # A launch on the default stream would not wait for this.
        torch.testing.assert_close(op(late.copy_(x), None, 3.0), expected(x, None, 3.0))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = op(x, bias, 2.0)
    for _ in range(2):
        x.add_(1)
        graph.replay()
        torch.testing.assert_close(results, expected(x, bias, 2.0))
    compiled = torch.compile(lambda x: op(x + 1, None, 2.0), fullgraph=True)
    torch.testing.assert_close(compiled(x), expected(x + 1, None, 2.0))
    tto.save(tmp_path / "ops.tto", [op.build(x, None, 1.0)])
    code = f"""
    (op,) = tto.load("{tmp_path}/ops.tto").values()
    print(op(torch.ones(5, 3, device="cuda"), None, 1.0)[1].item(), hasattr(torch.ops.never_registered, "scale"))
    """
    assert processes.run(code, tmp_path, PATH="") == "15 False"


@pytest.mark.gpu
@needs_nvcc
def test_a_kernel_that_takes_an_accessor_says_the_way_round(name):
    op = tto.cuda_op(name, EXTENSION, entry="first_kernel", signature=COPY, args={}, grid=1, block=1)
    with pytest.raises(
        tto.CompileError, match=r"extension\.cu:25: parameter 1 of first_kernel.*host function"
    ):
        op.build(X, arch="sm_90")


PITCHED = """
__global__ void twice(float* out) { out[threadIdx.x] *= 2; }
void run(tvm::ffi::TensorView x, tvm::ffi::TensorView out) {
  const size_t bytes = 4 * x.numel();
#ifdef IN_ROWS
  cudaMemcpy2D(out.data_ptr(), bytes, x.data_ptr(), bytes, bytes, 1, cudaMemcpyDeviceToDevice);
#else
  cudaMemcpy(out.data_ptr(), x.data_ptr(), bytes, cudaMemcpyDeviceToDevice);
#endif
  twice<<<1, x.numel()>>>((float*)out.data_ptr());
}"""


@pytest.mark.gpu
@needs_nvcc
def test_the_default_stream_is_redirected_or_refused(name):
    op, x = (
        tto.cuda_op(name, PITCHED, signature=COPY, flags=["-g", "-lineinfo"]),
        torch.ones(4, device="cuda"),
    )
    op(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = op(x)
    x.fill_(3)
    graph.replay()
    assert y.tolist() == [6] * 4
    op = tto.cuda_op(name, PITCHED, signature=COPY, flags=["-DIN_ROWS"])
    assert op(x).tolist() == [6] * 4
    with torch.cuda.stream(torch.cuda.Stream()), pytest.raises(RuntimeError, match=r"cudaMemcpy2D, at .*:6,"):
        op(x)
