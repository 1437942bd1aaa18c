"""From a launch's arguments to the operator that stands for it, and its writes back into the tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensor

from torch_tvm_ops.builder import cache, locate
from torch_tvm_ops.errors import CompileError
from torch_tvm_ops.frontends.traced import refusals
from torch_tvm_ops.frontends.traced.formulas import SYMBOLIC
from torch_tvm_ops.frontends.traced.function import storage
from torch_tvm_ops.frontends.traced.others import Others
from torch_tvm_ops.frontends.traced.refusals import Refused
from torch_tvm_ops.frontends.traced.writes import Watch
from torch_tvm_ops.frontends.triton import compile_options, writes
from torch_tvm_ops.frontends.triton.host_values import Descriptor, Table
from torch_tvm_ops.frontends.triton.parameters import DTYPE_OF, same_kind
from torch_tvm_ops.spec.dtypes import name_of
from torch_tvm_ops.spec.fingerprint import digest, following_imports
from torch_tvm_ops.spec.target import CPU, Target

from .addresses import Address, AddressTensor
from .launch import LAUNCHES, OPERATOR, Candidate, Pointer, Slot, TracedLaunch


class Recording:
    """One launch, with a candidate for each configuration that its autotuner may choose."""

    def __init__(self, watch: Watch, others: Others, device: torch.device) -> None:
        self._watch, self._others, self._device = watch, others, device
        self._roots: dict[int, torch.Tensor] = {}  # by storage
        self._numbers: list[Any] = []
        self._slots: dict[object, Slot] = {}
        self._differentiable: list[torch.Tensor] = []
        self.candidates: list[Candidate] = []

    def add(self, kernel: Any, grid: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """As `JITFunction.run` takes them."""
        if kernel.pre_run_hooks:
            raise Refused(
                "a hook from add_pre_run_hook is Python, which no call runs; do its work in the function"
            )
        names = compile_options.option_names()
        if unknown := kwargs.keys() - {*kernel.arg_names, *names}:
            raise TypeError(
                f"{min(unknown)!r} is neither a parameter of {kernel.__name__} nor an option of Triton's"
            )
        bound = kernel.signature.bind(*args, **{n: x for n, x in kwargs.items() if n in kernel.arg_names})
        bound.apply_defaults()
        sizes = tuple(grid(dict(bound.arguments)) if callable(grid) else grid)
        if not 1 <= len(sizes) <= 3:
            raise TypeError(f"the grid has {len(sizes)} dimensions; it may have one to three")
        passed, constants = {}, {}
        for parameter in kernel.params:
            name, value = parameter.name, bound.arguments[parameter.name]
            if parameter.is_constexpr:
                constants[name] = _fixed(name, value)
            else:
                passed[name] = self._passed(name, value)
        options = {name: _fixed(name, value) for name, value in kwargs.items() if name in names}
        grid = tuple(self.number(n if isinstance(n, torch.SymInt) else _as_size(n)) for n in sizes)
        self.candidates.append(Candidate(kernel, grid, passed, constants, options))

    def number(self, value: Any) -> Any:
        """A Slot for a symbol. A bool is a guard, as Python's own test of it would be."""
        if not isinstance(value, SYMBOLIC):
            return value
        if isinstance(value, torch.SymBool) or not value.node.expr.free_symbols:
            return value.node.pytype(value)
        key = (value.node.expr, kind := value.node.pytype.__name__)
        if key not in self._slots:
            self._slots[key] = Slot(len(self._numbers), kind)
            self._numbers.append(value)
        return self._slots[key]

    def _passed(self, name: str, value: Any) -> Any:
        from triton._utils import canonicalize_dtype
        from triton.language import constexpr
        from triton.runtime.jit import JITCallable, TensorWrapper

        if isinstance(value, torch.Tensor):
            return self._pointer(name, value, name_of(value.dtype))
        if isinstance(value, TensorWrapper):  # from triton.reinterpret
            return self._pointer(name, value.base, DTYPE_OF[canonicalize_dtype(value.dtype)])
        if isinstance(value, Address):
            return self._pointer(name, value.tensor, None, value.offset)
        if isinstance(value, AddressTensor):
            return Table(self._passed(name, value.items), name_of(value.dtype))
        if isinstance(value, tuple | list):
            return same_kind(value, [self._passed(name, item) for item in value])
        if hasattr(value, "block_shape") and hasattr(value, "base"):
            return self._descriptor(name, value)
        if isinstance(value, constexpr):
            return constexpr(_fixed(name, value.value))
        if value is None or isinstance(value, (int, float, str, JITCallable, *SYMBOLIC)):
            return self.number(value)
        raise TypeError(f"Triton cannot pass a {type(value).__name__} as {name!r}")

    def _descriptor(self, name: str, given: Any) -> Descriptor:
        if hasattr(given, "pixel_box_lower_corner"):
            raise Refused(f"{name!r} is an im2col descriptor, which an op cannot make; use a tiled one")
        base, shape, strides = self._passed(name, (given.base, tuple(given.shape), tuple(given.strides)))
        layout = repr(given.layout) if hasattr(given, "layout") else ""
        block_shape, to_tf32 = (
            _fixed(name, tuple(given.block_shape)),
            getattr(given, "round_f32_to_tf32", None),
        )
        return Descriptor(base, shape, strides, block_shape, given.padding == "nan", to_tf32, layout)

    def _pointer(self, name: str, tensor: torch.Tensor, dtype: str | None, moved: Any = 0) -> Pointer:
        if not isinstance(tensor, FunctionalTensor) or not refusals.is_traced(tensor):
            raise Refused(refusals.CAPTURED)
        if tensor.device != self._device:
            raise Refused(
                f"{name!r} is on {tensor.device}, where the kernel cannot reach it; move it to the GPU"
            )
        if tensor.is_conj() or tensor.is_neg():
            raise Refused(
                f"{name!r} is conjugated or negated lazily; call resolve_conj() and resolve_neg() on it"
            )
        root = self._roots.setdefault(storage(tensor), self._watch.root_of(tensor))
        if tensor.requires_grad and torch.is_grad_enabled():
            self._differentiable.append(tensor)
        offset = self.number(bytes_from(root, tensor) + moved)
        return Pointer(list(self._roots).index(storage(tensor)), offset, dtype)

    def finish(self, **tuning: Any) -> None:
        """Puts the launch in the trace. `tuning` has the last fields of a `TracedLaunch`."""
        with following_imports():
            content = digest(
                [content_of(candidate) for candidate in self.candidates], tuning, self._target.arch
            )
        found = cache.obtain(digest("writes", content, locate.tool_versions()), self._analyse)
        candidates = tuple(self.candidates[position] for position in found.facts["compiled"])
        LAUNCHES[content] = launch = TracedLaunch(candidates, tuple(found.facts["written"]), **tuning)
        line, roots = refusals.users_line(), list(self._roots.values())
        with self._watch.launching([roots[position] for position in launch.written], line):
            results = OPERATOR(roots, self._numbers, content, line)
            for position, result in zip(launch.written, results, strict=True):
                roots[position].copy_(result)
        if self._differentiable:
            why = f"it launches {candidates[0].kernel.__name__} outside a torch.autograd.Function"
            self._others.lose_gradient(why, [roots[p] for p in launch.written], self._differentiable)

    @property
    def _target(self) -> Target:
        return Target.of(self._device) if self._device.type == "cuda" else CPU

    def _analyse(self, _: object) -> dict[str, Any]:
        """The roots that any candidate writes. As under Triton's autotuner, one may fail to compile."""
        compiled, written, failures = [], set(), []
        for position, candidate in enumerate(self.candidates):
            try:
                written |= _written_roots(candidate, self._target)
                compiled.append(position)
            except CompileError as error:
                failures.append(error)
        if not compiled:
            raise Refused(str(failures[0]))
        return {"compiled": compiled, "written": sorted(written)}


