"""Gemma's layers have norms before and after both attention and MLP. In Gemma 4 they may share keys."""

from dataclasses import dataclass

import numpy as np

from warmstate.backends.activation import GELU
from warmstate.backends.memory import SHARED_KV, AttentionShape, Shape
from warmstate.backends.ops import Experts, Tensor, Vector
from warmstate.models.layers.layer import Backbone, Loader
from warmstate.models.layers.mlp import Mixture, MlpKind, load_mlp

GEGLU = MlpKind(GELU)


@dataclass(frozen=True)
class LayerPlan:
    name: str
    attention: AttentionShape
    kv_layer: str  # This layer makes the keys and values. It is the layer itself, or an earlier one.
    mlp_width: int
    normalises_values: bool = True
    keys_are_values: bool = False
    mixture: Mixture | None = None
    input_width: int = 0  # Unless this is 0, the layer has an input of its own, of this width.

    @property
    def has_keys(self) -> bool:
        return self.kv_layer == self.name

    @property
    def keeps(self) -> Shape:
        return self.attention if self.has_keys else SHARED_KV

    @property
    def ops(self) -> set[str]:
        ops = {"attention(window)" if self.attention.window else "attention", "add_mlp(gelu)"}
        return ops | self.mixture.ops if self.mixture else ops


class GemmaLayer:
    def __init__(self, loader: Loader, plan: LayerPlan) -> None:
        self.plan = plan
        self._loader = loader
        self._ops = loader.ops
        name = plan.name
        parts = ["input_layernorm", "post_attention_layernorm"]
        parts += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
        self._load_attention(f"{name}.self_attn")
        self._mlp = load_mlp(loader, f"{name}.mlp", plan.mlp_width, kind=GEGLU)
        self._experts = None
        if plan.mixture:
            parts += ["post_feedforward_layernorm_1"]
            parts += ["pre_feedforward_layernorm_2", "post_feedforward_layernorm_2"]
            self._experts = self._load_experts(plan.mixture)
        if plan.input_width:
            parts.append("post_per_layer_input_norm")
            self._input_gate = loader.linear(f"{name}.per_layer_input_gate", plan.input_width, loader.hidden)
            self._input_out = loader.linear(f"{name}.per_layer_projection", loader.hidden, plan.input_width)
        self._norms = {part: loader.norm(f"{name}.{part}", loader.hidden) for part in parts}
        scalar = np.ones(1, np.float32)
        if f"{name}.layer_scalar" in loader.tensors:
            scalar = loader.tensors.vector(f"{name}.layer_scalar", 1)
        self._ops.vector(scalar)  # This puts it in the fingerprint.
        self._scalar = float(scalar[0])

    def attend(self, total: Tensor) -> None:
        ops, plan, eps = self._ops, self.plan, self._loader.eps
        width = plan.attention.head_dim
        q, *others = ops.project(self._norm(total, "input_layernorm"), *self._inputs)
        q = ops.rms_norm(q, self._query_norm, eps, width)
        k = v = None
        if plan.has_keys:
            k = ops.rms_norm(others[0], self._key_norm, eps, width)
            v = others[-1]
            if plan.normalises_values:
                v = ops.rms_norm(v, self._value_norm, eps, width)
        mixed = ops.attention(q, k, v, plan.kv_layer)
        ops.add(total, self._norm(ops.project(mixed, self._output)[0], "post_attention_layernorm"))

    def feed_forward(self, total: Tensor, own_input: Tensor | None) -> None:
        ops = self._ops
        out = ops.zeros(total)
        ops.add_mlp(out, self._norm(total, "pre_feedforward_layernorm"), self._mlp)
        if self._experts:
            routed = ops.zeros(total)
            routed_by = ops.rms_norm(total, self._router_norm, self._loader.eps)
            x = self._norm(total, "pre_feedforward_layernorm_2")
            ops.add_experts(routed, x, self._experts, routed_by=routed_by)
            out = self._norm(out, "post_feedforward_layernorm_1")
            ops.add(out, self._norm(routed, "post_feedforward_layernorm_2"))
        out = self._norm(out, "post_feedforward_layernorm")
        if own_input is not None:
            ops.add(total, out)
            gated = ops.gate(own_input, ops.project(total, self._input_gate)[0], GELU)
            out = self._norm(ops.project(gated, self._input_out)[0], "post_per_layer_input_norm")
        ops.add(total, out, self._scalar)

    def _norm(self, x: Tensor, part: str) -> Tensor:
        return self._ops.rms_norm(x, self._norms[part], self._loader.eps)

    def _load_attention(self, name: str) -> None:
        loader, plan = self._loader, self.plan
        width = plan.attention.head_dim
        inner, keys = plan.attention.heads * width, plan.attention.kv_heads * width
        sizes = {"q_proj": inner}
        self._query_norm = loader.norm(f"{name}.q_norm", width)
        if plan.has_keys:
            sizes |= {"k_proj": keys} if plan.keys_are_values else {"k_proj": keys, "v_proj": keys}
            self._key_norm = loader.norm(f"{name}.k_norm", width)
            if plan.normalises_values:
                self._value_norm: Vector = self._ops.vector(np.ones(width, np.float32))
        else:  # The published files keep the weights that such a layer would have.
            for part in ("k_proj", "v_proj", "k_norm", "v_norm"):
                loader.tensors.skip(f"{name}.{part}.")
        weights = {f"{name}.{part}.weight": size for part, size in sizes.items()}
        self._inputs = [
            self._ops.matrix(each) for each in loader.parts(f"{name}.qkv_proj.weight", weights, loader.hidden)
        ]
        self._output = loader.linear(f"{name}.o_proj", loader.hidden, inner)

    def _load_experts(self, mixture: Mixture) -> Experts:
        loader, name = self._loader, f"{self.plan.name}.router"
        self._router_norm = self._ops.vector(
            loader.tensors.vector(f"{name}.scale", loader.hidden) * loader.hidden**-0.5
        )
        return Experts(
            router=loader.linear(f"{name}.proj", mixture.count, loader.hidden, "exact"),
            routed=load_mlp(loader, f"{self.plan.name}.experts", mixture.width, mixture.count, mixture.kind),
            top_k=mixture.top_k,
            normalise=True,
            scales=loader.vector(f"{name}.per_expert_scale", mixture.count),
        )


