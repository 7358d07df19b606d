"""Register tiles of the matrix product, written as LLVM IR.

Each output is one chain of FMAs over the depth, in order, whatever the tile's shape. So a row's bits do not
depend on the rows beside it.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from warmstate.kernels.cpu.matmul.compact_tile import emit_pair
from warmstate.kernels.cpu.matmul.tile_bytes import emit_byte_sums
from warmstate.kernels.cpu.matmul.tile_parts import Panel, Sums, load_halves, new_sums, prefetch_weights, turn
from warmstate.kernels.cpu.runtime.host import HOST, Shapes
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


def tile_shapes(format_name: str) -> Shapes:
    return HOST.byte_tiles if FORMATS[format_name].quantised else HOST.float_tiles


def _emit_float_sums(
    b: Builder, name: str, panels: list[Panel], weave: int, x: Value, depth: Value, rows: int
) -> Sums:
    lanes, tile_rows = HOST.lanes, HOST.float_tiles[-1][0]
    reals, words = ir.VectorType(F32, lanes), ir.VectorType(I32, lanes)
    sums = new_sums(b, reals, rows, len(panels) * PANEL // lanes)
    input_bytes, turn_inputs = PANEL * FORMATS[name].bits // 8, FORMATS[name].turn_inputs
    lead_bytes = FORMATS[name].lead_bytes

    def weights(panel: Value, k: int, lane: int) -> Value:
        if name == "F32":
            return b.load(at(b, panel, k * input_bytes + 4 * lane, reals), align=4)
        if name == "F16":
            return load_halves(b, panel, k * input_bytes + 2 * lane, lanes)
        if name == "BF12":
            pair = emit_pair(b, panel, k // 2, lane, words)
        else:
            pair = b.load(at(b, panel, k // 2 * 2 * input_bytes + 4 * lane, words), align=4)
        return b.bitcast(
            b.and_(pair, constant(words, -65536)) if k % 2 else b.shl(pair, constant(words, 16)), reals
        )

    with cgutils.for_range(b, b.udiv(depth, I64(16))) as piece:
        piece_x = b.gep(x, [b.mul(piece.index, I64(64 * tile_rows))])
        piece_offset = b.add(I64(lead_bytes * weave), b.mul(piece.index, I64(16 * input_bytes * weave)))
        with cgutils.for_range(b, I64(16 // turn_inputs)) as part:
            inputs = b.gep(piece_x, [b.mul(part.index, I64(4 * turn_inputs))])
            offset = b.add(piece_offset, b.mul(part.index, I64(turn_inputs * input_bytes * weave)))
            here = [turn(b, panel, offset, turn_inputs * input_bytes) for panel in panels]
            if weave > 1:  # panels that are not woven are in scratch memory, and so in the cache
                prefetch_weights(b, here, turn_inputs * input_bytes)
            for k in range(turn_inputs):
                columns = [weights(panel, k, lane) for panel in here for lane in range(0, PANEL, lanes)]
                for row, row_sums in enumerate(sums):
                    value = broadcast(b, b.load(at(b, inputs, 64 * row + 4 * k, F32)), lanes)
                    for column, running in zip(columns, row_sums, strict=True):
                        b.store(emit_fma(b, value, column, b.load(running)), running)
    if lead_bytes:
        leads = [turn(b, panel, I64(0), lead_bytes) for panel in panels]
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
            kind, start = values[0].type, b.gep(out, [b.mul(stride, I64(4 * row))])
            targets = [at(b, start, 4 * kind.count * column, kind) for column in range(len(values))]
            with b.if_else(b.icmp_signed("==", keep, I64(0))) as (overwrite, accumulate):
                with overwrite:
                    for value, target in zip(values, targets, strict=True):
                        b.store(value, target, align=4)
                with accumulate:
                    factor = broadcast(
                        b, b.load(at(b, b.inttoptr(keep, F32.as_pointer()), row, F32)), kind.count
                    )
                    for value, target in zip(values, targets, strict=True):
                        b.store(emit_fma(b, factor, b.load(target, align=4), value), target, align=4)


def _multiply_block(_: Any, name: Any, woven: Any, *arguments: Any) -> Any:
    """multiply_block(format, woven, weights, panel_bytes, x, depth, out, out_stride, rows, keep)

    For one block of weights and one tile of packed rows: out[r] = keep[r] * out[r] + weights(x[r]).
    Pointers are addresses. With `keep` 0, `out` is overwritten.
    """
    if not isinstance(name, types.StringLiteral) or not isinstance(woven, types.BooleanLiteral):
        return None
    format_name, weave = name.literal_value, WEAVE if woven.literal_value else 1
    emit_sums = emit_byte_sums if FORMATS[format_name].quantised else _emit_float_sums

    def generate(context: Any, b: Builder, signature: Any, values: Any) -> Value:
        given = zip(cgutils.unpack_tuple(b, values[2]), arguments, strict=True)
        weights, panel_bytes, x, depth, out, stride, rows, keep = (
            context.cast(b, *each, INT) for each in given
        )
        weights, x, out = (b.inttoptr(address, I8.as_pointer()) for address in (weights, x, out))
        smaller = 0
        for height, width in tile_shapes(format_name):
            suits = b.and_(b.icmp_signed(">", rows, I64(smaller)), b.icmp_signed("<=", rows, I64(height)))
            with b.if_then(suits), cgutils.for_range(b, I64(BLOCK // PANEL // width)) as part:
                first = b.mul(part.index, I64(width))
                panels = []
                for number in range(width):
                    place = (
                        I64(number % weave)
                        if width >= weave
                        else b.urem(b.add(first, I64(number)), I64(weave))
                    )
                    leader = (
                        b.add(first, I64(number - number % weave))
                        if width >= weave
                        else b.sub(b.add(first, I64(number)), place)
                    )
                    panels.append((b.gep(weights, [b.mul(leader, panel_bytes)]), place))
                sums = emit_sums(b, format_name, panels, weave, x, depth, height)
                _emit_stores(b, sums, b.gep(out, [b.mul(first, I64(4 * PANEL))]), stride, rows, keep)
            smaller = height
        return context.get_dummy_value()

    return types.void(name, woven, types.StarArgTuple.from_types(arguments)), generate


multiply_block: Any = intrinsic(prefer_literal=True)(_multiply_block)
