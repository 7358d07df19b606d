"""Quantised rows as tensors: from a GGUF file with their values kept, or rounded from floats."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from warmstate.backends.cpu.weights.formats import GROUP, GROUPS_PER_HEADER, Format
from warmstate.backends.cpu.weights.ggml_blocks import split_blocks
from warmstate.backends.matrix import Bytes

LARGEST_SCALE = 127
SPACINGS = (-0.6, -0.2, 0.2, 0.6, 1.0)  # so many more steps than the codes have are tried for a group's range


class Quantised(NamedTuple):
    """The parts of a `Format`, each with a row for every output."""

    codes: Tensor  # a byte each
    scales: Tensor
    minimums: Tensor | None = None
    factors: Tensor | None = None  # for each header, of the scales and of the minimums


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
    if layout.scales == "exponent":  # the table's values are doubled
        return Quantised(codes, torch.exp2(scales.flatten(1).double() - 128).bfloat16())
    scales = scales.view(torch.float16 if layout.scales == "half" else torch.int8)
    if layout.has_minimum:
        return Quantised(codes, scales[..., 0], scales[..., 1], factors)
    return Quantised(codes, scales.flatten(1), None, factors)


def from_floats(values: Tensor, layout: Format) -> Quantised:
    """To Q8_0, Q4_K or Q5_K."""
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
    """[rows, groups, (scale, minimum)]: of several roundings, the least-squares fit that loses least."""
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
