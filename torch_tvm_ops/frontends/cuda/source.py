"""CUDA C++ as the user gave it, and the translation unit that is made of it."""

import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch_tvm_ops.builder import nvidia
from torch_tvm_ops.builder.program import Program
from torch_tvm_ops.spec.dtypes import DTYPES

# `#include <cub/cub.cuh>`, with the name as its group. A file may start with a byte order mark.
INCLUDE = re.compile(r'^\ufeff?[^\S\n]*#[ \t]*include\s*["<]([^">\n]+)[">]', re.MULTILINE)


@dataclass(frozen=True)
class Source:
    code: str
    file: str = "<cuda source>"
    flags: tuple[str, ...] = ()
    include_dirs: tuple[Path, ...] = ()
    fast_math: bool = False

    def headers(self) -> dict[str, str]:
        """A checksum of each header of the user's that it may include, directly or not."""
        return {path: hashlib.sha256(content).hexdigest() for path, content in self._included().items()}

    def texts(self) -> dict[str, str]:
        """Its own code and that of those headers, by file."""
        headers = {path: content.decode(errors="replace") for path, content in self._included().items()}
        return {self.file: self.code} | {path: text.replace("\r\n", "\n") for path, text in headers.items()}

    def _included(self) -> dict[str, bytes]:
        flagged = re.findall(
            r"^(?:-I|-isystem|--include-path)[=\n]?(.+)", "\n".join(self.flags), re.MULTILINE
        )
        folders = [*self.include_dirs, *map(Path, flagged)]
        found: dict[str, bytes] = {}
        pending: list[tuple[str, list[Path]]] = [(self.code, [])]
        while pending:
            text, beside = pending.pop()
            for name in INCLUDE.findall(text):
                paths = (folder / name for folder in (*beside, *folders))
                path = next((path.resolve() for path in paths if path.is_file()), None)
                if path is not None and str(path) not in found:
                    found[str(path)] = content = path.read_bytes()
                    pending.append((content.decode(errors="replace"), [path.parent]))
        return found

    def unit(self, program: Program, names: Mapping[str, Any], header: str, ending: str) -> nvidia.Unit:
        unit = self.compilable(program.case.target.exact_arch, names, ["standard.cuh", header], ending)
        program.sources.append(unit.code)
        return unit

    def compilable(
        self, arch: str, names: Mapping[str, Any], headers: Sequence[str], ending: str,
        types: Mapping[str, str] | None = None, is_cuda: bool = True,
    ) -> nvidia.Unit:  # fmt: skip
        """The code between what it can count on and `ending`. `types` replaces CUDA's for some dtypes."""
        definitions = "".join(
            f"#undef {name}\n{_definition(name, value, types or {})}" for name, value in names.items()
        )
        opening = nvidia.includes_for(definitions + self.code + ending) if is_cuda else ""
        opening += "".join(f'#include "{header}"\n' for header in headers)
        code = opening + definitions + nvidia.with_file_name(self.code, self.file)
        code += nvidia.with_file_name(ending, "<entry>")
        return nvidia.Unit(code, arch, self.fast_math, self.flags, self.include_dirs)


def _definition(name: str, value: Any, types: Mapping[str, str]) -> str:
    """A dtype variable or a constant. A parameter with the same name hides it, harmlessly."""
    if isinstance(value, str):
        return f"using {name} = {types.get(value, DTYPES[value].cuda)};\n"
    if isinstance(value, bool):
        return f"constexpr bool {name} = {str(value).lower()};\n"
    if isinstance(value, int):
        return f"constexpr {'int' if abs(value) < 2**31 else 'int64_t'} {name} = {value}LL;\n"
    special = "NAN" if math.isnan(value) else f"{'-' * (value < 0)}HUGE_VAL"
    return f"constexpr double {name} = {repr(value) if math.isfinite(value) else special};\n"
