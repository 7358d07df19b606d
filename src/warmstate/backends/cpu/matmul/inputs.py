"""These kernels pack rows of activations into tiles, as floats or as bytes. A task is a part of a tile.

A tile of floats is [depth / 16][tile row][16]. A tile of bytes is [depth / 32][tile row][a rounded group].
"""

from typing import NamedTuple

import numpy as np

from warmstate.backends.cpu.runtime.activations import IDENTITY, Function, activate, gated
from warmstate.backends.cpu.runtime.host import BYTE_ROWS, FLOAT_ROWS, HOST
from warmstate.backends.cpu.runtime.program import Buffer
from warmstate.backends.cpu.runtime.simd import (
    FLOATS,
    LANES,
    VEC,
    Builder,
    Value,
    Vec,
    absolute,
    constant,
    floats,
    inlined,
    ints,
    keep_first,
    largest,
    load,
    longs,
    maximum,
    nearest,
    primitive,
    shuffle,
    splat,
    store,
    store_int8,
    total,
)
from warmstate.backends.cpu.weights.formats import GROUP

# A rounded group is 32 int8 codes, followed by the fields at these offsets.
SCALE_AT = GROUP
SUM_AT = SCALE_AT + 4  # This is the codes' sum times the scale. A weight's minimum is multiplied by it.
# Each part of the group has a word here. If the weights have a minimum for each part, it is that part's
# scaled sum. Otherwise it cancels the offset of the weights' codes, as one int32 or as two int16.
PARTS_AT = SUM_AT + 4
ROUNDED_BYTES = PARTS_AT + 8

# This gives the height of the tile that is used for each number of rows.
FLOAT_ROWS_READ = tuple(
    min(height for height, _ in HOST.float_tiles if height >= rows) for rows in range(FLOAT_ROWS + 1)
)


class Inputs(NamedTuple):
    """A product's input is scale * function(x), times `up` if there is one."""

    x: Buffer
    up: int  # These rows are laid out like those of x. The address may be 0.
    function: Function
    scale: float


class PackArgs(NamedTuple):
    inputs: Inputs
    sources: int  # This lists the row of x, or -1, for each row of each tile. If it is 0, rows go in order.
    depth: int  # This is the width with its padding.
    parts: int  # Each tile's depth is split into this many tasks.
    out: int


class Rounding(NamedTuple):
    """These fields say how rows must be rounded for one format of quantised weights."""

    code_offset: int
    parts: int  # A group has as many parts as the weights have scales in it, which is 1 or 2.
    has_part_sums: bool
    cancels_in_16_bits: bool


class PackBytesArgs(NamedTuple):
    rows: PackArgs
    rounding: Rounding


@inlined
def read_input(args: Inputs, row: int, column: int, scale: Vec) -> Vec:
    offset = 4 * row * args.x.stride
    value = load(floats(args.x.address + offset), column)
    if args.up:
        value = gated(args.function, value, load(floats(args.up + offset), column))
    elif args.function.kind != IDENTITY:
        value = activate(args.function, value)
    width = args.x.width
    value = value * scale
    return value if column + 16 <= width else keep_first(value, width - column, 0.0)


@inlined
def _source_row(args: PackArgs, number: int) -> int:
    return longs(args.sources)[number] if args.sources else number


@inlined
def _part_of(args: PackArgs, task: int, count: int) -> range:
    part = task % args.parts
    return range(count * part // args.parts, count * (part + 1) // args.parts)


def pack_floats(args: PackArgs, task: int, scratch: int) -> None:
    tile = task // args.parts
    pieces = _part_of(args, task, args.depth // 16)
    out = floats(args.out + 4 * tile * FLOAT_ROWS * args.depth)
    factor = splat(args.inputs.scale)
    used = 0
    for tile_row in range(FLOAT_ROWS):
        row = _source_row(args, tile * FLOAT_ROWS + tile_row)
        if not 0 <= row < args.inputs.x.rows:
            continue
        used = tile_row + 1
        for piece in pieces:
            store(out, 16 * (piece * FLOAT_ROWS + tile_row), read_input(args.inputs, row, 16 * piece, factor))
    # The product also reads some unused rows, where stale bytes could be slow denormals.
    for tile_row in range(used, FLOAT_ROWS_READ[used] if used else 0):
        for piece in pieces:
            store(out, 16 * (piece * FLOAT_ROWS + tile_row), splat(0.0))


@primitive(VEC, VEC)
def _first_pairs(b: Builder, codes: Value) -> Value:
    """Keeps the first two of every four codes, whose products go to the lower of two 16-bit sums."""
    return shuffle(b, codes, constant(FLOATS, 0), [lane if lane % 4 < 2 else LANES for lane in range(LANES)])


@inlined
def _cancelling_word(rounding: Rounding, codes: Vec, codes_sum: np.float32) -> int:
    whole = -rounding.code_offset * int(codes_sum)
    if not rounding.cancels_in_16_bits:
        return whole
    lower = -rounding.code_offset * int(total(_first_pairs(codes)))
    return (whole - lower) << 16 | lower & 0xFFFF


def pack_bytes(args: PackBytesArgs, task: int, scratch: int) -> None:
    """Rounds the rows to int8, with a scale for each group."""
    rows = args.rows
    rounding = args.rounding
    tile = task // rows.parts
    groups = rows.depth // GROUP
    out = rows.out + tile * BYTE_ROWS * ROUNDED_BYTES * groups
    factor = splat(rows.inputs.scale)
    own_groups = _part_of(rows, task, groups)
    values = floats(scratch)
    peaks = floats(scratch + 4 * rows.depth)
    for tile_row in range(BYTE_ROWS):
        row = _source_row(rows, tile * BYTE_ROWS + tile_row)
        if not 0 <= row < rows.inputs.x.rows:
            continue
        # One loop would be so long a chain that the processor could not work on several groups at once.
        for group in own_groups:
            low = read_input(rows.inputs, row, GROUP * group, factor)
            high = read_input(rows.inputs, row, GROUP * group + 16, factor)
            store(values, GROUP * group, low)
            store(values, GROUP * group + 16, high)
        for group in own_groups:
            low, high = load(values, GROUP * group), load(values, GROUP * group + 16)
            peaks[group] = max(largest(maximum(absolute(low), absolute(high))), np.float32(1e-20))
        for group in own_groups:
            scale = peaks[group] / np.float32(127)
            inverse = splat(np.float32(127) / peaks[group])
            low = nearest(load(values, GROUP * group) * inverse)
            high = nearest(load(values, GROUP * group + 16) * inverse)
            target = out + (group * BYTE_ROWS + tile_row) * ROUNDED_BYTES
            store_int8(target, low)
            store_int8(target + 16, high)
            whole_sum = total(low + high)
            # The sum is NaN if an input is not finite. Codes cannot say so, and rounding must hide no fault.
            floats(target + SCALE_AT)[0] = whole_sum if np.isnan(whole_sum) else scale
            floats(target + SUM_AT)[0] = scale * whole_sum
            second_sum = total(high) if rounding.parts == 2 else np.float32(0)
            first_sum = whole_sum - second_sum
            if rounding.has_part_sums:
                floats(target + PARTS_AT)[0] = scale * first_sum
                floats(target + PARTS_AT)[1] = scale * second_sum
            else:
                first_codes = low if rounding.parts == 2 else low + high
                ints(target + PARTS_AT)[0] = _cancelling_word(rounding, first_codes, first_sum)
                ints(target + PARTS_AT)[1] = _cancelling_word(rounding, high, second_sum)
