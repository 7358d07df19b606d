"""In Nemotron-H, such as Nemotron 3 Nano, a layer is just one of Mamba2, attention, experts or an MLP."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import AliasChoices, Field

from warmstate.backends.activation import RELU2
from warmstate.errors import ModelError
from warmstate.models.config import Count, Limits, Natural, Positive
from warmstate.models.families import granite
from warmstate.models.families.family import ATTENTION_TYPES, RECURRENT_TYPES, Config, Family
from warmstate.models.formats.gguf import Metadata
from warmstate.models.formats.gguf_layout import SIGMOID_ROUTING, GgufLayout, expert_names, mlp_names
from warmstate.models.formats.place import Place
from warmstate.models.layers.attention import Attention
from warmstate.models.layers.layer import Backbone, Layer, Loader, behind_norm, plain_backbone
from warmstate.models.layers.mlp import DenseMlp, MlpKind, SigmoidMixture
from warmstate.models.layers.recurrent import Mamba

USUAL_EPSILON = 1e-5
MLP = MlpKind(RELU2, inputs=("up_proj",))
LETTERS = dict.fromkeys(RECURRENT_TYPES, "M") | dict.fromkeys(ATTENTION_TYPES, "*") | {"moe": "E", "mlp": "-"}


class NemotronHConfig(Config):
    activation: ClassVar[str] = "relu2"
    embedding_name: ClassVar[str] = "embeddings"

    hidden_act: str = Field("relu2", validation_alias="mlp_hidden_act")
    rms_norm_eps: Annotated[float, Field(ge=0)] = Field(
        USUAL_EPSILON, validation_alias=AliasChoices("layer_norm_epsilon", "rms_norm_eps")
    )
    head_dim: Natural = Field(128, validation_alias=AliasChoices("head_dim", "attention_head_dim"))
    tie_word_embeddings: bool = False
    hybrid_override_pattern: str = ""
    mamba_num_heads: Count
    mamba_head_dim: Count
    mamba_hidden_act: str = "silu"
    n_groups: Count = Field(validation_alias=AliasChoices("mamba_n_groups", "n_groups"))
    ssm_state_size: Count
    conv_kernel: Count = Field(4, validation_alias=AliasChoices("mamba_d_conv", "conv_kernel"))
    time_step_limit: Limits = Field([0.0, math.inf])
    n_routed_experts: Natural = 0
    num_experts_per_tok: Natural = 0
    moe_intermediate_size: Natural = 0
    moe_shared_expert_intermediate_size: Natural = 0
    moe_latent_size: Natural = 0
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0
    n_group: Natural = 1
    topk_group: Natural = 1

    def rotates(self, layer: int) -> bool:
        return False

    def declarations(self) -> dict[str, Layer]:
        self.check_multiple("mamba_num_heads", of="n_groups")
        mamba = Mamba(
            heads=self.mamba_num_heads,
            inner=self.mamba_num_heads * self.mamba_head_dim,
            groups=self.n_groups,
            state_dim=self.ssm_state_size,
            taps=self.conv_kernel,
            dt_limits=(self.time_step_limit[0], self.time_step_limit[1]),
            name="mixer",
        )
        kinds: dict[str, Layer] = {"M": mamba, "*": Attention(self.attention_shape(), name="mixer")}
        letters = enumerate(self._pattern())
        return {
            f"layers.{number}": kinds.get(letter) or self._feed_forward(letter) for number, letter in letters
        }

    def _feed_forward(self, letter: str) -> Layer:
        if letter == "-":
            return DenseMlp(self.need("intermediate_size"), "mixer", MLP)
        return SigmoidMixture(
            count=self.need("n_routed_experts"),
            top_k=self.need("num_experts_per_tok"),
            width=self.need("moe_intermediate_size"),
            normalise=self.norm_topk_prob,
            shared_width=self.need("moe_shared_expert_intermediate_size"),
            name="mixer",
            kind=MLP,
            bias_name="gate.e_score_correction_bias",
            scale=self.routed_scaling_factor,
            sum_offset=1e-20,
            latent_width=self.moe_latent_size,
        )

    def load_backbone(self, loader: Loader) -> Backbone:
        if self.mamba_hidden_act != "silu":
            raise ModelError(f"the activation {self.mamba_hidden_act!r} is not supported")
        if "E" in self._pattern() and self.n_group > max(1, self.topk_group):
            raise ModelError("choosing among groups of experts ('n_group') is not supported")
        layers = []
        for name, layer in self.declarations().items():
            forward = layer.load(loader, name)
            norm = loader.norm(f"{name}.norm", loader.hidden)
            layers.append(behind_norm(loader, norm, forward, mixes=layer.keeps is not None))
        return plain_backbone(loader, layers, loader.norm("norm_f", loader.hidden))

    def _pattern(self) -> list[str]:
        """Returns a letter for each layer, as `hybrid_override_pattern` writes them."""
        letters = [LETTERS.get(kind, kind) for kind in self.layer_types or self.hybrid_override_pattern]
        if unknown := set(letters) - set(LETTERS.values()):
            raise ModelError(f"layers of type {min(unknown)!r} are not supported")
        return letters


def _settings(settings: Metadata, tensors: Mapping[str, Place], layers: int) -> dict[str, Any]:
    marks = {"ssm_in": "mamba", "attn_output": "attention", "ffn_gate_inp": "moe"}
    kinds = [
        next((kind for mark, kind in marks.items() if f"blk.{layer}.{mark}.weight" in tensors), "mlp")
        for layer in range(layers)
    ]
    head_dim = settings.typed("ssm.inner_size", int) // max(1, settings.typed("ssm.time_step_rank", int))
    # The converter can take a model with plain MLPs for one with experts, and then leaves their width out.
    widths = [place.shape[0] for name, place in tensors.items() if name.endswith(".ffn_up.weight")]
    derived: dict[str, Any] = {
        "layer_types": kinds,
        "mamba_head_dim": head_dim,
        "intermediate_size": max(widths, default=0),
        "tie_word_embeddings": True,
    }
    # Some files give the norms' epsilon only under this name. The usual one stays out of the fingerprint.
    epsilon = settings.typed("attention.layer_norm_epsilon", float, USUAL_EPSILON)
    is_usual = np.float32(epsilon) == np.float32(USUAL_EPSILON)
    if "attention.layer_norm_rms_epsilon" not in settings and not is_usual:
        derived["rms_norm_eps"] = epsilon
    return derived


GGUF_SETTINGS = {
    "ssm.conv_kernel": "conv_kernel",
    "ssm.state_size": "ssm_state_size",
    "ssm.group_count": "n_groups",
    "ssm.time_step_rank": "mamba_num_heads",
    "expert_count": "n_routed_experts",
    "expert_shared_feed_forward_length": "moe_shared_expert_intermediate_size",
    "expert_weights_norm": "norm_topk_prob",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "moe_latent_size": "moe_latent_size",
}
GGUF_NAMES = {
    "token_embd": "embeddings",
    "output_norm": "norm_f",
    "attn_norm": "norm",
    "attn_output": "mixer.o_proj",
    **{f"attn_{part}": f"mixer.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **granite.mamba_names("mixer"),
    **mlp_names("mixer"),
    **mlp_names("mixer.shared_experts", "_shexp"),
    **expert_names("mixer.experts"),
    "ffn_gate_inp": "mixer.gate",
    "exp_probs_b.bias": "mixer.gate.e_score_correction_bias",
    "ffn_latent_down": "mixer.fc1_latent_proj",
    "ffn_latent_up": "mixer.fc2_latent_proj",
}
ARCHITECTURES = dict.fromkeys(("nemotron_h", "nemotron_h_moe"), "nemotron_h")
FAMILY = Family(
    ("nemotron_h",),
    NemotronHConfig,
    GgufLayout(
        ARCHITECTURES,
        GGUF_NAMES,
        GGUF_SETTINGS,
        derive=_settings,
        pre_tokenizer="pixtral",
        neutral=SIGMOID_ROUTING,
    ),
)