class LayerInputs:
    """The small models give each layer its own input: an embedding, plus a projection of the token's."""

    def __init__(self, loader: Loader, layers: int, width: int, vocabulary: int) -> None:
        self._loader = loader
        self._layers = layers
        self._width = width
        self._table = loader.ops.table(loader.matrix("embed_tokens_per_layer", vocabulary, layers * width))
        self._projection = loader.linear("per_layer_model_projection", layers * width, loader.hidden)
        self._norm = loader.norm("per_layer_projection_norm", width)

    def __call__(self, embedded: Tensor) -> list[Tensor]:
        ops, width = self._loader.ops, self._width
        inputs = ops.embed(self._table, width**0.5)
        with ops.scope():
            (projected,) = ops.project(embedded, self._projection)
            # The norm's input should be divided by the root of the hidden size, which only its eps notices.
            normed = ops.rms_norm(projected, self._norm, self._loader.eps * self._loader.hidden, width)
            ops.add(inputs, normed, 0.5**0.5)
        return [ops.columns(inputs, layer * width, (layer + 1) * width) for layer in range(self._layers)]


def gemma_backbone(loader: Loader, plans: list[LayerPlan], vocabulary: int) -> Backbone:
    ops = loader.ops
    layers = [GemmaLayer(loader, plan) for plan in plans]
    width = plans[0].input_width
    layer_inputs = LayerInputs(loader, len(layers), width, vocabulary) if width else None
    norm = loader.norm("norm", loader.hidden)
    last_with_keys = [layer for layer in layers if layer.plan.has_keys][-1]

    def backbone(total: Tensor, all_rows: bool) -> Tensor:
        inputs = layer_inputs(total) if layer_inputs else [None] * len(layers)
        has_all_rows = True
        for layer, own_input in zip(layers, inputs, strict=True):
            with ops.scope():
                layer.attend(total)
            if layer is last_with_keys and not all_rows:
                total = ops.output_rows(total)  # Nothing after it reaches another token.
                has_all_rows = False
            with ops.scope():
                if own_input is not None and not has_all_rows:
                    own_input = ops.output_rows(own_input)
                layer.feed_forward(total, own_input)
        return ops.rms_norm(total, norm, loader.eps)

    return backbone
