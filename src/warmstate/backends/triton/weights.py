"""Lays a matrix out on the device, from GGUF blocks or from floats, and lets a kernel read a piece of it.

Floats, codes and scales each have a *plane*: [tile of outputs, block of inputs, output, entries]. So a
program reads one run of memory, and needs no masks. A product takes one *group* of inputs at a time, which
has one scale. A byte holds codes of consecutive groups, so that no code has to move to another thread.
Codes of 3, 5 or 6 bits are in two planes.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from warmstate.backends.cpu.weights.formats import FORMATS, GROUP, GROUPS_PER_HEADER, Format
from warmstate.backends.cpu.weights.ggml_blocks import split_blocks
from warmstate.backends.matrix import FLOAT_TYPES, Bytes, Matrix
from warmstate.backends.triton.tiles import ProductTile, depth_splits, product_tile

LARGEST_SCALE = 127
SPACINGS = (-0.6, -0.2, 0.2, 0.6, 1.0)  # A group's range is tried with so many more steps than its codes.


class Quantised(NamedTuple):
    """These are the parts of a `Format`, each with a row for every output."""

    codes: Tensor  # Each code takes a byte.
    scales: Tensor
    minimums: Tensor | None = None
    factors: Tensor | None = None  # Each header has one for its scales and one for its minimums.


def from_blocks(data: Bytes, dtype: str, layout: Format, device: torch.device) -> Quantised:
    def upload(values: Bytes) -> Tensor:
        return torch.from_numpy(np.array(values, order="C")).to(device)

    parts = split_blocks(data, dtype)
    codes, scales = upload(parts.codes), upload(parts.scales)
    factors = None
    if parts.factors is not None:
        factors = upload(parts.factors).view(torch.float16).expand(-1, -1, 2).flatten(1)
    if layout.scales == "nibble":
        return Quantised(codes, (scales & 15).flatten(1), (scales >> 4).flatten(1), factors)
    if layout.scales == "exponent":  # The table's values are doubled.
        return Quantised(codes, torch.exp2(scales.flatten(1).double() - 128).bfloat16())
    scales = scales.view(torch.float16 if layout.scales == "half" else torch.int8)
    if layout.has_minimum:
        return Quantised(codes, scales[..., 0], scales[..., 1], factors)
    return Quantised(codes, scales.flatten(1), None, factors)


def from_floats(values: Tensor, layout: Format) -> Quantised:
    """Quantises floats to Q8_0, Q4_K or Q5_K."""
    groups = functional.pad(values.float(), (0, -values.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    if not layout.has_minimum:
        scales = (groups.abs().amax(dim=2) / 127).half()
        codes = _nearest(groups / scales[..., None], -127, 127).to(torch.int8)
        return Quantised(codes.view(torch.uint8).flatten(1), scales)
    top_code = 2**layout.bits - 1
    pairs = _best_grids(groups, top_code)
    padded = functional.pad(pairs, (0, 0, 0, -pairs.shape[1] % GROUPS_PER_HEADER))
    factors = (padded.unflatten(1, (-1, GROUPS_PER_HEADER)).amax(dim=2) / LARGEST_SCALE).half()
    of_groups = factors.float().repeat_interleave(GROUPS_PER_HEADER, dim=1)[:, : pairs.shape[1]]
    small = _nearest(pairs / of_groups, 0, LARGEST_SCALE)
    scale, minimum = (small * of_groups).chunk(2, dim=2)
    codes = _nearest((groups + minimum) / scale, 0, top_code).to(torch.uint8)
    small = small.to(torch.int8)
    return Quantised(codes.flatten(1), small[..., 0], small[..., 1], factors.flatten(1))


def _best_grids(groups: Tensor, top_code: int) -> Tensor:
    """Tries several roundings, and returns the best least-squares fit as [rows, groups, (scale, minimum)]."""
    low = groups.amin(dim=2, keepdim=True).clamp(max=0)
    extent = groups.amax(dim=2, keepdim=True) - low
    mean = groups.mean(dim=2, keepdim=True)
    best = torch.cat([extent / top_code, -low], dim=2)
    least_error = torch.full_like(low, torch.inf)
    for spacing in SPACINGS:
        codes = _nearest((groups - low) * (top_code + spacing) / extent - spacing / 2, 0, top_code)
        mean_code = codes.mean(dim=2, keepdim=True)
        centred = codes - mean_code
        scale = (centred * groups).sum(dim=2, keepdim=True) / centred.square().sum(dim=2, keepdim=True)
        minimum = (scale * mean_code - mean).clamp(min=0)
        error = (scale * codes - minimum - groups).square().sum(dim=2, keepdim=True)
        is_better = error < least_error
        best = torch.where(is_better, torch.cat([scale, minimum], dim=2), best)
        least_error = torch.where(is_better, error, least_error)
    return best


def _nearest(values: Tensor, low: int, high: int) -> Tensor:
    return values.nan_to_num(0.0).round().clamp(low, high)


VALUES_PER_READ = 1 << 24
HEADER = GROUP * GROUPS_PER_HEADER
SIGN_OFFSET = 128  # This is added to signed levels.
FLOAT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Planes(NamedTuple):
    """A plane that a format lacks repeats the first, since a kernel's arguments cannot be left out."""

    low: Tensor  # This holds floats, or the low bits of codes.
    high: Tensor
    scales: Tensor
    minimums: Tensor
    factors: Tensor


