"""This module emits the register tiles of the matrix product as LLVM IR, and lets kernels call them.

Each output is one chain of FMAs over the depth, in order, whatever the tile's shape. So a row's bits do not
depend on the rows beside it.
"""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from warmstate.backends.cpu.matmul.byte_weights import stored_columns, unpacked_columns
from warmstate.backends.cpu.matmul.tile_bytes import emit_byte_sums
from warmstate.backends.cpu.matmul.tile_floats import bfloat16_columns, emit_float_sums, emit_scattered_sums
from warmstate.backends.cpu.matmul.tile_int8_kv import emit_key_sums, int8_columns
from warmstate.backends.cpu.matmul.tile_parts import Panel, Prefetches, Sums, is_streaming
from warmstate.backends.cpu.matmul.tile_tall import emit_tall_sums
from warmstate.backends.cpu.runtime.host import BYTE_ROWS, FLOAT_ROWS, HOST, Shapes
from warmstate.backends.cpu.runtime.simd import (
    F32,
    I8,
    I64,
    INT,
    Builder,
    Value,
    at,
    broadcast,
    constant,
    emit_fma,
)
from warmstate.backends.cpu.weights.formats import BLOCK, FORMATS, GROUP, INTERLEAVE, PANEL, Format

SCATTERED = {"BF16_SCATTERED": bfloat16_columns, "INT8_SCATTERED": int8_columns}

