"""Finds the functions of a CUDA source, with their namespaces, before any compiler has read it."""

import re
from collections.abc import Iterable, Mapping

from . import outline

_NAME = r"\b(?P<function>\w+(?:::\w+)*)\s*\("
_KERNEL = rf"__global__[\w\s]*?{_NAME}"
_HOST_FUNCTION = rf"{_NAME}[^()]*\bTensorView\b[^;{{]*(?=\{{)"


def functions(source: str, is_kernel: bool) -> dict[str, bool]:
    """The kernels or host functions by their full names, and whether each is a template.

    `namespace ops { namespace { template <class T> __global__ void k(T*) {} } }` has {"ops::k": True}.
    """
    # A macro may define a kernel, so its text stays. Its braces open no function's body.
    code = outline.DIRECTIVE.sub(lambda line: re.sub("[{}]", ";", line[0]), outline.bare(source))
    found: dict[str, bool] = {}
    for match in re.finditer(_KERNEL if is_kernel else _HOST_FUNCTION, code):
        name = "::".join([*outline.scope_at(source, match.start()), match["function"]])
        start = max(code.rfind(mark, 0, match.start()) for mark in ";{}") + 1
        is_template = re.search(r"\btemplate\s*<", code[start : match.start()]) is not None
        found[name] = is_template or found.get(name, False)
    return found


def named(name: str, full_names: Iterable[str]) -> list[str]:
    """Those that `name` may mean: itself, or else each that ends in it, as `ops::k` does in `k`."""
    endings = [full for full in full_names if f"::{full}".endswith(f"::{name}")]
    return [name] if name in endings else endings


def torch_functions(source: str) -> dict[str, bool]:
    """As `functions`, for the host functions that take at::Tensors."""
    found = _on_tensors(source)
    return {str(item.function): re.search(r"\btemplate\s*<", item.head) is not None for item in found}


def outermost(source: str) -> list[str]:
    """Those of `torch_functions` that none of the others calls, as it would a helper."""
    found = _on_tensors(source)

    def is_called(name: str) -> bool:
        call = rf"(?<![\w.>]){name.rpartition('::')[2]}\s*[(<]"
        return any(re.search(call, item.text[len(item.head) :]) for item in found if item.function != name)

    return [name for name in dict.fromkeys(str(item.function) for item in found) if not is_called(name)]


def _on_tensors(source: str) -> list[outline.Item]:
    return [item for item in outline.items(source) if item.has_body and _takes_tensors(item)]


def _takes_tensors(item: outline.Item) -> bool:
    is_other = re.search(r"__global__|__device__|\boperator\b|\b(?:cute|ffi)::Tensor", item.head)
    return bool(not is_other and item.function and re.search(r"\(.*\bTensor\b", item.head, re.DOTALL))


def definitions(name: str, sources: Mapping[str, str], is_kernel: bool) -> list[tuple[str, outline.Item]]:
    """Each definition of a function in these files, with its file.

    A launcher often has the name of its kernel or of a device function, so others of that name are left out.
    """
    name = name.partition("<")[0].removeprefix("::")
    files = [file for file, text in sources.items() if name.rpartition("::")[2] in text]
    found = [(file, item) for file in files for item in outline.items(sources[file]) if item.has_body]
    meant = named(name, {item.function or "" for _, item in found})
    found = [(file, item) for file, item in found if item.function in meant]
    fits = (lambda item: "__global__" in item.head) if is_kernel else _takes_tensors
    return [(file, item) for file, item in found if fits(item)] or found


def parameters(name: str, sources: Mapping[str, str], is_kernel: bool = False) -> tuple[str, ...] | None:
    """The names of a function's parameters, if its definitions agree on them."""
    choices = {item.parameters for _, item in definitions(name, sources, is_kernel)}
    return choices.pop() if len(choices) == 1 else None


def address(name: str, sources: Mapping[str, str]) -> tuple[str, str]:
    """C++ declarations, and then an expression for a pointer to a host function on tensors.

    `&gelu` means nothing if a device function or <cmath> has that name too, so its parameters pick it out.
    """
    found = [item for _, item in definitions(name, sources, is_kernel=False)]
    if len(found) != 1 or found[0].declared is None or re.search(r"\btemplate\s*<", found[0].head):
        return "", f"&{name}"
    scope = found[0].scope
    if str(found[0].function).count("::") != len(scope):  # Its types may be those of a class.
        return "", f"&{name}"
    given = f"using tto_given = void({' '.join(','.join(found[0].declared).split())});"
    code = "".join(f"namespace {part} {{ " for part in scope) + given + " }" * len(scope)
    code += (
        "\ntemplate <class... Given> auto tto_overload(void (*)(Given...))"
        f" -> decltype(({name})(std::declval<Given>()...)) (*)(Given...);\n"
    )
    pointer = f"decltype(tto_overload(({'::'.join([*scope, 'tto_given'])}*)nullptr))"
    return code, f"static_cast<{pointer}>(&{name})"
