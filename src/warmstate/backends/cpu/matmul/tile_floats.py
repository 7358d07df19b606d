"""The register tiles for float weights."""

from collections.abc import Callable
from itertools import product

from llvmlite import ir
from numba.core import cgutils

from warmstate.backends.cpu.matmul.compact_tile import emit_pair
from warmstate.backends.cpu.matmul.tile_parts import (
    InOrder,
    Panel,
    Sums,
    is_streaming,
    load_halves,
    new_sums,
    prefetch_upcoming,
    prefetch_weights,
    prefetch_wishes,
    slice_at,
)
from warmstate.backends.cpu.runtime.host import FLOAT_ROWS, HOST
from warmstate.backends.cpu.runtime.simd import (
    F32,
    I16,
    I32,
    I64,
    Builder,
    Value,
    at,
    broadcast,
    constant,
    emit_fma,
)
from warmstate.backends.cpu.weights.formats import BLOCK, FORMATS, PANEL


def _add_products(b: Builder, sums: Sums, columns: list[Value], inputs: Value, k: int) -> None:
    """Of each row's input `k`, counted from `inputs`."""
    for row, row_sums in enumerate(sums):
        value = broadcast(b, b.load(at(b, inputs, 64 * row + 4 * k, F32)), HOST.lanes)
        for column, running in zip(columns, row_sums, strict=True):
            b.store(emit_fma(b, value, column, b.load(running)), running)


def bfloat16_columns(b: Builder, block: Value, first: Value, panels: int) -> list[Value]:
    """Of one input's weights, from that panel on."""
    lanes = HOST.lanes
    reals = ir.VectorType(F32, lanes)
    words = ir.VectorType(I32, lanes)
    start = at(b, block, b.mul(first, I64(2 * PANEL)), I16)
    halves = [
        b.load(at(b, start, lane, ir.VectorType(I16, lanes)), align=2)
        for lane in range(0, panels * PANEL, lanes)
    ]
    return [b.bitcast(b.shl(b.zext(each, words), constant(words, 16)), reals) for each in halves]


def emit_scattered_sums(
    b: Builder,
    addresses: Value,
    columns_at: Callable[[Value], list[Value]],
    panels: int,
    x: Value,
    depth: Value,
    rows: int,
    wishes: Value | None,
) -> Sums:
    """For weights that are not packed: each input's lie at an address of its own."""
    sums = new_sums(b, ir.VectorType(F32, HOST.lanes), rows, panels * PANEL // HOST.lanes)
    with cgutils.for_range(b, b.udiv(depth, I64(4))) as loop:
        first = b.mul(loop.index, I64(4))
        piece_x = b.gep(x, [b.mul(b.udiv(first, I64(16)), I64(64 * FLOAT_ROWS))])
        inputs = b.gep(piece_x, [b.mul(b.urem(first, I64(16)), I64(4))])
        if wishes is not None:
            prefetch_wishes(b, wishes, loop.index, 4 * panels * PANEL // BLOCK)
        for k in range(4):
            address = b.load(at(b, addresses, b.add(first, I64(k)), I64))
            _add_products(b, sums, columns_at(address), inputs, k)
    return sums


def emit_float_sums(
    b: Builder,
    name: str,
    panels: list[Panel],
    weave: int,
    x: Value,
    depth: Value,
    rows: int,
    wishes: Value | None,
) -> Sums:
    layout = FORMATS[name]
    lanes = HOST.lanes
    reals = ir.VectorType(F32, lanes)
    words = ir.VectorType(I32, lanes)
    sums = new_sums(b, reals, rows, len(panels) * PANEL // lanes)
    input_bytes = PANEL * layout.bits // 8  # a panel's weights for one input
    slice_inputs = layout.slice_inputs
    lead_bytes = layout.lead_bytes

    streams = is_streaming(rows, len(panels), weave) and name != "F16"

    def weights(panel: Value, stored: InOrder, k: int, lane: int) -> Value:
        if name == "F32":
            return b.bitcast(stored.vector(k, lane), reals)
        if name == "F16":
            return load_halves(b, panel, k * input_bytes + 2 * lane, lanes)
        pair = emit_pair(b, stored, k // 2, lane, words) if name == "BF12" else stored.vector(k // 2, lane)
        # A bf16 is the top half of a float32. The odd input's is there already.
        if k % 2:
            return b.bitcast(b.and_(pair, constant(words, -65536)), reals)
        return b.bitcast(b.shl(pair, constant(words, 16)), reals)

    with cgutils.for_range(b, b.udiv(depth, I64(16))) as piece:
        piece_x = b.gep(x, [b.mul(piece.index, I64(64 * FLOAT_ROWS))])
        piece_offset = b.add(I64(lead_bytes * weave), b.mul(piece.index, I64(16 * input_bytes * weave)))
        with cgutils.for_range(b, I64(16 // slice_inputs)) as part:
            inputs = b.gep(piece_x, [b.mul(part.index, I64(4 * slice_inputs))])
            offset = b.add(piece_offset, b.mul(part.index, I64(slice_inputs * input_bytes * weave)))
            here = [slice_at(b, panel, offset, slice_inputs * input_bytes) for panel in panels]
            if weave > 1 and not streams:  # panels that are not woven are in scratch memory, and so cached
                prefetch_weights(b, here, slice_inputs * input_bytes)
                prefetch_upcoming(b, panels, b.udiv(offset, I64(weave)), slice_inputs * input_bytes)
            if wishes is not None:
                count = slice_inputs * len(panels) * PANEL // BLOCK
                done = b.add(b.mul(piece.index, I64(16 // slice_inputs)), part.index)
                prefetch_wishes(b, wishes, done, count)
            stored = [InOrder(b, start, lanes, streams) for start in here]
            columns = [
                (start, codes, lane)
                for start, codes in zip(here, stored, strict=True)
                for lane in range(0, PANEL, lanes)
            ]
            together = PANEL // lanes if streams else len(columns)
            for first, k in product(range(0, len(columns), together), range(slice_inputs)):
                some = slice(first, first + together)
                loaded = [weights(start, codes, k, lane) for start, codes, lane in columns[some]]
                _add_products(b, [each[some] for each in sums], loaded, inputs, k)
    if lead_bytes:  # the panel begins with a scale for each output
        leads = [slice_at(b, panel, I64(0), lead_bytes) for panel in panels]
        scales = [
            b.load(at(b, lead, 4 * lane, reals), align=4) for lead in leads for lane in range(0, PANEL, lanes)
        ]
        for row_sums in sums:
            for scale, running in zip(scales, row_sums, strict=True):
                b.store(b.fmul(b.load(running), scale), running)
    return sums
