"""The register tile for quantised weights.

Rows come rounded to int8 in groups of 32. A group's dot product is a whole number, the same by any
instruction, and the groups are added up as floats in order.
"""

from typing import NamedTuple

from llvmlite import ir
from numba.core import cgutils

from warmstate.kernels.cpu.matmul.inputs import PARTS_AT, ROUNDED_BYTES, SCALE_AT, SUM_AT
from warmstate.kernels.cpu.matmul.tile_parts import (
    InOrder,
    Panel,
    Sums,
    is_streaming,
    load_halves,
    new_sums,
    pin,
    prefetch_upcoming,
    prefetch_weights,
    slice_at,
)
from warmstate.kernels.cpu.runtime.host import BYTE_ROWS, HOST
from warmstate.kernels.cpu.runtime.simd import (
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
from warmstate.kernels.cpu.weights.formats import (
    FORMATS,
    GROUP,
    GROUPS_PER_HEADER,
    PANEL,
    STEPS,
    Format,
    code_fields,
)

LANES = HOST.byte_lanes
REALS = ir.VectorType(F32, LANES)
WORDS = ir.VectorType(I32, LANES)
BYTES = ir.VectorType(I8, 4 * LANES)
PAIRS = ir.VectorType(I16, 2 * LANES)


class Column(NamedTuple):
    """Where the weights of one vector of outputs are."""

    group: Value
    header: Value
    codes: InOrder
    lane: int  # its first, in the panel


def _is_wide(layout: Format) -> bool:
    """Whether the codes span so much that two products, made unsigned, could overflow 16 bits."""
    return layout.bits == 8 or max(layout.table, default=0) - min(layout.table, default=0) > 127


def code_offset(layout: Format) -> int:
    """What the tile's codes are too high by. Wide ones stay signed, unless VNNI needs them unsigned."""
    if _is_wide(layout):
        return 128 if HOST.byte_dot == "vnni" else 0
    return -min(layout.table) if layout.table else layout.offset


def _steps_in_16_bits(layout: Format) -> int:
    if _is_wide(layout):
        return 1
    highest = max(layout.table) + code_offset(layout) if layout.table else 2**layout.bits - 1
    return max(steps for steps in (1, 2, 4, 8) if steps * 2 * 127 * highest < 2**15)


def _look_up(b: Builder, codes: Value, table: list[int]) -> Value:
    """Each byte's entry of a table of up to 16."""
    codes = b.bitcast(codes, BYTES)
    padded = table + [0] * (16 - len(table))
    entries = ir.Constant(BYTES, padded * (LANES // 4))  # x86 looks up within each 16 bytes
    if HOST.byte_dot in ("vnni", "maddubs"):
        name = "llvm.x86.avx512.pshuf.b.512" if LANES == 16 else "llvm.x86.avx2.pshuf.b"
        found = call(b, name, BYTES, entries, codes)
    elif HOST.byte_dot == "sdot":
        found = call(b, "llvm.aarch64.neon.tbl1.v16i8", BYTES, entries, codes)
    else:
        found = codes
        for byte in map(I32, range(BYTES.count)):
            found = b.insert_element(found, b.extract_element(entries, b.extract_element(codes, byte)), byte)
    return b.bitcast(found, WORDS)


def _codes(b: Builder, layout: Format, column: Column, step: int) -> Value:
    def vector(number: int) -> Value:
        return column.codes.vector(number, column.lane)

    if layout.bits == 8:
        if code_offset(layout):  # flipping each byte's top bit adds 128
            return b.xor(vector(step), constant(WORDS, -0x7F7F7F80))
        return vector(step)
    codes = constant(WORDS, 0)
    for field in code_fields(layout.bits, step):
        shift = b.lshr if field.position >= field.place else b.shl
        moved = shift(vector(field.vector), constant(WORDS, abs(field.position - field.place)))
        mask = ((2**field.width - 1) << field.place) * 0x01010101  # in each of four bytes
        codes = b.or_(codes, b.and_(moved, constant(WORDS, mask)))
    if layout.table:
        return _look_up(b, codes, [value + code_offset(layout) for value in layout.table])
    return codes


def _scale(b: Builder, layout: Format, column: Column, part: int, minimum: bool = False) -> Value:
    """The scale of one part of a group, or its minimum."""
    group, header, _, lane = column
    number = part
    if minimum and layout.scales != "nibble":  # a nibble shares its byte with the minimum
        number += 1
    if layout.scales == "half":
        return load_halves(b, group, 2 * (PANEL * number + lane), LANES)
    stored = b.load(at(b, group, PANEL * number + lane, ir.VectorType(I8, LANES)), align=1)
    if layout.scales == "exponent":
        # 2^(e - 128). The two smallest are denormal.
        exponent = b.zext(stored, WORDS)
        normal = b.shl(b.sub(exponent, constant(WORDS, 1)), constant(WORDS, 23))
        denormal = b.shl(b.add(exponent, constant(WORDS, 1)), constant(WORDS, 21))
        return b.bitcast(b.select(b.icmp_signed(">", normal, denormal), normal, denormal), REALS)
    small = b.zext(stored, WORDS) if layout.has_minimum else b.sext(stored, WORDS)
    if layout.scales == "nibble":
        small = b.lshr(small, constant(WORDS, 4)) if minimum else b.and_(small, constant(WORDS, 15))
    first_factor = PANEL if minimum else 0
    factor = load_halves(b, header, 2 * (first_factor + lane), LANES)
    return b.fmul(factor, b.sitofp(small, REALS))


def _signed_byte(b: Builder, words: Value, bits_above: int) -> Value:
    return b.ashr(b.shl(words, constant(WORDS, bits_above)), constant(WORDS, 24))


class _Dot:
    """A running dot product of four bytes in each lane."""

    def __init__(self, b: Builder, layout: Format, start: Value) -> None:
        self._b = b
        self._signed = _is_wide(layout)
        self._sum = start
        self._pairs: Value | None = None  # 16-bit sums that have not been added to `_sum` yet
        self._pending = 0
        self._pending_limit = _steps_in_16_bits(layout)

    def add(self, codes: Value, inputs: Value) -> None:
        b = self._b
        if HOST.byte_dot == "vnni":
            self._sum = call(b, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", WORDS, self._sum, codes, inputs)
        elif HOST.byte_dot == "sdot":
            operands = b.bitcast(codes, BYTES), b.bitcast(inputs, BYTES)
            self._sum = call(b, "llvm.aarch64.neon.sdot.v4i32.v16i8", WORDS, self._sum, *operands)
        elif HOST.byte_dot == "maddubs":
            self._add_pairs(b.bitcast(codes, BYTES), b.bitcast(inputs, BYTES))
        else:
            for shift in (0, 8, 16, 24):
                product = b.mul(_signed_byte(b, codes, shift), _signed_byte(b, inputs, shift))
                self._sum = b.add(self._sum, product)

    def result(self) -> Value:
        assert self._pairs is None
        return self._b.sitofp(self._sum, REALS)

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
            self._sum = self._b.add(self._sum, widened)
            self._pairs = None
            self._pending = 0


def emit_byte_sums(
    b: Builder, name: str, panels: list[Panel], weave: int, x: Value, depth: Value, rows: int
) -> Sums:
    layout = FORMATS[name]
    sums = new_sums(b, REALS, rows, len(panels) * PANEL // LANES)
    with cgutils.for_range(b, b.udiv(depth, I64(GROUP))) as loop:
        offset = b.mul(loop.index, I64(layout.group_bytes))
        header_offset = I64(0)
        if layout.factors:
            headers = b.udiv(loop.index, I64(GROUPS_PER_HEADER))
            header_offset = b.mul(headers, I64(layout.header_bytes + GROUPS_PER_HEADER * layout.group_bytes))
            offset = b.add(offset, b.mul(b.add(headers, I64(1)), I64(layout.header_bytes)))
        groups = [slice_at(b, panel, b.mul(offset, I64(weave)), layout.group_bytes) for panel in panels]
        streams = is_streaming(rows, weave)
        if not streams:
            prefetch_weights(b, groups, layout.group_bytes)
            prefetch_upcoming(b, panels, offset, layout.group_bytes)
        columns = []
        for group, panel in zip(groups, panels, strict=True):
            header = slice_at(b, panel, b.mul(header_offset, I64(weave)), layout.header_bytes)
            codes = InOrder(b, b.gep(group, [I64(layout.scale_bytes)]), LANES, streams)
            columns += [Column(group, header, codes, lane) for lane in range(0, PANEL, LANES)]
        rounded = b.gep(x, [b.mul(loop.index, I64(ROUNDED_BYTES * BYTE_ROWS))])
        together = PANEL // LANES if streams else len(columns)
        for first in range(0, len(columns), together):
            some = slice(first, first + together)
            for part in range(layout.scales_per_group):
                _emit_part(b, layout, part, columns[some], rounded, [each[some] for each in sums])
    if layout.unit != 1:
        for row_sums in sums:
            for running in row_sums:
                b.store(b.fmul(b.load(running), constant(REALS, layout.unit)), running)
    return sums


def _emit_part(
    b: Builder, layout: Format, part: int, columns: list[Column], rounded: Value, sums: Sums
) -> None:
    """The steps of a group that share one scale."""

    def field(row: int, offset: int, kind: ir.Type) -> Value:
        return broadcast(b, b.load(at(b, rounded, row * ROUNDED_BYTES + offset, kind)), LANES)

    starts = [
        field(row, PARTS_AT + 4 * part, I32) if code_offset(layout) else constant(WORDS, 0)
        for row in range(len(sums))
    ]
    dots = [[_Dot(b, layout, start) for _ in columns] for start in starts]
    count = STEPS // layout.scales_per_group
    for step in range(part * count, (part + 1) * count):
        codes = [_codes(b, layout, column, step) for column in columns]
        for row, row_dots in enumerate(dots):
            inputs = field(row, 4 * step, I32)
            for dot, column_codes in zip(row_dots, codes, strict=True):
                dot.add(column_codes, inputs)
                dot.flush(last=step + 1 == (part + 1) * count)
    scales = [_scale(b, layout, column, part) for column in columns]
    minimums = [_scale(b, layout, column, part, minimum=True) for column in columns if layout.has_minimum]
    sum_offset = SUM_AT if layout.scales_per_group == 1 else PARTS_AT + 4 * part
    for row, row_sums in enumerate(sums):
        row_scale = field(row, SCALE_AT, F32)
        for column, running in enumerate(row_sums):
            scale = b.fmul(scales[column], row_scale)
            value = emit_fma(b, dots[row][column].result(), scale, b.load(running))
            if layout.has_minimum:
                value = emit_fma(b, b.fneg(minimums[column]), field(row, sum_offset, F32), value)
            b.store(value, running)
