"""A Program is what every frontend ends in: C host code, plus machine code for it to launch.

It links into one small library that depends on tvm-ffi alone. csrc/abi.h is its other half.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch_tvm_ops.spec import expr, reals
from torch_tvm_ops.spec.case import Case
from torch_tvm_ops.spec.dtypes import integer_range
from torch_tvm_ops.spec.expr import Expr

from . import cubin, explanation, linking
from .explanation import Action, Detail

LIBRARY = "op.so"
_HELPERS = {"+": "add", "-": "sub", "*": "mul", "//": "floordiv", "%": "mod"} | {
    name: name for name in ("ceildiv", "next_pow2", "min", "max", *reals.FUNCTIONS)
}
_OPERATORS = {"and": "&&", "or": "||"}


@dataclass(frozen=True)
class Launch:
    grid: Sequence[str]  # C expressions, like the rest
    block: Sequence[str]
    shared_bytes: str = "0"
    cluster: Sequence[str] = ()
    flags: str = "0"
    about: Sequence[Detail] = (("rule", "none: the kernel is launched as it is written"),)  # for `explain()`


def c_string(text: str) -> str:
    return json.dumps(text.encode("ascii", "replace").decode())


def c_any(kind: str, code: str) -> str:
    """A TVMFFIAny for an int, a float or a bool."""
    field = "v_float64" if kind == "float" else "v_int64"
    return f"{{.type_index = kTVMFFI{kind.capitalize()}, .{field} = {code}}}"


def c_double(value: float) -> str:
    special = {"nan": '__builtin_nan("")', "inf": "__builtin_inf()", "-inf": "-__builtin_inf()"}
    return special.get(repr(value), value.hex())


def _c_operation(op: str, args: Sequence[str]) -> str:
    if op in _HELPERS:
        return f"tto_{_HELPERS[op]}(call, {', '.join(args)})"
    if op == "if":
        return "({} ? {} : {})".format(*args)
    if op == "not":
        return f"!{args[0]}"
    return f"({args[0]} {_OPERATORS.get(op, op)} {args[1]})"


@dataclass
class Program:
    case: Case
    sources: list[str] = field(default_factory=list)  # the generated code that a user may read
    objects: list[bytes] = field(default_factory=list)
    link_flags: list[str] = field(default_factory=list)
    preloads: list[str] = field(default_factory=list)  # see builder/runtime.py
    supplies: set[str] = field(default_factory=set)  # outputs that the library allocates
    callees: list[dict[str, Any]] = field(default_factory=list)  # other ops that it calls
    torch: str = ""  # the one build of torch that its C++ is for, if it calls into torch's
    provisional: bool = False  # A later process should build again if it can tune.
    warnings: list[str] = field(default_factory=list)  # issued in each process that uses the build
    declarations: list[str] = field(default_factory=list)
    body: list[str] = field(default_factory=list)
    blobs: list[bytes | memoryview] = field(default_factory=list)
    _calls_functions: bool = False  # compiled ones, which may use tvm-ffi's environment
    _locals: dict[str, str] = field(default_factory=dict)  # the variable that holds each piece of C
    # For `Build.explain()`. A note is a sentence, such as why the op is slower than it might be.
    # It may give a size with `explanation.shown`.
    notes: list[str] = field(default_factory=list)
    actions: list[Action] = field(default_factory=list)
    temporaries: list[str] = field(default_factory=list)
    formulas: dict[str, Expr] = field(default_factory=dict)  # what pieces of C stand for
    _stub_actions: list[Action] = field(default_factory=list)  # those of the next function to be called
    _resources: dict[str, dict[str, cubin.Resources]] = field(default_factory=dict)  # by blob and kernel

    def __post_init__(self) -> None:
        # For what one launch alone needs. Host code that has temporaries moves it past them.
        self.first_free_slot = len(self.case.signature.operands)

    def integer(self, value: Expr) -> str:
        """C for an expression. A name that is not the signature's is a local variable."""
        code = self._integer(folded := self.case.fold(value))
        self.formulas[code] = folded
        return code

    def _integer(self, value: Expr) -> str:
        if isinstance(value, int):
            return f"{value}LL"
        if isinstance(value, str):
            symbols = self.case.signature.symbols
            if value == expr.NUM_SMS and self.case.signature.has_num_sms:
                # This always holds. It is recorded since a manifest's version follows from the names in its
                # guards, and so an older reader, which would not set `num_sms`, refuses the bundle.
                self.case.require(expr.apply(">", value, 0), "")
            return f"call->values[{symbols.index(value)}]" if value in symbols else value
        return _c_operation(value.op, [self._integer(arg) for arg in value.args])

    def local(self, value: Expr) -> str:
        """Like `integer`, but each operation becomes a statement here, which later ones share.

        A kernel's grid, block and parameters repeat the same few sizes: as trees, a sum's take 50 KB
        of C. So `ceildiv(n * d, 8)` gives "e1", after `e0 = n * d; e1 = ceildiv(e0, 8);`.
        It is for the outermost block of `tto_main`, where those variables stay in scope.
        """
        code = self._local(folded := self.case.fold(value))
        self.formulas[code] = folded
        return code

    def _local(self, value: Expr) -> str:
        if isinstance(value, int | str) or value.op in (*_OPERATORS, "if"):  # `a and b` may not evaluate b.
            return self._integer(value)
        code = _c_operation(value.op, [self._local(arg) for arg in value.args])
        if code not in self._locals:
            self._locals[code] = f"e{len(self._locals)}"
            self.body.append(f"const int64_t {self._locals[code]} = {code};")
        return self._locals[code]

    def slot(self, operand: str) -> int:
        return self.case.signature.operands.index(operand)

    def data(self, operand: str) -> str:
        return f"TTO_DATA({self.slot(operand)})"

    def real(self, value: Expr) -> str:
        """C for a float argument, or for the float whose bits are an expression's value."""
        if isinstance(value, str) and value in self.case.signature.scalars:
            return f"args[{self.slot(value)}].v_float64"
        return f"tto_real({self.local(value)})"

    def blob(self, data: bytes | memoryview) -> str:
        name = f"blob{len(self.blobs)}"
        self.blobs.append(data)
        assembly = f'.pushsection .rodata\n.balign 64\n{name}_bytes: .incbin "{name}"\n.byte 0\n.popsection'
        self.declarations += [
            f"__asm__({c_string(assembly)});",
            f'extern const char {name}_bytes[] __attribute__((visibility("hidden")));',
            f"static TtoBlob {name} = {{{name}_bytes, {len(data)}}};",
        ]
        return name

    def check_range(self, label: str, code: str, dtype: str) -> None:
        """Refuses the call, before the launch, when an integer does not fit the kernel's type."""
        low, high = (max(-expr.INT64_MAX, min(end, expr.INT64_MAX)) for end in integer_range(dtype))
        if dtype != "int64":
            message = f"{label.replace('%', '%%')} is %lld, which does not fit the kernel's {dtype} parameter"
            self.body.append(
                f"if ({code} < {low}LL || {code} > {high}LL) return tto_refuse({c_string(message)}, {code});"
            )

    def include(self, header: str) -> None:
        if (line := f'#include "{header}"') not in self.declarations:
            self.declarations.append(line)

    def launch(self, image: str, name: str, launch: Launch, parameters: Sequence[tuple[str, str]]) -> None:
        """`parameters` holds the C type and value of each of the kernel's."""

        def triple(sizes: Sequence[str]) -> str:
            return "{" + ", ".join([*sizes, "1", "1", "1"][:3]) + "}"

        self.actions.append(Action(f"launch {name}", self._details(image, name, launch)))
        self.body += [
            "{",
            f"  static TtoKernel kernel = {{&{image}, {c_string(name)}}};",
            "  const TtoLaunch launch = {",
            *(f"    {triple(sizes)}," for sizes in (launch.grid, launch.block, launch.cluster)),
            f"    {launch.shared_bytes}, {launch.flags}}};",
            *(f"  {ctype} p{i} = {value};" for i, (ctype, value) in enumerate(parameters)),
            f"  void* parameters[] = {{{''.join(f'&p{i}, ' for i in range(len(parameters)))}0}};",
            "  TTO_TRY(tto_services.launch(&kernel, &launch, parameters));",
            "}",
        ]

    def _details(self, image: str, name: str, launch: Launch) -> list[Detail]:
        details = list(launch.about)
        for label, sizes in (("grid", launch.grid), ("block", launch.block), ("cluster", launch.cluster)):
            formulas = [self._formula(size) for size in sizes] or [1]
            if label != "cluster" or set(formulas) != {1}:
                details += explanation.extents(label, formulas)
        if image not in self._resources:
            self._resources[image] = cubin.kernels(bytes(self.blobs[int(image.removeprefix("blob"))]))
        if used := self._resources[image].get(name):
            details += explanation.resources(used, self._formula(launch.shared_bytes))
        return details

    def _formula(self, code: str) -> Expr:
        """For a launch's size, which is a number, C that `integer` gave, or a product of those."""
        factors = [
            int(factor) if factor.isdigit() else self.formulas.get(factor, explanation.UNKNOWN)
            for factor in code.split(" * ")
        ]
        return expr.fold("*", factors)

    def call(self, symbol: str, operands: Sequence[str]) -> None:
        """Calls a tvm-ffi function in the latest of the objects. Each operand is a TVMFFIAny."""
        self._calls_functions = True
        launches, self._stub_actions = self._stub_actions, []
        launches += [explanation.own_launch(*kernel) for kernel in cubin.kernels(self.objects[-1]).items()]
        title = f"call {symbol.removeprefix('__tvm_ffi_')}, a host function that runs as it is written"
        self.actions.append(Action(title, parts=launches))
        self.declarations.append(f"int {symbol}(void*, const TVMFFIAny*, int32_t, TVMFFIAny*);")
        self.body += [
            "{",
            f"  const TVMFFIAny operands[] = {{{', '.join(operands)}}};",
            '  if (call->fault) return tto_fail("ValueError", "an argument divides by zero or overflows");',
            f"  TTO_TRY({symbol}(0, operands, {len(operands)}, result));",
            "}",
        ]

    def any_operand(self, operand: str) -> str:
        return f"args[{self.slot(operand)}]"

    @contextlib.contextmanager
    def function(self, header: str) -> Iterator[None]:
        """Inside this, statements go into a C function of their own, for an object's code to call."""
        outer, self.body, self.actions = (self.body, self.actions), [], self._stub_actions
        yield
        self.declarations += [header, "{", *(f"  {line}" for line in self.body), "  return 0;", "}"]
        self.body, self.actions = outer

    def host_code(self) -> str:
        header = (
            "TTO_EXPORT int tto_main(void* handle, const TVMFFIAny* args, int32_t count, TVMFFIAny* result)"
        )
        body = (f"  {line}" for line in ("TtoCall* call = handle;", *self.body, "return 0;"))
        marks = [] if self._calls_functions else ["TTO_EXPORT const char tto_only_uses_services = 1;"]
        return "\n".join(['#include "library.h"', *marks, *self.declarations, f"{header} {{", *body, "}\n"])

    def source(self) -> str:
        """For `Build.source`: the host code, then the kernels. An op that only calls torch has none."""
        return "\n".join([self.host_code(), *self.sources]) if self.sources else ""

    def explain(self, folder: Path) -> None:
        """Keeps in `folder` what `Build.explain()` needs."""
        scratch = [
            f"{name}: {explanation.tensor_type(self.case.dtype(name), declared.shape)}, scratch"
            for name, declared in self.case.signature.scratch
        ]
        explanation.write(folder, self.actions, [*scratch, *self.temporaries], [*self.warnings, *self.notes])

    def link(self, folder: Path) -> None:
        """Writes the library into `folder`, and leaves nothing else there."""
        linking.link(folder / LIBRARY, self.host_code(), self.blobs, self.objects, self.link_flags)
