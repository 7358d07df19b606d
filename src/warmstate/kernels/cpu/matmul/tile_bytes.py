"""The register tile for quantised weights.

Rows come rounded to int8 in groups of 32. A group's dot product is a whole number, the same by any
instruction, and the groups are added up as floats in order.
"""

from llvmlite import ir
from numba.core import cgutils

from warmstate.kernels.cpu.matmul.tile_parts import Panel, Sums, load_halves, new_sums, prefetch_weights, turn
from warmstate.kernels.cpu.runtime.host import HOST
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
    RECORD_BYTES,
    STEPS,
    Format,
    code_fields,
)

LANES = HOST.byte_lanes
REALS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
BYTES, PAIRS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES)

Column = tuple[Value, Value, int]  # a vector of outputs: its group, its header, and its first lane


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
    codes, table = b.bitcast(codes, BYTES), table + [0] * (16 - len(table))
    entries = ir.Constant(BYTES, table * (LANES // 4))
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


def _codes(b: Builder, layout: Format, group: Value, step: int, lane: int) -> Value:
    def vector(number: int) -> Value:
        return b.load(at(b, group, layout.scale_bytes + 64 * number + 4 * lane, WORDS), align=4)

    if layout.bits == 8:
        return b.xor(vector(step), constant(WORDS, -0x7F7F7F80)) if code_offset(layout) else vector(step)
    codes = constant(WORDS, 0)
    for field in code_fields(layout.bits, step):
        shift = b.lshr if field.position >= field.place else b.shl
        moved = shift(vector(field.vector), constant(WORDS, abs(field.position - field.place)))
        mask = (2**field.width - 1 << field.place) * 0x01010101
        codes = b.or_(codes, b.and_(moved, constant(WORDS, mask)))
    if layout.table:
        return _look_up(b, codes, [value + code_offset(layout) for value in layout.table])
    return codes


def _scale(b: Builder, layout: Format, column: Column, part: int, minimum: bool = False) -> Value:
    """The scale of one part of a group, or its minimum."""
    group, header, lane = column
    number = part + minimum if layout.scales != "nibble" else part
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
    return b.fmul(load_halves(b, header, 2 * (PANEL * minimum + lane), LANES), b.sitofp(small, REALS))


class _Dot:
    """A running dot product of four bytes in each lane."""

    def __init__(self, b: Builder, layout: Format, start: Value) -> None:
        self._b, self._signed, self._sum = b, _is_wide(layout), start
        self._pairs: Value | None = None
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
                x, y = (
                    b.ashr(b.shl(v, constant(WORDS, shift)), constant(WORDS, 24)) for v in (codes, inputs)
                )
                self._sum = b.add(self._sum, b.mul(x, y))

    def result(self) -> Value:
        assert self._pairs is None
        return self._b.sitofp(self._sum, REALS)

    def _add_pairs(self, codes: Value, inputs: Value) -> None:
        b = self._b
        if self._signed:
            inputs = call(b, "llvm.x86.avx2.psign.b", BYTES, inputs, codes)
            codes = call(b, "llvm.x86.avx2.psign.b", BYTES, codes, codes)
        pairs = call(b, "llvm.x86.avx2.pmadd.ub.sw", PAIRS, codes, inputs)
        # A saturating add never saturates here. Unlike a plain one, LLVM leaves it where it stands.
        self._pairs = (
            pairs if self._pairs is None else call(b, "llvm.sadd.sat.v16i16", PAIRS, self._pairs, pairs)
        )
        self._pending += 1

    def flush(self, last: bool) -> None:
        if self._pairs is not None and (last or self._pending == self._pending_limit):
            widened = call(self._b, "llvm.x86.avx2.pmadd.wd", WORDS, self._pairs, constant(PAIRS, 1))
            self._sum, self._pairs, self._pending = self._b.add(self._sum, widened), None, 0


def emit_byte_sums(
    b: Builder, name: str, panels: list[Panel], weave: int, x: Value, depth: Value, rows: int
) -> Sums:
    layout, tile_rows = FORMATS[name], HOST.byte_tiles[-1][0]
    sums = new_sums(b, REALS, rows, len(panels) * PANEL // LANES)
    with cgutils.for_range(b, b.udiv(depth, I64(GROUP))) as loop:
        offset, header_offset = b.mul(loop.index, I64(layout.group_bytes)), I64(0)
        if layout.factors:
            headers = b.udiv(loop.index, I64(GROUPS_PER_HEADER))
            header_offset = b.mul(headers, I64(layout.header_bytes + GROUPS_PER_HEADER * layout.group_bytes))
            offset = b.add(offset, b.mul(b.add(headers, I64(1)), I64(layout.header_bytes)))
        groups = [turn(b, panel, b.mul(offset, I64(weave)), layout.group_bytes) for panel in panels]
        prefetch_weights(b, groups, layout.group_bytes)
        columns = [
            (group, turn(b, panel, b.mul(header_offset, I64(weave)), layout.header_bytes), lane)
            for group, panel in zip(groups, panels, strict=True)
            for lane in range(0, PANEL, LANES)
        ]
        records = b.gep(x, [b.mul(loop.index, I64(RECORD_BYTES * tile_rows))])
        for part in range(layout.scales_per_group):
            _emit_part(b, layout, part, columns, records, sums)
    if layout.unit != 1:
        for row_sums in sums:
            for running in row_sums:
                b.store(b.fmul(b.load(running), constant(REALS, layout.unit)), running)
    return sums


def _emit_part(
    b: Builder, layout: Format, part: int, columns: list[Column], records: Value, sums: Sums
) -> None:
    """The steps of a group that share one scale."""

    def field(row: int, offset: int, kind: ir.Type) -> Value:
        return broadcast(b, b.load(at(b, records, row * RECORD_BYTES + offset, kind)), LANES)

    starts = [
        field(row, GROUP + 8 + 4 * part, I32) if code_offset(layout) else constant(WORDS, 0)
        for row in range(len(sums))
    ]
    dots = [[_Dot(b, layout, start) for _ in columns] for start in starts]
    count = STEPS // layout.scales_per_group
    for step in range(part * count, (part + 1) * count):
        codes = [_codes(b, layout, group, step, lane) for group, _, lane in columns]
        for row, row_dots in enumerate(dots):
            inputs = field(row, 4 * step, I32)
            for dot, column_codes in zip(row_dots, codes, strict=True):
                dot.add(column_codes, inputs)
                dot.flush(last=step + 1 == (part + 1) * count)
    scales = [_scale(b, layout, column, part) for column in columns]
    minimums = [_scale(b, layout, column, part, minimum=True) for column in columns if layout.has_minimum]
    sum_offset = GROUP + 4 if layout.scales_per_group == 1 else GROUP + 8 + 4 * part
    for row, row_sums in enumerate(sums):
        row_scale = field(row, GROUP, F32)
        for column, running in enumerate(row_sums):
            scale = b.fmul(scales[column], row_scale)
            value = emit_fma(b, dots[row][column].result(), scale, b.load(running))
            if layout.has_minimum:
                value = emit_fma(b, b.fneg(minimums[column]), field(row, sum_offset, F32), value)
            b.store(value, running)
