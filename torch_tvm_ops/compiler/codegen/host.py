"""The host code of a graph: allocations, launches and calls to torch, in order.

A temporary is allocated just before the step that writes it, and released after its last use. So is an
argument released, which frees what was saved for a backward while the rest of that still runs.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from torch_tvm_ops.builder import explanation
from torch_tvm_ops.builder.explanation import Action, Detail
from torch_tvm_ops.builder.program import Launch, Program, c_any, c_double, c_string
from torch_tvm_ops.compiler.ir import index
from torch_tvm_ops.compiler.ir.node import INDEX, Node
from torch_tvm_ops.compiler.ir.tensor import (
    OWN_DEVICE,
    Call,
    Constant,
    Effect,
    Graph,
    Input,
    Result,
    Tensor,
    View,
)
from torch_tvm_ops.compiler.passes.inlining import Stored
from torch_tvm_ops.spec import dtypes, expr, reals
from torch_tvm_ops.spec.dtypes import DTYPES

from .account import Account
from .context import shown
from .kernel import Kernel, OwnLaunch, Sharing
from .values import Parameter


class Host:
    def __init__(
        self, program: Program, graph: Graph, stored: Stored, images: dict[str, str], names: dict[Kernel, str]
    ) -> None:
        self._program, self._stored, self._images, self._names = program, stored, images, names
        self._emit = program.body.append
        self._operands: dict[Tensor, str] = {tensor: name for name, tensor in graph.inputs.items()}
        self._operands |= {tensor.first_owner: name for tensor, name in stored.operands.items()}
        self._slots: dict[Tensor, int] = {t: program.slot(name) for t, name in self._operands.items()}
        self._ready: set[int] = set()
        self._in_memory = set(stored.order)
        self._conditions = list(graph.conditions)
        self._known = set(program.case.signature.symbols)
        self._account = Account(stored, lambda t: self._operands.get(t.first_owner) or f"t{self._slot(t)}")

    def run(self, work: Sequence[Kernel | Call]) -> None:
        uses = [[tensor.first_owner for tensor in self._tensors_of(item)] for item in work]
        last = {tensor: position for position, tensors in enumerate(uses) for tensor in tensors}
        mutated = self._program.case.signature.mutates
        self._check_conditions()
        for position, item in enumerate(work):
            if isinstance(item, Kernel):
                self._launch(item)
            else:
                self._call(item)
            for tensor in dict.fromkeys(uses[position]):
                is_spent_argument = (
                    isinstance(tensor, Input) and tensor.name not in mutated and item is not work[-1]
                )
                if last[tensor] == position and (tensor not in self._operands or is_spent_argument):
                    self._emit(f"tto_services.release({self._slot(tensor)});")
        for tensor in self._stored.operands:  # An empty output has no kernel.
            self._pointer(tensor)
        self._program.temporaries += [self._account.temporary(t) for t in last if t not in self._operands]

    def _tensors_of(self, item: Kernel | Call) -> list[Tensor]:
        if isinstance(item, Kernel):
            return list(item.pointers)
        given = [self._view(operand).base for operand in item.operands()]
        return [*given, *(result for result in item.results if result and self._is_kept(result))]

    def _is_kept(self, result: Result | None) -> bool:
        return result is not None and self._is_wanted(result) and not result.is_number

    def _is_wanted(self, result: Result) -> bool:
        return result in self._in_memory and not isinstance(result, Effect)

    def _view(self, tensor: Tensor | View) -> View:
        if isinstance(tensor, View):
            return tensor
        return self._stored.views.get(tensor) or View.of(tensor)

    def _integer(self, value: Node) -> str:
        return self._program.local(index.to_expr(value))

    def _integers(self, values: Iterable[Node | int]) -> str:
        return "(int64_t[]){" + "".join(f"{self._integer(index.of(v))}, " for v in values) + "0}"

    def _slot(self, tensor: Tensor) -> int:
        return self._slots.setdefault(tensor.first_owner, self._free_slot)

    @property
    def _free_slot(self) -> int:
        return len(self._program.case.signature.operands) + len(self._slots)

    def _declare(self, tensor: Tensor) -> str:
        self._ready.add(self._slot(tensor))
        self._emit(f"void* t{self._slot(tensor)} = 0;")
        return f"t{self._slot(tensor)}"

    def _pointer(self, tensor: Tensor) -> str:
        """The tensor's memory, allocated now if this is its first use."""
        tensor = tensor.first_owner
        slot, code = self._slot(tensor), DTYPES[tensor.dtype].code
        if slot in self._ready:
            return f"t{slot}"
        pointer, name = self._declare(tensor), self._operands.get(tensor)
        if name is not None and not self._program.case.signature.tensors[name].is_dynamic:
            self._emit(f"{pointer} = {self._program.data(name)};")
        elif isinstance(tensor, Constant):
            blob = self._program.blob(tensor.data)
            self._emit(f"TTO_TRY(tto_services.constant({slot}, {code}, &{blob}, &{pointer}));")
        else:
            self._program.supplies |= {name} if name else set()
            shape, zeroed = self._integers(tensor.shape), int(getattr(tensor, "zeroed", False))
            self._emit(
                f"TTO_TRY(tto_services.allocate({slot}, {code}, {len(tensor.shape)}, {shape}, "
                f"{zeroed}, &{pointer}));"
            )
        return pointer

    def _check_conditions(self) -> None:
        """Checks each condition as soon as its sizes are known."""
        program = self._program
        for condition, reason in list(self._conditions):
            symbols = set(expr.symbols(condition))
            if symbols <= set(program.case.signature.symbols):
                program.case.require(condition, reason)
            elif symbols <= self._known:
                self._emit(
                    f'if (!{program.integer(condition)}) return tto_fail("ValueError", {c_string(reason)});'
                )
            else:
                continue
            self._conditions.remove((condition, reason))

    def _scalar(self, parameter: Parameter) -> str:
        if dtypes.is_float(parameter.dtype) and not parameter.function:
            return self._program.real(parameter.source)
        return f"{parameter.function}({self._program.local(parameter.source)})"

    def _launch(self, kernel: Kernel) -> None:
        name = self._names[kernel]
        parameters = [("void*", self._pointer(tensor)) for tensor in kernel.pointers]
        parameters += [(DTYPES[p.dtype].cuda, self._scalar(p)) for p in kernel.parameters]
        about = self._account.kernel(kernel)
        if kernel.on_gpu:
            grid, block, cluster = ([self._integer(n)] for n in (kernel.grid, kernel.block, kernel.cluster))
            launch = Launch(grid, block, cluster=cluster, about=about)
            self._program.launch(self._images[name], name, launch, parameters)
            return
        if kernel.sharing:
            self._share(name, kernel.sharing, parameters, about)
            return
        self._program.actions.append(Action(f"run {name}, on one thread", about))
        self._program.declarations.append(f"int {name}({', '.join(t for t, _ in parameters) or 'void'});")
        self._emit(f"TTO_TRY({name}({', '.join(value for _, value in parameters)}));")

    def _share(
        self, name: str, sharing: Sharing, parameters: list[tuple[str, str]], about: list[Detail]
    ) -> None:
        """Among torch's threads, which are passed the parameters as one struct."""
        program, types = self._program, [ctype for ctype, _ in parameters]
        program.include("threads.h")
        fields = "".join(f"{ctype} p{i}; " for i, ctype in enumerate(types))
        given = "".join(f"((const {name}_arguments*)all)->p{i}, " for i in range(len(types)))
        declaration = (
            f"int {name}({''.join(f'{ctype}, ' for ctype in types)}int64_t, int64_t);\n"
            f"typedef struct {{ {fields}}} {name}_arguments;\n"
            f"static int {name}_tasks(const void* all, int64_t begin, int64_t end) {{\n"
            f"  return {name}({given}begin, end);\n}}"
        )
        program.declarations += [declaration] * (declaration not in program.declarations)
        count, grain = map(self._integer, (sharing.tasks, sharing.grain))
        values = ", ".join(value for _, value in parameters)
        self._emit(f"TTO_TRY(tto_share({name}_tasks, &({name}_arguments){{{values}}}, {count}, {grain}));")
        least = explanation.shown_value(index.to_expr(sharing.grain))
        tasks = f"{shown(sharing.tasks)}, of which a thread takes at least {least}"
        program.actions.append(Action(f"run {name}", [*about, ("tasks", tasks)]))

    def _call(self, call: Call) -> None:
        if isinstance(call.target, OwnLaunch):
            addresses = [self._pointer(view.base) for view in call.arguments]
            self._program.first_free_slot = self._free_slot
            call.target(self._program, addresses)
            return
        if callable(call.target):
            call.target(self._program, [self._packed(argument) for argument in call.arguments])
            return
        if call.for_all_results and any(map(self._is_kept, call.results[1:])):
            call = replace(call, target=call.for_all_results)
        elif call.for_all_results:
            call = replace(call, results=call.results[:1])
        arguments = ", ".join(self._argument(argument) for argument in call.arguments)
        results = [
            r for r in call.results if r is None or not any(r is argument for argument in call.arguments)
        ]
        label = f"results{len(self._program.body)}"
        self._emit(f"TtoResult {label}[] = {{{''.join(self._result(r) + ', ' for r in results)}{{0}}}};")
        name, _, overload = call.target.partition(".")
        counted = f"(TtoArgument[]){{{arguments}}}, {len(call.arguments)}, {label}, {len(results)}"
        self._emit(f'TTO_TRY(tto_services.call_operator("{name}", "{overload}", {counted}));')
        for position, result in enumerate(results):
            if result is not None and self._is_kept(result):
                self._emit(f"{self._declare(result)} = {label}[{position}].data;")
                self._program.supplies |= {self._operands[result]} if result in self._operands else set()
            for axis, size in enumerate(result.shape if result and self._is_wanted(result) else ()):
                if size in call.defines and size.attr[0] not in self._known:
                    self._emit(f"const int64_t {size.attr[0]} = {label}[{position}].shape[{axis}];")
                    self._known.add(size.attr[0])
        self._check_conditions()
        self._program.actions.append(
            self._account.call(call, [r for r in call.results if r and self._is_kept(r)])
        )
        if call.is_ours:
            self._program.callees.append({"name": name, "arguments": [*map(_describe, call.arguments)]})

    def _result(self, result: Result | None) -> str:
        if result is None or not self._is_wanted(result):
            return "{-1}"
        if result.is_opaque and not result.call.defines:
            return f"{{{self._slot(result)}, TTO_OPAQUE}}"
        sizes = [result.shape[dim] for dim in result.layout] if result.layout else result.shape
        shape = self._integers(-1 if size in result.call.defines else size for size in sizes)
        order = self._integers(dims) if (dims := result.layout or result.order) else "0"
        dtype = "TTO_OPAQUE" if result.is_opaque else DTYPES[result.dtype].code
        return f"{{{self._slot(result)}, {dtype}, {len(result.shape)}, {shape}, {order}}}"

    def _argument(self, argument: Any) -> str:
        if isinstance(argument, View) and argument.is_copied:
            return self._items("TTO_COPY", [replace(argument, is_copied=False)])
        if isinstance(argument, Tensor | View):
            view = self._view(argument)
            self._pointer(view.base)
            if view.is_whole and isinstance(view.base, Result) and view.base.is_opaque:
                return f"{{TTO_SLOT, 0, {self._slot(view.base)}}}"
            numbers = self._integers([view.offset, *view.shape, *view.strides])
            return f"{{TTO_TENSOR, {len(view.shape)}, {self._slot(view.base)}, 0, {numbers}}}"
        if isinstance(argument, list | tuple):
            if not argument or not all(isinstance(x, int) or _is_size(x) for x in argument):
                return self._items("TTO_LIST", argument)
            kind = "TTO_BOOLS" if isinstance(argument[0], bool) else "TTO_INTS"
            return f"{{{kind}, {len(argument)}, 0, 0, {self._integers(argument)}}}"
        if argument is None:
            return "{TTO_NONE}"
        if isinstance(argument, str | torch.device):
            kind = "TTO_TEXT" if isinstance(argument, str) else "TTO_DEVICE"
            text = b"" if argument == OWN_DEVICE else str(argument).encode()
            literal = "".join(f"\\{byte:03o}" for byte in text)
            return f'{{{kind}, {len(text)}, 0, 0, (const int64_t*)"{literal}"}}'
        if isinstance(argument, complex):
            return f"{{TTO_COMPLEX, 0, {_literal(reals.bits(argument.imag))}, {c_double(argument.real)}}}"
        kind, value = self._number(argument)
        return f"{{TTO_FLOAT, 0, 0, {value}}}" if kind == "float" else f"{{TTO_{kind.upper()}, 0, {value}}}"

    def _items(self, kind: str, items: Sequence[Any]) -> str:
        listed = "".join(f"{self._argument(item)}, " for item in items)
        return f"{{{kind}, {len(items)}, 0, 0, (const int64_t*)(TtoArgument[]){{{listed}{{0}}}}}}"

    def _number(self, value: Node | bool | int | float) -> tuple[str, str]:
        """The kind of a scalar, and C for it."""
        value = value.attr if isinstance(value, Node) and value.op == "const" else value
        if isinstance(value, float):
            return "float", c_double(value)
        if isinstance(value, int):
            return type(value).__name__, _literal(value)
        if dtypes.is_float(value.dtype):
            return "float", self._program.real(value.attr)
        code = self._integer(value) if value.dtype == INDEX else self._program.integer(value.attr)
        return "bool" if value.dtype == "bool" else "int", code

    def _packed(self, argument: Any) -> str:
        """A TVMFFIAny."""
        if not isinstance(argument, Tensor):
            return c_any(*self._number(argument))
        view = self._view(argument)
        fields = (
            self._pointer(argument),
            "tto_device(args)",
            len(view.shape),
            f"{DTYPES[argument.dtype].dlpack}",
        )
        described = ", ".join(map(str, (*fields, self._integers(view.shape), self._integers(view.strides))))
        return f"{{.type_index = kTVMFFIDLTensorPtr, .v_ptr = &(DLTensor){{{described}}}}}"


def _literal(value: int) -> str:
    return f"(int64_t){value % 2**64}ULL"


def _is_size(value: object) -> bool:
    return isinstance(value, Node) and value.dtype == INDEX


def _describe(argument: Any) -> Any:
    """An argument as JSON: a tensor's type, a number, an expression's text, a list, or a string in an
    object."""
    if isinstance(argument, Tensor | View):
        dtype = argument.base.dtype if isinstance(argument, View) else argument.dtype
        return {"dtype": dtype, "shape": [expr.text(index.to_expr(n)) for n in argument.shape]}
    if isinstance(argument, list):
        return [*map(_describe, argument)]
    if isinstance(argument, str | torch.device):
        return {"text": str(argument)}
    if not isinstance(argument, Node):
        return argument
    if argument.op == "const":
        return argument.attr
    if argument.op == "argument":
        return argument.attr if isinstance(argument.attr, str) else 1.0  # No build depends on its value.
    return expr.text(index.to_expr(argument))
