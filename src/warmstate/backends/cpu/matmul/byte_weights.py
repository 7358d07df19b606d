"""This module reads the codes and scales of quantised weights, as stored or as unpacked beforehand."""

from functools import partial
from typing import NamedTuple

from llvmlite import ir

from warmstate.backends.cpu.matmul.tile_parts import (
    InOrder,
    Panel,
    group_offsets,
    load_halves,
    prefetch_weights,
    slice_at,
)
from warmstate.backends.cpu.runtime.host import HOST
from warmstate.backends.cpu.runtime.simd import F32, I8, I32, I64, Builder, Value, at, call, constant, shuffle
from warmstate.backends.cpu.weights.formats import PANEL, STEPS, Format, code_fields

LANES = HOST.byte_lanes
REALS = ir.VectorType(F32, LANES)
WORDS = ir.VectorType(I32, LANES)
BYTES = ir.VectorType(I8, 4 * LANES)


def is_wide(layout: Format) -> bool:
    """Says whether the codes span so much that two products, made unsigned, could overflow 16 bits."""
    return layout.bits == 8 or max(layout.table, default=0) - min(layout.table, default=0) > 127


def code_offset(layout: Format) -> int:
    """Returns the bias of the tile's codes. Wide codes stay signed, unless VNNI needs them unsigned."""
    if is_wide(layout):
        return 128 if HOST.byte_dot == "vnni" else 0
    return -min(layout.table) if layout.table else layout.offset


def steps_in_16_bits(layout: Format) -> int:
    if is_wide(layout):
        return 1
    highest = max(layout.table) + code_offset(layout) if layout.table else 2**layout.bits - 1
    return max(steps for steps in (1, 2, 4, 8) if steps * 2 * 127 * highest < 2**15)


def cancels_in_16_bits(layout: Format) -> bool:
    """Says whether the codes' offset is cancelled in the 16-bit sums, which then need widening only once.

    Such a sum may wrap around on its way. It ends right, since without the offset it fits 16 bits.
    """
    steps = STEPS // layout.scales_per_group
    if HOST.byte_dot != "maddubs" or not code_offset(layout) or steps <= steps_in_16_bits(layout):
        return False
    return steps * 2 * 127 * max(map(abs, layout.table), default=layout.offset) < 2**15


