"""Inkling 2 (text only) has experts, and attention with a relative-position bias. Its Mini is looped."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AliasChoices, AliasPath, Field

from warmstate.backends.activation import Activation
from warmstate.errors import ModelError
from warmstate.models.config import Count, Natural, Positive
from warmstate.models.families.family import Config, Family, Replacement, Scales
from warmstate.models.formats.gguf import Metadata
from warmstate.models.formats.gguf_layout import GgufLayout, expert_names, per_layer
from warmstate.models.layers.inkling import GATES, InklingBackbone, InklingPlan, Loop
from warmstate.models.layers.layer import Backbone, Declaration, Loader
from warmstate.models.layers.mlp import MlpKind, SigmoidMixture
from warmstate.models.layers.relative_attention import RelativeAttention

FULL_TYPE, SLIDING_TYPE = "hybrid", "hybrid_sliding"
LOOPED = "inkling2_loop"


def _either(default: float, *names: str) -> Any:
    return Field(default, validation_alias=AliasChoices(*names))


def _of_loop(default: int, published_name: str, name: str) -> Any:
    return Field(default, validation_alias=AliasChoices(AliasPath("loop_config", published_name), name))


class Inkling2Config(Config):
    """Where a setting has two names, one is transformers' and the other is in the published configs."""

    attention_types: ClassVar[tuple[str, ...]] = (FULL_TYPE, SLIDING_TYPE)
    recurrent_types: ClassVar[tuple[str, ...]] = ()

    model_type: str
    # The embedding and the output matrix have further rows, which are not zero and stand for no token.
    vocab_size: Natural = Field(200058, validation_alias="unpadded_vocab_size")
    padded_vocab_size: Natural = Field(201024, validation_alias="vocab_size")
    tie_word_embeddings: bool = False
    max_position_embeddings: Count = _either(1048576, "model_max_length", "max_position_embeddings")
    head_dim: Natural = 128
    swa_num_attention_heads: Natural = 0
    swa_num_key_value_heads: Natural = 0
    swa_head_dim: Natural = 0
    local_layer_ids: list[int] | None = None
    sliding_window: Count = _either(1024, "sliding_window_size", "sliding_window")
    d_rel: Count = 16
    rel_extent: Count = 1024
    log_scaling_n_floor: Natural = 0
    log_scaling_alpha: Annotated[float, Field(ge=0)] = 0.1
    qk_l2_clip_threshold: Positive = 512**0.5
    rel_l2_clip_threshold: Positive = 8.0
    conv_kernel_size: Annotated[Count, Field(ge=2)] = _either(4, "sconv_kernel_size", "conv_kernel_size")
    n_layers_per_attn_res_block: Count = 6
    n_routed_experts: Natural = _either(0, "n_routed_experts", "num_local_experts", "num_experts")
    num_experts_per_tok: Count = 8
    moe_intermediate_size: Natural = _either(0, "moe_intermediate_size", "intermediate_size")
    route_scale: Positive = _either(8.0, "route_scale", "routed_scaling_factor")
    mlp_gate_softcap: Positive = 4.0
    mlp_up_softcap: Positive = 25.0
    final_logit_softcapping: Annotated[float, Field(ge=0)] = 30.0
    loop_start: Natural = _of_loop(6, "core_start", "loop_layer_index_start")
    loop_end: Natural = _of_loop(18, "core_end", "loop_layer_index_end")
    loop_passes: Annotated[Count, Field(le=64)] = _of_loop(3, "num_passes", "loop_num_passes")
    loop_gate_rank: Count = _of_loop(64, "gate_rank", "loop_gate_rank")
    # Only these values are supported.
    scoring_func: Literal["sigmoid"] = "sigmoid"
    use_value_norm_no_gamma: Literal[True] = True
    attn_res_normalize_values: Literal[True] = True

    @property
    def scales(self) -> Scales:
        return Scales(logit_cap=self.final_logit_softcapping)

    @property
    def rope_settings(self) -> dict[str, Any]:
        return {"max_position_embeddings": self.max_position_embeddings}

    def rotates(self, layer: int) -> bool:
        return False

    def declarations(self) -> dict[str, Declaration]:
        return self._plan().declarations()

    def load_backbone(self, loader: Loader) -> Backbone:
        activation = Activation("soft_capped", limit=self.mlp_gate_softcap, gated_limit=self.mlp_up_softcap)
        mixture = SigmoidMixture(
            count=self.need("n_routed_experts"),
            top_k=self.num_experts_per_tok,
            width=self.need("moe_intermediate_size"),
            kind=MlpKind(activation),
            bias_name="gate.e_score_correction_bias",
            scale=self.route_scale,
            sum_offset=1e-20,
        )
        return InklingBackbone(loader, self._plan(), mixture)

    def _plan(self) -> InklingPlan:
        is_looped = self.model_type.startswith(LOOPED)
        layers = range(len(self.recurrent_layers()))
        if self.layer_types:
            windows = [kind == SLIDING_TYPE for kind in self.layer_types]
        elif self.local_layer_ids is not None:
            windows = [layer in self.local_layer_ids for layer in layers]
        else:
            windows = self.sliding_layers(period=6)
        return InklingPlan(
            hidden=self.hidden_size,
            attentions=[self._attention(slides) for slides in windows],
            block_layers=self.n_layers_per_attn_res_block,
            log_scaling_floor=self.log_scaling_n_floor or (8192 if is_looped else 128000),
            log_scaling_alpha=self.log_scaling_alpha,
            loop=self._loop(len(layers)) if is_looped else Loop(range(len(layers), len(layers)), 1, 0),
        )

    def _loop(self, layers: int) -> Loop:
        start, end, block = self.loop_start, self.loop_end, self.n_layers_per_attn_res_block
        if not 0 < start < end <= layers or start % block or end % block:
            raise ModelError(
                f"in the model's config, the loop from layer {start} to {end} must take whole blocks of "
                f"{block} layers, after the first block and within the {layers} layers"
            )
        return Loop(range(start, end), self.loop_passes, self.loop_gate_rank)

    def _attention(self, slides: bool) -> RelativeAttention:
        own = {
            name: getattr(self, f"swa_{name}")
            for name in ("num_attention_heads", "num_key_value_heads", "head_dim")
        }
        sizes = self.model_copy(update={name: size for name, size in own.items() if size and slides})
        shape = replace(sizes.attention_shape(), window=self.sliding_window if slides else 0)
        return RelativeAttention(
            keeps=shape,
            taps=self.conv_kernel_size,
            profiles=self.d_rel,
            extent=shape.window or self.rel_extent,
            qk_limit=self.qk_l2_clip_threshold,
            relative_limit=self.rel_l2_clip_threshold,
        )


