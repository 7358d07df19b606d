"""Qwen3.5 and 3.6, dense and mixture of experts: Gated DeltaNet with some layers of gated attention."""

from functools import partial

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
    heads = config["linear_num_value_heads"]
    keys, values = (
        config["linear_num_key_heads"] * config["linear_key_head_dim"],
        heads * config["linear_value_head_dim"],
    )
    rows = {"qkv": 2 * keys + values, "z": values, "b": heads, "a": heads}
    inputs = [
        loader.source.matrix(f"{name}.in_proj_{part}.weight", n, loader.hidden) for part, n in rows.items()
    ]
    return delta_net(loader, name, layer, *inputs)


def _feed_forward(loader: Loader, name: str, number: int) -> Block:
    if loader.config.get("num_experts"):
        return qwen_mixture(loader, f"{name}.mlp", normalise=True)
    return loader.dense_block(f"{name}.mlp")
