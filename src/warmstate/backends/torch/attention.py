"""Computes attention over pages, over the keys that an indexer picks, and in a sliding window.

Pages in int8 hold the rows that backends/int8_kv.py describes, as their last dimension.
"""

import torch
from torch import Tensor
from torch.nn import functional

from warmstate.backends.int8_kv import GROUP, LARGEST_CODE, LEAST_PEAK, SCALES_BYTES, STRIP, STRIP_BYTES
from warmstate.backends.memory import AttentionShape
from warmstate.backends.torch.batch import DeviceBatch

ALIGNMENT = 8  # The fused kernels need a head's width to be a multiple of this.


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    """Rotates x, which is [rows, heads, head_dim]."""
    cosine, sine = angles[:, None].unbind(2)
    pairs = cosine.shape[-1]
    first, second, rest = x.tensor_split([pairs, 2 * pairs], dim=2)
    return torch.cat([first * cosine - second * sine, second * cosine + first * sine, rest], dim=2)


def rotated_heads(x: Tensor, shape: AttentionShape, batch: DeviceBatch) -> Tensor:
    return rotate(x.unflatten(1, (-1, shape.head_dim)), batch.angles(shape.rotation))


def keys_and_values(k: Tensor, v: Tensor, shape: AttentionShape, batch: DeviceBatch) -> Tensor:
    """Returns [rows, kv heads, (K, V), head_dim]."""
    return torch.stack([rotated_heads(k, shape, batch), v.unflatten(1, (-1, shape.head_dim))], dim=2)


def attend(q: Tensor, kv: Tensor, mask: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
    """Takes q and returns [sequences, tokens, heads, head_dim]. The mask is [sequences, 1, tokens, keys]."""
    head_dim, kv_heads = q.shape[3], kv.shape[2]
    kv = kv.to(q.dtype)
    if sinks is not None:
        q, kv, mask = _with_sinks(q, kv, mask, sinks / scale)
    bias = q.new_zeros(mask.shape).masked_fill_(~mask, -torch.inf)
    mixed = []
    # On CUDA, a mask with `enable_gqa` takes the kernel that keeps every score. Views of one head do not.
    for queries, head in zip(q.transpose(1, 2).chunk(kv_heads, dim=1), kv.unbind(2), strict=True):
        keys, values = head[:, None].expand(-1, queries.shape[1], -1, -1, -1).unbind(3)
        mixed.append(functional.scaled_dot_product_attention(queries, keys, values, bias, scale=scale))
    return torch.cat(mixed, dim=1).transpose(1, 2)[..., :head_dim]


def _with_sinks(q: Tensor, kv: Tensor, mask: Tensor, scores: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Adds a key whose score is in a new column of the queries, so that all heads still share one mask."""
    column = q.shape[3]
    q = functional.pad(q, (0, ALIGNMENT))
    q[..., column] = scores
    kv = functional.pad(kv, (0, ALIGNMENT, 0, 0, 0, 0, 0, 1))
    kv[:, -1, :, 0, column] = 1
    return q, kv, functional.pad(mask, (0, 1), value=True)


def pick_keys(
    q: Tensor, k: Tensor, norm: Tensor, eps: float, stored: Tensor, shape: AttentionShape, batch: DeviceBatch
) -> list[Tensor]:
    """`stored` is the layer's index, a row for each token of the pool. Returns each sequence group's mask."""
    assert shape.indexer is not None
    size, width = shape.indexer.group, shape.indexer.head_dim
    closing_rows, members, angles = batch.closed_groups(size, shape.rotation)
    stored[batch.kv_indices] = k.to(stored.dtype)
    mean = (stored[members[:, :-1]].float().sum(dim=1) + k[closing_rows]) / size
    pooled = functional.rms_norm(mean, (width,), norm, eps)
    stored[members[:, -1]] = rotate(pooled[:, None], angles)[:, 0].to(stored.dtype)

    q = rotate(q.unflatten(1, (-1, width)), batch.angles(shape.rotation))
    masks = []
    for group in batch.sequence_groups:
        keys = stored[group.keys[:, size - 1 :: size]].float()
        scores = torch.einsum("sqhd,skd->sqhk", q[group.rows.indices], keys).relu().sum(dim=2)
        is_whole = group.mask[:, 0, :, size - 1 :: size]
        order = scores.masked_fill(~is_whole, -torch.inf).argsort(dim=2, descending=True, stable=True)
        is_dropped = is_whole.scatter(2, order[..., : shape.indexer.budget // size], False)
        dropped = is_dropped.repeat_interleave(size, dim=2)
        masks.append(group.mask & ~functional.pad(dropped, (0, group.keys.shape[1] % size))[:, None])
    return masks


def attend_in_window(
    q: Tensor, stored: Tensor, shape: AttentionShape, batch: DeviceBatch, sinks: Tensor | None
) -> Tensor:
    """`stored` is the layer's pool of window rows, as [tokens, kv heads, (K, V), head_dim]."""
    out = torch.empty_like(q)
    for sequence in batch.sequences:
        rows = slice(sequence.first_row, sequence.first_row + sequence.rows)
        earlier = min(sequence.start, shape.window - 1)
        tokens = torch.arange(sequence.start - earlier, sequence.stop, device=q.device)
        kv = stored[torch.from_numpy(sequence.window.indices(sequence.start - earlier, sequence.stop))]
        distance = tokens[earlier:, None] - tokens
        mask = (distance >= 0) & (distance < shape.window)
        out[rows] = attend(q[None, rows], kv[None], mask[None, None], shape.scale, sinks)[0]
    return out


def mix_int8(heads: Tensor, is_key: bool) -> Tensor:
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


def store_int8(heads: Tensor) -> Tensor:
    """A group with an infinity or a NaN reads as NaN, so that rounding hides no fault."""
    padding = -heads.shape[-1] % STRIP
    groups = functional.pad(heads, (0, padding)).unflatten(-1, (-1, STRIP // GROUP, GROUP))
    scales = (groups.abs().amax(dim=-1).clamp(min=LEAST_PEAK) / LARGEST_CODE).bfloat16().contiguous()
    codes = (groups / scales[..., None]).round().nan_to_num(0.0).to(torch.int8)
    rows = torch.cat([scales.view(torch.int8), codes.flatten(-2)], dim=-1).flatten(-2)
    return rows[..., : rows.shape[-1] - padding]


def load_int8(rows: Tensor, dtype: torch.dtype) -> Tensor:
    padding = -rows.shape[-1] % STRIP_BYTES
    strips = (functional.pad(rows, (0, padding)) if padding else rows).unflatten(-1, (-1, STRIP_BYTES))
    scales = strips[..., :SCALES_BYTES].contiguous().view(torch.bfloat16).to(dtype)
    heads: Tensor = (strips[..., SCALES_BYTES:].unflatten(-1, (-1, GROUP)) * scales[..., None]).flatten(-3)
    return heads[..., : heads.shape[-1] - padding]
