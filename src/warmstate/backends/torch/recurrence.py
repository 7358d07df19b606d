"""Runs the recurrent layers in chunks, batched over spans. `states` is one layer's part of every slot.

Let g be the running sum of log decays in a chunk, and S the state before it. Token t writes k_t u_t' into
the state and reads o_t = exp(g_t) S'q_t + sum over s <= t of exp(g_t - g_s) (q_t . k_s) u_s.
In Mamba2 u is given. In the delta rule u_t = beta_t (v_t - what k_t recalls): a triangular system.
"""

import torch
from torch import Tensor
from torch.nn import functional

from warmstate.backends.memory import CONV_TAPS
from warmstate.backends.ops import DeltaRule, Mamba2, ShortConvolution
from warmstate.backends.torch.batch import SpanGroup
from warmstate.backends.torch.feed_forward import activate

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
    """Returns the output before its norm and gate."""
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
    """Returns [spans, tokens, channels], and advances the history."""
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


CHUNK_TOKENS = 64


def chunked_scan(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, gain: Tensor, state: Tensor, corrects: bool
) -> tuple[Tensor, Tensor]:
    """Returns the outputs and the last state, which is [spans, heads, key width, value width].

    q, k and v are [spans, tokens, heads, width]. log_decay and gain are [spans, tokens, heads], 0 on padding.
    """
    outputs = []
    by_head = [
        x.transpose(1, 2).split(CHUNK_TOKENS, dim=2) for x in (q, k, v, log_decay[..., None], gain[..., None])
    ]
    for query, key, value, decay, strength in zip(*by_head, strict=True):
        g = decay.cumsum(dim=2)  # The shape is [spans, heads, chunk, 1].
        fade = (g - g.mT).clamp(max=0).exp().tril()
        if corrects:
            overlap = (strength * (key @ key.mT) * fade).tril(-1)
            wanted = strength * (value - g.exp() * (key @ state))
            written = torch.linalg.solve_triangular(overlap, wanted, upper=False, unitriangular=True)
        else:
            written = strength * value
        outputs.append(g.exp() * (query @ state) + (query @ key.mT * fade) @ written)
        state = g[:, :, -1:].exp() * state + (key * (g[:, :, -1:] - g).exp()).mT @ written
    return torch.cat(outputs, dim=2).transpose(1, 2), state


def delta_scan(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor, half: bool
) -> tuple[Tensor, Tensor]:
    """Takes flash-linear-attention's kernels where they are installed and 16 bits will do."""
    if half and q.is_cuda:
        try:
            from fla.ops.gated_delta_rule import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
        except ImportError:
            pass
        else:
            kernel = fused_recurrent_gated_delta_rule if q.shape[1] == 1 else chunk_gated_delta_rule
            q, k, v, beta = (x.bfloat16() for x in (q, k, v, beta))
            out, state = kernel(
                q, k, v, g=log_decay, beta=beta, scale=1.0, initial_state=state, output_final_state=True
            )
            return out.float(), state
    return chunked_scan(q, k, v, log_decay, beta, state, corrects=True)
