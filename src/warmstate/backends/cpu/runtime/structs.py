"""A *struct* is a record that Python and kernels share. It is declared once, as a NamedTuple.

A field is an `int` (64 bits, and also an address), an `np.int32`, a `float` (32 bits), a `bool` or another
struct. Fields lie in their order, with no padding. Kernels use them through struct_access.py.
"""

import struct
from functools import cache
from typing import Any, get_type_hints

import numpy as np
from numpy.typing import NDArray

Struct = tuple[Any, ...]

# NumPy and the `struct` module read these codes alike.
TYPE_CODES = {int: "q", np.int32: "i", float: "f", bool: "?"}


class Encoding:
    """An encoding says how the structs of one declaration lie in memory."""

    def __init__(self, declaration: type[Struct]) -> None:
        self.fields: dict[str, Any] = get_type_hints(declaration)
        self._codes = ""
        self._nested: list[tuple[int, Encoding]] = []
        self.offsets: list[int] = []  # Each field starts at this byte.
        columns: list[tuple[str, Any]] = []
        for position, (name, kind) in enumerate(self.fields.items()):
            self.offsets.append(struct.calcsize("=" + self._codes))
            if kind in TYPE_CODES:
                self._codes += TYPE_CODES[kind]
                columns.append((name, TYPE_CODES[kind]))
            elif hasattr(kind, "_fields"):
                inner = encoding_of(kind)
                self._codes += inner._codes
                self._nested.append((position, inner))
                columns.append((name, inner.dtype))
            else:
                raise TypeError(f"{declaration.__name__}.{name} is a {kind}, which a kernel cannot read")
        self._nested.reverse()  # Flattening one then does not move those still to come.
        self._format = struct.Struct("=" + self._codes)
        self.dtype: np.dtype[np.void] = np.dtype(columns)
        self.size_bytes = self.dtype.itemsize

    def pack(self, value: Struct) -> bytes:
        return self._format.pack(*(self._flatten(value) if self._nested else value))

    def _flatten(self, value: Struct) -> list[Any]:
        flat = list(value)
        for position, inner in self._nested:
            field = value[position]
            flat[position : position + 1] = inner._flatten(field) if inner._nested else field
        return flat


@cache
def encoding_of(declaration: type[Struct]) -> Encoding:
    return Encoding(declaration)


def pack(value: Struct) -> bytes:
    return encoding_of(type(value)).pack(value)


def new_table(declaration: type[Struct], length: int) -> NDArray[np.void]:
    """Returns a zeroed array of structs, in which `table["name"]` is one field of them all."""
    return np.zeros(length, encoding_of(declaration).dtype)
