"""This module translates a GGUF file's settings and tensor names into those of transformers.

The settings that come out are part of a cache folder's fingerprint. For a file that a release could run, they
must stay exactly as they are.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from warmstate.backends.matrix import MATRIX_TYPES
from warmstate.errors import ModelError
from warmstate.models.formats.gguf import TYPE_NAMES, Metadata
from warmstate.models.formats.hadamard import with_gguf_rotations
from warmstate.models.formats.place import Place
from warmstate.models.formats.scales import with_gguf_scales
from warmstate.models.formats.tensors import Tensors
from warmstate.models.unapplied import Neutral, check_architecture_keys


def mlp_names(name: str, suffix: str = "") -> dict[str, str]:
    return {f"ffn_{part}{suffix}": f"{name}.{part}_proj" for part in ("gate", "up", "down")}


def expert_names(name: str) -> dict[str, str]:
    return {f"ffn_{part}_exps.weight": f"{name}.{part}_proj" for part in ("gate", "up", "down", "gate_up")}


SETTINGS = {
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "rope.freq_base": "rope_theta",
    "rope.scaling.factor": "factor",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
YARN_SETTINGS = {
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
}
NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **mlp_names("mlp"),
}
MTP_HEAD_NAMES = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
}
SIGMOID_ROUTING = {"expert_gating_func": (0, 2)}
ROPE_DIVISORS = "rope_freqs.weight"

# derive(the file's settings, its tensors, the number of layers) gives more settings.
Derive = Callable[[Metadata, Mapping[str, Place], int], dict[str, Any]]


@dataclass(frozen=True)
class GgufLayout:
    """A layout holds the names and settings that one family adds to the common ones above."""

    model_types: Mapping[str, str]  # The keys are GGUF architectures.
    names: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, str] = field(default_factory=dict)
    derive: Derive = lambda settings, tensors, layers: {}
    pre_tokenizer: str | None = None  # This serves a file that names none.
    per_layer: Collection[str] = ()  # These settings may differ between layers. `derive` reads them.
    neutral: Neutral = field(default_factory=dict)  # Unread keys may have these harmless values.

    def translate(
        self, metadata: Metadata, places: Mapping[str, Place]
    ) -> tuple[dict[str, Any], dict[str, Place]]:
        architecture = metadata["general.architecture"]
        settings = metadata.under(f"{architecture}.")
        blocks = settings.typed("block_count", int)
        layers = blocks - settings.typed("nextn_predict_layers", int, 0)
        own_scales = [name for name in self.names if name.endswith(".scale")]
        places = with_gguf_scales(with_gguf_rotations(metadata, places), own_scales)
        named = self._rename(places, layers, blocks)
        if not any(name.startswith("layers.0.") for name in named):
            raise ModelError("this GGUF file has no layers of a model: it is a draft head, or a vocabulary")
        if "token_embd.weight" not in places:
            raise ModelError("the GGUF file has no token embedding")
        config = _pick(settings, SETTINGS | dict(self.settings))
        config |= {"model_type": self.model_types[architecture], "num_hidden_layers": layers}
        config["vocab_size"] = places["token_embd.weight"].shape[0]
        ends = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
        config["eos_token_id"] = [token for token in ends if token is not None]
        config |= _layer_settings(settings, layers, self.per_layer) | _rope_settings(settings, places)
        config |= self.derive(settings, places, layers)
        check_architecture_keys(settings, architecture, _head_dim(settings), self.neutral)
        return config, named

    def _rename(self, places: Mapping[str, Place], layers: int, blocks: int) -> dict[str, Place]:
        known = NAMES | dict(self.names)
        named: dict[str, Place] = {}
        for name, place in places.items():
            prefix, short, names = "", name, known
            if name == ROPE_DIVISORS:
                continue
            block, _, rest = name.removeprefix("blk.").partition(".")
            if block.isdecimal():
                if int(block) >= blocks:
                    raise ModelError(f"the tensor {name} lies beyond the file's block_count of {blocks}")
                if int(block) >= layers:
                    # Only the first layer of an MTP head is used, and no answer depends on it.
                    if int(block) == layers and (head_name := _mtp_head_name(rest, known)):
                        named[head_name] = place
                    continue
                prefix, short = f"layers.{block}.", rest
                if rest.startswith("attn_qkv.") and f"blk.{block}.attn_output.weight" in places:
                    # A recurrent layer's input may have the same name.
                    names = {"attn_qkv": known["attn_q"].replace("q_proj", "qkv_proj")}
            if place.dtype not in MATRIX_TYPES:
                types = ", ".join(each for each in MATRIX_TYPES if each in TYPE_NAMES.values())
                raise ModelError(
                    f"the tensor {name} has type {place.dtype}, which is not supported; these are: {types}"
                )
            stem, _, suffix = short.rpartition(".")
            if short in names:
                ours = prefix + names[short]
            elif stem in names and (suffix == "weight" or (suffix == "bias" and _may_have_bias(names[stem]))):
                ours = f"{prefix}{names[stem]}.{suffix}"
            else:  # Ignoring the tensor would change the answer.
                raise ModelError(f"the tensor {name} belongs to no supported model")
            if named.setdefault(ours, place) is not place:
                raise ModelError(f"no supported model has both the tensors {named[ours].name} and {name}")
        return named


def _mtp_head_name(name: str, known: Mapping[str, str]) -> str | None:
    stem, _, suffix = name.rpartition(".")
    if stem in MTP_HEAD_NAMES:
        return f"mtp.{MTP_HEAD_NAMES[stem]}.{suffix}"
    names = {**known, **NAMES}  # The MTP head's layer is an attention layer.
    if name in names:
        return f"mtp.layers.0.{names[name]}"
    return f"mtp.layers.0.{names[stem]}.{suffix}" if stem in names else None


def _may_have_bias(name: str) -> bool:
    return name.startswith("self_attn.") and name.endswith("_proj")


def _pick(settings: Metadata, names: Mapping[str, str]) -> dict[str, Any]:
    return {ours: settings[theirs] for theirs, ours in names.items() if theirs in settings}


def _layer_settings(settings: Metadata, layers: int, varying: Collection[str]) -> dict[str, Any]:
    """Some converters give a size for each layer, and no KV heads to a recurrent one."""
    config: dict[str, Any] = {}
    for key in ("attention.head_count", "attention.head_count_kv", "feed_forward_length"):
        if isinstance(settings.get(key), list) and key not in varying:
            config[SETTINGS[key]] = common_size(settings, key)
    recurrent = settings.typed("attention.recurrent_layers", list, [])
    if not recurrent and isinstance(heads := settings.get("attention.head_count_kv"), list) and 0 in heads:
        recurrent = [count == 0 for count in heads]
    if recurrent:
        flags = recurrent[:layers]
        config["layer_types"] = ["linear_attention" if flag else "full_attention" for flag in flags]
    return config


def per_layer(settings: Metadata, key: str, layers: int) -> list[int]:
    """Returns a size or a flag for each layer. A file may give one value for them all."""
    values = settings[key] if isinstance(settings[key], list) else [settings[key]] * layers
    if len(values) < layers or not all(isinstance(value, int) for value in values):
        raise ModelError(f"the GGUF file's {key} does not describe each layer")
    return list(values[:layers])


def common_size(settings: Metadata, key: str) -> int:
    if not isinstance(settings[key], list):
        return settings.typed(key, int)
    sizes = set(settings[key]) - {0}
    if len(sizes) > 1:
        raise ModelError(f"the GGUF file's {key} differs between layers, which is not supported")
    return int(max(sizes, default=0))


def _head_dim(settings: Metadata) -> int:
    if given := settings.typed("attention.key_length", int, 0):
        return given
    return settings.typed("embedding_length", int) // max(1, common_size(settings, "attention.head_count"))


def _rope_settings(settings: Metadata, places: Mapping[str, Place]) -> dict[str, Any]:
    head_dim = _head_dim(settings)
    # Half a dimension is added, so that rounding down gives the count back.
    rotated = settings.typed("rope.dimension_count", int, head_dim) + 0.5
    config: dict[str, Any] = {"partial_rotary_factor": rotated / max(1, head_dim)}
    # A factor with no type is linear, as in llama.cpp, and it may go by an older name.
    factor = settings.get("rope.scaling.factor", settings.get("rope.scale_linear"))
    kind = settings.get("rope.scaling.type", "none" if factor in (None, 0, 1) else "linear")
    if kind != "none":
        config["rope_type"] = kind
        if factor:
            config["factor"] = factor
    if kind == "yarn":
        config |= _pick(settings, YARN_SETTINGS)
    if place := places.get(ROPE_DIVISORS):
        if kind != "none" and factor not in (None, 0, 1):
            raise ModelError(f"the GGUF file's rope.scaling.factor is not supported beside {ROPE_DIVISORS}")
        with closing(Tensors({ROPE_DIVISORS: place})) as tensors:
            divisors = tensors.vector(ROPE_DIVISORS, place.shape[-1])
        config |= {"rope_type": "divisors", "divisors": divisors.tolist()}
    return config