def _settings(settings: Metadata, tensors: Collection[str], layers: int) -> dict[str, Any]:
    windows = per_layer(settings, "attention.sliding_window_pattern", layers)
    derived: dict[str, Any] = {
        "layer_types": [SLIDING_TYPE if slides else FULL_TYPE for slides in windows],
        "final_logit_softcapping": settings.get("final_logit_softcapping", 0.0),
        "route_scale": settings.get("expert_weights_scale") or 1.0,
    }
    for key, name in PER_LAYER.items():
        for slides, size in set(zip(windows, per_layer(settings, key, layers), strict=True)):
            if derived.setdefault(f"swa_{name}" if slides else name, size) != size:
                raise ModelError(f"the GGUF file's {key} differs between layers of one kind")
    return derived


PER_LAYER = {"attention.head_count": "num_attention_heads", "attention.head_count_kv": "num_key_value_heads"}
GGUF_SETTINGS = {
    "vocab_size_unpadded": "unpadded_vocab_size",
    "attention.key_length_swa": "swa_head_dim",
    "attention.sliding_window": "sliding_window",
    "attention.relative_length": "d_rel",
    "attention.relative_extent": "rel_extent",
    "attention.qk_clip": "qk_l2_clip_threshold",
    "attention.relative_clip": "rel_l2_clip_threshold",
    "attention.log_scale_floor": "log_scaling_n_floor",
    "attention.log_scale_alpha": "log_scaling_alpha",
    "shortconv.l_cache": "conv_kernel_size",
    "attn_res.block_size": "n_layers_per_attn_res_block",
    "activation.situ_beta": "mlp_gate_softcap",
    "activation.situ_linear_beta": "mlp_up_softcap",
    "loop.start": "loop_layer_index_start",
    "loop.end": "loop_layer_index_end",
    "loop.count": "loop_num_passes",
    "loop.gate_rank": "loop_gate_rank",
}
# Each row has a module's name in transformers, in the published files, and in GGUF.
MODULES = [
    ("embed_tokens.embed_norm", "embed_norm", "token_embd_norm"),
    ("input_layernorm", "attn_norm", "attn_norm"),
    ("post_attention_layernorm", "mlp_norm", "ffn_norm"),
    *((f"{part}_input_layernorm", f"{part}_input_norm", f"attn_{part}_inp_norm") for part in "qkv"),
    ("self_attn.q_proj.linear", "attn.wq_du", "attn_q"),
    ("self_attn.k_proj.linear", "attn.wk_dv", "attn_k"),
    ("self_attn.v_proj.linear", "attn.wv_dv", "attn_v"),
    ("self_attn.o_proj.linear", "attn.wo_ud", "attn_output"),
    ("self_attn.o_proj.gate_proj", "attn.gate_attn", "attn_gate"),
    ("self_attn.sink_proj", "attn.attn_sink_proj", "attn_sink_proj"),
    ("self_attn.relative_position_bias.linear", "attn.wr_du", "attn_rel"),
    ("post_attention_convolution.conv1d", "attn_sconv", "attn_post_conv"),
    ("post_mlp_convolution.conv1d", "mlp_sconv", "ffn_post_conv"),
]
# These rows name whole tensors.
TENSORS = [
    *((f"{ours}.weight", f"{published}.weight", f"{gguf}.weight") for ours, published, gguf in MODULES),
    ("embed_tokens.weight", "embed.weight", "token_embd.weight"),
    ("lm_head.weight", "unembed.weight", "output.weight"),
    ("final_input.query", "attn_res.output_query", "output_res_query.weight"),
    ("self_attn.q_proj.norm.scale", "attn.q_l2_clip.scale", "attn_q_clip.weight"),
    ("self_attn.relative_position_bias.norm.scale", "attn.rel_l2_clip.scale", "attn_rel_clip.weight"),
    ("self_attn.relative_position_bias.proj", "attn.rel_logits_proj.proj", "attn_rel_bias.weight"),
    ("mlp.gate.e_score_correction_bias", "mlp.gate.bias", "exp_probs_b.bias"),
    *(
        (
            f"self_attn.{part}_proj.sconv.{ours}.weight",
            f"attn.{part}_sconv.{published}",
            f"attn_{part}_{gguf}.weight",
        )
        for part in "kv"
        for ours, published, gguf in (
            ("conv1d", "weight", "conv"),
            ("weight_proj", "weight_proj", "conv_proj"),
        )
    ),
    *(
        (
            f"{gate}.{ours}_proj.weight",
            f"controllers.{published}.{part}_weight",
            f"loop_{gguf}_ctrl_{part}.weight",
        )
        for gate, published, gguf in zip(
            GATES, ("attn", "k", "v", "mlp"), ("q", "k", "v", "ffn"), strict=True
        )
        for ours, part in (("down", "down"), ("message_gate", "gain"), ("forget_gate", "forget"))
    ),
]
GGUF_NAMES = {
    **{gguf: ours for ours, _, gguf in TENSORS},
    **expert_names("mlp.experts"),
    "ffn_gate_inp": "mlp.gate",
    "attn_res_query.weight": "attention_input.query",
    "ffn_res_query.weight": "mlp_input.query",
    "loop_msg_query.weight": "message_input.query",
}
RENAMES: dict[str, Replacement] = {
    r"^llm\.": "",
    **{rf"(^|(?<=\d\.)){re.escape(published)}$": ours for ours, published, _ in TENSORS},
    r"\.attn\.([kv])_sconv\.static_w$": r".self_attn.\1_proj.sconv.static_weight",
    # The first layer has no query, since its input is the embedding alone.
    r"^attn_res\.attn_queries\.(\d+)$": lambda found: f"layers.{int(found[1]) + 1}.attention_input.query",
    r"^attn_res\.mlp_queries\.(\d+)$": r"layers.\1.mlp_input.query",
    r"^(middle_cycle_cross_pass_|cross_pass_messages\.)": "message_input.",
}
FAMILY = Family(
    ("inkling2", LOOPED),
    Inkling2Config,
    GgufLayout(
        {"inkling2": "inkling2", LOOPED: LOOPED},
        GGUF_NAMES,
        GGUF_SETTINGS,
        derive=_settings,
        per_layer=PER_LAYER,
        # A model that was trained with varying numbers of passes still runs the number that its file gives.
        neutral={"loop.varying": (False, True), "expert_gating_func": (0, 2)},
    ),
    renames=RENAMES,
)
