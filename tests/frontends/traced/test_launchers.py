"""Triton launchers, as they are, in a traced op."""

import re
import warnings

import pytest
import torch
import triton
import triton.language as tl
from support import interpreted_triton, launchers, processes
from support.launchers import affine, affine_kernel, scale_
from support.traced import assert_like_eager, assert_same, of_tensors, steps, traces
from torch import Tensor

import torch_tvm_ops as tto
from examples import triton_launchers

pytestmark = pytest.mark.usefixtures("quick_linker")


@pytest.fixture
def on(triton_device):
    return triton_device


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_one_trace_serves_all_sizes_and_scalars(name, on):
    op = tto.torch_op(name, affine)
    for n, scale in ((300, 2.0), (7, -0.5), (1024, 0.0)):
        x = torch.randn(n, device=on)
        assert_same(op(x, scale), x * scale)
    assert traces(op) == 1
    assert_same(op(x.view(32, 32).T, 2.0, x), x.view(32, 32).T.contiguous() * 2 + x.view(32, 32))
    assert op(x[:0]).shape == (0,)


def test_a_function_is_its_launches_and_no_more(name):
    def function(x: Tensor) -> Tensor:
        return launchers.Normalize.apply(x)

    op = tto.torch_op(name, function)
    assert steps(op, meta(4, 9, 100)) == ["launch"]
    assert (
        steps(of_tensors(f"{name}_2", lambda x: scale_(scale_(affine(x), 2.0), 3.0)).op, [meta(99)])
        == ["launch"] * 3
    )


def test_traces_follow_the_power_of_two_and_not_each_size(name, on):
    op = of_tensors(name, launchers.Normalize.apply)
    with warnings.catch_warnings(action="error", category=UserWarning):
        for d in (65, 100, 127, 90, 77, 33):
            x = torch.randn(2, d % 4 + 2, d, device=on)
            assert_same(op(x), torch.nn.functional.normalize(x, dim=-1) * d**0.5)
    assert traces(op.op) == 2


def test_a_functions_backward_is_the_gradient_and_leaves_its_gradient_alone(name, on):
    def plain(x):
        return torch.nn.functional.normalize(x, dim=-1) * x.shape[-1] ** 0.5

    op = of_tensors(name, launchers.Normalize.apply)
    for x in (torch.randn(7, 20), torch.randn(5, 60)[:, 3:33]):
        x = x.to(on).requires_grad_()
        for grad in (
            torch.randn_like(x),
            torch.randn(x.shape[::-1], device=on).T,
            torch.ones((), device=on).expand(x.shape),
        ):
            kept = grad.clone()
            assert_same(*(torch.autograd.grad(f(x), x, grad) for f in (op, plain)), strides=False)
            assert torch.equal(grad, kept)


def test_a_functions_result_may_be_used_in_any_way(name, on):
    def function(x, apply=lambda x: launchers.TripleInPlace.apply(x + 0)):
        kept = torch.empty_like(x.T, memory_format=torch.contiguous_format).T.copy_(apply(x))
        return x * apply(x), kept

    x = torch.randn(3, 5, device=on, requires_grad=True)
    assert_like_eager(of_tensors(name, function), lambda x: function(x, lambda x: 3 * x), x)


def test_a_function_that_returns_its_input_s_memory_works_on_a_copy(name, on):
    op = of_tensors(name, lambda x: launchers.TripleInPlace.apply(x).sin())
    x = torch.randn(5, 9, device=on)
    kept = x.clone()
    assert_like_eager(op, lambda x: (3 * x).sin(), x)
    assert_like_eager(op, lambda x: (3 * x).sin(), x.requires_grad_())
    assert torch.equal(x, kept)


def needs_the_old_value(x):
    y = affine(x)
    early, copy = y.flip(0) + 1, y.clone()
    return scale_(y, 5.0) + early, copy


def writes_through_views(x):
    y = torch.zeros(3, x.shape[0], device=x.device)
    affine_kernel[(1,)](x[1:], y[1, 2:], x.shape[0] - 2, 2.0, y[0], BLOCK=128)
    z = x @ torch.ones(x.shape[0], 4, device=x.device)
    return y.T, y[1] + 1, scale_(z, 2.0), scale_(torch.tensor([1.0, 2.0], device=x.device), 4.0)


