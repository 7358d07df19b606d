"""The register tiles for attention's keys and values in int8. See kernels/int8_kv.py.

They widen each code in a register, and so give the sums that a float32 tile would give for the same values.
"""

from llvmlite import ir
from numba.core import cgutils

from warmstate.kernels.cpu.matmul.tile_floats import add_products, four_inputs
from warmstate.kernels.cpu.matmul.tile_parts import Panel, Sums, new_sums
from warmstate.kernels.cpu.runtime.host import HOST
from warmstate.kernels.cpu.runtime.simd import F32, I8, I16, I32, I64, Builder, Value, at, broadcast, constant
from warmstate.kernels.cpu.weights.formats import PANEL
from warmstate.kernels.int8_kv import GROUP, SCALES_BYTES, STRIP, STRIP_BYTES


def emit_values(b: Builder, codes: Value, scale: Value, lanes: int) -> Value:
    """From pointers to consecutive codes of one group, and to its scale."""
    reals = ir.VectorType(F32, lanes)
    words = ir.VectorType(I32, lanes)
    twice = b.bitcast(broadcast(b, b.load(at(b, scale, 0, I16)), 2 * lanes), words)
    factor = b.bitcast(b.and_(twice, constant(words, -65536)), reals)
    return b.fmul(b.sitofp(b.load(at(b, codes, 0, ir.VectorType(I8, lanes)), align=1), reals), factor)


def int8_columns(b: Builder, strip: Value, first: Value, panels: int) -> list[Value]:
    """Of a value's strip, from that panel on. A tile is no wider than a group."""
    assert panels * PANEL <= GROUP
    codes = b.gep(strip, [b.mul(first, I64(PANEL))])
    scale = b.gep(strip, [b.mul(b.udiv(first, I64(GROUP // PANEL)), I64(2))])
    return [
        emit_values(b, at(b, codes, SCALES_BYTES + lane, I8), scale, HOST.lanes)
        for lane in range(0, panels * PANEL, HOST.lanes)
    ]


def emit_key_sums(
    b: Builder, panels: list[Panel], x: Value, depth: Value, rows: int, wishes: Value | None
) -> Sums:
    """A panel is the rows of 16 keys, transposed by words: a lane has two scales, or four codes."""
    reals = ir.VectorType(F32, HOST.lanes)
    words = ir.VectorType(I32, HOST.lanes)
    starts = [at(b, panel.start, 4 * lane, I8) for panel in panels for lane in range(0, PANEL, HOST.lanes)]
    sums = new_sums(b, reals, rows, len(starts))

    def load(row_offset: Value) -> list[Value]:
        return [b.load(at(b, start, b.mul(row_offset, I64(PANEL)), words), align=4) for start in starts]

    def code(four: Value, k: int) -> Value:
        return b.sitofp(b.ashr(b.shl(four, constant(words, 24 - 8 * k)), constant(words, 24)), reals)

    with cgutils.for_range_slice(b, I64(0), depth, I64(GROUP)) as (start, _):
        strip = b.udiv(start, I64(STRIP))
        is_second = b.trunc(b.udiv(start, I64(GROUP)), ir.IntType(1))
        shift = broadcast(b, b.select(is_second, I32(0), I32(16)), HOST.lanes)
        scales = [
            b.bitcast(b.and_(b.shl(both, shift), constant(words, -65536)), reals)
            for both in load(b.mul(strip, I64(STRIP_BYTES)))
        ]
        earlier_scales = b.mul(b.add(strip, I64(1)), I64(SCALES_BYTES))
        whole = b.add(start, I64(GROUP))
        stop = b.select(b.icmp_signed("<", whole, depth), whole, depth)
        with cgutils.for_range_slice(b, start, stop, I64(4)) as (first, _):
            inputs = four_inputs(b, x, first, len(panels), wishes)
            fours = load(b.add(earlier_scales, first))
            for k in range(4):
                columns = [b.fmul(code(four, k), scale) for four, scale in zip(fours, scales, strict=True)]
                add_products(b, sums, columns, inputs, k)
    return sums
