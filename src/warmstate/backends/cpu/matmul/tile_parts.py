"""IR that float and quantised tiles share."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from warmstate.backends.cpu.runtime.host import HOST
from warmstate.backends.cpu.runtime.simd import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Builder,
    Value,
    at,
    constant,
    emit_prefetch,
)
from warmstate.backends.cpu.weights.formats import PANEL

STREAMING_ROWS = 4
WISH_BYTES = 128
PREFETCH_BYTES = 4096
SECOND_LEVEL = 2  # that cache can wait for more lines at once than the first

Sums = list[list[Value]]  # [row][vector of columns]: stack cells, which LLVM turns into registers


class Panel(NamedTuple):
    start: Value  # of the panels that it is woven with
    place: Value  # among them
    upcoming: Value | None = None  # see `prefetch_upcoming`


class InOrder:
    """Reads a slice of weights by rising addresses. In another order the processor stops reading ahead."""

    def __init__(self, b: Builder, start: Value, lanes: int, is_strict: bool) -> None:
        self._b = b
        self._start = start
        self._kind = ir.VectorType(I32, lanes)
        self._is_strict = is_strict
        self._loaded: list[Value] = []

    def vector(self, number: int, lane: int) -> Value:
        """From that lane on, of the 64 bytes with that number."""
        lanes = self._kind.count
        index = (number * PANEL + lane) // lanes
        if not self._is_strict:
            return self._load(index)
        while len(self._loaded) <= index:
            self._loaded.append(pin(self._b, self._load(len(self._loaded))))
        return self._loaded[index]

    def _load(self, index: int) -> Value:
        return self._b.load(at(self._b, self._start, 4 * self._kind.count * index, self._kind), align=4)


def pin(b: Builder, vector: Value) -> Value:
    """The same value, through an empty statement that LLVM can neither move nor see through."""
    kind = ir.FunctionType(vector.type, [vector.type])
    return b.asm(kind, "", "=v,0", [vector], side_effect=True)


def is_streaming(rows: int, panels: int, weave: int) -> bool:
    """Whether a tile waits for memory and skips none of it, so that the processor reads ahead by itself."""
    return HOST.reads_ahead and rows <= STREAMING_ROWS and 1 < weave <= panels


def new_sums(b: Builder, kind: Any, rows: int, columns: int) -> Sums:
    return [[cgutils.alloca_once_value(b, constant(kind, 0)) for _ in range(columns)] for _ in range(rows)]


def slice_at(b: Builder, panel: Panel, offset: Value, slice_bytes: int) -> Value:
    """A panel's own slice, among the woven slices that begin at `offset`."""
    return b.gep(panel.start, [b.add(offset, b.mul(panel.place, I64(slice_bytes)))])


def prefetch_weights(b: Builder, panels: list[Value], consumed_bytes: int) -> None:
    for panel in panels:
        for line in range(0, consumed_bytes, 64):
            emit_prefetch(b, at(b, panel, PREFETCH_BYTES + line, I8), SECOND_LEVEL)


def prefetch_upcoming(b: Builder, panels: list[Panel], offset: Value, consumed_bytes: int) -> None:
    """For a tile that takes one panel of a weave at a time, and so reads every other slice.

    Memory is slow at that. So each pass fetches its share of the next weave, as one stream.
    `offset` is how much of its own panel the tile has read.
    """
    for panel in panels:
        if panel.upcoming is not None:
            for line in range(0, consumed_bytes, 64):
                emit_prefetch(b, at(b, b.gep(panel.upcoming, [offset]), line, I8), SECOND_LEVEL)


def prefetch_wishes(b: Builder, wishes: Value, turn: Value, count: int) -> None:
    """`count` in each turn, so that memory and the multipliers work at the same time."""
    for number in range(count):
        address = b.inttoptr(
            b.load(at(b, wishes, b.add(b.mul(turn, I64(count)), I64(number)), I64)), I8.as_pointer()
        )
        for line in range(0, WISH_BYTES, 64):
            emit_prefetch(b, at(b, address, line, I8), SECOND_LEVEL)


def load_halves(b: Builder, pointer: Value, offset: int, lanes: int) -> Value:
    reals = ir.VectorType(F32, lanes)
    words = ir.VectorType(I32, lanes)
    halves = b.load(at(b, pointer, offset, ir.VectorType(I16, lanes)), align=2)
    if HOST.converts_halves:
        return b.fpext(b.bitcast(halves, ir.VectorType(ir.HalfType(), lanes)), reals)
    # Sign extension fills the three exponent bits that float16 lacks; clear them, then fix the bias.
    bits = b.and_(b.shl(b.sext(halves, words), constant(words, 13)), constant(words, -0x70000001))
    return b.fmul(b.bitcast(bits, reals), constant(reals, 2.0**112))