def after_operators_in_place(x):
    y = (x[:, None] * x[:4]).T.contiguous().T
    early = y[1:]
    y.tril_()
    outs = [launchers.gather_rows(tensor) for tensor in (y, early, y[2:])]
    gappy = x.new_empty_strided((len(x), 2), (5, 1)).zero_().add_(x[:, None])
    return *outs, launchers.gather_rows(gappy), y


def passes_bits(x):
    out = torch.empty_like(x, dtype=torch.int32)
    affine_kernel[(1,)](
        x.view(torch.int32).view(torch.float32),
        triton.reinterpret(out, tl.float32),
        x.numel(),
        1.0,
        None,
        128,
    )
    return out


@pytest.mark.parametrize(
    "function", [needs_the_old_value, writes_through_views, passes_bits, after_operators_in_place]
)
def test_writes_have_eagers_order_and_aliases(name, on, function):
    op = of_tensors(name, function)
    for n in (9, 40):
        assert_like_eager(op, function, torch.randn(n, device=on))


def test_a_mutated_argument_is_written_where_it_lies(name, on):
    def function(cache: Tensor, x: Tensor, row: int) -> Tensor:
        affine_kernel[(1,)](x, cache[row], x.numel(), 2.0, None, BLOCK=128)
        scale_(cache[0], 3.0)
        return cache.sum(0)

    op = tto.torch_op(name, function, mutates_args=["cache"])
    for view in (lambda whole: whole, lambda whole: whole[1:, 1:11]):
        ours, x = torch.randn(6, 12, device=on), torch.randn(10, device=on)
        theirs = ours.clone()
        assert_same([op(view(ours), x, 2), ours], [function(view(theirs), x, 2), theirs])
    assert len(steps(op, meta(6, 12), meta(10), 2)) == 3


def test_a_mutated_argument_whose_old_value_is_needed_is_copied(name, on):
    def function(x):
        old = x.flip(0)
        return scale_(x, 2.0) + old, x

    op, x = of_tensors(name, function, mutates_args=["tensors"]), torch.randn(50, device=on)
    y = x.clone()
    assert_same([op(x), x], [function(y), y])


def test_an_autotuned_launch_runs_its_hook_and_passes_over_what_does_not_compile(name, on):
    op = tto.torch_op(name, launchers.total)
    x = torch.ones(2**22 if on == "cuda" else 100, device=on)
    for _ in range(2):
        assert op(x).item() == len(x)
    if on == "cuda":
        assert "total_kernel runs with BLOCK: 4096" in op.build(x).explain()


def prepares_several(x, y):
    tensors = [x.clone(), torch.zeros_like(y), y.T.contiguous().T + 1, x[1:] * 2]
    doubled = tensors[0] * 2
    launchers.add_one_kernel[(1,)](tuple(tensors), tuple(t.numel() for t in tensors))
    return *tensors, doubled


def test_what_prepares_a_launch_is_one_launch(name, gpu_code, monkeypatch):
    if gpu_code == "cpu":
        interpreted_triton.install(monkeypatch)
    op = of_tensors(name, prepares_several)
    for n, m in ((3000, 7), (9, 600)):
        assert_like_eager(
            op, prepares_several, torch.randn(n, device=gpu_code), torch.randn(m, 4, device=gpu_code)
        )

    def copies(x, y):
        launchers.add_one_kernel[(1,)](both := (x.clone(), y.clone()), (8, 8))
        return both

    op, (x, y) = (
        of_tensors(f"{name}_2", copies, specialize=["tensors"]),
        torch.randn(2, 2000, device=gpu_code),
    )
    assert_like_eager(op, copies, x, y)
    assert steps(op.op, [x, y]) == ["launch"] * 2


def test_tuples_of_tensors_and_sizes(name, on):
    op = tto.torch_op(name, launchers.join)
    for sizes in ((3, 16, 5), (1, 9)):
        parts = [torch.randn(n, device=on) for n in sizes]
        assert_same(op(parts), torch.cat(parts))
    assert steps(op, [meta(3), meta(16)]) == ["launch"]


