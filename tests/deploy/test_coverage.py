"""What a package builds for a call's range of sizes. A bundle of it is tried at those sizes."""

from dataclasses import replace

import pytest
import torch
from support import languages
from torch import Tensor

import torch_tvm_ops as tto
from torch_tvm_ops.deploy import bundle
from torch_tvm_ops.deploy.contents import Contents
from torch_tvm_ops.deploy.coverage import MAX_SIZE, Coverage, Site
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.symbolic_call import Number, Shaped
from torch_tvm_ops.spec.target import Target

pytestmark = pytest.mark.usefixtures("quick_linker")


def tensor(*shape):
    return Shaped.contiguous("float32", [*map(expr.parse, shape)])


def covered(op, arguments, sizes, arch="cpu", **more):
    """For `n` in `sizes`, with the last of them, or 64, as the example."""
    contents = Contents(with_gradients=False)
    site = Site(op._definition, arguments, {"n": sizes}, **more)
    Coverage(contents, Target(arch), 132).add(site, {"n": min(sizes[-1], 64)})
    return contents


def reloaded(contents, name, folder):
    bundle.write(folder / "ops.tto", contents, for_cpp=False)
    return tto.load(folder / "ops.tto")[name]


def branching(x: Tensor) -> Tensor:
    return x.sort().values if x.size(0) > 1000 or x.size(0) % 3 == 1 else x.cumprod(0)


def test_a_traced_op_is_traced_for_each_branch(name, tmp_path):
    contents = covered(tto.torch_op(name, branching), [tensor("n")], range(MAX_SIZE))
    op = reloaded(contents, name, tmp_path)
    for n in (0, 1, 2, 3, 4, 1000, 1001, 1002):
        torch.testing.assert_close(op(x := torch.rand(n)), branching(x))


def test_a_traced_op_whose_results_change_within_the_range_is_refused(name):
    @tto.torch_op(name)
    def op(x: Tensor) -> Tensor:
        return x.sort().values if x.size(0) > 4 else x.sort().values[:1]

    with pytest.raises(
        tto.BundleError, match=rf"{name}: for \(x = float32\[2\]\) it gives float32\[1\], but"
    ):
        covered(op, [tensor("n")], range(2, 100), results=[tensor("n")])


def test_only_the_smallest_sizes_may_go_unserved(name):
    @tto.torch_op(name)
    def op(x: Tensor) -> Tensor:
        return x.kthvalue(2).values

    assert len(covered(op, [tensor("n")], range(1, 9), least={"n": 2}).members(name)) == 1
    with pytest.raises(tto.BundleError, match=rf"{name}: it cannot be built for \(x = float32\[1\]\)"):
        covered(op, [tensor("n")], range(1, 9))


@pytest.mark.filterwarnings("error:.*has been built")
def test_a_trace_for_each_size_brings_no_warning(name):
    @tto.torch_op(name)
    def op(x: Tensor) -> Tensor:
        for _ in range(x.size(0)):
            x = x.sort().values
        return x

    assert len(covered(op, [tensor("n")], range(2, 6)).members(name)) == 4


def test_sizes_that_the_model_rules_out_may_go_unserved(name, tmp_path):
    @tto.torch_op(name)
    def op(x: Tensor, at: int) -> Tensor:
        return x.narrow(0, at, 2).sort().values

    site = Site(op._definition, [tensor("n"), Number("int", "at")], {"n": range(2, 99), "at": range(99)})
    with pytest.raises(tto.BundleError, match=r"(?s)it cannot be built for .*torch\._check"):
        Coverage(Contents(with_gradients=False), Target("cpu"), 1).add(site)
    site, contents = replace(site, checks=[expr.parse("at + 2 <= n")]), Contents(with_gradients=False)
    Coverage(contents, Target("cpu"), 1).add(site, {"n": 8, "at": 98})
    op = reloaded(contents, name, tmp_path)
    for n, at in ((2, 0), (3, 1), (98, 0), (98, 96)):
        assert op(torch.arange(n * 1.0), at).tolist() == [at, at + 1]


def test_a_specialised_size_of_an_op_that_another_calls(name, tmp_path):
    inner = tto.tvm_op(f"{name}_inner", languages.square, specialize="n")
    text = '@R.function\ndef f(x: R.Tensor(("n",), "float32")):\n    return R.call_dps_packed("g", (x,), R.Tensor((n,), "float32"))'
    outer = tto.tvm_op(name, text, externs={"g": inner})
    with pytest.raises(tto.BundleError, match=f"{name}_inner: it takes a build for each value of n"):
        covered(outer, [tensor("n")], range(1, 1000))
    op = reloaded(covered(outer, [tensor("8 * n")], range(1, 4)), name, tmp_path)
    for n in (8, 16, 24):
        assert op(torch.full((n,), 3.0)).tolist() == [9] * n


def test_a_loaded_op_must_have_the_variants(name, tmp_path):
    op = tto.tvm_op(name, languages.square, specialize="n")
    reloaded(covered(op, [tensor("n")], range(2, 3)), name, tmp_path)
    with pytest.raises(tto.BundleError, match=rf"(?s){name}: .*float32\[1\].*no variant for cpu, n=1"):
        covered(op, [tensor("n")], range(1, 3))


def test_a_kernel_is_built_for_each_constant_that_follows_a_shape(name):
    """Its signature ends the range, at 1,024."""
    contents = covered(languages.Cuda.columns(name), [tensor("4", "200 + n"), None], range(2000), "sm_90")
    ((_, variants),) = contents.members(name)
    pins = {guard for v in variants for guard in v.facts.guards if "next_pow2" in guard}
    assert pins == {f"next_pow2(d) == {width}" for width in (256, 512, 1024)}


def test_the_example_gets_a_fast_variant_before_a_general_one(name):
    arguments = [tensor("n", "64"), tensor("n", "64"), Number("float", 0)]
    ((_, variants),) = covered(languages.Relax.axpy(name), arguments, range(MAX_SIZE), "sm_90").members(name)
    assert [(v.facts.general, bool(v.facts.guards)) for v in variants] == [(False, True), (True, False)]


def test_a_traced_launch_is_covered_for_any_size(name):
    pytest.importorskip("triton")
    from support import launchers

    arguments = [tensor("n", "64"), Number("float", 0), None]
    members = covered(tto.torch_op(name, launchers.affine), arguments, range(1, 4096), "sm_90").members(name)
    assert [str(signature.inputs["x"]) for signature, _ in members] == [
        "float32[x_0, x_1]",
        "float32[1, x_1]",
    ]
