"""This module emits the register tiles for float weights, among them the 12-bit weights of compact.py."""

from collections.abc import Callable
from itertools import product

from llvmlite import ir
from numba import types
from numba.core import cgutils

from warmstate.backends.cpu.matmul.tile_parts import (
    InOrder,
    Panel,
    Prefetches,
    Sums,
    emit_listed_prefetches,
    group_offsets,
    high_bfloat16,
    is_streaming,
    load_fp8,
    load_halves,
    new_sums,
    prefetch_weights,
    slice_at,
)
from warmstate.backends.cpu.runtime.host import FLOAT_ROWS, HOST
from warmstate.backends.cpu.runtime.prefetching import emit_stream_prefetches
from warmstate.backends.cpu.runtime.simd import (
    F32,
    I8,
    I16,
    I32,
    I64,
    INT,
    Builder,
    Value,
    at,
    broadcast,
    constant,
    emit_fma,
    floats,
    helper,
    load,
    primitive,
    store,
)
from warmstate.backends.cpu.weights.compact import FOURTH_PAIR_BITS, OWN_BITS
from warmstate.backends.cpu.weights.formats import BLOCK, FORMATS, GROUP, INTERLEAVE, PANEL


def _bf12_pair(b: Builder, stored: InOrder, pair: int, lane: int, words: ir.VectorType) -> Value:
    """Returns the weights of two inputs from a BF12 slice of eight, laid out as in BF16."""

    def in_both_halves(mask: int) -> Value:
        return constant(words, mask * 0x10001)

    if pair < 3:
        return b.and_(stored.vector(pair, lane), in_both_halves(OWN_BITS))
    gathered = constant(words, 0)
    for number, mask, shift in FOURTH_PAIR_BITS:
        shift_back = b.lshr if shift > 0 else b.shl
        moved = shift_back(stored.vector(number, lane), constant(words, abs(shift)))
        gathered = b.or_(gathered, b.and_(moved, in_both_halves(mask)))
    return gathered


@primitive(types.void, INT, INT, INT)
def _widen_slice(b: Builder, source: Value, end: Value, target: Value) -> None:
    words = ir.VectorType(I32, PANEL)
    source = b.inttoptr(source, I8.as_pointer())
    target = b.inttoptr(target, I8.as_pointer())
    emit_stream_prefetches(b, source, 3 * 64, end)
    pairs = [_bf12_pair(b, InOrder(b, source, PANEL, is_strict=False), pair, 0, words) for pair in range(4)]
    for pair, value in enumerate(pairs):
        b.store(value, at(b, target, 64 * pair, words), align=4)


