"""Kernels of the matrix product: pack the rows into tiles, then multiply them by blocks of weights."""

from collections.abc import Callable

import numpy as np

from warmstate.kernels.cpu.matmul.compact_tile import widen
from warmstate.kernels.cpu.matmul.tiles import multiply_block, tile_shapes
from warmstate.kernels.cpu.runtime.host import HOST
from warmstate.kernels.cpu.runtime.simd import (
    Pointer,
    Vec,
    absolute,
    as_float,
    floats,
    inlined,
    ints,
    keep_first,
    largest,
    load,
    longs,
    maximum,
    nearest,
    silu,
    splat,
    store,
    store_int8,
    total,
    unpack,
)
from warmstate.kernels.cpu.runtime.threads import SCRATCH_BYTES
from warmstate.kernels.cpu.weights.compact import INPUT_SCALE
from warmstate.kernels.cpu.weights.formats import BLOCK, GROUP, PANEL, RECORD_BYTES

FLOAT_ROWS, BYTE_ROWS = HOST.float_tiles[-1][0], HOST.byte_tiles[-1][0]
# For each number of rows, how many the tile that takes them reads.
FLOAT_ROWS_READ = tuple(min(h for h, _ in HOST.float_tiles if h >= rows) for rows in range(FLOAT_ROWS + 1))
DIRECT_TILES = 6  # up to so many read 12-bit weights as they are
GROUP_WORDS = 4  # a group of rows with the same weights: expert, first tile, first output row, rows


@inlined
def _input(x: int, up: int, column: int, width: int, scale: Vec) -> Vec:
    value = load(floats(x), column)
    if up:
        value = silu(value) * load(floats(up), column)
    value = value * scale
    return value if column + 16 <= width else keep_first(value, width - column, 0.0)


def pack_floats(job: Pointer, tile: int, scratch: int) -> None:
    """Rows of x, or of silu(x) * up.

    `sources` gives each tile row's row of x, or -1; without it, in order.
    """
    x, up, stride, rows, width, depth, sources, scale, out = unpack(job, 9)
    out += 4 * tile * FLOAT_ROWS * depth
    factor, used = splat(as_float(scale)), 0
    for r in range(FLOAT_ROWS):
        row = longs(sources)[tile * FLOAT_ROWS + r] if sources else tile * FLOAT_ROWS + r
        if 0 <= row < rows:
            used, offset = r + 1, 4 * row * stride
            for k in range(0, depth, 16):
                value = _input(x + offset, up + offset if up else 0, k, width, factor)
                store(floats(out), k * FLOAT_ROWS + 16 * r, value)
    for r in range(used, FLOAT_ROWS_READ[used] if used else 0):  # stale bytes could be slow denormals
        for k in range(0, depth, 16):
            store(floats(out), k * FLOAT_ROWS + 16 * r, splat(0.0))


def pack_bytes(job: Pointer, tile: int, scratch: int) -> None:
    """As `pack_floats`, rounded to int8 with a scale for each group."""
    x, up, stride, rows, width, depth, sources, scale, out, code_offset, parts, part_sums = unpack(job, 12)
    out += tile * BYTE_ROWS * RECORD_BYTES * (depth // GROUP)
    factor = splat(as_float(scale))
    for r in range(BYTE_ROWS):
        row = longs(sources)[tile * BYTE_ROWS + r] if sources else tile * BYTE_ROWS + r
        if not 0 <= row < rows:
            continue
        row_x, row_up = x + 4 * row * stride, up + 4 * row * stride if up else 0
        for group in range(depth // GROUP):
            low = _input(row_x, row_up, GROUP * group, width, factor)
            high = _input(row_x, row_up, GROUP * group + 16, width, factor)
            peak = max(largest(maximum(absolute(low), absolute(high))), np.float32(1e-20))
            step, inverse = peak / np.float32(127), splat(np.float32(127) / peak)
            low, high = nearest(low * inverse), nearest(high * inverse)
            record = out + (group * BYTE_ROWS + r) * RECORD_BYTES
            store_int8(record, low)
            store_int8(record + 16, high)
            both = total(low + high)
            floats(record)[8], floats(record)[9] = step, step * both
            upper = total(high) if parts == 2 else np.float32(0)
            if part_sums:
                floats(record)[10], floats(record)[11] = step * (both - upper), step * upper
            else:
                ints(record)[10] = -code_offset * np.int32(both - upper)
                ints(record)[11] = -code_offset * np.int32(upper)


@inlined
def _add_strays(strays: int, bounds: int, tile: int, out: int, stride: int, rows: int) -> None:
    for i in range(3 * longs(bounds)[0], 3 * longs(bounds)[1], 3):
        output, k, weight = ints(strays)[i], ints(strays)[i + 1], floats(strays)[i + 2]
        inputs = floats(tile + 4 * (k // 16 * 16 * FLOAT_ROWS + k % 16))
        for r in range(rows):
            floats(out)[r * stride + output] += weight * (inputs[16 * r] * np.float32(1 / INPUT_SCALE))


def matmul(format_name: str) -> Callable[[Pointer, int, int], None]:
    tile_rows, is_compact = tile_shapes(format_name)[-1][0], format_name == "BF12"
    wide_name = "BF12_WIDE" if is_compact else format_name

    def kernel(job: Pointer, task: int, scratch: int) -> None:
        weights, panel_bytes, blocks, depth, x, tile_bytes, out, stride, keep, groups, span = unpack(job, 11)
        strays, stray_starts = job[11], job[12]
        tasks_per_group = (blocks + span - 1) // span
        expert, first_tile, first_row, rows = unpack(
            longs(groups + 8 * GROUP_WORDS * (task // tasks_per_group)), 4
        )
        first_block = task % tasks_per_group * span
        wide_bytes = PANEL * (4 + 2 * depth)
        widens = rows > DIRECT_TILES * tile_rows and BLOCK // PANEL * wide_bytes <= SCRATCH_BYTES
        for block in range(first_block, min(blocks, first_block + span)):
            block_weights = weights + (expert * blocks + block) * (BLOCK // PANEL) * panel_bytes
            if is_compact and widens:
                widen(block_weights, scratch, depth)
            for row in range(0, rows, tile_rows):
                tile = x + (first_tile + row // tile_rows) * tile_bytes
                target = out + 4 * ((first_row + row) * stride + block * BLOCK)
                height = min(tile_rows, rows - row)
                if is_compact and widens:
                    multiply_block(
                        wide_name, True, scratch, wide_bytes, tile, depth, target, stride, height, keep
                    )
                else:
                    multiply_block(
                        format_name,
                        True,
                        block_weights,
                        panel_bytes,
                        tile,
                        depth,
                        target,
                        stride,
                        height,
                        keep,
                    )
                if is_compact:
                    _add_strays(
                        strays, stray_starts + 8 * (expert * blocks + block), tile, target, stride, height
                    )

    return kernel