def test_descriptors_made_on_the_host(name, on):
    op = tto.torch_op(name, triton_launchers.launch_linear)
    for m in (70, 8):
        x, weight = (torch.randn(n, 96, device=on, dtype=torch.float16)[:, 8:80] for n in (m, 40))
        assert_same(op(x, weight), (x.float() @ weight.float().T).half(), atol=0.02, rtol=0.01)
    assert traces(op) == 1


def test_tables_of_addresses(name, on):
    op = tto.torch_op(name, triton_launchers.launch_grouped)
    for shapes in (((70, 9, 5), (3, 66, 20), (4, 4, 4)), ((2, 3, 4), (65, 7, 3), (9, 2, 70))):
        lefts = [torch.randn(m, k, device=on, dtype=torch.float16) for m, k, _ in shapes]
        rights = [torch.randn(n, k, device=on, dtype=torch.float16).T for _, k, n in shapes]
        expected = [(a.float() @ b.float()).half() for a, b in zip(lefts, rights, strict=True)]
        assert_same(op(lefts, rights), expected, atol=0.02, rtol=0.01)
    assert traces(op) == 1


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_descriptors_and_tables_build_with_no_gpu(arch):
    x = meta(128, 64, dtype=torch.float16)
    assert ("tto_tensor_map" in triton_launchers.linear.build(x, x, arch=arch).source) == (arch == "sm_90")
    assert len(steps(triton_launchers.grouped_matmul, [x, x], [x.new_empty(64, 8)] * 2, arch=arch)) == 3


def test_a_test_of_alignment_is_a_guard(name, on):
    def function(x):
        return affine(x, 2.0 if x.data_ptr() % 16 == 0 else 3.0)

    op, whole = of_tensors(name, function), torch.randn(4, 24, device=on)
    for start in (4, 1, 8, 2):
        assert_like_eager(op, function, whole[:, start : start + 8])


def test_launchers_written_for_triton_op(name, on):
    @torch.library.triton_op(f"{name}_theirs", mutates_args=())
    def theirs(x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        torch.library.wrap_triton(affine_kernel)[(1,)](x, out, x.numel(), 2.0, None, BLOCK=128)
        return out

    x = torch.randn(9, device=on)
    assert_same(of_tensors(name, lambda x: theirs(x + 1))(x), [2 * x + 2])


def test_a_launch_with_no_backward_raises_only_in_the_backward(name, on):
    x = torch.randn(9, device=on, requires_grad=True)
    (y,) = of_tensors(name, lambda x: affine(x) + x)(x)
    assert_same(y, 3 * x)
    with pytest.raises(RuntimeError, match=r"launches affine_kernel outside a torch\.autograd\.Function"):
        y.sum().backward()


def test_vmap_and_compile(name, on):
    op = of_tensors(name, launchers.Normalize.apply)
    x = torch.randn(2, 3, 20, device=on, requires_grad=True)
    assert_same(torch.vmap(op)(x), op(x))
    assert_like_eager(torch.compile(op, backend="aot_eager", fullgraph=True), op, x)


@triton.jit
def through_a_number(addresses):
    tl.store(tl.load(addresses).to(tl.pointer_type(tl.float32)), 1.0)


@triton.autotune(
    [triton.Config({"BLOCK": 32}), triton.Config({"BLOCK": 64}, pre_hook=launchers.clear)], key=[]
)
@triton.jit
def unlike_hooks(out, BLOCK: tl.constexpr):
    tl.store(out, 1.0)


@triton.jit
def saves_an_address(x, table):
    tl.store(table, x.to(tl.int64))


class Dirty(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: ctx.mark_dirty(x) or scale_(x, 2.0))


CAPTURED = meta(4)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: scale_(x, 2.0), "writes to 'tensors'; name that parameter in mutates_args"),
        (lambda x: (launchers.TripleInPlace.apply(x), x + 0)[:0], "name that parameter in mutates_args"),
        (lambda x: Dirty.apply(x), "name that parameter in mutates_args"),
        (lambda x: saves_an_address[(1,)](x, x.long()), "stores a tensor's address"),
        (lambda x: (launchers.total(x), launchers.total_kernel.best_config.kwargs), "best_config"),
        (lambda x: affine(x, 1.0, CAPTURED), "from outside the function"),
        (lambda x: affine(x, 1.0, torch.ones(4)), "'bias' is on cpu"),
        (lambda x: x * x.data_ptr().__mul__(2), "an address can only be moved"),
        (lambda x: through_a_number[(1,)](x.long()), "make the table of `data_ptr"),
        (lambda x: unlike_hooks[(1,)](x + 1), "give all of them that hook"),
        (lambda x: affine_kernel[(1,)](x, x + 1, 4, 1.0, None, 128, num_wraps=2), "'num_wraps' is neither"),
        (lambda x: affine_kernel[(1,)](x, x + 1, 4, 1.0, None, 100), "power of 2"),
        (lambda x: affine_kernel[(1,)](x, x + 1, 4, 1.0, None, x), "'BLOCK' is compiled in"),
    ],
)
def test_what_cannot_be_carried_over_names_its_line(name, function, message):
    with pytest.raises(tto.CompileError, match=message) as caught:
        of_tensors(name, function).op.build([meta(4)], arch="sm_90")
    assert re.search(r'File ".*(test_)?launchers\.py", line \d+\n +\S', str(caught.value))


