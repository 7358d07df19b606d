"""This module emits the register tiles for attention's int8 keys and values. See backends/int8_kv.py.

Values are widened in a register, and so give the sums that a float32 tile would give. Keys meet queries that
were rounded to 16 bits: a group's dot product is then a whole number, the same by any instruction, and the
groups are added up as floats in order.
"""

from llvmlite import ir
from numba.core import cgutils

from warmstate.backends.cpu.matmul.byte_weights import LANES, REALS, WORDS
from warmstate.backends.cpu.matmul.tile_bytes import PAIRS
from warmstate.backends.cpu.matmul.tile_parts import (
    Panel,
    Prefetches,
    Sums,
    emit_listed_prefetches,
    high_bfloat16,
    new_sums,
    pin,
)
from warmstate.backends.cpu.runtime.host import FLOAT_ROWS, HOST
from warmstate.backends.cpu.runtime.simd import (
    F32,
    I8,
    I16,
    I32,
    I64,
    Builder,
    Value,
    at,
    broadcast,
    call,
    constant,
    emit_fma,
    shuffle,
)
from warmstate.backends.cpu.weights.formats import BLOCK, PANEL
from warmstate.backends.int8_kv import GROUP, SCALES_BYTES, STRIP, STRIP_BYTES

# A tile of queries has for each group [tile row][32 numbers], and then a float32 scale for each row.
# The even ones of each four numbers come first.
QUERY_GROUP_BYTES = 2 * GROUP + 4
QUERY_SCALES_AT = 2 * GROUP * FLOAT_ROWS


def emit_values(b: Builder, codes: Value, scale: Value, lanes: int) -> Value:
    """Dequantises consecutive codes of one group. `codes` and `scale` are pointers."""
    twice = broadcast(b, b.load(at(b, scale, 0, I16)), 2 * lanes)
    factor = high_bfloat16(b, b.bitcast(twice, ir.VectorType(I32, lanes)))
    whole_numbers = b.load(at(b, codes, 0, ir.VectorType(I8, lanes)), align=1)
    return b.fmul(b.sitofp(whole_numbers, factor.type), factor)


def int8_columns(b: Builder, strip: Value, first: Value, panels: int) -> list[Value]:
    """Dequantises a value's strip from the panel `first` on. A tile is no wider than a group."""
    assert panels * PANEL <= GROUP
    codes = b.gep(strip, [b.mul(first, I64(PANEL))])
    scale = b.gep(strip, [b.mul(b.udiv(first, I64(GROUP // PANEL)), I64(2))])
    return [
        emit_values(b, at(b, codes, SCALES_BYTES + lane, I8), scale, HOST.lanes)
        for lane in range(0, panels * PANEL, HOST.lanes)
    ]


def _add_pair_products(b: Builder, total: Value, x: Value, y: Value) -> Value:
    """Adds to each word of `total` the products of its two 16-bit numbers in x and y."""
    if HOST.byte_dot == "vnni":
        operands = b.bitcast(x, WORDS), b.bitcast(y, WORDS)
        return call(b, f"llvm.x86.avx512.vpdpwssd.{32 * LANES}", WORDS, total, *operands)
    if HOST.byte_dot == "maddubs":
        return pin(b, b.add(total, call(b, "llvm.x86.avx2.pmadd.wd", WORDS, x, y)))
    for first in (0, 1):
        halves = [b.sext(shuffle(b, each, each, list(range(first, 2 * LANES, 2))), WORDS) for each in (x, y)]
        total = b.add(total, b.mul(*halves))
    return total


def _add_four_inputs(b: Builder, dots: Sums, codes: list[Value], queries: Value) -> None:
    """A lane's four codes are two pairs of 16-bit numbers: the even ones, and the odd ones."""
    eight = constant(PAIRS, 8)
    odd = [b.bitcast(four, PAIRS) for four in codes]
    even = [b.shl(each, eight) for each in odd]
    for offset, high_bytes in ((0, even), (4, odd)):
        columns = [b.ashr(each, eight) for each in high_bytes]
        for row, row_dots in enumerate(dots):
            pair = b.bitcast(broadcast(b, b.load(at(b, queries, 64 * row + offset, I32)), LANES), PAIRS)
            for column, running in zip(columns, row_dots, strict=True):
                b.store(_add_pair_products(b, b.load(running), column, pair), running)


def emit_key_sums(
    b: Builder, panels: list[Panel], x: Value, depth: Value, rows: int, prefetches: Prefetches | None
) -> Sums:
    """Emits the loop over keys. A panel is 16 keys transposed by words: two scales or four codes a lane."""
    starts = [at(b, panel.start, 4 * lane, I8) for panel in panels for lane in range(0, PANEL, LANES)]
    sums = new_sums(b, REALS, rows, len(starts))

    def words_at(row_offset: Value) -> list[Value]:
        return [b.load(at(b, start, b.mul(row_offset, I64(PANEL)), WORDS), align=4) for start in starts]

    with cgutils.for_range_slice(b, I64(0), depth, I64(GROUP)) as (start, _):
        strip = b.udiv(start, I64(STRIP))
        group = b.udiv(start, I64(GROUP))
        queries = b.gep(x, [b.mul(group, I64(QUERY_GROUP_BYTES * FLOAT_ROWS))])
        codes = b.add(start, b.mul(b.add(strip, I64(1)), I64(SCALES_BYTES)))
        left = b.sub(depth, start)
        length = b.select(b.icmp_signed("<", left, I64(GROUP)), left, I64(GROUP))
        dots = new_sums(b, WORDS, rows, len(starts))
        with cgutils.for_range_slice(b, I64(0), length, I64(4)) as (i, _):
            if prefetches is not None:
                emit_listed_prefetches(
                    b, prefetches, b.udiv(b.add(start, i), I64(4)), 4 * len(panels) * PANEL // BLOCK
                )
            _add_four_inputs(b, dots, words_at(b.add(codes, i)), b.gep(queries, [b.mul(i, I64(2))]))
        shift = broadcast(b, b.select(b.trunc(group, ir.IntType(1)), I32(0), I32(16)), LANES)
        scales = [high_bfloat16(b, b.shl(both, shift)) for both in words_at(b.mul(strip, I64(STRIP_BYTES)))]
        for row, (row_dots, row_sums) in enumerate(zip(dots, sums, strict=True)):
            row_scale = broadcast(b, b.load(at(b, queries, QUERY_SCALES_AT + 4 * row, F32)), LANES)
            for dot, scale, running in zip(row_dots, scales, row_sums, strict=True):
                product = b.fmul(b.sitofp(b.load(dot), REALS), row_scale)
                b.store(emit_fma(b, product, scale, b.load(running)), running)
    return sums
