"""The recurrent layers. `states` is one layer's part of every slot: convolution history, then state."""

import torch
from torch import Tensor
from torch.nn import functional

from warmstate.backends.memory import CONV_TAPS
from warmstate.backends.ops import DeltaRule, Mamba2, ShortConvolution
from warmstate.backends.torch.batch import SpanGroup
from warmstate.backends.torch.feed_forward import activate
from warmstate.backends.torch.scan import chunked_scan, delta_scan

HISTORY_ROWS = CONV_TAPS - 1


def delta_rule(
    qkv: Tensor,
    beta: Tensor,
    dt: Tensor,
    rule: DeltaRule,
    states: Tensor,
    groups: list[SpanGroup],
    half: bool,
) -> Tensor:
    """The output before its norm and gate."""
    key_width = rule.key_heads * rule.key_dim
    value_width = rule.value_heads * rule.value_dim
    out = qkv.new_empty(len(qkv), value_width)
    log_decay = rule.decay * functional.softplus(dt + rule.dt_bias)
    beta = beta.sigmoid()
    value_heads = torch.arange(rule.value_heads, device=qkv.device)
    values_per_key = rule.value_heads // rule.key_heads
    key_head = value_heads % rule.key_heads if rule.tiled else value_heads // values_per_key
    for group in groups:
        mixed, state = _convolve(qkv, rule.conv, 0.0, states, group)
        q, k, v = mixed.split([key_width, key_width, value_width], dim=2)
        q = _unit_length(q.unflatten(2, (-1, rule.key_dim)))[:, :, key_head]
        k = _unit_length(k.unflatten(2, (-1, rule.key_dim)))[:, :, key_head]
        y, state = delta_scan(
            q * rule.key_dim**-0.5,
            k,
            v.unflatten(2, (-1, rule.value_dim)),
            group.rows.gather_zero_padded(log_decay),
            group.rows.gather_zero_padded(beta),
            state.unflatten(1, (-1, rule.key_dim, rule.value_dim)),
            half,
        )
        _store(state, states, group)
        group.rows.scatter(out, y)
    return out


def mamba2(xbc: Tensor, dt: Tensor, scan: Mamba2, states: Tensor, groups: list[SpanGroup]) -> Tensor:
    inner = scan.heads * scan.head_dim
    out = xbc.new_empty(len(xbc), inner)
    step = functional.softplus(dt + scan.dt_bias).clamp(*scan.dt_limits)
    for group in groups:
        mixed, state = _convolve(xbc, scan.conv, scan.conv_bias, states, group)
        x = mixed[..., :inner].unflatten(2, (-1, scan.head_dim))
        shared = mixed[..., inner:].unflatten(2, (2, -1, scan.state_dim))
        b, c = shared.repeat_interleave(scan.heads // scan.groups, dim=3).unbind(2)
        gain = group.rows.gather_zero_padded(step)
        state = state.unflatten(1, (-1, scan.state_dim, scan.head_dim))
        y, state = chunked_scan(c, b, x, scan.decay * gain, gain, state, corrects=False)
        _store(state, states, group)
        group.rows.scatter(out, y + scan.skip[:, None] * x)
    return out


def short_convolution(x: Tensor, conv: ShortConvolution, states: Tensor, groups: list[SpanGroup]) -> Tensor:
    out = torch.empty_like(x)
    for group in groups:
        group.rows.scatter(out, _sum_taps(x, conv.taps, conv.dilation, states, group))
    return activate(conv.activation, out)


def _convolve(
    x: Tensor, taps: Tensor, bias: Tensor | float, states: Tensor, group: SpanGroup
) -> tuple[Tensor, Tensor]:
    """Returns silu(convolution), and the flat states."""
    mixed = functional.silu(_sum_taps(x, taps, 1, states, group) + bias)
    return mixed, states[group.read_slots, HISTORY_ROWS * x.shape[1] :]


def _sum_taps(x: Tensor, taps: Tensor, dilation: int, states: Tensor, group: SpanGroup) -> Tensor:
    """[spans, tokens, channels]. It moves the history on."""
    history_rows = (len(taps) - 1) * dilation
    history_floats = history_rows * x.shape[1]
    history = states[group.read_slots, :history_floats].unflatten(1, (history_rows, x.shape[1]))
    window = torch.cat([history, x[group.rows.indices]], dim=1)
    last_rows = group.rows.lengths[:, None, None] + torch.arange(history_rows, device=x.device)[:, None]
    states[group.write_slots, :history_floats] = window.take_along_dim(last_rows, dim=1).flatten(1)
    tokens = group.rows.indices.shape[1]
    products = [window[:, tap * dilation :][:, :tokens] * weights for tap, weights in enumerate(taps)]
    return torch.stack(products).sum(dim=0)


def _store(state: Tensor, states: Tensor, group: SpanGroup) -> None:
    flat = state.flatten(1)
    states[group.write_slots, -flat.shape[1] :] = flat


def _unit_length(x: Tensor) -> Tensor:
    return x * (x.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()
