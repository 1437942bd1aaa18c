"""One call of a traced op, and whether a trace's signature holds for it."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from torch_tvm_ops.errors import CallError
from torch_tvm_ops.frontends.traced.others import Others
from torch_tvm_ops.pytorch import internals
from torch_tvm_ops.pytorch.schema import pack
from torch_tvm_ops.spec import expr
from torch_tvm_ops.spec.arrangement import Leaves, group
from torch_tvm_ops.spec.binding import Binding, address_of, bind
from torch_tvm_ops.spec.dtypes import DTYPES, name_of
from torch_tvm_ops.spec.schema import Schema
from torch_tvm_ops.spec.signature import Signature

if TYPE_CHECKING:
    from torch_tvm_ops.frontends.traced.capture import Request


class TracedCall:
    """With a `device_type`, the arguments are only examples, and are taken to be on such a device."""

    def __init__(
        self, name: str, schema: Schema, args: Sequence[Any], device_type: str | None = None
    ) -> None:
        self.name, self.schema, self.args = name, schema, args
        self.leaves = Leaves(schema, args)
        tensors = self.leaves.tensors
        for leaf, value in self.leaves.given.items():
            dtype = value.dtype if leaf in tensors else value
            if leaf in tensors and (value.layout != torch.strided or value.is_nested):
                raise self.error(f"argument {leaf!r} is sparse or nested; expected a dense tensor")
            if isinstance(dtype, torch.dtype) and name_of(dtype) not in DTYPES:
                raise self.error(f"argument {leaf!r} has dtype {name_of(dtype)}, which DLPack cannot carry")
        # As in torch, a tensor on the CPU may come with those on a GPU.
        elsewhere = {x.device: leaf for leaf, x in tensors.items() if x.device.type != "cpu"}
        if len(elsewhere) > 1 and device_type is None:
            (one, first), (other, second), *_ = elsewhere.items()
            raise self.error(f"argument {second!r} is on {other}, but argument {first!r} is on {one}")
        self.device = next(iter(elsewhere), torch.device("cpu"))
        self.device_type = device_type or ("cpu" if self.device.type == "meta" else self.device.type)
        may_mix = bool(elsewhere) and self.device_type != "cpu"
        self.on_cpu = {leaf for leaf, x in tensors.items() if may_mix and x.device.type == "cpu"}
        self.traced_on = self.device if self.device.type == self.device_type else _stand_in(self.device_type)
        with internals.outside_tracing():
            self._plain = [without_symbols(value) for value in self.leaves.values]

    def error(self, problem: str) -> CallError:
        return CallError(f"{self.name}{self.schema}\n{problem}")

    def match(self, signature: Signature) -> Binding | None:
        """It goes by the values of any symbols, and so adds no guard to a graph that is being compiled."""
        arrangement = signature.arrangement
        assert arrangement
        if (arrangement.structure, arrangement.device_type) != (self.leaves.structure, self.device_type):
            return None
        if [p.name for p in signature.parameters] != list(self.leaves.given):
            return None
        given = dict(zip(self.leaves.given, self._plain, strict=True))
        for name, declared in signature.inputs.items():
            if declared.on_cpu != (name in self.on_cpu) or not (
                declared.strided or _is_contiguous_and_aligned(given[name])
            ):
                return None
        try:
            binding = bind(self.name, signature, self._plain, any_device=True)
        except CallError:
            return None
        arguments = dict(zip(given, self.leaves.values, strict=True))
        return replace(binding, arguments=arguments, device=self.device, whole=self._hollow())

    def _hollow(self) -> list[Any]:
        def hollow(name: str, given: Any, plain: Any) -> Any:
            if name in self.on_cpu:
                with internals.outside_tracing():
                    return torch.empty_strided(plain.shape, plain.stride(), dtype=plain.dtype, device="cpu")
            return given if isinstance(given, torch.dtype) else plain

        return self.leaves.rebuilder()(
            [*map(hollow, self.leaves.given, self.leaves.given.values(), self._plain)]
        )

    def densified(self, signature: Signature) -> list[Any]:
        """The arguments, with a copy of each that the signature takes only if it is contiguous and
        aligned."""
        leaves = dict(self.leaves.given)
        for name, plain in zip(leaves, self._plain, strict=True):
            declared = signature.inputs.get(name)
            if declared and not declared.strided and name not in signature.mutates:
                if isinstance(plain, torch.Tensor) and not _is_contiguous_and_aligned(plain):
                    leaves[name] = leaves[name].clone(memory_format=torch.contiguous_format)
        return self.leaves.rebuilder()(list(leaves.values()))

    def match_own(self, signature: Signature) -> Binding:
        """For the signature that was traced from this call."""
        if (binding := self.match(signature)) is None:
            bind(self.name, signature, self._plain, any_device=True)  # It says which guard.
            raise self.error("the arguments do not fit their own trace")
        return binding

    def missing(self, signatures: Iterable[Signature]) -> str:
        """Why a loaded op cannot take it."""
        known = (
            " and ".join(
                [f"{s} on {s.arrangement and s.arrangement.device_type}", *map(expr.text, s.requires)]
            )
            for s in signatures
        )
        return (
            f"its bundle has no trace for these arguments. It has: {'; '.join(known)[:2000]}. "
            "Save it again with a build for a call like this one"
        )

    def symbolic_binding(self, signature: Signature) -> Binding:
        """For a call that matches. The trace's guards become those of a graph that is being compiled, but for
        any on a size from data: that op will find the right trace when it runs."""
        binding = bind(self.name, replace(signature, requires=()), self.leaves.values, any_device=True)
        for name, declared in signature.inputs.items():
            if not declared.strided:
                binding.arguments[name].is_contiguous()
        for condition in signature.requires:
            truth = expr.truth(binding.evaluate(condition))
            if isinstance(truth, torch.SymBool) and truth.node.hint is not None:
                bool(truth)
        return binding

    def empty_results(self, signature: Signature, new_size: Callable[[], Any]) -> Any:
        """What the op would return, with no values. `new_size` stands for each size that depends on data."""
        binding, arrangement = self.symbolic_binding(signature), signature.arrangement
        assert arrangement
        outputs = []
        for declared, layout in zip(signature.returns, arrangement.layouts, strict=True):
            options: dict[str, Any] = {
                "dtype": DTYPES[declared.dtype].torch,
                "device": layout.device or self.device,
            }
            buffer = torch.empty([new_size() if n is None else n for n in binding.shape(declared)], **options)
            shape = [*map(binding.evaluate, layout.shape), *map(buffer.size, layout.axes)]
            strides = [*map(binding.evaluate, layout.strides), *map(buffer.stride, layout.axes)]
            outputs.append(torch.empty_strided(shape, strides, **options) if shape else buffer)
        return pack(group(outputs, arrangement.groups))

    def request(self, specialize: Collection[str], others: Others) -> "Request":
        from torch_tvm_ops.frontends.traced.capture import Request
        from torch_tvm_ops.frontends.traced.stand_ins import Example

        examples: dict[str, Any] = {}
        for (name, given), plain in zip(self.leaves.given.items(), self._plain, strict=True):
            if isinstance(plain, torch.Tensor):
                device = torch.device("cpu") if name in self.on_cpu else self.traced_on
                examples[name] = Example(
                    plain.dtype,
                    tuple(plain.shape),
                    plain.stride(),
                    device,
                    _is_contiguous_and_aligned(plain),
                    address_of(plain) % 16,
                )
            else:
                examples[name] = given if isinstance(given, torch.dtype) else plain

        def leaves_of(parameters: Collection[str]) -> set[str]:
            return {
                leaf
                for leaf, parameter in self.leaves.parameters.items()
                if {leaf, parameter} & {*parameters}
            }

        mutable, specialized = leaves_of(self.schema.mutates), leaves_of(specialize)
        return Request(self.name, self.leaves, examples, mutable, specialized, self.traced_on, others)


def _stand_in(device_type: str) -> torch.device:
    """With no GPU, torch can neither index nor differentiate even a fake tensor of one."""
    return torch.device("cpu" if device_type == "cpu" else "cuda:0" if torch.cuda.is_available() else "meta")


def _is_contiguous_and_aligned(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and tensor.storage_offset() * tensor.element_size() % 16 == 0


def without_symbols(value: Any) -> Any:
    """A tensor becomes a meta one, whose offset is as aligned as its address."""
    if not isinstance(value, torch.Tensor):
        return _hint(value)
    shape, strides = ([*map(_hint, sizes)] for sizes in (value.shape, value.stride()))
    offset = math.ceil(_hint(address_of(value)) % 16 / value.element_size())
    return torch.empty(0, dtype=value.dtype, device="meta").as_strided(shape, strides, offset)


def _hint(value: Any) -> Any:
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        from torch_tvm_ops.frontends.traced.formulas import hint

        return hint(value)
    return value
