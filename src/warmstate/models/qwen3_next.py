"""Qwen3-Next: the layers of Qwen3.5, with the linear layers' projections fused and grouped by key head."""

from functools import partial

import numpy as np

from warmstate.kernels.ops import Ops
from warmstate.models.blocks import attention, delta_net, qwen_mixture
from warmstate.models.decoder import Block, Decoder, Loader
from warmstate.models.source import Source


def load(source: Source, ops: Ops) -> Decoder:
    gated_attention = partial(attention, qk_norm=True, gated=True)
    return Decoder(
        Loader(source, ops, norm_offset=1.0), {"attention": gated_attention, "state": _linear}, _feed_forward
    )


def _linear(loader: Loader, name: str, layer: int) -> Block:
    config, name = loader.config, f"{name}.linear_attn"
    key_heads, heads, key_dim = (
        config["linear_num_key_heads"],
        config["linear_num_value_heads"],
        config["linear_key_head_dim"],
    )
    values = heads // key_heads * config["linear_value_head_dim"]  # for each key head
    qkvz = loader.source.matrix(
        f"{name}.in_proj_qkvz.weight", key_heads * 2 * (key_dim + values), loader.hidden
    )
    ba = loader.source.matrix(f"{name}.in_proj_ba.weight", 2 * heads, loader.hidden)
    q, k, v, z = np.split(
        np.arange(qkvz.rows).reshape(key_heads, -1), np.cumsum([key_dim, key_dim, values]), axis=1
    )
    b, a = np.split(np.arange(ba.rows).reshape(key_heads, -1), 2, axis=1)
    qkv = qkvz.take(np.concatenate([q.ravel(), k.ravel(), v.ravel()]))
    return delta_net(loader, name, layer, qkv, qkvz.take(z), ba.take(b), ba.take(a))


def _feed_forward(loader: Loader, name: str, number: int) -> Block:
    config = loader.config
    sparse = config.get("num_experts") and (number + 1) % config.get("decoder_sparse_step", 1) == 0
    if sparse and number not in (config.get("mlp_only_layers") or []):
        return qwen_mixture(loader, f"{name}.mlp", config.get("norm_topk_prob", True))
    return loader.dense_block(f"{name}.mlp")
