"""Which of a graph's landmarks are worth saving for its backward."""

from support.small_graphs import D, N, called, each, given, graph_of, softmax

from torch_tvm_ops.compiler.ir import index, scalar, shaping
from torch_tvm_ops.compiler.ir.landmarks import Landmarks
from torch_tvm_ops.compiler.ir.tensor import reduce, scan
from torch_tvm_ops.compiler.passes.saving import costly, unreshaped


def test_only_what_takes_a_kernel_of_its_own_is_costly():
    landmarks, w = Landmarks(), given("w", D, D)
    steps = [
        lambda x: each("sin", x),
        called,
        softmax,
        lambda x: scan("add", x.shape, 1, x.__getitem__),
        lambda x: reduce(
            "add", x.shape, [D], lambda at, k: scalar.apply("mul", x[[at[0], *k]], w[[*k, at[1]]])
        ),
        lambda x: each("tanh", x),
    ]
    x = given("x")
    for step in steps:
        x = landmarks.end_step(step(x))
    assert list(costly(graph_of(x), landmarks.tensors)) == ["1.result0", "3.result0", "4.result0"]


def test_a_reshape_is_saved_as_its_source_and_a_transpose_is_not():
    source = called(given("x"))
    assert unreshaped(shaping.reshape(source, [index.mul(N, D)])) is source
    assert unreshaped(turned := shaping.transpose(source)) is turned