def test_a_launch_on_the_cpu_is_refused(name):
    with pytest.raises(tto.CallError, match="only on CUDA, as affine_kernel is written in Triton"):
        tto.torch_op(name, affine)(torch.ones(3))


@triton.jit
def softmax_kernel(x, out, rows, d, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0)):
        values = tl.exp(tl.load(x + row * d + columns, columns < d, other=float("-inf")))
        tl.store(out + row * d + columns, values / tl.sum(values), columns < d)


@pytest.mark.gpu
def test_a_grid_sized_by_the_compiled_kernels_registers(name):
    def function(x):
        out, width = torch.empty_like(x), triton.next_power_of_2(x.shape[1])
        kernel = softmax_kernel.warmup(x, out, *x.shape, WIDTH=width, num_warps=8, grid=(1,))
        kernel._init_handles()
        kernel[(min(132 * 65536 // (kernel.n_regs * 256), x.shape[0]), 1, 1)](x, out, *x.shape, width)
        return out

    op = of_tensors(name, function)
    for shape in ((5000, 512), (3, 401)):
        assert_like_eager(op, lambda x: x.softmax(1), torch.randn(shape, device="cuda"))


@pytest.mark.gpu
def test_tables_and_descriptors_in_a_cuda_graph_on_a_side_stream():
    x, weight = torch.randn(2, 128, 128, device="cuda", dtype=torch.float16)

    def both():
        return triton_launchers.linear(x, weight), *triton_launchers.grouped_matmul([x] * 2, [weight.T] * 2)

    both()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = both()
    x.normal_()
    graph.replay()
    assert_same(results, [x @ weight.T] * 3, atol=0.05, rtol=0.01)


@pytest.mark.gpu
def test_a_bundle_serves_a_function_and_its_gradient_with_no_triton(name, tmp_path):
    op, x = (
        of_tensors(name, launchers.Normalize.apply),
        torch.randn(6, 100, device="cuda", requires_grad=True),
    )
    tto.save(tmp_path / "ops.tto", [op.op.build([x])])
    (y,) = op(x)
    torch.save((x, y, *torch.autograd.grad(y, x, x)), tmp_path / "expected.pt")
    code = f"""
    (op,) = tto.load({str(tmp_path / "ops.tto")!r}).values()
    x, *expected = torch.load({str(tmp_path / "expected.pt")!r})
    (y,) = op([x])
    torch.testing.assert_close([y, *torch.autograd.grad(y, x, x)], expected)
    print("triton" in sys.modules)
    """
    assert processes.run(code, tmp_path, TORCH_TVM_OPS_CACHE_DIR=tmp_path / "empty", PATH="") == "False"
