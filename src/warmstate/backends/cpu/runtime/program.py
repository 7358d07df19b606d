"""A program holds one step's stages, with the activations and constants that they point to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from warmstate.backends.cpu.runtime.compiler import Compiler
from warmstate.backends.cpu.runtime.simd import Pointer, floats, inlined
from warmstate.backends.cpu.runtime.stages import Stages
from warmstate.backends.cpu.runtime.structs import Struct, pack
from warmstate.backends.matrix import Bytes, Floats
from warmstate.system.region import Region, round_up

ARENA_BYTES = 8 << 30  # This is only address space.
CACHE_LINE_BYTES = 64
PADDED_COLUMNS = 64  # A matrix product writes whole blocks of this many outputs.


class Buffer(NamedTuple):
    """A buffer is [rows, width] floats. Rows are `stride` floats apart, readable up to a multiple of 64."""

    address: int
    rows: int
    width: int
    stride: int


NO_BUFFER = Buffer(address=0, rows=0, width=0, stride=0)


@inlined
def row_of(buffer: Buffer, row: int) -> Pointer:
    return floats(buffer.address + 4 * row * buffer.stride)


def address_of(vector: Floats | None) -> int:
    return 0 if vector is None else vector.ctypes.data


def padded_stride(width: int) -> int:
    """Returns an odd number of cache lines in floats, so that rows do not compete for the same cache sets."""
    return round_up(width, PADDED_COLUMNS) + CACHE_LINE_BYTES // 4


def new_arena() -> Region:
    """Returns memory for activations. Programs run one at a time, so they all share it."""
    return Region(1, ARENA_BYTES, huge_pages=True, grows=True)


class Program:
    def __init__(self, compiler: Compiler, arena: Region, threads: int, on_add: Callable[[], None]) -> None:
        self.threads = threads  # This many threads will run the program.
        self.stages = Stages()
        self._compiler = compiler
        self._arena = arena
        self._on_add = on_add
        self._used_bytes = 0
        self._constants: list[Bytes] = []

    def add(
        self,
        source: Callable[..., Any],
        tasks: int,
        arguments: Struct,
        variant: str = "",
        independent: bool = False,
    ) -> None:
        """Appends a stage. See `Compiler.kernel` and `Stages.add`."""
        self.stages.add(self._compiler.kernel(source, variant), tasks, arguments, independent)
        self._on_add()

    def reserve(self, size_bytes: int) -> int:
        """Returns the address of memory that is free again when the scope ends."""
        address = self._arena.address + self._used_bytes
        self._used_bytes += round_up(size_bytes, CACHE_LINE_BYTES)
        if self._used_bytes > ARENA_BYTES:
            raise MemoryError("the step is too large: lower --step-tokens")
        self._arena.grow(self._used_bytes)
        return address

    def buffer(self, rows: int, width: int) -> Buffer:
        stride = padded_stride(width)
        return Buffer(self.reserve(4 * rows * stride), rows, width, stride)

    def constant_table(self, entries: list[Any]) -> int:
        """Returns the address of an array of structs that lives as long as the program."""
        table = np.frombuffer(b"".join(map(pack, entries)), np.uint8)
        self._constants.append(table)
        return table.ctypes.data

    def view(self, buffer: Buffer) -> Floats:
        start = buffer.address - self._arena.address
        flat = self._arena.units[0, start : start + 4 * buffer.rows * buffer.stride].view(np.float32)
        return flat.reshape(buffer.rows, buffer.stride)[:, : buffer.width]

    @contextmanager
    def scope(self) -> Iterator[None]:
        used_bytes = self._used_bytes
        yield
        self._used_bytes = used_bytes
