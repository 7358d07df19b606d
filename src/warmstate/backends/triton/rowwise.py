"""Holds the kernels that take each row by itself: norms, gates and sums."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from warmstate.backends.activation import Activation
from warmstate.backends.triton.tiles import ELEMENTS, elementwise_tile, options


@triton.jit
def activate(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    tl.static_assert((KIND == "silu") | (KIND == "sigmoid"))
    return (x if KIND == "silu" else 1.0) / (1.0 + tl.exp(-x))


@triton.jit(do_not_specialize=["count"])
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    WEIGHTS: tl.constexpr,
    GATE: tl.constexpr,
    GROUPS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    groups = (tl.program_id(0) * GROUPS + tl.arange(0, GROUPS))[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    wanted = (groups < count) & (columns < WIDTH)
    places = groups.to(tl.int64) * WIDTH + columns
    values = tl.load(x + places, wanted, 0.0)
    values *= tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
    values *= tl.load(weight + groups % WEIGHTS * WIDTH + columns, wanted, 0.0)
    if GATE is not None:
        values *= activate(tl.load(gate + places, wanted, 0.0), GATE)
    tl.store(out + places, values, wanted)


@triton.jit(do_not_specialize=["count"])
def _gate(
    x: tl.tensor,
    gate: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    KIND: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    wanted = (rows < count) & (columns < WIDTH)
    gates = activate(tl.load(gate + rows * GATE_STRIDE + columns, wanted, 0.0), KIND)
    tl.store(out + rows * WIDTH + columns, gates * tl.load(x + rows * WIDTH + columns, wanted, 0.0), wanted)


@triton.jit(do_not_specialize=["count"])
def _sum_parts(
    parts: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    scale: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    SHARES: tl.constexpr,
    ADDS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    wanted = (rows < count) & (columns < WIDTH)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for part in range(PARTS):
        values = tl.load(parts + (rows * PARTS + part) * WIDTH + columns, wanted, 0.0)
        if SHARES == "each":
            values *= tl.load(shares + rows * PARTS + part, rows < count, 0.0)
        total += values
    if SHARES == "gate":
        total *= activate(tl.load(shares + rows, rows < count, 0.0), "sigmoid")
    if ADDS:
        total = tl.load(out + rows * WIDTH + columns, wanted, 0.0) + scale * total
    tl.store(out + rows * WIDTH + columns, total, wanted)


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    width: int,
    gate: tuple[Tensor, Activation] | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Normalises each `width` columns, and multiplies them by the activated gate."""
    x = x.contiguous()
    out = x.new_empty(x.shape, dtype=dtype)
    count, columns = x.numel() // width, triton.next_power_of_2(width)
    groups = max(1, ELEMENTS // columns)
    _rms_norm[(triton.cdiv(count, groups),)](
        x,
        weight,
        gate[0].contiguous() if gate else x,
        out,
        count,
        float(eps),
        WIDTH=width,
        WEIGHTS=len(weight) // width,
        GATE=gate[1].kind if gate else None,
        GROUPS=groups,
        COLUMNS=columns,
        **options(warps=4 if columns <= ELEMENTS else 16),
    )
    return out


def gated(x: Tensor, gate: Tensor, activation: Activation, dtype: torch.dtype = torch.float32) -> Tensor:
    count, width = x.shape
    out = x.new_empty(x.shape, dtype=dtype)
    rows, columns = elementwise_tile(width)
    grid = triton.cdiv(count, rows), triton.cdiv(width, columns)
    _gate[grid](
        x.contiguous(), gate, out, count, width, gate.stride(0), activation.kind, rows, columns, **options()
    )
    return out


def sum_parts(
    parts: Tensor,
    total: Tensor | None = None,
    scale: float = 1.0,
    shares: Tensor | None = None,
    gate: Tensor | None = None,
) -> Tensor:
    """Sums [rows, parts, width] in the parts' order, or adds `scale` times that to `total`.

    `shares`, [rows, parts], weigh each part. Or the sigmoid of `gate`, [rows, 1], weighs their sum.
    """
    count, part_count, width = parts.shape
    out = parts.new_empty(count, width) if total is None else total
    kind, weights = None, parts
    if shares is not None:
        kind, weights = "each", shares
    elif gate is not None:
        kind, weights = "gate", gate
    rows, columns = elementwise_tile(width)
    _sum_parts[triton.cdiv(count, rows), triton.cdiv(width, columns)](
        parts,
        weights,
        out,
        count,
        float(scale),
        PARTS=part_count,
        WIDTH=width,
        SHARES=kind,
        ADDS=total is not None,
        ROWS=rows,
        COLUMNS=columns,
        **options(),
    )
    return out
