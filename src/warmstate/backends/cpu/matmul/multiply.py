"""This kernel multiplies tiles of packed rows by blocks of weights."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from warmstate.backends.cpu.matmul.byte_weights import unpacked_panel_bytes
from warmstate.backends.cpu.matmul.tile_floats import widen
from warmstate.backends.cpu.matmul.tiles import (
    UNPACKED_PANELS,
    Operands,
    multiply_block,
    multiply_unpacked,
    pass_rows,
    tile_shapes,
    unpack,
)
from warmstate.backends.cpu.runtime.host import FLOAT_ROWS
from warmstate.backends.cpu.runtime.program import Buffer
from warmstate.backends.cpu.runtime.simd import floats, inlined, longs
from warmstate.backends.cpu.runtime.struct_access import read
from warmstate.backends.cpu.runtime.threads import SCRATCH_BYTES
from warmstate.backends.cpu.weights.compact import INPUT_SCALE, Outlier
from warmstate.backends.cpu.weights.formats import BLOCK, FORMATS, GROUP, PANEL
from warmstate.backends.cpu.weights.layout import Panels

DIRECT_TILES = 6  # Up to this many tiles read 12-bit weights directly. More are faster after widening once.
MIN_UNPACKING_TILES = 8
BLOCK_PANELS = BLOCK // PANEL


class RowGroup(NamedTuple):
    """A row group is a run of rows that are multiplied by the same weights."""

    expert: int
    first_tile: int
    first_row: int  # This counts rows of the output.
    rows: int


class MatmulArgs(NamedTuple):
    weights: Panels
    tiles: int
    tile_bytes: int
    out: Buffer
    keep: int  # See Operands.
    groups: int  # This points to an array of RowGroup.
    group_tasks: int  # Each group's weights are shared out evenly among this many tasks.
    unit_panels: int  # A task has a multiple of this many: a block, or fewer for a single tile of rows.


@inlined
def _add_outliers(weights: Panels, block: int, given: Operands) -> None:
    starts = longs(weights.outlier_starts)
    for number in range(starts[block], starts[block + 1]):
        outlier = read(Outlier, weights.outliers, number)
        if not given.first_panel <= outlier.output // PANEL < given.end_panel:
            continue
        inputs = floats(given.tile + 4 * (outlier.input // 16 * 16 * FLOAT_ROWS + outlier.input % 16))
        for row in range(given.rows):
            value = inputs[16 * row] * np.float32(1 / INPUT_SCALE)
            floats(given.out)[row * given.out_stride + outlier.output] += outlier.weight * value


def matmul(format_name: str) -> Callable[[MatmulArgs, int, int], None]:
    tile_rows = tile_shapes(format_name)[-1][0]
    most_rows = pass_rows(format_name)
    is_compact = format_name == "BF12"
    wide_name = "BF12_WIDE" if is_compact else format_name
    layout = FORMATS[format_name]
    is_quantised = layout.quantised
    max_unpacked_depth = SCRATCH_BYTES // (UNPACKED_PANELS * unpacked_panel_bytes(layout)) * GROUP

    def kernel(args: MatmulArgs, task: int, scratch: int) -> None:
        """A task is a run of panels, for one group of rows."""
        weights = args.weights
        stride = args.out.stride
        group = read(RowGroup, args.groups, task // args.group_tasks)
        part = task % args.group_tasks
        units = weights.blocks * BLOCK_PANELS // args.unit_panels
        start = units * part // args.group_tasks * args.unit_panels
        stop = units * (part + 1) // args.group_tasks * args.unit_panels
        if start * PANEL >= args.out.width:
            return  # These panels are all padding.
        wide_bytes = PANEL * (4 + 2 * weights.depth)
        widens = group.rows > DIRECT_TILES * tile_rows and BLOCK_PANELS * wide_bytes <= SCRATCH_BYTES
        unpacked_tiles = group.rows // tile_rows
        if not is_quantised or unpacked_tiles < MIN_UNPACKING_TILES or weights.depth > max_unpacked_depth:
            unpacked_tiles = 0
        end = weights.address + (group.expert * weights.blocks * BLOCK_PANELS + stop) * weights.panel_bytes
        for block in range(start // BLOCK_PANELS, (stop + BLOCK_PANELS - 1) // BLOCK_PANELS):
            stacked_block = group.expert * weights.blocks + block
            stored = weights.address + stacked_block * BLOCK_PANELS * weights.panel_bytes
            if is_compact and widens:
                widen(stored, end, scratch, weights.depth)
            out = args.out.address + 4 * (group.first_row * stride + block * BLOCK)
            scales = weights.scales + 4 * BLOCK * stacked_block if weights.scales else 0
            if is_quantised:  # This is a constant, so other formats compile none of the branch.
                for panel in range(0, BLOCK_PANELS if unpacked_tiles else 0, UNPACKED_PANELS):
                    unpack(format_name, (stored, weights.panel_bytes, end, panel, weights.depth, scratch))
                    for number in range(unpacked_tiles):
                        tile = args.tiles + (group.first_tile + number) * args.tile_bytes
                        target = out + 4 * (number * tile_rows * stride + panel * PANEL)
                        given = (scratch, tile, weights.depth, target, stride, args.keep, scales, panel)
                        multiply_unpacked(format_name, given)
            for row in range(unpacked_tiles * tile_rows, group.rows, most_rows):
                operands = Operands(
                    weights=scratch if is_compact and widens else stored,
                    panel_bytes=wide_bytes if is_compact and widens else weights.panel_bytes,
                    tile=args.tiles + (group.first_tile + row // tile_rows) * args.tile_bytes,
                    rows=min(most_rows, group.rows - row),
                    depth=weights.depth,
                    out=out + 4 * row * stride,
                    out_stride=stride,
                    keep=args.keep,
                    prefetches=0,
                    first_panel=max(0, start - block * BLOCK_PANELS),
                    end_panel=min(BLOCK_PANELS, stop - block * BLOCK_PANELS),
                    scales=scales,
                    end=0 if row or (is_compact and widens) else end,  # Only the first pass waits for memory.
                    tile_bytes=args.tile_bytes,
                )
                if is_compact and widens:
                    multiply_block(wide_name, True, operands)
                else:
                    multiply_block(format_name, True, operands)
                if is_compact:
                    _add_outliers(weights, stacked_block, operands)

    return kernel
