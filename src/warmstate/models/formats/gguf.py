"""This module reads the header of a GGUF file: its metadata, and where each tensor lies.

The gguf package's reader takes many seconds over a large vocabulary, and stops at a tensor type that is newer
than itself.
"""

import math
import mmap
import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from gguf import GGMLQuantizationType

from warmstate.backends.matrix import BLOCK_SIZES, row_bytes
from warmstate.errors import ModelError
from warmstate.models.formats.place import Place, check_apart

SPLIT_PART = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")
NEWER_TYPES = {42: "Q2_0", 43: "F8_E4M3", 142: "PQ2_0", 143: "PTQ1_0"}
TYPE_NAMES = {kind.value: kind.name for kind in GGMLQuantizationType} | NEWER_TYPES
NUMBER_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
STRING, ARRAY = 8, 9
# A damaged count must not keep us reading.
MAX_ITEMS = 1 << 22
MAX_HEADER_BYTES = 256 << 20
LENGTH = struct.Struct("<Q")

T = TypeVar("T")


class Metadata(dict[str, Any]):
    """This holds a file's keys and values, and notes which were read so that none is ignored by accident."""

    def __init__(self, values: Mapping[str, Any] | Iterable[tuple[str, Any]] = ()) -> None:
        super().__init__(values)
        self._read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise ModelError(f"the GGUF file has no {key}")
        return self.get(key)

    def get(self, key: str, default: Any = None) -> Any:
        self._read.add(key)
        return super().get(key, default)

    def unread(self) -> dict[str, Any]:
        return {key: value for key, value in self.items() if key not in self._read}

    def under(self, prefix: str) -> "Metadata":
        """Returns the keys that have this prefix, without it."""
        return Metadata((key.removeprefix(prefix), self[key]) for key in self if key.startswith(prefix))

    def typed(self, key: str, kind: type[T], default: T | None = None) -> T:
        """Returns the value if it has that type. A key without a default must be there."""
        value = self[key] if default is None else self.get(key, default)
        if not isinstance(value, kind):
            raise ModelError(f"the GGUF file's {key} has the wrong type: {value!r:.60}")
        return value


@dataclass(frozen=True)
class Strings:
    """This array of strings is decoded only when it is used, since few readers need the vocabulary."""

    data: bytes

    def __iter__(self) -> Iterator[str]:
        data, end = self.data, 0
        while end < len(data):
            start = end + 8
            end = start + LENGTH.unpack_from(data, end)[0]
            yield data[start:end].decode(errors="replace")


def part_names(name: str) -> list[str]:
    """Returns the names of all the parts of a split file, given the name of any one."""
    split = SPLIT_PART.search(name)
    if split is None:
        return [name]
    stem, count = name[: split.start()], max(1, int(split[2]))
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def read_gguf(path: Path) -> tuple[Metadata, dict[str, Place]]:
    parts = [path.with_name(name) for name in part_names(path.name)]
    if missing := [part for part in parts if not part.exists()]:
        raise ModelError(f"a part of the split GGUF file is missing: {missing[0]}")
    metadata, places = _read_part(parts[0])
    if metadata.typed("split.count", int, 1) > len(parts):
        raise ModelError(f"{path} is one of {metadata['split.count']} parts, which must keep their names")
    for part in parts[1:]:
        places += _read_part(part)[1]
    named = {place.name: place for place in places}
    if repeated := [place.name for place in places if named[place.name] is not place]:
        raise ModelError(f"{path} is damaged: it has two tensors named {repeated[0]}")
    return metadata, named


def _read_part(path: Path) -> tuple[Metadata, list[Place]]:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ModelError(f"{path} is not a GGUF file, nor a model folder")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _Header(path, data).read()
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except (struct.error, ValueError, KeyError, OverflowError, RecursionError) as error:
        raise ModelError(f"{path} is truncated or damaged") from error


class _Header:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self._path, self._data, self._position = path, data, 4

    def read(self) -> tuple[Metadata, list[Place]]:
        if (version := self._number("I")) not in (2, 3):
            raise ModelError(f"{self._path} has GGUF version {version}; 2 and 3, little-endian, are read")
        tensors, keys = self._count(), self._count()
        metadata = Metadata((self._string(), self._value(self._number("I"))) for _ in range(keys))
        places = [self._place() for _ in range(tensors)]
        alignment = max(1, metadata.typed("general.alignment", int, 32))
        start = -(-self._position // alignment) * alignment
        places = [replace(place, offset=start + place.offset) for place in places]
        extents = [
            (place, row_bytes(place.dtype, math.prod(place.shape)))
            for place in places
            if place.dtype in BLOCK_SIZES
        ]
        if len(self._data) < (end := max((place.offset + size for place, size in extents), default=0)):
            raise ModelError(f"{self._path} is truncated: it has {len(self._data):,} of {end:,} bytes")
        check_apart(extents)
        return metadata, places

    def _place(self) -> Place:
        name = self._string()
        shape = self._numbers("Q", self._number("I"))[::-1]
        kind, offset = self._number("I"), self._number("Q")
        dtype = TYPE_NAMES.get(kind, f"number {kind}")
        if not shape or shape[-1] % BLOCK_SIZES.get(dtype, (1, 0))[0]:
            raise ValueError("rows must be whole blocks")
        return Place(self._path, offset, dtype, tuple(shape), name)

    def _value(self, kind: int) -> Any:
        if kind == STRING:
            return self._string()
        if kind != ARRAY:
            return self._number(NUMBER_CODES[kind])
        kind, count = self._number("I"), self._count()
        if kind == ARRAY:
            return [self._value(kind) for _ in range(count)]
        if kind != STRING:
            return self._numbers(NUMBER_CODES[kind], count)
        end, data, unpack = self._position, self._data, LENGTH.unpack_from
        for _ in range(count):
            end += 8 + unpack(data, end)[0]
        return Strings(self._take(end - self._position))

    def _string(self) -> str:
        return self._take(self._number("Q")).decode(errors="replace")

    def _count(self) -> int:
        if (count := int(self._number("Q"))) > MAX_ITEMS:
            raise ValueError("no header has so many")
        return count

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(code)))[0]

    def _numbers(self, code: str, count: int) -> list[Any]:
        return list(np.frombuffer(self._take(count * struct.calcsize(code)), f"<{code}").tolist())

    def _take(self, length: int) -> bytes:
        start, self._position = self._position, self._position + length
        if self._position > min(len(self._data), MAX_HEADER_BYTES):
            raise ValueError("past the end")
        return self._data[start : self._position]
