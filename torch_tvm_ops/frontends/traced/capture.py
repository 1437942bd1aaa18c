"""Runs a function on stand-ins for one call's arguments, and records the ATen operators that it comes to.

The graph is functional. Its only writes are at the end, where each mutated argument gets its new value.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from unittest import mock

import torch
import torch._inductor.config
from torch._functorch._aot_autograd.functional_utils import has_data_mutation
from torch._higher_order_ops.effects import _EffectType
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from torch_tvm_ops.spec.arrangement import Leaves

from . import refusals
from .apart import apart
from .formulas import SYMBOLIC, NoFormula
from .header import Header, is_input
from .launches.addresses import Addresses
from .launches.interception import intercepting
from .launches.recording import bytes_from, drop_copies
from .numbers import NeedsOurLen, Numbers, disguised, length
from .others import Others
from .stand_ins import Example, StandIns
from .steps import Steps
from .writes import Watch

T = TypeVar("T")
Table = dict[Any, Callable[..., Any]]
OfLeaves = Callable[[Sequence[Any]], Sequence[torch.Tensor]]  # from a call's leaves to its outputs


@dataclass(frozen=True)
class Request:
    """One call to trace."""

    name: str
    leaves: Leaves
    examples: dict[str, Any]  # an Example or a number for each leaf
    mutable: Collection[str]  # leaves
    specialized: Collection[str]
    device: torch.device
    others: Others


@dataclass(frozen=True)
class Captured:
    module: torch.fx.GraphModule  # It takes the leaves that are tensors or symbols.
    stand_ins: StandIns
    pinned_by: str  # the line that would not take symbols, if numbers had to do instead
    reseeds: list[str]  # the lines that set the generator's state

    @property
    def inputs(self) -> list[str]:
        return [name for name, value in self.stand_ins.values.items() if is_input(value)]

    def read(self, request: Request) -> tuple[Header, Steps]:
        examples = self.stand_ins.examples.items()
        dense = (name for name, x in examples if isinstance(x, Example) and x.is_dense)
        header = Header(self.stand_ins.values, dense, request.device)
        steps = Steps(
            self.module,
            self.inputs,
            header.formulas,
            request.device,
            request.others,
            request.leaves.parameters,
        )
        if self.reseeds and steps.is_random:
            raise refusals.Refused(f"{refusals.RESEEDS}\n  {self.reseeds[0]}")
        header.require_guards(self.stand_ins.shape_env)
        header.require_addresses(self.stand_ins.addresses)
        return header, steps


def capture(request: Request, function: OfLeaves, read: Callable[[Captured], T], decompositions: Table) -> T:
    """What `read` makes of the graph. Where a symbol will not do, for torch or for `read`, the function is
    traced again with the scalars' values, and then with the sizes' too."""
    numbers = {name for name, value in request.examples.items() if not isinstance(value, Example)}
    choices = [{*request.specialized, *more} for more in ((), numbers, request.examples)]
    attempts = [pinned for position, pinned in enumerate(choices) if pinned not in choices[:position]]

    def attempt(pinned: Collection[str], pinned_by: str) -> Captured:
        stand_ins = StandIns(request.examples, pinned)
        try:
            with refusals.watching_the_generator() as reseeds:
                return Captured(
                    _record(request, function, stand_ins, decompositions), stand_ins, pinned_by, reseeds
                )
        except NeedsOurLen as need:
            names = need.names
        names["len"] = length
        try:
            return attempt(pinned, pinned_by)
        finally:
            del names["len"]

    @_settings()
    def attempt_each() -> T:
        pinned_by = ""
        for pinned in attempts:
            try:
                return read(attempt(pinned, pinned_by))
            except Exception as error:
                if isinstance(error, refusals.Refused) or pinned is attempts[-1]:
                    raise refusals.explained(request.name, error) from error
                cause = f"the formula {error}" if isinstance(error, NoFormula) else refusals.line_of(error)
                pinned_by = pinned_by or cause
        raise AssertionError

    return apart(attempt_each)


@contextlib.contextmanager
def _settings() -> Iterator[None]:
    def sqrt(value: Any, plain: Any = math.sqrt) -> Any:  # Python's own would pin an optimizer's step.
        return torch.sym_sqrt(value) if isinstance(value, SYMBOLIC) else plain(value)

    with (
        mock.patch("math.sqrt", sqrt),
        torch.autograd.set_detect_anomaly(False),
        torch._inductor.config.patch(enable_auto_functionalized_v2=False),
        torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False),
    ):
        yield


class _Opening(TorchFunctionMode):
    """Traces through the function of another traced op."""

    def __init__(self, others: Others) -> None:
        super().__init__()
        self._others = others

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_op = isinstance(func, torch._ops.OpOverloadPacket | torch._ops.OpOverload)
        if not is_op or (function := self._others.function(func)) is None:
            return func(*args, **kwargs or {})
        with self:
            return function(*args, **kwargs or {})


def _record(
    request: Request, function: OfLeaves, stand_ins: StandIns, decompositions: Table
) -> torch.fx.GraphModule:
    inputs = {name: x for name, x in stand_ins.values.items() if is_input(x)}

    mode = FunctionalTensorMode()

    def functional(*values: Any) -> tuple[Sequence[Any], dict[str, Any]]:
        mode._tokens[_EffectType.ORDERED] = torch.empty(0)  # Else it would become an input of the graph.
        leaves = stand_ins.values | dict(zip(inputs, map(disguised, values), strict=True))
        tensors = {name: x for name, x in leaves.items() if isinstance(x, FunctionalTensor)}
        watch = Watch(tensors, request.mutable, request.leaves.parameters)

        def misalignment(tensor: torch.Tensor) -> Any:
            root = watch.root_of(tensor)
            start = sum(stand_ins.misalignment(name) for name, x in tensors.items() if x is root)
            return start + bytes_from(root, tensor)

        with (
            watch,
            refusals.WatchMethods(tensors.values()),
            Addresses(misalignment),
            intercepting(watch, request.others, request.device),
            Numbers(),
            _Opening(request.others),
            torch.no_grad(),
        ):
            outputs = function(list(leaves.values()))
        if not all(map(refusals.is_traced, outputs)):
            raise refusals.Refused(refusals.CAPTURED)
        return outputs, watch.mutations({name: x for name, x in tensors.items() if has_data_mutation(x)})

    def traced(*values: Any) -> list[Any]:
        outputs, changed = dispatch_functionalize(functional, mode)(*values)
        given = dict(zip(inputs, values, strict=True))
        for name, value in changed.items():
            given[name].copy_(value)
        return list(outputs)

    with stand_ins.mode:
        module: torch.fx.GraphModule = make_fx(traced, decompositions, "symbolic")(*inputs.values())
    drop_copies(module)
    return module
