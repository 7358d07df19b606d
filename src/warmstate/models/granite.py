"""Granite 4 H: Mamba2 with some attention layers, a shared MLP and, in the larger models, experts."""

import math

import numpy as np

from warmstate.kernels.ops import Mamba2, Ops, Tensor
from warmstate.models.blocks import attention, conv_taps, decay_rates, fused_mlp
from warmstate.models.decoder import Block, Decoder, Loader
from warmstate.models.source import Source


def load(source: Source, ops: Ops) -> Decoder:
    config = source.config
    return Decoder(
        Loader(source, ops, residual_scale=config.get("residual_multiplier", 1.0)),
        {"attention": attention, "state": _mamba},
        _feed_forward,
        embedding_scale=config.get("embedding_multiplier", 1.0),
        logit_scale=1 / config.get("logits_scaling", 1.0),
    )


def _mamba(loader: Loader, name: str, layer: int) -> Block:
    ops, config, name = loader.ops, loader.config, f"{name}.mamba"
    heads, groups, inner = (
        config["mamba_n_heads"],
        config["mamba_n_groups"],
        int(config["mamba_expand"] * loader.hidden),
    )
    channels = inner + 2 * groups * config["mamba_d_state"]
    fused = loader.source.matrix(f"{name}.in_proj.weight", inner + channels + heads, loader.hidden)
    wide, narrow = (
        ops.matrix(fused.take(range(inner + channels))),
        ops.matrix(fused.take(range(inner + channels, fused.rows)), "exact"),
    )
    has_bias = f"{name}.conv1d.bias" in loader.source
    # JSON has no infinity, so transformers writes it as {"__float__": "Infinity"}.
    low, high = (
        float(x["__float__"] if isinstance(x, dict) else x)
        for x in config.get("time_step_limit") or (0, math.inf)
    )
    scan = Mamba2(
        heads=heads,
        head_dim=inner // heads,
        groups=groups,
        state_dim=config["mamba_d_state"],
        conv=conv_taps(loader, name, channels, config["mamba_d_conv"]),
        conv_bias=loader.vector(f"{name}.conv1d.bias", channels)
        if has_bias
        else ops.vector(np.zeros(channels, np.float32)),
        decay=decay_rates(loader, name, heads),
        dt_bias=loader.vector(f"{name}.dt_bias", heads),
        skip=loader.vector(f"{name}.D", heads),
        dt_limits=(low, high),
    )
    norm, output = loader.norm(f"{name}.norm", inner), loader.linear(f"{name}.out_proj", loader.hidden, inner)

    def block(total: Tensor, x: Tensor) -> None:
        projected, dt = ops.project(x, wide, narrow)  # [tokens, z | x B C], [tokens, heads]
        mixed = ops.mamba2(ops.columns(projected, inner, inner + channels), dt, scan, layer)
        gated = ops.gate(mixed, ops.columns(projected, 0, inner), "silu")
        ops.add_projection(
            total, ops.rms_norm(gated, norm, loader.eps, inner // groups), output, loader.residual_scale
        )

    return block


def _feed_forward(loader: Loader, name: str, number: int) -> Block:
    ops, config, scale = loader.ops, loader.config, loader.residual_scale
    tensors = "input_linear.weight", "output_linear.weight"
    shared = fused_mlp(
        loader,
        f"{name}.shared_mlp.{tensors[0]}",
        f"{name}.shared_mlp.{tensors[1]}",
        config["shared_intermediate_size"],
    )
    count, name = config.get("num_local_experts"), f"{name}.block_sparse_moe"
    if not count:
        return lambda total, x: ops.add_mlp(total, x, shared, scale)
    router_name = "router.layer"
    if f"{name}.experts.down_proj" in loader.source:  # saved under the names that transformers uses in memory
        tensors, router_name = ("experts.gate_up_proj", "experts.down_proj"), "router"
    experts = fused_mlp(
        loader, f"{name}.{tensors[0]}", f"{name}.{tensors[1]}", config["intermediate_size"], count
    )
    router = loader.linear(f"{name}.{router_name}", count, loader.hidden, "exact")

    def block(total: Tensor, x: Tensor) -> None:
        ops.add_experts(
            total, x, ops.project(x, router)[0], experts, config["num_experts_per_tok"], True, scale
        )
        ops.add_mlp(total, x, shared, scale)

    return block
