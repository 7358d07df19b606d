"""This module emits the register tile for quantised weights.

Rows arrive rounded to int8 in groups of 32. A group's dot product is a whole number, the same by any
instruction, and the groups are added up as floats in order. On ARM, one `smull` makes 8 products, an `sdot`
(the extension dotprod) 16, and an `smmla` (i8mm) 32.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba.core import cgutils

from warmstate.backends.cpu.matmul.byte_weights import (
    BYTES,
    LANES,
    REALS,
    WORDS,
    Column,
    cancels_in_16_bits,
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
    shuffle,
)
from warmstate.backends.cpu.weights.formats import GROUP, PANEL, STEPS, Format

PAIRS = ir.VectorType(I16, 2 * LANES)

HALF_WORDS = ir.VectorType(I16, 8)
STEPS_IN_VECTOR = 4  # A NEON vector holds this many steps of a row's inputs.
MIN_PAIRED_ROWS = 4  # Below this many rows, pairing the codes costs as much as smmla saves.

Columns = Sequence[Column]


def _signed_byte(b: Builder, words: Value, bits_above: int) -> Value:
    return b.ashr(b.shl(words, constant(WORDS, bits_above)), constant(WORDS, 24))


class _Dot:
    """This accumulates a dot product, four bytes at a time in each lane."""

    def __init__(self, b: Builder, layout: Format, start: Value) -> None:
        self._b = b
        self._signed = is_wide(layout)
        self._sum = start
        self._pairs: Value | None = None  # These 16-bit sums have not been added to `_sum` yet.
        self._pending = 0
        self._pending_limit = steps_in_16_bits(layout)
        if cancels_in_16_bits(layout):
            self._sum, self._pairs, self._pending_limit = constant(WORDS, 0), b.bitcast(start, PAIRS), STEPS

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
        if self._signed:  # The instruction wants unsigned codes, so their signs move to the inputs.
            inputs = call(b, "llvm.x86.avx2.psign.b", BYTES, inputs, codes)
            codes = call(b, "llvm.x86.avx2.psign.b", BYTES, codes, codes)
        pairs = call(b, "llvm.x86.avx2.pmadd.ub.sw", PAIRS, codes, inputs)
        if self._pairs is not None:
            pairs = pin(b, b.add(self._pairs, pairs))  # LLVM would reorder the adds until registers spill.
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
    columns_of: Callable[[Value], Columns],
    x: Value,
    depth: Value,
    shape: tuple[int, int],
    streams: bool,
) -> Sums:
    """Emits the loop over the depth. `columns_of` takes a group's number and returns its weights."""
    rows, panels = shape
    sums = new_sums(b, REALS, rows, panels * PANEL // LANES)
    with cgutils.for_range(b, b.udiv(depth, I64(GROUP))) as loop:
        rounded = b.gep(x, [b.mul(loop.index, I64(ROUNDED_BYTES * BYTE_ROWS))])
        emit_group(b, layout, columns_of(loop.index), rounded, sums, streams)
    return sums


def emit_group(
    b: Builder, layout: Format, columns: Columns, rounded: Value, sums: Sums, streams: bool
) -> None:
    """Adds one group to `sums`. `rounded` points to the first row's inputs."""
    together = PANEL // LANES if streams else max(1, HOST.byte_dots // len(sums))
    for first in range(0, len(columns), together):
        some = slice(first, first + together)
        for part in range(layout.scales_per_group):
            _emit_part(b, layout, part, columns[some], rounded, [each[some] for each in sums])


def _emit_dots(
    b: Builder, layout: Format, steps: range, columns: Columns, rows: list[Value], starts: list[Value]
) -> list[list[Value]]:
    """Returns the dot products by row and column. Each of `rows` points to a rounded group."""
    if HOST.is_arm:
        (column,) = columns
        return [[dot] for dot in _arm_dots(b, layout, steps, column, rows, starts)]
    dots = [[_Dot(b, layout, start) for _ in columns] for start in starts]
    for step in steps:
        codes = [column.codes(step) for column in columns]
        for row, row_dots in zip(rows, dots, strict=True):
            inputs = broadcast(b, b.load(at(b, row, 4 * step, I32)), LANES)
            for dot, column_codes in zip(row_dots, codes, strict=True):
                dot.add(column_codes, inputs)
                dot.flush(last=step == steps[-1])
    return [[dot.result() for dot in row_dots] for row_dots in dots]


def _emit_part(b: Builder, layout: Format, part: int, columns: Columns, rounded: Value, sums: Sums) -> None:
    """Adds to `sums` the steps of a group that share one scale."""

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


def _arm_dots(
    b: Builder, layout: Format, steps: range, column: Column, rows: list[Value], starts: list[Value]
) -> list[Value]:
    """Returns each row's start plus its dot product with the column, computed in NEON."""
    inputs = [
        [b.load(at(b, row, 4 * step, WORDS), align=4) for step in steps[::STEPS_IN_VECTOR]] for row in rows
    ]
    if HOST.byte_dot == "smmla" and len(rows) >= MIN_PAIRED_ROWS:
        codes = [column.paired_codes(step) for step in steps]
        pairs = [slice(row, row + 2) for row in range(0, len(rows), 2)]
        return [dot for pair in pairs for dot in _by_smmla(b, codes, inputs[pair], starts[pair])]
    codes = [column.codes(step) for step in steps]
    if HOST.byte_dot == "smull":
        return [_by_smull(b, layout, codes, *row) for row in zip(inputs, starts, strict=True)]
    return [_by_sdot(b, codes, *row) for row in zip(inputs, starts, strict=True)]


def _inputs_of(b: Builder, inputs: Sequence[Value], step: int) -> Value:
    """Returns the four input bytes of that step, repeated in every lane."""
    vector = inputs[step // STEPS_IN_VECTOR]
    return shuffle(b, vector, vector, [step % STEPS_IN_VECTOR] * WORDS.count)


def _by_smull(b: Builder, layout: Format, codes: list[Value], inputs: list[Value], total: Value) -> Value:
    together = steps_in_16_bits(layout)
    for first in range(0, len(codes), together):
        # Each half holds two outputs, with four products for an output.
        halves = [constant(HALF_WORDS, 0)] * 2
        for step in range(first, min(first + together, len(codes))):
            x = _widened_half(b, _inputs_of(b, inputs, step), 0)
            for half in (0, 1):
                halves[half] = b.add(halves[half], b.mul(_widened_half(b, codes[step], half), x))
        pairs = call(b, "llvm.aarch64.neon.addp.v8i16", HALF_WORDS, *halves)
        total = b.add(total, call(b, "llvm.aarch64.neon.saddlp.v4i32.v8i16", WORDS, pairs))
    return total


def _widened_half(b: Builder, words: Value, half: int) -> Value:
    whole = b.bitcast(words, BYTES)
    return b.sext(shuffle(b, whole, whole, list(range(8 * half, 8 * half + 8))), HALF_WORDS)


def _by_sdot(b: Builder, codes: list[Value], inputs: list[Value], total: Value) -> Value:
    for step, step_codes in enumerate(codes):
        total = _multiply_add(b, "sdot", total, step_codes, _inputs_of(b, inputs, step))
    return total


def _by_smmla(b: Builder, codes: list[Value], inputs: list[list[Value]], starts: list[Value]) -> list[Value]:
    """Multiplies two rows at once. The instruction takes eight inputs of two rows and of two outputs."""
    # Each square is [row][output]: the first has the column's outputs 0 and 1, and the second the others.
    squares = [_joined_halves(b, starts, half=0)] * 2
    for step in range(0, len(codes), 2):
        vectors = [row[step // STEPS_IN_VECTOR] for row in inputs]
        x = _joined_halves(b, vectors, half=step % STEPS_IN_VECTOR // 2)
        squares = [_multiply_add(b, "smmla", squares[half], x, codes[step + half]) for half in (0, 1)]
    return [_joined_halves(b, squares, half=row) for row in (0, 1)]


def _joined_halves(b: Builder, pair: list[Value], half: int) -> Value:
    first, second = pair
    return shuffle(b, first, second, [2 * half + lane for lane in (0, 1, 4, 5)])


def _multiply_add(b: Builder, instruction: str, total: Value, x: Value, y: Value) -> Value:
    # Numba's target may lack the extension, so this function asks for it. llvmlite's `add` would refuse.
    set.add(b.function.attributes, f'"target-features"="{HOST.arm_features}"')
    operands = b.bitcast(x, BYTES), b.bitcast(y, BYTES)
    return call(b, f"llvm.aarch64.neon.{instruction}.v4i32.v16i8", WORDS, total, *operands)