@helper
def widen(source: int, end: int, target: int, depth: int) -> None:
    """Expands one BF12 block to BF12_WIDE. If many rows use it, taking the bits apart once is cheaper."""
    for _ in range(BLOCK // PANEL // INTERLEAVE):
        for _ in range(INTERLEAVE):  # Each panel's scales come first.
            store(floats(target), 0, load(floats(source), 0))
            source += 64
            target += 64
        for _ in range(INTERLEAVE * depth // 8):
            _widen_slice(source, end, target)
            source += 3 * 64
            target += 4 * 64


def _add_products(b: Builder, sums: Sums, columns: list[Value], inputs: Value, k: int) -> None:
    """Adds each row's input number `k`, counted from `inputs`, times the columns to that row's sums."""
    for row, row_sums in enumerate(sums):
        value = broadcast(b, b.load(at(b, inputs, 64 * row + 4 * k, F32)), HOST.lanes)
        for column, running in zip(columns, row_sums, strict=True):
            b.store(emit_fma(b, value, column, b.load(running)), running)


def bfloat16_columns(b: Builder, block: Value, first: Value, panels: int) -> list[Value]:
    """Loads one input's weights as float32 vectors, from the panel `first` on."""
    lanes = HOST.lanes
    reals = ir.VectorType(F32, lanes)
    words = ir.VectorType(I32, lanes)
    start = at(b, block, b.mul(first, I64(2 * PANEL)), I16)
    shorts = ir.VectorType(I16, lanes)
    halves = [b.load(at(b, start, lane, shorts), align=2) for lane in range(0, panels * PANEL, lanes)]
    return [b.bitcast(b.shl(b.zext(each, words), constant(words, 16)), reals) for each in halves]


def emit_scattered_sums(
    b: Builder,
    addresses: Value,
    columns_at: Callable[[Value], list[Value]],
    panels: int,
    x: Value,
    depth: Value,
    rows: int,
    prefetches: Prefetches | None,
) -> Sums:
    """Emits the loop for weights that are not packed, where each input's lie at an address of their own."""
    sums = new_sums(b, ir.VectorType(F32, HOST.lanes), rows, panels * PANEL // HOST.lanes)
    with cgutils.for_range(b, b.udiv(depth, I64(4))) as loop:
        first = b.mul(loop.index, I64(4))
        piece_x = b.gep(x, [b.mul(b.udiv(first, I64(16)), I64(64 * FLOAT_ROWS))])
        inputs = b.gep(piece_x, [b.mul(b.urem(first, I64(16)), I64(4))])
        if prefetches is not None:
            emit_listed_prefetches(b, prefetches, loop.index, 4 * panels * PANEL // BLOCK)
        for k in range(4):
            address = b.load(at(b, addresses, b.add(first, I64(k)), I64))
            _add_products(b, sums, columns_at(address), inputs, k)
    return sums


def emit_float_sums(
    b: Builder,
    name: str,
    panels: list[Panel],
    interleave: int,
    x: Value,
    depth: Value,
    rows: int,
    prefetches: Prefetches | None,
) -> Sums:
    layout = FORMATS[name]
    lanes = HOST.lanes
    reals = ir.VectorType(F32, lanes)
    words = ir.VectorType(I32, lanes)
    sums = new_sums(b, reals, rows, len(panels) * PANEL // lanes)
    input_bytes = PANEL * layout.bits // 8  # One input's weights in a panel take this much.
    slice_inputs = layout.slice_inputs
    lead_bytes = layout.lead_bytes

    streams = is_streaming(rows, len(panels), interleave) and name != "F16" and layout.bits > 8

    def weights(panel: Value, header: Value, stored: InOrder, k: int, lane: int) -> Value:
        if layout.bits == 8:
            codes = load_fp8(b, panel, k * input_bytes + lane, lanes)
            return b.fmul(codes, b.load(at(b, header, 4 * lane, reals), align=4)) if layout.factors else codes
        if name == "F32":
            return b.bitcast(stored.vector(k, lane), reals)
        if name == "F16":
            return load_halves(b, panel, k * input_bytes + 2 * lane, lanes)
        pair = _bf12_pair(b, stored, k // 2, lane, words) if name == "BF12" else stored.vector(k // 2, lane)
        return high_bfloat16(b, pair) if k % 2 else b.bitcast(b.shl(pair, constant(words, 16)), reals)

    with cgutils.for_range(b, b.udiv(depth, I64(16))) as piece:
        piece_x = b.gep(x, [b.mul(piece.index, I64(64 * FLOAT_ROWS))])
        piece_offset = b.add(
            I64(lead_bytes * interleave), b.mul(piece.index, I64(16 * input_bytes * interleave))
        )
        group_offset, header_offset = group_offsets(b, layout, b.udiv(piece.index, I64(GROUP // 16)))
        if layout.factors:
            within_group = b.mul(b.urem(piece.index, I64(GROUP // 16)), I64(16 * input_bytes))
            piece_offset = b.mul(b.add(group_offset, within_group), I64(interleave))
        headers = [
            slice_at(b, each, b.mul(header_offset, I64(interleave)), layout.header_bytes) for each in panels
        ]
        if interleave > 1:  # Panels that are not interleaved are in scratch, and so cached.
            prefetch_weights(b, panels, b.udiv(piece_offset, I64(interleave)), 16 * input_bytes, streams)
        with cgutils.for_range(b, I64(16 // slice_inputs)) as part:
            inputs = b.gep(piece_x, [b.mul(part.index, I64(4 * slice_inputs))])
            offset = b.add(piece_offset, b.mul(part.index, I64(slice_inputs * input_bytes * interleave)))
            here = [slice_at(b, panel, offset, slice_inputs * input_bytes) for panel in panels]
            if prefetches is not None:
                count = slice_inputs * len(panels) * PANEL // BLOCK
                done = b.add(b.mul(piece.index, I64(16 // slice_inputs)), part.index)
                emit_listed_prefetches(b, prefetches, done, count)
            stored = zip(here, headers, [InOrder(b, start, lanes, streams) for start in here], strict=True)
            columns = [(*each, lane) for each in stored for lane in range(0, PANEL, lanes)]
            together = PANEL // lanes if streams else len(columns)
            for first, k in product(range(0, len(columns), together), range(slice_inputs)):
                some = slice(first, first + together)
                loaded = [
                    weights(start, header, codes, k, lane) for start, header, codes, lane in columns[some]
                ]
                _add_products(b, [each[some] for each in sums], loaded, inputs, k)
    if lead_bytes:  # The panel begins with a scale for each output.
        leads = [slice_at(b, panel, I64(0), lead_bytes) for panel in panels]
        scales = [
            b.load(at(b, lead, 4 * lane, reals), align=4) for lead in leads for lane in range(0, PANEL, lanes)
        ]
        for row_sums in sums:
            for scale, running in zip(scales, row_sums, strict=True):
                b.store(b.fmul(b.load(running), scale), running)
    return sums
