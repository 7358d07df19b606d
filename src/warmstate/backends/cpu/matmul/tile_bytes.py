"""The register tile for quantised weights.

Rows come rounded to int8 in groups of 32. A group's dot product is a whole number, the same by any
instruction, and the groups are added up as floats in order.
"""

from collections.abc import Callable, Sequence
from itertools import product

from llvmlite import ir
from numba.core import cgutils

from warmstate.backends.cpu.matmul.arm_dots import emit_arm_dots
from warmstate.backends.cpu.matmul.byte_weights import (
    BYTES,
    LANES,
    REALS,
    WORDS,
    Column,
    code_offset,
    is_wide,
    steps_in_16_bits,
)
from warmstate.backends.cpu.matmul.inputs import PARTS_AT, ROUNDED_BYTES, SCALE_AT, SUM_AT
from warmstate.backends.cpu.matmul.tile_parts import Sums, new_sums, pin
from warmstate.backends.cpu.runtime.host import BYTE_ROWS, HOST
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
)
from warmstate.backends.cpu.weights.formats import GROUP, PANEL, STEPS, Format

PAIRS = ir.VectorType(I16, 2 * LANES)


def _signed_byte(b: Builder, words: Value, bits_above: int) -> Value:
    return b.ashr(b.shl(words, constant(WORDS, bits_above)), constant(WORDS, 24))


class _Dot:
    """A running dot product of four bytes in each lane."""

    def __init__(self, b: Builder, layout: Format, start: Value) -> None:
        self._b = b
        self._signed = is_wide(layout)
        self._sum = start
        self._pairs: Value | None = None  # 16-bit sums that have not been added to `_sum` yet
        self._pending = 0
        self._pending_limit = steps_in_16_bits(layout)

    def add(self, codes: Value, inputs: Value) -> None:
        b = self._b
        if HOST.byte_dot == "vnni":
            self._sum = call(b, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, self._sum, codes, inputs)
        elif HOST.byte_dot == "maddubs":
            self._add_pairs(b.bitcast(codes, BYTES), b.bitcast(inputs, BYTES))
        else:
            for shift in (0, 8, 16, 24):
                product = b.mul(_signed_byte(b, codes, shift), _signed_byte(b, inputs, shift))
                self._sum = b.add(self._sum, product)

    def result(self) -> Value:
        assert self._pairs is None
        return self._sum

    def _add_pairs(self, codes: Value, inputs: Value) -> None:
        b = self._b
        if self._signed:  # the instruction wants unsigned codes, so their signs move to the inputs
            inputs = call(b, "llvm.x86.avx2.psign.b", BYTES, inputs, codes)
            codes = call(b, "llvm.x86.avx2.psign.b", BYTES, codes, codes)
        pairs = call(b, "llvm.x86.avx2.pmadd.ub.sw", PAIRS, codes, inputs)
        if self._pairs is not None:
            pairs = pin(b, b.add(self._pairs, pairs))  # or LLVM would reorder the adds until registers spill
        self._pairs = pairs
        self._pending += 1

    def flush(self, last: bool) -> None:
        if self._pairs is not None and (last or self._pending == self._pending_limit):
            widened = call(self._b, "llvm.x86.avx2.pmadd.wd", WORDS, self._pairs, constant(PAIRS, 1))
            self._sum = pin(self._b, self._b.add(self._sum, widened))
            self._pairs = None
            self._pending = 0


def emit_byte_sums(
    b: Builder,
    layout: Format,
    columns_of: Callable[[Value], Sequence[Column]],
    x: Value,
    depth: Value,
    shape: tuple[int, int],
    streams: bool,
) -> Sums:
    """`columns_of` takes a group's number."""
    rows, panels = shape
    sums = new_sums(b, REALS, rows, panels * PANEL // LANES)
    with cgutils.for_range(b, b.udiv(depth, I64(GROUP))) as loop:
        columns = columns_of(loop.index)
        rounded = b.gep(x, [b.mul(loop.index, I64(ROUNDED_BYTES * BYTE_ROWS))])
        together = PANEL // LANES if streams else len(columns)
        if HOST.is_arm:  # the sums and the rows' inputs leave registers for no more
            together = 1
        for first in range(0, len(columns), together):
            some = slice(first, first + together)
            for part in range(layout.scales_per_group):
                _emit_part(b, layout, part, columns[some], rounded, [each[some] for each in sums])
    if layout.unit != 1:
        for row_sums in sums:
            for running in row_sums:
                b.store(b.fmul(b.load(running), constant(REALS, layout.unit)), running)
    return sums


def _emit_dots(
    b: Builder,
    layout: Format,
    steps: range,
    columns: Sequence[Column],
    rows: list[Value],
    starts: list[Value],
) -> list[list[Value]]:
    """[row][column]. `rows` point to rounded groups."""
    if HOST.is_arm:
        (column,) = columns
        return [[dot] for dot in emit_arm_dots(b, layout, steps, column, rows, starts)]
    dots = [[_Dot(b, layout, start) for _ in columns] for start in starts]
    # Where 16 bits hold just two steps, a row takes both at once, so that only its own sums need registers.
    together = 2 if HOST.byte_dot == "maddubs" and steps_in_16_bits(layout) == 2 else 1
    for first in steps[::together]:
        some = range(first, first + together)
        codes = {step: [column.codes(step) for column in columns] for step in some}
        for (row, row_dots), step in product(zip(rows, dots, strict=True), some):
            inputs = broadcast(b, b.load(at(b, row, 4 * step, I32)), LANES)
            for dot, column_codes in zip(row_dots, codes[step], strict=True):
                dot.add(column_codes, inputs)
                dot.flush(last=step == steps[-1])
    return [[dot.result() for dot in row_dots] for row_dots in dots]


def _emit_part(
    b: Builder, layout: Format, part: int, columns: Sequence[Column], rounded: Value, sums: Sums
) -> None:
    """The steps of a group that share one scale."""

    def field(row: int, offset: int, kind: ir.Type) -> Value:
        return broadcast(b, b.load(at(b, rounded, row * ROUNDED_BYTES + offset, kind)), LANES)

    starts = [
        field(row, PARTS_AT + 4 * part, I32) if code_offset(layout) else constant(WORDS, 0)
        for row in range(len(sums))
    ]
    count = STEPS // layout.scales_per_group
    rows = [at(b, rounded, row * ROUNDED_BYTES, I8) for row in range(len(sums))]
    dots = _emit_dots(b, layout, range(part * count, (part + 1) * count), columns, rows, starts)
    scales = [column.scale(part) for column in columns]
    minimums = [column.scale(part, minimum=True) for column in columns if layout.has_minimum]
    sum_offset = SUM_AT if layout.scales_per_group == 1 else PARTS_AT + 4 * part
    for row, row_sums in enumerate(sums):
        row_scale = field(row, SCALE_AT, F32)
        for column, running in enumerate(row_sums):
            scale = b.fmul(scales[column], row_scale)
            value = emit_fma(b, b.sitofp(dots[row][column], REALS), scale, b.load(running))
            if layout.has_minimum:
                value = emit_fma(b, b.fneg(minimums[column]), field(row, sum_offset, F32), value)
            b.store(value, running)
