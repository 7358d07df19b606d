"""This module emits the tile for quantised weights and more rows than the registers have sums for.

Its sums lie on the stack. Each group of weights is unpacked once and then meets all the rows, so the weights
are read at an even pace, and memory works while the multipliers do.
"""

from collections.abc import Callable

from numba.core import cgutils

from warmstate.backends.cpu.matmul.byte_weights import (
    LANES,
    REALS,
    WORDS,
    StoredColumn,
    unpacked_columns,
    unpacked_panel_bytes,
)
from warmstate.backends.cpu.matmul.inputs import ROUNDED_BYTES
from warmstate.backends.cpu.matmul.tile_bytes import emit_group
from warmstate.backends.cpu.runtime.host import BYTE_ROWS, HOST
from warmstate.backends.cpu.runtime.simd import I8, I64, Builder, Value, constant
from warmstate.backends.cpu.weights.formats import GROUP, INTERLEAVE, PANEL, Format

COLUMNS = INTERLEAVE * PANEL // LANES
ROWS_TOGETHER = 4  # This divides BYTE_ROWS, so that rows which go together lie in one tile of inputs.


def emit_tall_sums(
    b: Builder,
    layout: Format,
    columns_of: Callable[[Value], list[StoredColumn]],
    x: Value,
    tile_bytes: Value,
    depth: Value,
    rows: Value,
) -> Callable[[Value], list[Value]]:
    """Multiplies a pair of panels by several tiles of rows. Returns a function that gives a row's sums."""
    cells = cgutils.alloca_once(b, REALS, size=HOST.tall_rows * COLUMNS)
    room = cgutils.alloca_once(b, WORDS, size=COLUMNS * unpacked_panel_bytes(layout) // (4 * PANEL))
    unpacked = unpacked_columns(b, layout, b.bitcast(room, I8.as_pointer()), INTERLEAVE, I64(0))

    def sums_of(row: Value) -> list[Value]:
        first = b.gep(cells, [b.mul(row, I64(COLUMNS))])
        return [b.gep(first, [I64(column)]) for column in range(COLUMNS)]

    with cgutils.for_range(b, b.mul(rows, I64(COLUMNS))) as cell:
        b.store(constant(REALS, 0), b.gep(cells, [cell.index]))
    first_single = b.sub(rows, b.urem(rows, I64(ROWS_TOGETHER)))
    with cgutils.for_range(b, b.udiv(depth, I64(GROUP))) as loop:
        for stored, column in zip(columns_of(loop.index), unpacked, strict=True):
            column.fill(stored)
        group = b.gep(x, [b.mul(loop.index, I64(ROUNDED_BYTES * BYTE_ROWS))])
        for start, stop, height in ((I64(0), first_single, ROWS_TOGETHER), (first_single, rows, 1)):
            with cgutils.for_range_slice(b, start, stop, I64(height)) as (row, _):
                tile = b.gep(group, [b.mul(b.udiv(row, I64(BYTE_ROWS)), tile_bytes)])
                rounded = b.gep(tile, [b.mul(b.urem(row, I64(BYTE_ROWS)), I64(ROUNDED_BYTES))])
                sums = [sums_of(b.add(row, I64(later))) for later in range(height)]
                emit_group(b, layout, unpacked, rounded, sums, streams=False)
    return sums_of
