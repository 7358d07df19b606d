"""Register tiles of the matrix product, written as LLVM IR.

Each output is one chain of FMAs over the depth, in order, whatever the tile's shape. So a row's bits do not
depend on the rows beside it.
"""

from itertools import product
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from warmstate.kernels.cpu.matmul.compact_tile import emit_pair
from warmstate.kernels.cpu.matmul.tile_bytes import emit_byte_sums
from warmstate.kernels.cpu.matmul.tile_parts import (
    InOrder,
    Panel,
    Sums,
    is_streaming,
    load_halves,
    new_sums,
    prefetch_upcoming,
    prefetch_weights,
    slice_at,
)
from warmstate.kernels.cpu.runtime.host import FLOAT_ROWS, HOST, Shapes
from warmstate.kernels.cpu.runtime.simd import (
    F32,
    I8,
    I32,
    I64,
    INT,
    Builder,
    Value,
    at,
    broadcast,
    constant,
    emit_fma,
)
from warmstate.kernels.cpu.weights.formats import BLOCK, FORMATS, PANEL, WEAVE


class Operands(NamedTuple):
    """For one block of weights and one tile of packed rows: out[r] = keep[r] * out[r] + weights(tile[r])."""

    weights: int
    panel_bytes: int
    tile: int
    rows: int
    depth: int
    out: int
    out_stride: int
    keep: int  # the address of a float for each row, or 0 to overwrite `out`


def tile_shapes(format_name: str) -> Shapes:
    return HOST.byte_tiles if FORMATS[format_name].quantised else HOST.float_tiles


def _emit_float_sums(
    b: Builder, name: str, panels: list[Panel], weave: int, x: Value, depth: Value, rows: int
) -> Sums:
    layout = FORMATS[name]
    lanes = HOST.lanes
    reals = ir.VectorType(F32, lanes)
    words = ir.VectorType(I32, lanes)
    sums = new_sums(b, reals, rows, len(panels) * PANEL // lanes)
    input_bytes = PANEL * layout.bits // 8  # a panel's weights for one input
    slice_inputs = layout.slice_inputs
    lead_bytes = layout.lead_bytes

    streams = is_streaming(rows, weave) and name != "F16"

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
                for row, row_sums in enumerate(sums):
                    value = broadcast(b, b.load(at(b, inputs, 64 * row + 4 * k, F32)), lanes)
                    for column, running in zip(loaded, row_sums[some], strict=True):
                        b.store(emit_fma(b, value, column, b.load(running)), running)
    if lead_bytes:  # the panel begins with a scale for each output
        leads = [slice_at(b, panel, I64(0), lead_bytes) for panel in panels]
        scales = [
            b.load(at(b, lead, 4 * lane, reals), align=4) for lead in leads for lane in range(0, PANEL, lanes)
        ]
        for row_sums in sums:
            for scale, running in zip(scales, row_sums, strict=True):
                b.store(b.fmul(b.load(running), scale), running)
    return sums


def _emit_stores(b: Builder, sums: Sums, out: Value, stride: Value, rows: Value, keep: Value) -> None:
    for row, row_sums in enumerate(sums):
        with b.if_then(b.icmp_signed("<", I64(row), rows)):
            values = [b.load(running) for running in row_sums]
            kind = values[0].type
            start = b.gep(out, [b.mul(stride, I64(4 * row))])
            targets = [at(b, start, 4 * kind.count * column, kind) for column in range(len(values))]
            with b.if_else(b.icmp_signed("==", keep, I64(0))) as (overwrite, accumulate):
                with overwrite:
                    for value, target in zip(values, targets, strict=True):
                        b.store(value, target, align=4)
                with accumulate:
                    kept = b.load(at(b, b.inttoptr(keep, F32.as_pointer()), row, F32))
                    factor = broadcast(b, kept, kind.count)
                    for value, target in zip(values, targets, strict=True):
                        b.store(emit_fma(b, factor, b.load(target, align=4), value), target, align=4)


def _tile_panels(b: Builder, given: Operands, first: Value, width: int, weave: int) -> list[Panel]:
    """The `width` panels of a block from number `first` on."""
    weights = b.inttoptr(given.weights, I8.as_pointer())
    panels = []
    for number in range(width):
        if width >= weave:  # the tile takes whole weaves, so each place is a constant
            place = I64(number % weave)
            leader = b.add(first, I64(number - number % weave))
        else:
            place = b.urem(b.add(first, I64(number)), I64(weave))
            leader = b.sub(b.add(first, I64(number)), place)
        upcoming = None
        if width < weave:
            upcoming = b.gep(weights, [b.mul(b.add(first, I64(number + weave)), given.panel_bytes)])
        panels.append(Panel(b.gep(weights, [b.mul(leader, given.panel_bytes)]), place, upcoming))
    return panels


def _emit_block(b: Builder, format_name: str, weave: int, given: Operands) -> None:
    """Code for every tile shape. The lowest that holds the rows runs."""
    emit_sums = emit_byte_sums if FORMATS[format_name].quantised else _emit_float_sums
    tile = b.inttoptr(given.tile, I8.as_pointer())
    out = b.inttoptr(given.out, I8.as_pointer())
    lower = 0
    for height, width in tile_shapes(format_name):
        is_needed = b.icmp_signed(">", given.rows, I64(lower))
        is_enough = b.icmp_signed("<=", given.rows, I64(height))
        with (
            b.if_then(b.and_(is_needed, is_enough)),
            cgutils.for_range(b, I64(BLOCK // PANEL // width)) as part,
        ):
            first = b.mul(part.index, I64(width))
            panels = _tile_panels(b, given, first, width, weave)
            sums = emit_sums(b, format_name, panels, weave, tile, given.depth, height)
            target = b.gep(out, [b.mul(first, I64(4 * PANEL))])
            _emit_stores(b, sums, target, given.out_stride, given.rows, given.keep)
        lower = height


def _multiply_block(_: Any, name: Any, woven: Any, operands: Any) -> Any:
    """multiply_block(format, woven, Operands(...)). The first two must be constants."""
    if not isinstance(name, types.StringLiteral) or not isinstance(woven, types.BooleanLiteral):
        return None
    weave = WEAVE if woven.literal_value else 1

    def generate(context: Any, b: Builder, signature: Any, values: Any) -> Value:
        fields = zip(cgutils.unpack_tuple(b, values[2]), operands, strict=True)
        given = Operands(*(context.cast(b, value, kind, INT) for value, kind in fields))
        _emit_block(b, name.literal_value, weave, given)
        return context.get_dummy_value()

    return types.void(name, woven, operands), generate


multiply_block: Any = intrinsic(prefer_literal=True)(_multiply_block)
