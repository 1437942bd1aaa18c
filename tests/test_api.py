"""The public face, as an editor or a type checker sees it."""

import inspect
import typing

import pytest
import torch
from support import processes

import torch_tvm_ops as tto


@pytest.mark.parametrize("function", [tto.tvm_op, tto.cuda_op, tto.cute_op, tto.triton_op])
def test_the_overloads_give_an_op_and_take_every_keyword(function):
    decorator, call = (overload.__annotations__ for overload in typing.get_overloads(function))
    assert call["return"] is typing.get_args(decorator["return"])[1] is tto.Op
    parameters = inspect.signature(function).parameters.values()
    keywords = {p.name: p.annotation for p in parameters if p.kind is p.KEYWORD_ONLY}
    for annotations in (decorator, call):
        assert typing.get_args(annotations["keywords"])[0].__annotations__ == keywords


def test_an_op_shows_only_its_documented_members():
    shown = {member for member in dir(tto.vector_add) if not member.startswith("_")}
    rules = {"register_autograd", "register_vmap", "register_autocast"}
    assert shown == {"name", "signature", "overload", "build", *rules}


def test_the_members_that_were_released_undocumented_still_work():
    op, x = tto.vector_add, torch.ones(3)
    assert op.batch_dim(op.bind([x, x])) == op.declared_batch_dim == "n"
    assert op.recipe.fingerprint and op.owner == "torch_tvm_ops"
    assert all(map(callable, (op.derive, op.build_case, op.gradient.derived)))
    with pytest.raises(AttributeError, match="'Op' object has no attribute 'buld'"):
        op.buld  # noqa: B018


def test_the_tools_are_public_but_imported_only_when_used(tmp_path):
    assert {"check", "benchmark"} <= set(tto.__all__) <= set(dir(tto))
    with pytest.raises(AttributeError, match="has no attribute 'chek'"):
        tto.chek  # noqa: B018
    code = """
    print("torch_tvm_ops.tools" in sys.modules, tto.check.__name__, tto.benchmark.__name__)
    print({"tvm", "triton", "torch._dynamo"} & set(sys.modules))
    """
    assert processes.run(code, tmp_path) == "False check benchmark\nset()"
