"""Reads the symbols of a 64-bit ELF file: a cubin, or an object of host code."""

import struct
from collections.abc import Iterator
from typing import NamedTuple

_SYMBOLS, _RELOCATIONS = 2, (4, 9)  # kinds of section


class Symbol(NamedTuple):
    name: str
    other: int
    section: int
    address: int


def _sections(binary: bytes) -> list[tuple[int, ...]]:
    table, size, count = struct.unpack_from("<Q10xHH", binary, 0x28)
    count = count or struct.unpack_from("<Q", binary, table + 32)[0]  # There are too many for the header.
    return [struct.unpack_from("<IIQQQQIIQQ", binary, table + i * size) for i in range(count)]


def _records(binary: bytes, section: tuple[int, ...], layout: str) -> Iterator[tuple[int, ...]]:
    offset, length, step = section[4], section[5], section[9]
    return (struct.unpack_from(layout, binary, at) for at in range(offset, offset + length, step))


def symbols(binary: bytes) -> list[Symbol]:
    sections = _sections(binary)
    table = next(section for section in sections if section[1] == _SYMBOLS)
    strings = sections[table[6]][4]
    return [
        Symbol(binary[strings + name : binary.index(b"\0", strings + name)].decode(), other, home, address)
        for name, other, home, address in _records(binary, table, "<IxBHQ")
    ]


def pointed_to(binary: bytes, variable: str) -> list[Symbol]:
    """What the relocations put in a pointer."""
    found = symbols(binary)
    pointer = next(symbol for symbol in found if symbol.name == variable)
    return [
        found[target]
        for section in _sections(binary)
        if section[1] in _RELOCATIONS and section[7] == pointer.section
        for offset, _, target in _records(binary, section, "<QII")
        if offset == pointer.address
    ]