@dataclass(frozen=True)
class Layout:
    """A kernel is compiled for these values of one matrix."""

    outputs: int  # Each expert has so many.
    depth: int
    tile: ProductTile
    output_tiles: int
    steps: int
    splits: int
    group: int
    low_bits: int = 0  # Floats have 0.
    high_bits: int = 0
    offset: int = 0
    unit: float = 1.0
    has_minimum: bool = False
    headers: int = 0  # Only a format with factors has headers.
    header_steps: int = 1
    table: int = 0  # This has a byte for each of the first eight codes, from which `offset` is subtracted.
    table_high: int = 0


@dataclass(frozen=True, eq=False)
class Weight:
    planes: Planes
    layout: Layout
    operands: torch.dtype  # The weight is multiplied in this type.

    @property
    def total_bytes(self) -> int:
        return sum({plane.data_ptr(): plane.nbytes for plane in self.planes}.values())


def plan_layout(source: Matrix, format_name: str, experts: int, operands: torch.dtype) -> Layout:
    is_quantised = format_name not in FLOAT_TYPES
    tile = product_tile(operands != torch.float32, is_quantised, experts > 1)
    outputs = source.rows // experts
    output_tiles, steps = triton.cdiv(outputs, tile.outputs), triton.cdiv(source.columns, tile.depth)
    splits = 1 if experts > 1 else depth_splits(output_tiles, steps)
    layout = Layout(outputs, source.columns, tile, output_tiles, steps, splits, group=tile.depth)
    if not is_quantised:
        return layout
    form = FORMATS[format_name]
    low_bits = 1 << form.bits.bit_length() - 1
    group = GROUP // form.scales_per_group
    levels = bytes(level + SIGN_OFFSET for level in form.table).ljust(16, b"\0")
    table, table_high = np.frombuffer(levels, "<i8").tolist()
    return replace(
        layout,
        low_bits=low_bits,
        high_bits=form.bits - low_bits,
        group=group,
        offset=SIGN_OFFSET if form.table or form.bits == 8 else form.offset,
        unit=form.unit,
        has_minimum=form.has_minimum,
        headers=triton.cdiv(source.columns, HEADER) if form.factors else 0,
        header_steps=HEADER // tile.depth,
        table=table,
        table_high=table_high,
    )


