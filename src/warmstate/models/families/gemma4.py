"""In Gemma 4 (text only), most layers attend in a sliding window, and the others have wider heads."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from warmstate.backends.memory import AttentionShape
from warmstate.errors import ModelError
from warmstate.models.config import Count, Natural, Settings
from warmstate.models.families import gemma3
from warmstate.models.families.family import FULL_TYPE, SLIDING_TYPE, Family
from warmstate.models.formats.gguf import Metadata
from warmstate.models.formats.gguf_layout import GgufLayout, expert_names
from warmstate.models.layers.gemma import GEGLU, LayerPlan, gemma_backbone
from warmstate.models.layers.layer import Backbone, Loader
from warmstate.models.layers.mlp import Mixture
from warmstate.models.layers.rope import Rope
from warmstate.models.unapplied import refuse_unapplied

USUAL_ROPES: dict[str, dict[str, Any]] = {
    SLIDING_TYPE: {"rope_theta": 1e4},
    FULL_TYPE: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class _Heads(Settings):
    head_dim: Natural = 0
    num_key_value_heads: Natural = 0


class Gemma4Config(gemma3.GemmaConfig):
    sliding_window: Count = 512
    global_head_dim: Count = 512
    num_global_key_value_heads: Natural = 0
    per_layer_config: dict[str, dict[str, Any]] | None = None  # transformers saves the last two here.
    attention_k_eq_v: bool = False
    attention_bias: bool = False
    use_bidirectional_attention: str | None = None
    num_kv_shared_layers: Natural = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Natural = 0
    enable_moe_block: bool = False
    num_experts: Natural = 0
    top_k_experts: Natural = 0
    moe_intermediate_size: Natural = 0

    @property
    def rope_settings(self) -> dict[str, Any]:
        return (USUAL_ROPES | (self.rope_parameters or {}))[FULL_TYPE]

    def window_rope(self, rope: Rope) -> Rope:
        return Rope.parse((USUAL_ROPES | (self.rope_parameters or {}))[SLIDING_TYPE])

    def load_backbone(self, loader: Loader) -> Backbone:
        neutral = {"attention_bias": (False,), "use_bidirectional_attention": ("vision",), "rope_scaling": ()}
        refuse_unapplied(dict(self), neutral, "the model's config")
        if "embed_tokens_per_layer.weight" in loader.tensors:
            self.need("hidden_size_per_layer_input")
        return gemma_backbone(loader, list(self.declarations().values()), self.vocab_size)

    def declarations(self) -> dict[str, LayerPlan]:
        slides = [*self.sliding_layers(period=6)[:-1], False]  # The last is full, as in transformers.
        own_keys = max(0, len(slides) - self.num_kv_shared_layers)
        if set(slides[:own_keys]) != set(slides):
            raise ModelError("in the model's config, 'num_kv_shared_layers' leaves no keys to share")
        # A layer without keys reads those of the last layer of its kind that has some.
        last_of_kind = {kind: layer for layer, kind in enumerate(slides[:own_keys])}
        sources = [layer if layer < own_keys else last_of_kind[kind] for layer, kind in enumerate(slides)]
        mixture = None
        if self.enable_moe_block:
            sizes = self.need("num_experts"), self.need("top_k_experts"), self.need("moe_intermediate_size")
            mixture = Mixture(*sizes, kind=GEGLU)
        plans = [
            LayerPlan(
                name=f"layers.{layer}",
                attention=self._attention(source, slides[layer]),
                kv_layer=f"layers.{source}",
                keys_are_values=self.attention_k_eq_v and not slides[layer],
                mlp_width=self.intermediate_size * (2 if self.use_double_wide_mlp and layer != source else 1),
                mixture=mixture,
                input_width=self.hidden_size_per_layer_input,
            )
            for layer, source in enumerate(sources)
        ]
        return {plan.name: plan for plan in plans}

    def _attention(self, layer: int, slides: bool) -> AttentionShape:
        if slides:
            return replace(self.attention_shape(scale=1.0), window=self.sliding_window)
        kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else 0
        heads = _Heads(head_dim=self.global_head_dim, num_key_value_heads=kv_heads)
        if self.per_layer_config is not None:
            if others := {key for each in self.per_layer_config.values() for key in each} - set(dict(heads)):
                raise ModelError(f"{min(others)!r} in the config's 'per_layer_config' is not supported")
            given = {
                key.lstrip("0") or "0": _Heads.parse(each) for key, each in self.per_layer_config.items()
            }
            # A GGUF file describes only its first full layer, which stands for the others.
            usual = next((each for each in given.values() if each != _Heads()), _Heads())
            heads = given.get(str(layer), usual)
        return self.model_copy(update=heads.model_dump(exclude_defaults=True)).attention_shape(scale=1.0)


def _settings(settings: Metadata, tensors: Collection[str], layers: int) -> dict[str, Any]:
    slides = settings.typed("attention.sliding_window_pattern", list)[:layers]

    def size(key: str, layer: int) -> Any:
        return settings[key][layer] if isinstance(settings[key], list) else settings[key]

    lists = [settings[key] for key in PER_LAYER if isinstance(settings[key], list)]
    if all(slides) or not any(slides) or any(len(each) < layers for each in (slides, *lists)):
        raise ModelError("the GGUF file does not describe each of its sliding and full layers")
    sliding, full = slides.index(True), slides.index(False)
    return {
        "layer_types": [SLIDING_TYPE if each else FULL_TYPE for each in slides],
        "num_key_value_heads": size("attention.head_count_kv", sliding),
        "per_layer_config": {
            str(full): {
                "head_dim": settings["attention.key_length"],
                "num_key_value_heads": size("attention.head_count_kv", full),
            }
        },
        "head_dim": settings["attention.key_length_swa"],
        "intermediate_size": size("feed_forward_length", 0),
        "use_double_wide_mlp": size("feed_forward_length", layers - 1) != size("feed_forward_length", 0),
        "attention_k_eq_v": not {f"blk.{full}.attn_v.weight", f"blk.{full}.attn_qkv.weight"} & set(tensors),
        "enable_moe_block": bool(settings.get("expert_count")),
        "hidden_size_per_layer_input": settings.get("embedding_length_per_layer_input", 0),
        # The full layers' RoPE is the file's own.
        "rope_parameters": {
            FULL_TYPE: {},
            SLIDING_TYPE: {"rope_theta": settings.get("rope.freq_base_swa", 1e4)},
        },
    }


PER_LAYER = ("attention.head_count_kv", "feed_forward_length")
GGUF_SETTINGS = {
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_used_count": "top_k_experts",
}
GGUF_NAMES = {
    **gemma3.GGUF_NAMES,
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **expert_names("experts"),
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
FAMILY = Family(
    ("gemma4", "gemma4_unified"),
    Gemma4Config,
    GgufLayout({"gemma4": "gemma4"}, GGUF_NAMES, GGUF_SETTINGS, derive=_settings, per_layer=PER_LAYER),
    sampling=gemma3.FAMILY.sampling,
)
