"""Matrix products, and the embedding. An output is summed in one order, wherever its row is."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmstate.backends.triton.dot import dot
from warmstate.backends.triton.rowwise import sum_parts
from warmstate.backends.triton.tiles import options
from warmstate.backends.triton.weights import Planes, Weight, read_group

EMBEDDED_ROWS = 16


@triton.jit
def tile_product(
    x_rows: tl.tensor, is_row: tl.tensor, planes: Planes, tile: tl.tensor, split: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    """[outputs, rows]. The weights are the first operand, which tensor cores can take from registers."""
    STEPS: tl.constexpr = (W.steps + W.splits - 1) // W.splits
    outputs = tl.arange(0, W.tile.outputs)
    total = tl.full((outputs.shape[0], is_row.shape[0]), 0.0, tl.float32)
    for step in range(split * STEPS, tl.minimum(split * STEPS + STEPS, W.steps)):
        for part in tl.static_range(W.tile.depth // W.group):
            inputs = (step * W.tile.depth + part * W.group + tl.arange(0, W.group))[:, None]
            wanted = is_row[None, :]
            if W.depth % W.tile.depth != 0:
                wanted = wanted & (inputs < W.depth)
            x = tl.load(x_rows[None, :] + inputs, wanted, 0.0)
            weights = read_group(planes, tile, outputs, step, part, W)
            total = dot(weights.to(x.dtype), x, total)
    return total


@triton.jit(do_not_specialize=["count"])
def _product(x: tl.tensor, planes: Planes, parts: tl.tensor, count: tl.tensor, W: tl.constexpr) -> None:
    # Tiles of rows are neighbours in the grid, so that they find each other's weights in the cache.
    rows = tl.program_id(0).to(tl.int64) * W.tile.rows + tl.arange(0, W.tile.rows)
    tile = tl.program_id(1)
    split = tl.program_id(2)
    total = tile_product(x + rows * W.depth, rows < count, planes, tile.to(tl.int64), split, W)
    outputs = (tile * W.tile.outputs + tl.arange(0, W.tile.outputs))[:, None]
    places = (rows[None, :] * W.splits + split) * W.outputs + outputs
    tl.store(parts + places, total, (rows < count)[None, :] & (outputs < W.outputs))


@triton.jit(do_not_specialize=["count"])
def _embed(
    tokens: tl.tensor,
    planes: Planes,
    out: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    W: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    step = tl.program_id(1)
    ids = tl.load(tokens + rows, rows < count, 0).to(tl.int64)
    for part in tl.static_range(W.tile.depth // W.group):
        values = read_group(planes, ids // W.tile.outputs, ids % W.tile.outputs, step, part, W).to(tl.float32)
        columns = (step * W.tile.depth + part * W.group + tl.arange(0, W.group))[None, :]
        wanted = (rows < count)[:, None] & (columns < W.depth)
        tl.store(out + rows[:, None] * W.depth + columns, values * scale, wanted)


def partial_products(x: Tensor, weight: Weight, outputs: int | None = None) -> Tensor:
    """[rows, splits, the matrix's outputs]. Those past `outputs` may be left unwritten."""
    layout, tile = weight.layout, weight.layout.tile
    parts = x.new_empty(len(x), layout.splits, layout.outputs, dtype=torch.float32)
    grid = triton.cdiv(len(x), tile.rows), triton.cdiv(outputs or layout.outputs, tile.outputs), layout.splits
    x = x.to(weight.operands).contiguous()
    _product[grid](
        x, weight.planes, parts, len(x), layout, **options(tile.warps, tile.stages, registers=tile.registers)
    )
    return parts


def product(x: Tensor, weight: Weight, outputs: int | None = None) -> Tensor:
    parts = partial_products(x, weight, outputs)
    return (parts[:, 0] if weight.layout.splits == 1 else sum_parts(parts))[:, :outputs]


def embed(tokens: Tensor, table: Weight, scale: float) -> Tensor:
    out = tokens.new_empty(len(tokens), table.layout.depth, dtype=torch.float32)
    grid = triton.cdiv(len(tokens), EMBEDDED_ROWS), table.layout.steps
    _embed[grid](
        tokens, table.planes, out, len(tokens), float(scale), table.layout, EMBEDDED_ROWS, **options()
    )
    return out
