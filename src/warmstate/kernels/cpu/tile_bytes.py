"""The register tile for quantised weights.

Rows come rounded to int8 in groups of 32. A group's dot product is a whole number, the same by any
instruction, and the groups are added up as floats in order.
"""

from llvmlite import ir
from numba.core import cgutils

from warmstate.kernels.cpu.formats import (
    FORMATS,
    GROUP,
    GROUPS_PER_HEADER,
    HEADER_BYTES,
    PANEL,
    RECORD_BYTES,
    SCALE_BYTES,
    Format,
)
from warmstate.kernels.cpu.host import HOST
from warmstate.kernels.cpu.simd import (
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
from warmstate.kernels.cpu.tile_parts import Panel, Sums, load_halves, new_sums, prefetch_weights, turn

LANES = HOST.byte_lanes
REALS, WORDS = ir.VectorType(F32, LANES), ir.VectorType(I32, LANES)
BYTES, PAIRS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES)
STEPS = GROUP // 4


def code_offset(layout: Format) -> int:
    """What the tile's codes are too high by. VNNI needs unsigned ones, so 8-bit codes are shifted for it."""
    return 128 if layout.bits == 8 and HOST.byte_dot == "vnni" else layout.offset


def _codes(b: Builder, layout: Format, group: Value, step: int, lane: int) -> Value:
    def vector(number: int) -> Value:
        return b.load(at(b, group, SCALE_BYTES + 64 * number + 4 * lane, WORDS), align=4)

    def field(number: int, right_shift: int, mask: int) -> Value:
        shift = b.lshr if right_shift >= 0 else b.shl
        return b.and_(
            shift(vector(number), constant(WORDS, abs(right_shift))), constant(WORDS, mask * 0x01010101)
        )

    if layout.bits == 8:
        return b.xor(vector(step), constant(WORDS, -0x7F7F7F80)) if code_offset(layout) else vector(step)
    low = field(step % 4, step // 4 * 4, 0x0F)
    if layout.bits == 5:
        return b.or_(low, field(4, step - 4, 0x10))
    if layout.bits == 6:
        return b.or_(low, field(4 + step // 4, step % 4 * 2 - 4, 0x30))
    return low


def _scales(b: Builder, layout: Format, group: Value, header: Value, lane: int) -> list[Value]:
    """The scale of each part of the group, then the minimum if there is one."""
    if not layout.two_level:
        return [load_halves(b, group, 2 * lane, LANES)]
    widen = b.zext if layout.has_minimum else b.sext
    scales = []
    for part in range(2):
        small = b.load(at(b, group, PANEL * part + lane, ir.VectorType(I8, LANES)), align=1)
        factor = load_halves(b, header, 2 * PANEL * part * layout.has_minimum + 2 * lane, LANES)
        scales.append(b.fmul(factor, b.sitofp(widen(small, WORDS), REALS)))
    return scales


class _Dot:
    """A running dot product of four bytes in each lane."""

    def __init__(self, b: Builder, layout: Format, start: Value) -> None:
        self._b, self._signed, self._sum = b, layout.bits == 8, start
        self._pairs: Value | None = None
        self._pending = 0
        self._pending_limit = {4: 8, 5: 4, 6: 2, 8: 1}[layout.bits]  # so many steps fit in 16 bits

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
        if layout.two_level:
            headers = b.udiv(loop.index, I64(GROUPS_PER_HEADER))
            header_offset = b.mul(headers, I64(HEADER_BYTES + GROUPS_PER_HEADER * layout.group_bytes))
            offset = b.add(offset, b.mul(b.add(headers, I64(1)), I64(HEADER_BYTES)))
        groups = [turn(b, panel, b.mul(offset, I64(weave)), layout.group_bytes) for panel in panels]
        prefetch_weights(b, groups, layout.group_bytes)
        columns = [
            (group, turn(b, panel, b.mul(header_offset, I64(weave)), HEADER_BYTES), lane)
            for group, panel in zip(groups, panels, strict=True)
            for lane in range(0, PANEL, LANES)
        ]
        records = b.gep(x, [b.mul(loop.index, I64(RECORD_BYTES * tile_rows))])
        for part in range(layout.scales_per_group):
            _emit_part(b, layout, part, columns, records, sums)
    return sums


def _emit_part(
    b: Builder, layout: Format, part: int, columns: list[tuple[Value, Value, int]], records: Value, sums: Sums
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
    scales = [_scales(b, layout, *column) for column in columns]
    for row, row_sums in enumerate(sums):
        row_scale = field(row, GROUP, F32)
        for running, dot, column_scales in zip(row_sums, dots[row], scales, strict=True):
            value = emit_fma(b, dot.result(), b.fmul(column_scales[part], row_scale), b.load(running))
            if layout.has_minimum:
                value = emit_fma(b, b.fneg(column_scales[1]), field(row, GROUP + 4, F32), value)
            b.store(value, running)
