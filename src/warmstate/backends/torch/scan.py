"""The gated delta rule and the Mamba2 scan in chunks, batched over spans.

With g the running sum of log decays in a chunk, and S the state before it, token t writes k_t u_t' into the
state and reads o_t = exp(g_t) S'q_t + sum over s <= t of exp(g_t - g_s) (q_t . k_s) u_s.
In Mamba2 u is given. In the delta rule u_t = beta_t (v_t - what k_t recalls): a triangular system.
"""

import torch
from torch import Tensor

CHUNK_TOKENS = 64


def chunked_scan(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, gain: Tensor, state: Tensor, corrects: bool
) -> tuple[Tensor, Tensor]:
    """q, k, v: [spans, tokens, heads, width]. log_decay, gain: [spans, tokens, heads], both 0 on padding.

    state: [spans, heads, key width, value width]. Returns the outputs and the last state.
    """
    outputs = []
    by_head = [
        x.transpose(1, 2).split(CHUNK_TOKENS, dim=2) for x in (q, k, v, log_decay[..., None], gain[..., None])
    ]
    for query, key, value, decay, strength in zip(*by_head, strict=True):
        g = decay.cumsum(dim=2)  # [spans, heads, chunk, 1]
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
