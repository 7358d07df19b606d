"""gpt-oss has attention with sinks, a sliding window in every other layer, and experts in MXFP4."""

from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, Any, ClassVar

from pydantic import AliasChoices, Field

from warmstate.backends.activation import Activation
from warmstate.backends.matrix import Floats, Matrix
from warmstate.backends.ops import Experts, Mlp
from warmstate.models.config import Count, Natural, Positive
from warmstate.models.families.family import ATTENTION_TYPES, SLIDING_TYPE, Config, Family
from warmstate.models.formats.gguf import Metadata
from warmstate.models.formats.gguf_layout import GgufLayout, expert_names
from warmstate.models.layers.attention import Attention
from warmstate.models.layers.layer import Forward, Layer, Loader
from warmstate.models.layers.mlp import Mixture, MlpKind

USUAL_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "original_max_position_embeddings": 4096,
    "truncate": False,
}


class BiasedMixture(Mixture):
    def load(self, loader: Loader, layer: str) -> Forward:
        ops, name = loader.ops, f"{layer}.mlp"
        if f"{name}.experts.gate_up_proj_bias" in loader.tensors:
            fused = f"{name}.experts.gate_up_proj"
            both, biases = self._projection(loader, fused, 2 * self.width, loader.hidden)
            # The gate's rows and the up rows take turns.
            parts = [(both.take(range(first, both.rows, 2)), biases[:, first::2]) for first in (0, 1)]
        else:
            names = (f"{name}.experts.{part}_proj" for part in ("gate", "up"))
            parts = [self._projection(loader, each, self.width, loader.hidden) for each in names]
        parts.append(self._projection(loader, f"{name}.experts.down_proj", loader.hidden, self.width))
        gate, up, down = (ops.matrix(matrix, experts=self.count) for matrix, _ in parts)
        gate_bias, up_bias, down_bias = (ops.vector(bias) for _, bias in parts)
        router = loader.tensors.matrix(f"{name}.router.weight", self.count, loader.hidden)
        experts = Experts(
            router=ops.matrix(router, "exact"),
            routed=Mlp(gate, up, down, self.kind.activation),
            top_k=self.top_k,
            normalise=True,
            router_bias=loader.vector(f"{name}.router.bias", self.count),
            biases=(gate_bias, up_bias, down_bias),
        )
        return lambda total, x: ops.add_experts(total, x, experts)

    def _projection(self, loader: Loader, name: str, outputs: int, inputs: int) -> tuple[Matrix, Floats]:
        tensors = loader.tensors
        if loader.from_gguf:
            matrix = tensors.matrix(name, self.count * outputs, inputs)
        elif f"{name}_blocks" in tensors:
            matrix = tensors.mxfp4(name, self.count * outputs, inputs)
        else:
            matrix = tensors.transposed(name, self.count, outputs, inputs)
        return matrix, tensors.matrix(f"{name}_bias", self.count, outputs).floats()


class GptOssConfig(Config):
    attention_types: ClassVar[tuple[str, ...]] = (*ATTENTION_TYPES, SLIDING_TYPE)
    recurrent_types: ClassVar[tuple[str, ...]] = ()

    head_dim: Natural = 64
    rms_norm_eps: Annotated[float, Field(ge=0)] = 1e-5
    tie_word_embeddings: bool = False
    rope_theta: Positive = 150000.0
    sliding_window: Count = 128
    num_local_experts: Count = Field(validation_alias=AliasChoices("num_local_experts", "num_experts"))
    num_experts_per_tok: Count = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    @property
    def rope_settings(self) -> dict[str, Any]:
        return {"rope_theta": self.rope_theta} | (super().rope_settings or USUAL_YARN)

    def mixers(self) -> list[Layer]:
        full = Attention(self.attention_shape(), has_sinks=True)
        sliding = replace(full, keeps=replace(full.keeps, window=self.sliding_window))
        return [sliding if slides else full for slides in self.sliding_layers(period=2)]

    def feed_forward(self, layer: int) -> Layer:
        activation = Activation("clamped", self.swiglu_alpha, self.swiglu_limit)
        width = self.need("intermediate_size")
        return BiasedMixture(
            self.num_local_experts, self.num_experts_per_tok, width, kind=MlpKind(activation)
        )


def _settings(settings: Metadata, tensors: Collection[str], layers: int) -> dict[str, Any]:
    # Older files do not say that the ramp of YaRN is left unrounded.
    truncate = settings.get("rope.scaling.yarn_truncate", False)
    return {"rope_parameters": {"truncate": truncate}, "tie_word_embeddings": True}


GGUF_NAMES = {
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_inp": "mlp.router",
    "ffn_gate_inp.bias": "mlp.router.bias",
    **expert_names("mlp.experts"),
    **{f"ffn_{part}_exps.bias": f"mlp.experts.{part}_proj_bias" for part in ("gate", "up", "down")},
}
FAMILY = Family(
    ("gpt_oss",),
    GptOssConfig,
    GgufLayout(
        {"gpt-oss": "gpt_oss"},
        GGUF_NAMES,
        {"attention.sliding_window": "sliding_window"},
        derive=_settings,
        pre_tokenizer="gpt-4o",
        # The file's router takes a softmax over the chosen experts, and every other layer has the window.
        neutral={"expert_gating_func": (0, 3), "attention.sliding_window_pattern": (2,)},
    ),
    quantised_safetensors="mxfp4",
)
