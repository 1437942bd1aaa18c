"""Arguments that the host makes for each launch: tensor descriptors, and tables of addresses."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch_tvm_ops.builder import nvidia
from torch_tvm_ops.builder.program import Launch, Program, c_string
from torch_tvm_ops.frontends.launch import Passed
from torch_tvm_ops.spec.dtypes import DTYPES

CValue = tuple[str, str]  # a C type, and an expression of it
_TF32 = 11  # among the driver's types of element
_ENTRIES = 256  # of a table, in one kernel's parameters
_FILL = f"""
struct Entries {{ long long values[{_ENTRIES}]; }};
extern "C" __global__ void tto_addresses(long long* table, const __grid_constant__ Entries entries) {{
  table[threadIdx.x] = entries.values[threadIdx.x];
}}"""


@dataclass(frozen=True)
class Descriptor:
    """A `TensorDescriptor`. Its parts are `Passed` by the time of a launch."""

    base: Any
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    block_shape: tuple[int, ...]
    fills_with_nan: bool
    rounds_to_tf32: bool | None  # None under a Triton that lacks the option
    layout: str  # Gluon's, in shared memory

    @property
    def type(self) -> str:
        block = ",".join(map(str, self.block_shape))
        return f"tensordesc<{DTYPES[self.base.dtype].triton}[{block}]{self.layout and ','}{self.layout}>"

    def values(self, program: Program, plan: Mapping[str, Any] | None) -> list[CValue]:
        """The kernel's parameters for it. `plan` is the compiler's, and None for a GPU that has no TMA."""
        sizes = [size.converted(program, "int32") for size in self.shape]
        geometry = [*sizes, *(("int64_t", stride.code) for stride in self.strides)]
        if plan is not None:
            return [("TtoDescriptor", self._encoded(program, plan)), *geometry]
        flags = [flag for flag in (self.fills_with_nan, self.rounds_to_tf32) if flag is not None]
        wide = [("int64_t", number.code) for number in (*self.shape, *self.strides)]
        return [("void*", self.base.code), *wide, *(("uint8_t", str(int(f))) for f in flags), *geometry]

    def _encoded(self, program: Program, plan: Mapping[str, Any]) -> str:
        from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

        def inner_first(ctype: str, items: Sequence[object]) -> str:
            return f"({ctype}[]){{{''.join(f'{item}, ' for item in reversed(items))}0}}"

        sizes, width = [size.code for size in self.shape], plan["elem_size"]
        strides = [f"{stride.code} * {width}" for stride in self.strides]
        span = " + ".join(f"({size} - 1) * {stride}" for size, stride in zip(sizes, strides, strict=True))
        sizes[-1] += " * 2" * plan["fp4_padded"]
        element = _TF32 if self.rounds_to_tf32 else TMA_DTYPE_DEVICE_TO_HOST[plan["elem_type"]]
        name = f"map{len(program.body)}"
        arguments = (
            f"&{name}", c_string(self.base.label), self.base.code,
            f"(TtoTensorFormat){{{element}, {plan['swizzle']}, {int(self.fills_with_nan)}}}", str(len(sizes)),
            inner_first("uint64_t", sizes), inner_first("uint64_t", strides[:-1]),
            inner_first("uint32_t", plan["block_size"]), f"{span} + 1",
        )  # fmt: skip
        program.include("tensor_map.h")
        program.link_flags.append("-ldl")
        program.body += [f"TtoDescriptor {name};", f"TTO_TRY(tto_tensor_map({', '.join(arguments)}));"]
        return name


@dataclass(frozen=True)
class Table:
    """A tensor of int64 that holds other tensors' addresses, as a grouped product takes."""

    entries: tuple[Any, ...]
    dtype: str


class LaunchMemory:
    """What one launch needs on the GPU besides its tensors."""

    def __init__(self, program: Program) -> None:
        self._program, self._slots = program, list[int]()

    def allocate(self, size: str) -> str:
        program = self._program
        name, slot = f"memory{len(program.body)}", program.first_free_slot + len(self._slots)
        self._slots.append(slot)
        program.body += [
            f"void* {name};",
            f"TTO_TRY(tto_services.allocate({slot}, 0, 1, (int64_t[]){{{size}}}, 0, &{name}));",
        ]
        return name

    def tables(self, tables: Sequence[Table]) -> Iterator[str]:
        """Each one's address. A kernel writes them from its parameters, as a copy from the host would wait
        for the GPU, and could not be part of a CUDA graph."""
        program, entries, starts = self._program, list[Passed | None](), []
        for table in tables:
            starts.append(len(entries))
            entries += [*table.entries, *[None] * (len(table.entries) % 2)]  # so each is aligned
        if not entries:
            return iter(["0"] * len(tables))
        memory = self.allocate(str(8 * len(entries)))
        image = program.blob(nvidia.compile_cubin(nvidia.Unit(_FILL, program.case.target.arch)))
        for first in range(0, len(entries), _ENTRIES):
            part = [f"(int64_t){entry.code if entry else 0}" for entry in entries[first : first + _ENTRIES]]
            launch = Launch(["1"], [str(len(part))], about=[("rule", "none: it writes a table of addresses")])
            values = (f"struct {{ int64_t values[{_ENTRIES}]; }}", f"{{{{{', '.join(part)}}}}}")
            program.launch(
                image, "tto_addresses", launch, [("void*", f"(int64_t*){memory} + {first}"), values]
            )
        return (f"(int64_t*){memory} + {start}" for start in starts)

    @classmethod
    @contextlib.contextmanager
    def of(cls, program: Program) -> Iterator["LaunchMemory"]:
        yield (memory := cls(program))
        program.body += [f"tto_services.release({slot});" for slot in memory._slots]
