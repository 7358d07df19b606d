"""These helpers emit the LLVM IR that float and quantised tiles share."""

from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from warmstate.backends.cpu.runtime.host import HOST
from warmstate.backends.cpu.runtime.prefetching import PAGE_BYTES, SECOND_LEVEL, emit_stream_prefetches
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
from warmstate.backends.cpu.weights.formats import INTERLEAVE, PANEL, Format

STREAMING_ROWS = HOST.lanes // 4
LISTED_BYTES = 128

Sums = list[list[Value]]  # These are stack cells by row and column, which LLVM turns into registers.


class Panel(NamedTuple):
    start: Value  # The panels that are interleaved with this one start here.
    place: Value  # This is its position among them.
    upcoming: Value | None  # See `prefetch_weights`.
    end: Value  # See Operands.


class Prefetches(NamedTuple):
    addresses: Value  # This points to a list, or is 0 if there is nothing to prefetch.
    first: Value  # The tile begins with this entry.


class InOrder:
    """This reads a slice of weights by rising addresses. Any other order stops hardware prefetching."""

    def __init__(self, b: Builder, start: Value, lanes: int, is_strict: bool) -> None:
        self._b = b
        self._start = start
        self._kind = ir.VectorType(I32, lanes)
        self._is_strict = is_strict
        self._loaded: list[Value] = []

    def vector(self, number: int, lane: int) -> Value:
        """Returns the 64-byte vector with that number, from `lane` on."""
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
    """Passes the value through an empty statement that LLVM can neither move nor see through."""
    kind = ir.FunctionType(vector.type, [vector.type])
    return b.asm(kind, "", "=v,0", [vector], side_effect=True)


def is_streaming(rows: int, panels: int, interleave: int) -> bool:
    """Says whether a tile is memory-bound and skips no bytes, so that the hardware can read ahead."""
    return HOST.reads_ahead and rows <= STREAMING_ROWS and 1 < interleave <= panels


def new_sums(b: Builder, kind: Any, rows: int, columns: int) -> Sums:
    return [[cgutils.alloca_once_value(b, constant(kind, 0)) for _ in range(columns)] for _ in range(rows)]


def slice_at(b: Builder, panel: Panel, offset: Value, slice_bytes: int) -> Value:
    """Returns a panel's own slice among the interleaved slices that begin at `offset`."""
    return b.gep(panel.start, [b.add(offset, b.mul(panel.place, I64(slice_bytes)))])


def group_offsets(b: Builder, layout: Format, group: Value) -> tuple[Value, Value]:
    """Returns where the group with that number, and its header, would begin in a panel that lay alone."""
    offset = b.mul(group, I64(layout.group_bytes))
    if not layout.factors:
        return offset, I64(0)
    headers = b.udiv(group, I64(layout.groups_per_header))
    header_offset = b.mul(headers, I64(layout.header_bytes + layout.groups_per_header * layout.group_bytes))
    return b.add(offset, b.mul(b.add(headers, I64(1)), I64(layout.header_bytes))), header_offset


def prefetch_weights(
    b: Builder, panels: list[Panel], offset: Value, consumed_bytes: int, streams: bool
) -> None:
    """Prefetches for a turn that reads `consumed_bytes` of each panel, of which `offset` bytes are behind it.

    A tile that takes one panel at a time reads every other slice, and memory is slow at that. So it also
    prefetches a share of the next pair of panels as one stream.
    """
    if streams and not HOST.non_temporal:
        return  # An ordinary prefetch would only disturb the hardware's own.
    panel = panels[0]
    position = slice_at(b, panel, b.mul(offset, I64(INTERLEAVE)), consumed_bytes)
    if panel.upcoming is None:
        emit_stream_prefetches(b, position, INTERLEAVE * consumed_bytes, panel.end)
        return
    for line in range(0, consumed_bytes, 64):
        emit_prefetch(b, at(b, position, PAGE_BYTES + line, I8), SECOND_LEVEL)
    emit_stream_prefetches(b, b.gep(panel.upcoming, [offset]), consumed_bytes, panel.end)


def emit_listed_prefetches(b: Builder, prefetches: Prefetches, turn: Value, count: int) -> None:
    """Prefetches `count` listed addresses in each turn, so that memory and the multipliers overlap."""
    with b.if_then(b.icmp_signed("!=", prefetches.addresses, I64(0))):
        entry = b.add(prefetches.first, b.mul(turn, I64(count)))
        addresses = b.gep(b.inttoptr(prefetches.addresses, I64.as_pointer()), [entry])
        for number in range(count):
            address = b.inttoptr(b.load(at(b, addresses, number, I64)), I8.as_pointer())
            for line in range(0, LISTED_BYTES, 64):
                emit_prefetch(b, at(b, address, line, I8), SECOND_LEVEL)


def high_bfloat16(b: Builder, words: Value) -> Value:
    """Returns the bf16 in the top half of each word as a float32."""
    return b.bitcast(b.and_(words, constant(words.type, -65536)), ir.VectorType(F32, words.type.count))


def load_halves(b: Builder, pointer: Value, offset: int, lanes: int) -> Value:
    return _from_halves(b, b.load(at(b, pointer, offset, ir.VectorType(I16, lanes)), align=2))


def load_fp8(b: Builder, pointer: Value, offset: int, lanes: int) -> Value:
    """Returns E4M3 values, FP8_IN_HALF times too small. Going through float16 avoids slow denormals."""
    shorts = ir.VectorType(I16, lanes)
    codes = b.sext(b.load(at(b, pointer, offset, ir.VectorType(I8, lanes)), align=1), shorts)
    return _from_halves(b, b.and_(b.shl(codes, constant(shorts, 7)), constant(shorts, ~0x4000)))


def _from_halves(b: Builder, halves: Value) -> Value:
    lanes = halves.type.count
    reals = ir.VectorType(F32, lanes)
    words = ir.VectorType(I32, lanes)
    if HOST.converts_halves:
        return b.fpext(b.bitcast(halves, ir.VectorType(ir.HalfType(), lanes)), reals)
    # Sign extension fills the three exponent bits that float16 lacks; clear them, then fix the bias.
    bits = b.and_(b.shl(b.sext(halves, words), constant(words, 13)), constant(words, -0x70000001))
    return b.fmul(b.bitcast(bits, reals), constant(reals, 2.0**112))