def _look_up(b: Builder, codes: Value, table: list[int]) -> Value:
    """Replaces each byte by its entry in a table of up to 16 values."""
    codes = b.bitcast(codes, BYTES)
    padded = table + [0] * (16 - len(table))
    entries = ir.Constant(BYTES, padded * (LANES // 4))  # x86 looks up within each 16 bytes.
    if HOST.byte_dot in ("vnni", "maddubs"):
        name = "llvm.x86.avx512.pshuf.b.512" if LANES == 16 else "llvm.x86.avx2.pshuf.b"
        found = call(b, name, BYTES, entries, codes)
    elif HOST.is_arm:
        found = call(b, "llvm.aarch64.neon.tbl1.v16i8", BYTES, entries, codes)
    else:
        found = codes
        for byte in map(I32, range(BYTES.count)):
            found = b.insert_element(found, b.extract_element(entries, b.extract_element(codes, byte)), byte)
    return b.bitcast(found, WORDS)


class StoredColumn(NamedTuple):
    """A column is the weights of one vector of outputs in one group. This one reads the packed file."""

    b: Builder
    layout: Format
    group: Value
    header: Value
    vectors: InOrder
    lane: int  # This is the column's first lane in its panel.

    def codes(self, step: int) -> Value:
        b, layout = self.b, self.layout
        vector = partial(self.vectors.vector, lane=self.lane)
        if layout.bits == 8:
            if code_offset(layout):  # Flipping each byte's top bit adds 128.
                return b.xor(vector(step), constant(WORDS, -0x7F7F7F80))
            return vector(step)
        codes = constant(WORDS, 0)
        for field in code_fields(layout.bits, step):
            shift = b.lshr if field.position >= field.place else b.shl
            moved = shift(vector(field.vector), constant(WORDS, abs(field.position - field.place)))
            mask = ((2**field.width - 1) << field.place) * 0x01010101  # Each of four bytes is masked.
            codes = b.or_(codes, b.and_(moved, constant(WORDS, mask)))
        if layout.table:
            return _look_up(b, codes, [value + code_offset(layout) for value in layout.table])
        return codes

    def paired_codes(self, step: int) -> Value:
        """Returns two steps of two outputs for smmla: the first outputs at an even step, else the rest."""
        half = step % 2
        both = self.codes(step - half), self.codes(step - half + 1)
        return shuffle(self.b, *both, [2 * half + lane for lane in (0, 4, 1, 5)])

    def scale(self, part: int, minimum: bool = False) -> Value:
        """Returns the scale of one part of the group, or that part's minimum."""
        b, layout, group, header, _, lane = self
        if layout.scales == "shared":
            return load_halves(b, header, 2 * lane, LANES)
        number = part
        if minimum and layout.scales != "nibble":  # A nibble shares its byte with the minimum.
            number += 1
        if layout.scales == "half":
            return load_halves(b, group, 2 * (PANEL * number + lane), LANES)
        stored = b.load(at(b, group, PANEL * number + lane, ir.VectorType(I8, LANES)), align=1)
        if layout.scales == "exponent":
            # The scale is 2^(e - 128), and the two smallest are denormal.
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


def stored_columns(
    b: Builder, layout: Format, panels: list[Panel], interleave: int, group: Value, streams: bool
) -> list[StoredColumn]:
    """Returns the columns of the group with that number, and prefetches later groups."""
    offset, header_offset = group_offsets(b, layout, group)
    starts = [slice_at(b, panel, b.mul(offset, I64(interleave)), layout.group_bytes) for panel in panels]
    prefetch_weights(b, panels, offset, layout.group_bytes, streams)
    columns = []
    for start, panel in zip(starts, panels, strict=True):
        header = slice_at(b, panel, b.mul(header_offset, I64(interleave)), layout.header_bytes)
        vectors = InOrder(b, b.gep(start, [I64(layout.scale_bytes)]), LANES, streams)
        columns += [StoredColumn(b, layout, start, header, vectors, lane) for lane in range(0, PANEL, LANES)]
    return columns


class UnpackedColumn(NamedTuple):
    """This column lies in scratch memory: a vector of bytes for each step, float32 scales, then minimums.

    The bytes for smmla are kept in pairs, and only `paired_codes` may read them.
    """

    b: Builder
    layout: Format
    start: Value

    def codes(self, step: int) -> Value:
        return self.b.load(self._vector(step, WORDS), align=4)

    def paired_codes(self, step: int) -> Value:
        return self.codes(step)

    def scale(self, part: int, minimum: bool = False) -> Value:
        return self.b.load(self._scale_vector(part, minimum), align=4)

    def fill(self, stored: StoredColumn) -> None:
        codes_of = stored.paired_codes if HOST.byte_dot == "smmla" else stored.codes
        for step in range(STEPS):
            self.b.store(codes_of(step), self._vector(step, WORDS), align=4)
        for part in range(self.layout.scales_per_group):
            for minimum in (False, True) if self.layout.has_minimum else (False,):
                self.b.store(stored.scale(part, minimum), self._scale_vector(part, minimum), align=4)

    def _scale_vector(self, part: int, minimum: bool) -> Value:
        return self._vector(STEPS + part + (self.layout.scales_per_group if minimum else 0), REALS)

    def _vector(self, number: int, kind: ir.VectorType) -> Value:
        return at(self.b, self.start, 4 * LANES * number, kind)


Column = StoredColumn | UnpackedColumn


def unpacked_panel_bytes(layout: Format) -> int:
    """Returns the size of one unpacked group of a panel."""
    return 4 * PANEL * (STEPS + layout.scales_per_group * (2 if layout.has_minimum else 1))


def unpacked_columns(
    b: Builder, layout: Format, scratch: Value, panels: int, group: Value
) -> list[UnpackedColumn]:
    panel_bytes = unpacked_panel_bytes(layout)
    start = b.gep(scratch, [b.mul(group, I64(panels * panel_bytes))])
    offsets = range(0, panels * panel_bytes, panel_bytes * LANES // PANEL)
    return [UnpackedColumn(b, layout, b.gep(start, [I64(offset)])) for offset in offsets]