def load_weight(
    source: Matrix,
    format_name: str,
    experts: int,
    operands: torch.dtype,
    device: torch.device,
    on_read: Callable[[memoryview], None],
) -> Weight:
    layout = plan_layout(source, format_name, experts, operands)
    tile_outputs = layout.tile.outputs
    tiles_per_read = max(1, VALUES_PER_READ // (tile_outputs * source.columns))
    # An expert's last tile is filled up with its last row.
    own_rows = np.minimum(np.arange(layout.output_tiles * tile_outputs), layout.outputs - 1)
    rows = (np.arange(experts)[:, None] * layout.outputs + own_rows).reshape(-1, tile_outputs)
    planes: dict[str, Tensor] = {}
    for first in range(0, len(rows), tiles_per_read):
        data = source.read(rows[first : first + tiles_per_read].ravel())
        on_read(data.data)
        for name, part in _by_block(data, source.dtype, format_name, layout, operands, device).items():
            tiled = part.unflatten(0, (-1, tile_outputs)).transpose(1, 2)
            if name not in planes:
                planes[name] = tiled.new_empty(len(rows), *tiled.shape[1:])
            planes[name][first : first + len(tiled)] = tiled
    return Weight(Planes(*(planes.get(name, planes["low"]) for name in Planes._fields)), layout, operands)


def _by_block(
    data: Bytes, dtype: str, format_name: str, layout: Layout, operands: torch.dtype, device: torch.device
) -> dict[str, Tensor]:
    """Returns [rows, blocks, entries] for each plane."""
    groups = layout.steps * layout.tile.depth // layout.group

    def cut(values: Tensor, entries: int) -> Tensor:
        padded = functional.pad(values, (0, groups * entries - values.shape[1]))
        return padded.reshape(len(values), groups, entries)

    if dtype in FLOAT_TYPES:
        values = torch.from_numpy(data).to(device).view(FLOAT_DTYPES[dtype])
        if not layout.low_bits:
            return {"low": cut(values.to(operands), layout.group)}
        quantised = from_floats(values, FORMATS[format_name])
    else:
        quantised = from_blocks(data, dtype, FORMATS[format_name], device)
    whole = cut(quantised.codes, layout.group)
    if layout.low_bits == 8:
        whole = whole ^ SIGN_OFFSET
    planes = {
        "low": _packed(whole & (1 << layout.low_bits) - 1, layout.low_bits),
        "scales": cut(quantised.scales, 1),
    }
    if layout.high_bits:
        planes["high"] = _packed(whole >> layout.low_bits, layout.high_bits)
    if quantised.minimums is not None:
        planes["minimums"] = cut(quantised.minimums, 1)
    if quantised.factors is not None:
        planes["factors"] = quantised.factors.unflatten(1, (-1, 2))
    return planes


def _packed(fields: Tensor, bits: int) -> Tensor:
    """The first of a block's groups gets the lowest bits."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=fields.device)[:, None]
    blocks = functional.pad(fields, (0, 0, 0, -fields.shape[1] % len(shifts))).unflatten(1, (-1, len(shifts)))
    return torch.sum(blocks << shifts, dim=2, dtype=torch.uint8)


@triton.jit
def _read_block(
    plane: tl.tensor,
    tile: tl.tensor,
    outputs: tl.tensor,
    block: tl.tensor,
    BLOCKS: tl.constexpr,
    W: tl.constexpr,
) -> tl.tensor:
    lines = (tile * BLOCKS + block) * W.tile.outputs + outputs
    return tl.load(plane + lines[:, None] * W.group + tl.arange(0, W.group)[None, :])


@triton.jit
def _read_fields(
    plane: tl.tensor,
    tile: tl.tensor,
    outputs: tl.tensor,
    step: tl.tensor,
    PART: tl.constexpr,
    BITS: tl.constexpr,
    W: tl.constexpr,
) -> tl.tensor:
    PARTS: tl.constexpr = W.tile.depth // W.group
    FIELDS: tl.constexpr = 8 // BITS
    if PARTS >= FIELDS:  # This form lets the compiler see which groups share a load.
        block = step * (PARTS // FIELDS) + PART // FIELDS
        field = PART % FIELDS
    else:
        block = step // (FIELDS // PARTS)
        field = step % (FIELDS // PARTS) * PARTS + PART
    packed = _read_block(plane, tile, outputs, block, (W.steps * PARTS + FIELDS - 1) // FIELDS, W)
    return (packed.to(tl.int32) >> (field * BITS)) & ((1 << BITS) - 1)


@triton.jit
def read_group(
    planes: Planes, tile: tl.tensor, outputs: tl.tensor, step: tl.tensor, PART: tl.constexpr, W: tl.constexpr
) -> tl.tensor:
    """Returns [outputs, inputs] of one group. `tile` is an int64, and `outputs` count from its first."""
    if W.low_bits == 0:
        weights = _read_block(planes.low, tile, outputs, step, W.steps, W)
    else:
        levels = _read_fields(planes.low, tile, outputs, step, PART, W.low_bits, W)
        if W.high_bits != 0:
            levels |= _read_fields(planes.high, tile, outputs, step, PART, W.high_bits, W) << W.low_bits
        if W.table != 0:
            words = tl.where(levels < 8, tl.full((), W.table, tl.int64), tl.full((), W.table_high, tl.int64))
            levels = (words >> ((levels & 7) * 8).to(tl.int64)).to(tl.int32) & 255
        # The levels become the last bits of 2^23, since a GPU is slow to convert whole numbers.
        weights = (levels | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + W.offset)
        PARTS: tl.constexpr = W.tile.depth // W.group
        places = ((tile * W.steps + step) * PARTS + PART) * W.tile.outputs + outputs
        header = (tile * W.headers + step // W.header_steps) * W.tile.outputs + outputs
        scales = tl.load(planes.scales + places).to(tl.float32) * W.unit
        if W.headers != 0:
            scales *= tl.load(planes.factors + 2 * header).to(tl.float32)
        if W.has_minimum:
            minimums = tl.load(planes.minimums + places).to(tl.float32)
            if W.headers != 0:
                minimums *= tl.load(planes.factors + 2 * header + 1).to(tl.float32)
            weights = tl.fma(weights, scales[:, None], -minimums[:, None])
        else:
            weights *= scales[:, None]
    return weights
