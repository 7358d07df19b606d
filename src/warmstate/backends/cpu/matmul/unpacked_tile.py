"""Where many rows meet quantised weights, those are taken apart once, as many panels as a tile is wide."""

from collections.abc import Callable
from functools import partial
from typing import Any

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from warmstate.backends.cpu.matmul.byte_weights import stored_columns, unpacked_columns
from warmstate.backends.cpu.matmul.tile_bytes import emit_byte_sums
from warmstate.backends.cpu.matmul.tiles import emit_stores, tile_panels
from warmstate.backends.cpu.runtime.host import HOST
from warmstate.backends.cpu.runtime.simd import I8, I64, INT, Builder, Value
from warmstate.backends.cpu.weights.formats import FORMATS, GROUP, WEAVE, Format

ROWS, PANELS = HOST.byte_tiles[-1]


def _for_format(emit: Callable[..., None]) -> Any:
    """Makes `emit(builder, layout, *integers)` callable from kernels, with a format's name as a constant."""

    def typer(_: Any, name: Any, integers: Any) -> Any:
        if not isinstance(name, types.StringLiteral):
            return None

        def generate(context: Any, b: Builder, signature: Any, values: Any) -> Value:
            fields = zip(cgutils.unpack_tuple(b, values[1]), integers, strict=True)
            emit(
                b, FORMATS[name.literal_value], *(context.cast(b, value, kind, INT) for value, kind in fields)
            )
            return context.get_dummy_value()

        return types.void(name, integers), generate

    typer.__name__ = typer.__qualname__ = emit.__name__
    return intrinsic(prefer_literal=True)(typer)


@_for_format
def unpack(
    b: Builder, layout: Format, block: Value, panel_bytes: Value, first: Value, depth: Value, scratch: Value
) -> None:
    """The block's panels from number `first` on."""
    panels = tile_panels(b, block, panel_bytes, first, PANELS, WEAVE)
    target = b.inttoptr(scratch, I8.as_pointer())
    with cgutils.for_range(b, b.udiv(depth, I64(GROUP))) as loop:
        stored = stored_columns(b, layout, panels, WEAVE, loop.index, streams=False)
        unpacked = unpacked_columns(b, layout, target, PANELS, loop.index)
        for source, column in zip(stored, unpacked, strict=True):
            column.fill(source)


@_for_format
def multiply_unpacked(
    b: Builder,
    layout: Format,
    scratch: Value,
    tile: Value,
    depth: Value,
    out: Value,
    out_stride: Value,
    keep: Value,
) -> None:
    """One full tile of rows. All but `scratch` are as in Operands."""
    scratch, tile, out = (b.inttoptr(address, I8.as_pointer()) for address in (scratch, tile, out))
    columns_of = partial(unpacked_columns, b, layout, scratch, PANELS)
    sums = emit_byte_sums(b, layout, columns_of, tile, depth, (ROWS, PANELS), streams=False)
    emit_stores(b, sums, out, out_stride, I64(ROWS), keep)
