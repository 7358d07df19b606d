"""Register tiles of the matrix product, written as LLVM IR.

Each output is one chain of FMAs over the depth, in order, whatever the tile's shape. So a row's bits do not
depend on the rows beside it.
"""

from functools import partial
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from warmstate.backends.cpu.matmul.byte_weights import stored_columns
from warmstate.backends.cpu.matmul.tile_bytes import emit_byte_sums
from warmstate.backends.cpu.matmul.tile_floats import bfloat16_columns, emit_float_sums, emit_scattered_sums
from warmstate.backends.cpu.matmul.tile_int8_kv import emit_key_sums, int8_columns
from warmstate.backends.cpu.matmul.tile_parts import (
    Panel,
    Sums,
    is_streaming,
)
from warmstate.backends.cpu.runtime.host import HOST, Shapes
from warmstate.backends.cpu.runtime.simd import (
    F32,
    I8,
    I64,
    INT,
    Builder,
    Value,
    at,
    broadcast,
    emit_fma,
)
from warmstate.backends.cpu.weights.formats import BLOCK, FORMATS, PANEL, WEAVE

WISHING_ROWS = HOST.float_tiles[-2][0]
SCATTERED = {"BF16_SCATTERED": bfloat16_columns, "INT8_SCATTERED": int8_columns}


class Operands(NamedTuple):
    """For one block of weights and one tile of packed rows: out[r] = keep[r] * out[r] + weights(tile[r])."""

    weights: int  # for a scattered format, a list with an address for each input
    panel_bytes: int  # and then the block's offset from each
    tile: int
    rows: int
    depth: int
    out: int
    out_stride: int
    keep: int  # the address of a float for each row, or 0 to overwrite `out`
    # For weights in scratch memory: `depth` addresses, which a low tile prefetches while it works.
    wishes: int
    # Those of the block's panels to multiply: whole weaves.
    first_panel: int
    end_panel: int


def tile_shapes(format_name: str) -> Shapes:
    return HOST.byte_tiles if FORMATS[format_name].quantised else HOST.float_tiles


def emit_stores(b: Builder, sums: Sums, out: Value, stride: Value, rows: Value, keep: Value) -> None:
    for row, row_sums in enumerate(sums):
        with b.if_then(b.icmp_signed("<", I64(row), rows)):
            values = [b.load(running) for running in row_sums]
            kind = values[0].type
            start = b.gep(out, [b.mul(stride, I64(4 * row))])
            targets = [at(b, start, 4 * kind.count * column, kind) for column in range(len(values))]
            with b.if_else(b.icmp_signed("==", keep, I64(0))) as (overwrite, accumulate):
                with overwrite:
                    for value, target in zip(values, targets, strict=True):
                        b.store(value, target, align=4)
                with accumulate:
                    kept = b.load(at(b, b.inttoptr(keep, F32.as_pointer()), row, F32))
                    factor = broadcast(b, kept, kind.count)
                    for value, target in zip(values, targets, strict=True):
                        b.store(emit_fma(b, factor, b.load(target, align=4), value), target, align=4)


def tile_panels(
    b: Builder, address: Value, panel_bytes: Value, first: Value, width: int, weave: int
) -> list[Panel]:
    """The `width` panels of a block from number `first` on."""
    weights = b.inttoptr(address, I8.as_pointer())
    panels = []
    for number in range(width):
        if width >= weave:  # the tile takes whole weaves, so each place is a constant
            place = I64(number % weave)
            leader = b.add(first, I64(number - number % weave))
        else:
            place = b.urem(b.add(first, I64(number)), I64(weave))
            leader = b.sub(b.add(first, I64(number)), place)
        upcoming = None
        if width < weave:
            upcoming = b.gep(weights, [b.mul(b.add(first, I64(number + weave)), panel_bytes)])
        panels.append(Panel(b.gep(weights, [b.mul(leader, panel_bytes)]), place, upcoming))
    return panels


def _emit_sums(
    b: Builder, name: str, weave: int, given: Operands, first: Value, height: int, width: int
) -> Sums:
    tile = b.inttoptr(given.tile, I8.as_pointer())
    wishes = None
    if weave == 1 and height <= WISHING_ROWS:
        earlier = b.udiv(b.mul(first, given.depth), I64(BLOCK // PANEL))
        wishes = b.gep(b.inttoptr(given.wishes, I64.as_pointer()), [earlier])
    if name in SCATTERED:

        def columns_at(address: Value) -> list[Value]:
            block = b.inttoptr(b.add(address, given.panel_bytes), I8.as_pointer())
            return SCATTERED[name](b, block, first, width)

        addresses = b.inttoptr(given.weights, I64.as_pointer())
        return emit_scattered_sums(b, addresses, columns_at, width, tile, given.depth, height, wishes)
    panels = tile_panels(b, given.weights, given.panel_bytes, first, width, weave)
    if name == "INT8":
        return emit_key_sums(b, panels, tile, given.depth, height, wishes)
    layout = FORMATS[name]
    if layout.quantised:
        streams = is_streaming(height, width, weave)
        columns_of = partial(stored_columns, b, layout, panels, weave, streams=streams)
        return emit_byte_sums(b, layout, columns_of, tile, given.depth, (height, width), streams)
    return emit_float_sums(b, name, panels, weave, tile, given.depth, height, wishes)


def _emit_block(b: Builder, format_name: str, weave: int, given: Operands) -> None:
    """Code for every tile shape. The lowest that holds the rows runs."""
    out = b.inttoptr(given.out, I8.as_pointer())
    lower = 0
    for height, width in tile_shapes(format_name):
        is_needed = b.icmp_signed(">", given.rows, I64(lower))
        is_enough = b.icmp_signed("<=", given.rows, I64(height))
        with (
            b.if_then(b.and_(is_needed, is_enough)),
            cgutils.for_range_slice(b, given.first_panel, given.end_panel, I64(width)) as (first, _),
        ):
            sums = _emit_sums(b, format_name, weave, given, first, height, width)
            target = b.gep(out, [b.mul(first, I64(4 * PANEL))])
            emit_stores(b, sums, target, given.out_stride, given.rows, given.keep)
        lower = height


def _multiply_block(_: Any, name: Any, woven: Any, operands: Any) -> Any:
    """multiply_block(format, woven, Operands(...)). The first two must be constants."""
    if not isinstance(name, types.StringLiteral) or not isinstance(woven, types.BooleanLiteral):
        return None
    weave = WEAVE if woven.literal_value else 1

    def generate(context: Any, b: Builder, signature: Any, values: Any) -> Value:
        fields = zip(cgutils.unpack_tuple(b, values[2]), operands, strict=True)
        given = Operands(*(context.cast(b, value, kind, INT) for value, kind in fields))
        _emit_block(b, name.literal_value, weave, given)
        return context.get_dummy_value()

    return types.void(name, woven, operands), generate


multiply_block: Any = intrinsic(prefer_literal=True)(_multiply_block)
