"""Blocks that several families share."""

import numpy as np

from warmstate.errors import ModelError
from warmstate.kernels.matrix import Matrix, stack
from warmstate.kernels.ops import CONV_TAPS, DeltaRule, Mlp, Tensor, Vector
from warmstate.models.decoder import Block, Loader


def attention(
    loader: Loader,
    name: str,
    layer: int,
    qk_norm: bool = False,
    gated: bool = False,
    interleaved: bool = False,
) -> Block:
    """`gated`: each head's query rows are followed by a gate's.

    `interleaved`: rotated pairs are neighbours.
    """
    ops, config, name = loader.ops, loader.config, f"{name}.self_attn"
    heads, kv_heads, width = config["num_attention_heads"], config.kv_heads, config.head_dim
    order = np.arange(width).reshape(-1, 2).T.ravel() if interleaved else np.arange(width)
    query = loader.source.matrix(f"{name}.q_proj.weight", heads * width * (1 + gated), loader.hidden)
    key = loader.source.matrix(f"{name}.k_proj.weight", kv_heads * width, loader.hidden)
    query_rows = np.arange(query.rows).reshape(heads, -1, width)
    inputs = [
        ops.matrix(query.take(query_rows[:, 0, order])),
        ops.matrix(key.take(np.arange(key.rows).reshape(kv_heads, width)[:, order])),
        loader.linear(f"{name}.v_proj", kv_heads * width, loader.hidden),
        *([ops.matrix(query.take(query_rows[:, 1]))] if gated else []),
    ]
    output = loader.linear(f"{name}.o_proj", loader.hidden, heads * width)
    norms = [loader.norm(f"{name}.{part}_norm", width) for part in "qk"] if qk_norm else []

    def block(total: Tensor, x: Tensor) -> None:
        q, k, v, *gate = ops.project(x, *inputs)
        if qk_norm:
            q, k = ops.rms_norm(q, norms[0], loader.eps, width), ops.rms_norm(k, norms[1], loader.eps, width)
        mixed = ops.attention(q, k, v, layer)
        ops.add_projection(
            total, ops.gate(mixed, gate[0], "sigmoid") if gated else mixed, output, loader.residual_scale
        )

    return block


def conv_taps(loader: Loader, name: str, channels: int, taps: int) -> Vector:
    if taps > CONV_TAPS:
        raise ModelError(f"convolutions of more than {CONV_TAPS} taps are not supported")
    weights = loader.source.vector(f"{name}.conv1d.weight", channels * taps).reshape(channels, taps).T
    return loader.ops.vector(np.pad(weights, ((CONV_TAPS - taps, 0), (0, 0))))


def decay_rates(loader: Loader, name: str, heads: int) -> Vector:
    stored = loader.source.vector(f"{name}.A_log", heads)
    rates = (
        stored if loader.source.from_gguf else -np.exp(stored.astype(np.float64))
    )  # the converter has done it
    return loader.ops.vector(rates.astype(np.float32))


def delta_net(
    loader: Loader, name: str, layer: int, qkv: Matrix, z: Matrix, beta: Matrix, dt: Matrix
) -> Block:
    """Gated DeltaNet, from its four input projections."""
    ops, config = loader.ops, loader.config
    heads, width = config["linear_num_value_heads"], config["linear_value_head_dim"]
    inputs = [ops.matrix(qkv), ops.matrix(z), ops.matrix(beta, "exact"), ops.matrix(dt, "exact")]
    output = loader.linear(f"{name}.out_proj", loader.hidden, heads * width)
    rule = DeltaRule(
        key_heads=config["linear_num_key_heads"],
        value_heads=heads,
        key_dim=config["linear_key_head_dim"],
        value_dim=width,
        tiled=loader.source.from_gguf,
        conv=conv_taps(loader, name, qkv.rows, config["linear_conv_kernel_dim"]),
        decay=decay_rates(loader, name, heads),
        dt_bias=loader.vector(f"{name}.dt_bias", heads),
        norm=loader.vector(f"{name}.norm.weight", width),
        eps=loader.eps,
    )

    def block(total: Tensor, x: Tensor) -> None:
        mixed, opening, strength, step = ops.project(x, *inputs)
        ops.add_projection(total, ops.delta_rule(mixed, opening, strength, step, rule, layer), output)

    return block


def fused_mlp(loader: Loader, gate_up: str, down: str, width: int, experts: int = 1) -> Mlp:
    """From tensors in which each expert's gate rows are followed by its up rows."""
    both = loader.source.matrix(gate_up, experts * 2 * width, loader.hidden)
    rows = np.arange(both.rows).reshape(experts, 2, width)
    parts = (
        both.take(rows[:, 0]),
        both.take(rows[:, 1]),
        loader.source.matrix(down, experts * loader.hidden, width),
    )
    return Mlp(*(loader.ops.matrix(part, experts=experts) for part in parts))


def _qwen_experts(loader: Loader, name: str, count: int, width: int) -> Mlp:
    source = loader.source
    if f"{name}.gate_up_proj" in source:
        return fused_mlp(loader, f"{name}.gate_up_proj", f"{name}.down_proj", width, count)
    parts = []
    for part, rows, columns in (
        ("gate", width, loader.hidden),
        ("up", width, loader.hidden),
        ("down", loader.hidden, width),
    ):
        if f"{name}.{part}_proj" in source:
            parts.append(source.matrix(f"{name}.{part}_proj", count * rows, columns))
        else:
            parts.append(
                stack([source.matrix(f"{name}.{e}.{part}_proj.weight", rows, columns) for e in range(count)])
            )
    return Mlp(*(loader.ops.matrix(part, experts=count) for part in parts))


def qwen_mixture(loader: Loader, name: str, normalise: bool) -> Block:
    """Routed experts, and a shared one behind a gate."""
    ops, config = loader.ops, loader.config
    count, top_k = config["num_experts"], config["num_experts_per_tok"]
    router = loader.linear(f"{name}.gate", count, loader.hidden, "exact")
    shared_gate = loader.linear(f"{name}.shared_expert_gate", 1, loader.hidden, "exact")
    experts = _qwen_experts(loader, f"{name}.experts", count, config["moe_intermediate_size"])
    shared = loader.mlp(f"{name}.shared_expert", config["shared_expert_intermediate_size"])

    def block(total: Tensor, x: Tensor) -> None:
        scores, gate = ops.project(x, router, shared_gate)
        ops.add_experts(total, x, scores, experts, top_k, normalise, 1.0)
        ops.add_mlp(total, x, shared, gate=gate)

    return block
