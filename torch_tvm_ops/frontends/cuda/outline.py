"""Splits C++ into its declarations at namespace scope, before any compiler has read it.

No macro is expanded, so this can be wrong. What is built on it either has the compiler confirm it, or
falls back to the whole source.
"""

import bisect
import functools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

_NOT_CODE = re.compile(
    r"""//[^\n]*|/\*.*?\*/|R"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.DOTALL
)
_ATTRIBUTE = re.compile(
    r"\b__(?:launch_bounds|cluster_dims|block_size|maxnreg|attribute)__"
    r"\s*\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|\[\[[^\[\]]*\]\]"
)
DIRECTIVE = re.compile(r"^[ \t]*#(?:\\\n|[^\n])*", re.MULTILINE)
_BRACE = re.compile(r"(?:\bnamespace\b([\w\s:]*))?\{|\}")
_OPENS_SCOPE = re.compile(r"(?:\bnamespace\b[\w\s:]*|\bextern\s*)$")
_MACRO_CALL = re.compile(r"\s*[A-Z][A-Z0-9_]*\s*\(")
_GOES_ON = re.compile(r"\s*[{;]")
_QUALIFIERS = r"\b(?:const|volatile|struct|typename|__restrict(?:__)?|__grid_constant__)\b"


def _spaces(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)


@functools.lru_cache(maxsize=1024)
def bare(source: str) -> str:
    """With spaces for its comments, strings and attributes. All else keeps its place."""
    return _ATTRIBUTE.sub(lambda m: _spaces(m[0]), _NOT_CODE.sub(lambda m: _spaces(m[0]), source))


def _without_directives(source: str) -> str:
    """A macro's braces may not pair."""
    return DIRECTIVE.sub(lambda line: _spaces(line[0]), bare(source))


@functools.lru_cache(maxsize=1024)
def _scopes(source: str) -> list[tuple[int, tuple[str, ...]]]:
    """The position after each brace, with the namespaces that are open from there on."""
    found: list[tuple[int, tuple[str, ...]]] = [(0, ())]
    opened: list[list[str]] = []  # for each open brace, the names that it adds
    for brace in _BRACE.finditer(_without_directives(source)):
        if brace[0] == "}":
            del opened[-1:]
        else:
            opened.append(re.findall(r"\b(?!inline\b)\w+", brace[1] or ""))
        found.append((brace.end(), tuple(name for names in opened for name in names)))
    return found


def scope_at(source: str, position: int) -> tuple[str, ...]:
    """The namespaces around a position, from the outermost."""
    scopes = _scopes(source)
    return scopes[bisect.bisect_right(scopes, position, key=lambda scope: scope[0]) - 1][1]


@dataclass(frozen=True)
class Item:
    """A definition with its body, a statement that ends in `;`, or a macro's call that needs none."""

    start: int
    end: int
    line: int
    scope: tuple[str, ...]
    head: str  # up to the body
    text: str  # bare, and with no directives
    has_body: bool
    is_conditional: bool  # There is a directive in its head.

    def _declarator(self) -> re.Match[str] | None:
        """A name and the parenthesis after it, which are the last such pair: macros come before."""
        groups = list(re.finditer(r"([\w:]+)\s*\(([^()]*)\)", _flat(self.head, "(", ")")))
        groups = [group for group in groups if group[1] not in ("noexcept", "decltype")]
        return groups[-1] if groups else None

    @property
    def function(self) -> str | None:
        """Its full name, if it looks like a function."""
        found = self._declarator()
        return "::".join((*self.scope, found[1])) if found else None

    @property
    def declared(self) -> tuple[str, ...] | None:
        """A function's parameters as they are written, but for their defaults."""
        if (found := self._declarator()) is None or self.is_conditional:
            return None
        listed = re.sub(r"<<|>>(?=\s*\d)|->", "  ", found[2])
        parts = re.finditer(r"([^,=]+)[^,]*", _flat(_flat(listed, "<", ">"), "{", "}"))
        written = self.head[slice(*found.span(2))]
        return () if listed.strip() in ("", "void") else tuple(written[slice(*p.span(1))] for p in parts)

    @property
    def parameters(self) -> tuple[str, ...] | None:
        """Their names, with "" for one that has none."""
        return None if (declared := self.declared) is None else tuple(map(_name, declared))


def _flat(text: str, opening: str, closing: str) -> str:
    """With nothing left inside the second level of parentheses, or inside the first of other brackets."""
    depth, kept = 0, []
    for letter in text:
        depth -= letter == closing
        is_outer = depth < 1 or (opening == "(" and depth == 1 and letter not in "()")
        kept.append(letter if is_outer else " ")
        depth += letter == opening
    return "".join(kept)


def _name(parameter: str) -> str:
    declared = re.sub(rf"{_QUALIFIERS}|\[[^\]]*\]", " ", parameter).strip()
    found = re.search(r"\S.*?[\s*&>](\w+)$", declared, re.DOTALL)
    return found[1] if found and found[1] not in ("int", "long", "short", "char", "double") else ""


def items(source: str) -> Iterator[Item]:
    with_directives, code = bare(source), _without_directives(source)
    start = braces = parentheses = line = counted = 0
    body: int | None = None
    for mark in re.finditer(r"[{}();]", code):
        at, letter = mark.start(), mark[0]
        parentheses += (letter == "(") - (letter == ")")
        is_whole = not braces and _MACRO_CALL.match(code, start) and not _GOES_ON.match(code, at + 1)
        if parentheses or (letter == ")" and not is_whole):
            continue
        if not braces and (letter == "}" or (letter == "{" and _OPENS_SCOPE.search(code, start, at))):
            start = at + 1  # A namespace's braces belong to no item.
        elif letter == "{":
            body, braces = body if braces else at, braces + 1
        elif not (braces := braces - (letter == "}")):
            start += len(code[start:at]) - len(code[start:at].lstrip())
            line, counted = line + code.count("\n", counted, start), start
            head = slice(start, at if body is None else body)
            scope = scope_at(source, start)
            text, is_conditional = code[start : at + 1], code[head] != with_directives[head]
            yield Item(start, at + 1, line + 1, scope, code[head], text, body is not None, is_conditional)
            start, body = at + 1, None


def without(source: str, dropped: Iterable[Item]) -> str:
    """The rest keeps its lines. So do the directives inside what is dropped, since an #if must be closed."""
    code, parts, position = bare(source), [], 0
    for item in dropped:
        parts.append(source[position : item.start])
        position = item.start
        for directive in DIRECTIVE.finditer(code, item.start, item.end):
            kept = source[directive.start() : directive.start() + len(directive[0].rstrip())]
            parts += [_spaces(source[position : directive.start()]), source[slice(*directive.span())]]
            if "/*" in parts[-1][len(kept) :]:  # Its comment may end on a line that goes.
                parts[-1] = kept
            position = directive.end()
        parts.append(_spaces(source[position : item.end]))
        position = item.end
    return "".join(parts) + source[position:]