UNPACKED_PANELS = max(1, HOST.byte_dots // BYTE_ROWS * HOST.byte_lanes // PANEL)


class Operands(NamedTuple):
    """One block of weights and one tile of rows give out[r] = keep[r] * out[r] + weights(tile[r])."""

    weights: int  # A scattered format has a list here, with an address for each input.
    panel_bytes: int  # A scattered format has the block's offset from each of those addresses here.
    tile: int
    rows: int
    depth: int
    out: int
    out_stride: int
    keep: int  # This points to a float for each row, or is 0 to overwrite `out`.
    # If the weights are in scratch memory, this may list `depth` addresses that the tile prefetches.
    prefetches: int
    # Only this range of the block's panels is multiplied. It must not split an interleaved pair.
    first_panel: int
    end_panel: int
    scales: int = 0  # Unless this is 0, it points to a factor for each of the block's outputs.
    end: int = 0  # Packed weights are prefetched up to this address.
    tile_bytes: int = 0  # If the rows fill several tiles, this is the distance from one to the next.


def tile_shapes(format_name: str) -> Shapes:
    return HOST.byte_tiles if FORMATS[format_name].quantised else HOST.float_tiles


def pass_rows(format_name: str) -> int:
    """Returns the most rows that `multiply_block` takes, and so multiplies in one pass over the weights."""
    return max(BYTE_ROWS, HOST.tall_rows) if FORMATS[format_name].quantised else FLOAT_ROWS


def _emit_scaling(b: Builder, layout: Format, sums: Sums, scales: Value, first_panel: Value) -> None:
    if layout.unit != 1:
        for running in chain(*sums):
            value = b.load(running)
            b.store(b.fmul(value, constant(value.type, layout.unit)), running)
    with b.if_then(b.icmp_signed("!=", scales, I64(0)), likely=False):
        start = b.gep(b.inttoptr(scales, F32.as_pointer()), [b.mul(first_panel, I64(PANEL))])
        for row_sums in sums:
            for column, running in enumerate(row_sums):
                value = b.load(running)
                factors = b.load(at(b, start, value.type.count * column, value.type), align=4)
                b.store(b.fmul(value, factors), running)


def _emit_row(b: Builder, sums: list[Value], out: Value, stride: Value, row: Value, keep: Value) -> None:
    values = [b.load(running) for running in sums]
    kind = values[0].type
    start = b.gep(out, [b.mul(stride, b.mul(row, I64(4)))])
    targets = [at(b, start, 4 * kind.count * column, kind) for column in range(len(values))]
    with b.if_else(b.icmp_signed("==", keep, I64(0))) as (overwrite, accumulate):
        with overwrite:
            for value, target in zip(values, targets, strict=True):
                b.store(value, target, align=4)
        with accumulate:
            factor = broadcast(b, b.load(at(b, b.inttoptr(keep, F32.as_pointer()), row, F32)), kind.count)
            for value, target in zip(values, targets, strict=True):
                b.store(emit_fma(b, factor, b.load(target, align=4), value), target, align=4)


def _emit_stores(b: Builder, sums: Sums, out: Value, stride: Value, rows: Value, keep: Value) -> None:
    for row, row_sums in enumerate(sums):
        with b.if_then(b.icmp_signed("<", I64(row), rows)):
            _emit_row(b, row_sums, out, stride, I64(row), keep)


def _tile_panels(
    b: Builder, address: Value, panel_bytes: Value, end: Value, first: Value, width: int, interleave: int
) -> list[Panel]:
    """Returns `width` panels of a block, from number `first` on."""
    weights = b.inttoptr(address, I8.as_pointer())
    panels = []
    for number in range(width):
        if width >= interleave:  # The tile takes whole interleaved pairs, so each place is a constant.
            place = I64(number % interleave)
            leader = b.add(first, I64(number - number % interleave))
        else:
            place = b.urem(b.add(first, I64(number)), I64(interleave))
            leader = b.sub(b.add(first, I64(number)), place)
        upcoming = None
        if width < interleave:
            upcoming = b.gep(weights, [b.mul(b.add(first, I64(number + interleave)), panel_bytes)])
        panels.append(Panel(b.gep(weights, [b.mul(leader, panel_bytes)]), place, upcoming, end))
    return panels


def _emit_sums(
    b: Builder, name: str, interleave: int, given: Operands, first: Value, height: int, width: int
) -> Sums:
    tile = b.inttoptr(given.tile, I8.as_pointer())
    prefetches = None
    if interleave == 1:
        earlier = b.udiv(b.mul(first, given.depth), I64(BLOCK // PANEL))
        prefetches = Prefetches(given.prefetches, earlier)
    if name in SCATTERED:

        def columns_at(address: Value) -> list[Value]:
            block = b.inttoptr(b.add(address, given.panel_bytes), I8.as_pointer())
            return SCATTERED[name](b, block, first, width)

        addresses = b.inttoptr(given.weights, I64.as_pointer())
        return emit_scattered_sums(b, addresses, columns_at, width, tile, given.depth, height, prefetches)
    panels = _tile_panels(b, given.weights, given.panel_bytes, given.end, first, width, interleave)
    if name == "INT8":
        return emit_key_sums(b, panels, tile, given.depth, height, prefetches)
    layout = FORMATS[name]
    if layout.quantised:
        streams = is_streaming(height, width, interleave)
        columns_of = partial(stored_columns, b, layout, panels, interleave, streams=streams)
        return emit_byte_sums(b, layout, columns_of, tile, given.depth, (height, width), streams)
    return emit_float_sums(b, name, panels, interleave, tile, given.depth, height, prefetches)


def _emit_tall_block(b: Builder, layout: Format, given: Operands) -> None:
    tile, out = (b.inttoptr(address, I8.as_pointer()) for address in (given.tile, given.out))
    with cgutils.for_range_slice(b, given.first_panel, given.end_panel, I64(INTERLEAVE)) as (first, _):
        panels = _tile_panels(b, given.weights, given.panel_bytes, given.end, first, INTERLEAVE, INTERLEAVE)
        columns_of = partial(stored_columns, b, layout, panels, INTERLEAVE, streams=False)
        sums_of = emit_tall_sums(b, layout, columns_of, tile, given.tile_bytes, given.depth, given.rows)
        target = b.gep(out, [b.mul(first, I64(4 * PANEL))])
        with cgutils.for_range(b, given.rows) as row:
            sums = sums_of(row.index)
            _emit_scaling(b, layout, [sums], given.scales, first)
            _emit_row(b, sums, target, given.out_stride, row.index, given.keep)


def _emit_block(b: Builder, format_name: str, interleave: int, given: Operands) -> None:
    """Emits code for every tile shape. The shortest tile that holds the rows is the one that runs."""
    out = b.inttoptr(given.out, I8.as_pointer())
    lower = 0
    for height, width in tile_shapes(format_name):
        is_needed = b.icmp_signed(">", given.rows, I64(lower))
        is_enough = b.icmp_signed("<=", given.rows, I64(height))
        with (
            b.if_then(b.and_(is_needed, is_enough)),
            cgutils.for_range_slice(b, given.first_panel, given.end_panel, I64(width)) as (first, _),
        ):
            sums = _emit_sums(b, format_name, interleave, given, first, height, width)
            if interleave > 1:  # Only a model's weights are interleaved, and only they have scales.
                _emit_scaling(b, FORMATS[format_name], sums, given.scales, first)
            target = b.gep(out, [b.mul(first, I64(4 * PANEL))])
            _emit_stores(b, sums, target, given.out_stride, given.rows, given.keep)
        lower = height
    if FORMATS[format_name].quantised and HOST.tall_rows:
        with b.if_then(b.icmp_signed(">", given.rows, I64(lower))):
            _emit_tall_block(b, FORMATS[format_name], given)


def _integers(context: Any, b: Builder, values: Value, kinds: Any) -> list[Value]:
    """Returns the fields of a kernel's tuple as 64-bit integers."""
    fields = zip(cgutils.unpack_tuple(b, values), kinds, strict=True)
    return [context.cast(b, value, kind, INT) for value, kind in fields]


def _multiply_block(_: Any, name: Any, interleaved: Any, operands: Any) -> Any:
    """Kernels call multiply_block(format, interleaved, Operands(...)). The first two must be constants."""
    if not isinstance(name, types.StringLiteral) or not isinstance(interleaved, types.BooleanLiteral):
        return None
    interleave = INTERLEAVE if interleaved.literal_value else 1

    def generate(context: Any, b: Builder, signature: Any, values: Any) -> Value:
        _emit_block(b, name.literal_value, interleave, Operands(*_integers(context, b, values[2], operands)))
        return context.get_dummy_value()

    return types.void(name, interleaved, operands), generate


multiply_block: Any = intrinsic(prefer_literal=True)(_multiply_block)


def _for_format(emit: Callable[[Builder, Format, list[Value]], None]) -> Any:
    """Makes `emit(builder, layout, integers)` callable from kernels, with a format's name as a constant."""

    def typer(_: Any, name: Any, integers: Any) -> Any:
        if not isinstance(name, types.StringLiteral):
            return None

        def generate(context: Any, b: Builder, signature: Any, values: Any) -> Value:
            emit(b, FORMATS[name.literal_value], _integers(context, b, values[1], integers))
            return context.get_dummy_value()

        return types.void(name, integers), generate

    typer.__name__ = typer.__qualname__ = emit.__name__
    return intrinsic(prefer_literal=True)(typer)


@_for_format
def unpack(b: Builder, layout: Format, operands: list[Value]) -> None:
    """Unpacks a block's panels from number `first` on into `scratch`, which pays if many rows use them."""
    block, panel_bytes, end, first, depth, scratch = operands
    panels = _tile_panels(b, block, panel_bytes, end, first, UNPACKED_PANELS, INTERLEAVE)
    target = b.inttoptr(scratch, I8.as_pointer())
    with cgutils.for_range(b, b.udiv(depth, I64(GROUP))) as loop:
        stored = stored_columns(b, layout, panels, INTERLEAVE, loop.index, streams=False)
        unpacked = unpacked_columns(b, layout, target, UNPACKED_PANELS, loop.index)
        for source, column in zip(stored, unpacked, strict=True):
            column.fill(source)


@_for_format
def multiply_unpacked(b: Builder, layout: Format, operands: list[Value]) -> None:
    """Multiplies one full tile of rows by what `unpack` left in `scratch`. Operands explains the rest."""
    scratch, tile, depth, out, out_stride, keep, scales, first = operands
    scratch, tile, out = (b.inttoptr(address, I8.as_pointer()) for address in (scratch, tile, out))
    columns_of = partial(unpacked_columns, b, layout, scratch, UNPACKED_PANELS)
    sums = emit_byte_sums(b, layout, columns_of, tile, depth, (BYTE_ROWS, UNPACKED_PANELS), streams=False)
    _emit_scaling(b, layout, sums, scales, first)
    _emit_stores(b, sums, out, out_stride, I64(BYTE_ROWS), keep)
