"""Writes and reads the rows that backends/int8_kv.py describes. Rows are the last dimension."""

import torch
from torch import Tensor
from torch.nn import functional

from warmstate.backends.int8_kv import GROUP, LARGEST_CODE, LEAST_PEAK, SCALES_BYTES, STRIP, STRIP_BYTES


def mix(heads: Tensor, is_key: bool) -> Tensor:
    """A short group is mixed in runs of the largest power of two that divides its length."""
    whole, short = heads.tensor_split([heads.shape[-1] // GROUP * GROUP], dim=-1)
    mixed = []
    for part, length in ((whole, GROUP), (short, short.shape[-1] & -short.shape[-1])):
        if part.shape[-1]:
            mixed.append(_hadamard(part / length if is_key else part, length))
    return torch.cat(mixed, dim=-1)


def _hadamard(x: Tensor, length: int) -> Tensor:
    distance = 1
    while distance < length:
        low, high = x.unflatten(-1, (-1, 2, distance)).unbind(-2)
        x = torch.cat([low + high, low - high], dim=-1).flatten(-2)
        distance *= 2
    return x


def store(heads: Tensor) -> Tensor:
    """A group with an infinity or a NaN reads as NaN, so that rounding hides no fault."""
    padding = -heads.shape[-1] % STRIP
    groups = functional.pad(heads, (0, padding)).unflatten(-1, (-1, STRIP // GROUP, GROUP))
    scales = (groups.abs().amax(dim=-1).clamp(min=LEAST_PEAK) / LARGEST_CODE).bfloat16().contiguous()
    codes = (groups / scales[..., None]).round().nan_to_num(0.0).to(torch.int8)
    rows = torch.cat([scales.view(torch.int8), codes.flatten(-2)], dim=-1).flatten(-2)
    return rows[..., : rows.shape[-1] - padding]


def load(rows: Tensor, dtype: torch.dtype) -> Tensor:
    padding = -rows.shape[-1] % STRIP_BYTES
    strips = (functional.pad(rows, (0, padding)) if padding else rows).unflatten(-1, (-1, STRIP_BYTES))
    scales = strips[..., :SCALES_BYTES].contiguous().view(torch.bfloat16).to(dtype)
    heads: Tensor = (strips[..., SCALES_BYTES:].unflatten(-1, (-1, GROUP)) * scales[..., None]).flatten(-3)
    return heads[..., : heads.shape[-1] - padding]
