"""Which of its arguments a kernel may write, from Triton's IR.

Each value gets the set of arguments that it may point into, or was loaded from. Those flow along the IR's
edges until nothing changes, and a store's address then says what it writes. It errs toward "written".
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_tvm_ops.errors import CompileError
from torch_tvm_ops.frontends.launch import Passed
from torch_tvm_ops.spec.target import Target

from . import ttir
from .host_values import Descriptor, Table
from .parameters import Parameters

# Of each of these, the first operand is the address.
_STORES = re.compile(
    r"tt\.(store|atomic_\w+|descriptor_(store|reduce|scatter))|.*tma_(copy_local|reduce|scatter).*"
)
_LOADS = re.compile(r"tt\.(load|descriptor_(load|gather))")
_OFFSETS = re.compile(r"tt\.(addptr|advance|make_tensor_(ptr|descriptor))")
# Any other operation that gives nothing is there for its effect, and may write whatever it is given.
_HARMLESS = re.compile(
    r"(scf|cf)\..*|llvm\.intr\.assume|tt\.(print|assert|return|call)|.*(global_to_local|gather|prefetch|warp_).*"
)
_ASSEMBLY_THAT_WRITES = re.compile(r"\b(st|atom|red|cp|multimem|sust|tensormap)\s*\.")
_UNKNOWN = -1  # in place of a leaf, for an address that was made of a plain number


class Origin(NamedTuple):
    leaf: int  # among the parameters' leaves
    is_loaded: bool  # The value is data from that memory, and not an address in it.


@dataclass
class _Operation:
    name: str
    operands: list[int]
    results: list[int]
    regions: list[int]
    parent: int  # the region that it is in
    symbol: str  # that it defines or calls
    has_effects: bool


def written(kernel: Any, parameters: Parameters, options: Mapping[str, Any], target: Target) -> set[int]:
    """Positions among `parameters.leaves`. For a table, it is the tensors in it that are written."""
    module = ttir.module_of(kernel, parameters, options, target)
    flow, leaves = _Flow(module), [leaf for _, leaf in parameters.leaves]
    arguments = iter(flow.arguments_of(module.get_entry_func_name()))
    for position, leaf in enumerate(leaves):
        value, *_ = [
            next(arguments) for _ in range(1 + 2 * len(leaf.shape) if isinstance(leaf, Descriptor) else 1)
        ]
        if not isinstance(leaf, Passed) or leaf.kind == "tensor":
            flow.origins[value].add(Origin(position, False))
    flow.settle()

    def memory_of(*values: int) -> set[int]:
        origins = {origin for value in values for origin in flow.origins[value]}
        return {o.leaf for o in origins if not o.is_loaded or isinstance(leaves[o.leaf], Table)}

    for operation in flow.operations:
        if operation.name == "tt.int_to_ptr" and not memory_of(*operation.operands):
            flow.origins[operation.results[0]].add(Origin(_UNKNOWN, False))
    flow.settle()
    found = set()
    for operation in flow.operations:
        if not _STORES.fullmatch(operation.name):
            found |= memory_of(*operation.operands) - {_UNKNOWN} if operation.has_effects else set()
            continue
        found |= (targets := memory_of(operation.operands[0]))
        if not targets or _UNKNOWN in targets:
            raise CompileError(
                f"{kernel.__name__} stores through an address that is no tensor's, so an op cannot tell "
                "what it changes; pass the tensor, or make the table of `data_ptr()`s inside the function"
            )
        if any(o.leaf != _UNKNOWN and not o.is_loaded for o in flow.origins[operation.operands[1]]):
            raise CompileError(
                f"{kernel.__name__} stores a tensor's address, and an op cannot tell which later kernel "
                "will use it; make the table in the function, as torch.tensor of `data_ptr()`s"
            )
    return found


class _Flow:
    def __init__(self, module: Any) -> None:
        self.operations: list[_Operation] = []
        self.origins: defaultdict[int, set[Origin]] = defaultdict(set)
        self._blocks: defaultdict[int, dict[int, list[int]]] = defaultdict(
            dict
        )  # each region's, with arguments
        self._edges: list[tuple[int, int, bool]] = []  # from a value to another, and whether by a load
        module.walk(self._read)
        self._functions = {op.symbol: op for op in self.operations if op.name == "tt.func"}
        self._owners = {region: op for op in self.operations for region in op.regions}
        for operation in self.operations:
            self._connect(operation)

    def _read(self, op: Any) -> None:
        if (block := op.get_block()) is None:
            return
        name, region = op.get_name(), block.get_parent().id()
        arguments = [block.get_argument(i).id() for i in range(block.get_num_arguments())]
        self._blocks[region].setdefault(block.id(), arguments)
        results = [op.get_result(i).id() for i in range(op.get_num_results())]
        if name == "tt.elementwise_inline_asm":
            has_effects = bool(_ASSEMBLY_THAT_WRITES.search(op.get_str_attr("asm_string")))
        elif name == "tt.extern_elementwise":
            has_effects = not op.get_bool_attr("pure")
        else:
            has_effects = not results and not _HARMLESS.fullmatch(name)
        self.operations.append(
            _Operation(
                name, [op.get_operand(i).id() for i in range(op.get_num_operands())], results,
                [op.get_region(i).id() for i in range(op.get_num_regions())], region,
                op.get_flat_symbol_ref_attr("callee") or op.get_str_attr("sym_name") or "", has_effects,
            )
        )  # fmt: skip

    def arguments_of(self, function: str) -> list[int]:
        return self._entry(self._functions[function].regions[0])

    def _entry(self, region: int) -> list[int]:
        return next(iter(self._blocks[region].values()), [])

    def _in_step(self, sources: Sequence[int], *targets: Sequence[int]) -> None:
        """Each to its counterpart. They are counted from the end, as a loop's bounds and counter come
        first."""
        for group in targets:
            self._edges += [(a, b, False) for a, b in zip(reversed(sources), reversed(group), strict=False)]

    def _to_all(self, sources: Iterable[int], targets: Sequence[int], is_load: bool = False) -> None:
        self._edges += [(source, target, is_load) for source in sources for target in targets]

    def _connect(self, op: _Operation) -> None:
        owner = self._owners.get(op.parent, op)
        if op.name in ("scf.for", "scf.while"):
            self._in_step(op.operands, self._entry(op.regions[0]), op.results if op.name == "scf.for" else ())
        elif op.name == "scf.yield":
            self._in_step(
                op.operands, self._entry(owner.regions[0]), () if owner.name == "scf.while" else owner.results
            )
        elif op.name == "scf.condition":
            self._in_step(op.operands, self._entry(owner.regions[1]), owner.results)
        elif op.name == "tt.call":
            self._in_step(op.operands, self.arguments_of(op.symbol))
        elif op.name == "tt.return":
            self._in_step(
                op.operands, *(call.results for call in self.operations if call.symbol == owner.symbol)
            )
        elif op.name.startswith("cf."):
            self._to_all(
                op.operands, [a for block in list(self._blocks[op.parent].values())[1:] for a in block]
            )
        elif _LOADS.fullmatch(op.name) or _STORES.fullmatch(op.name) or _OFFSETS.fullmatch(op.name):
            self._to_all(op.operands[:1], op.results, is_load=not _OFFSETS.fullmatch(op.name))
        elif op.name == "ttg.warp_specialize" or op.name.startswith("ttg.warp_specialize."):
            holders = [op, *(inner for inner in self.operations if inner.parent in op.regions)]
            partitions = [h for h in holders if h.name == "ttg.warp_specialize.partitions"]
            self._in_step(op.operands, *(self._entry(region) for h in partitions for region in h.regions))
        elif op.name not in ("scf.if", "arith.cmpi"):
            self._to_all(
                op.operands, [*op.results, *(a for region in op.regions for a in self._entry(region))]
            )
            if op.name.endswith(("yield", ".return")):
                self._to_all(op.operands, owner.results)

    def settle(self) -> None:
        onward = defaultdict(list)
        for source, target, is_load in self._edges:
            onward[source].append((target, is_load))
        pending = list(self.origins)
        while pending:
            source = pending.pop()
            for target, is_load in onward[source]:
                new = {Origin(o.leaf, o.is_loaded or is_load) for o in self.origins[source]}
                if not new <= self.origins[target]:
                    self.origins[target] |= new
                    pending.append(target)