def drop_copies(module: torch.fx.GraphModule) -> None:
    """The copy that puts a launch's result in its root only renames it, as the two are laid out alike."""
    for launch in module.graph.find_nodes(op="call_function", target=OPERATOR):
        roots: Any = launch.args[0]
        written = LAUNCHES[str(launch.args[2])].written
        for result in launch.users:
            ours = (torch.ops.aten.copy.default, (roots[written[result.args[1]]], result))
            for copy in [node for node in result.users if (node.target, node.args) == ours]:
                copy.replace_all_uses_with(result)
                module.graph.erase_node(copy)


def bytes_from(root: torch.Tensor, view: torch.Tensor) -> Any:
    with torch._C.DisableTorchFunction():  # It is the user's own offsets that are refused.
        return view.storage_offset() * view.element_size() - root.storage_offset() * root.element_size()


def content_of(candidate: Candidate) -> str:
    given = (candidate.grid, candidate.passed, candidate.constants)
    return digest(compile_options.cache_key(candidate.kernel, candidate.options), repr(given), given)


def _written_roots(candidate: Candidate, target: Target) -> set[int]:
    parameters, items = candidate.stand_in_parameters()
    roots: set[int] = set()
    for position in writes.written(candidate.kernel, parameters, candidate.options, target):
        _, leaf = parameters.leaves[position]
        parts = (
            leaf.entries if isinstance(leaf, Table) else [leaf.base if isinstance(leaf, Descriptor) else leaf]
        )
        roots |= {items[id(part)].root for part in parts if part.kind == "tensor"}
    return roots


def _as_size(value: Any) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"the grid has a {type(value).__name__}, and not an integer")
    return int(value)


def _fixed(name: str, value: Any) -> Any:
    """A value that is compiled in. For a symbol, the trace then holds only where it is the same."""
    if isinstance(value, tuple | list):
        items = [_fixed(name, item) for item in value]
        return items if isinstance(value, list) else same_kind(value, items)
    if isinstance(value, torch.Tensor | Address):
        raise Refused(
            f"{name!r} is compiled in, and so cannot be a tensor or an address; drop its tl.constexpr"
        )
    return value.node.pytype(value) if isinstance(value, SYMBOLIC) else value
