"""Refuses a model whose files declare something that would change its answers, and that is not applied.

A key's *neutral* values are those that ask for nothing, or for what is done anyway.
"""

import re
from collections.abc import Mapping
from typing import Any

from gguf import Keys

from warmstate.errors import ModelError
from warmstate.models.formats.gguf import Metadata
from warmstate.models.formats.hadamard import GGUF_PREFIX, GgufKeys
from warmstate.models.formats.place import Place

Neutral = Mapping[str, tuple[Any, ...]]

# transformers, or another engine, reads these from config.json. A family that applies one declares it.
NEUTRAL_IN_CONFIG: Neutral = {
    **dict.fromkeys(("is_causal", "attn_output_gate", "use_pos_enc", "block_use_swiglu"), (True,)),
    **dict.fromkeys(("use_bidirectional_attention", "rope_interleaved"), (False,)),
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), (0,)),
    **dict.fromkeys(("sliding_window", "attention_chunk_size"), (0,)),
    "output_gate_type": ("silu", "swish"),
    "per_layer_config": ({},),
    "no_rope_layers": ([],),
}
# These keys of a GGUF architecture describe images, sound or the training, or repeat what is read elsewhere.
HARMLESS_IN_GGUF = re.compile(
    r"""(vision|audio|mm)\..* | .*_token_id | deepstack_mapping | n_deepstack_layers
    | mrope_sections | rope\.(dimension_sections|mrope_section)
    | rope\.scaling\.(finetuned|original_context_length|yarn_(attn_factor|beta_fast|beta_slow|truncate))
    | vocab_size | tensor_data_layout | attention\.(head_dim|layer_norm_epsilon)""",
    re.VERBOSE,
)
# Outside its architecture's keys a GGUF file has notes of any kind, and these, which change the weights.
WEIGHT_TRANSFORMS = ("prism.", "adapter.")
# Vision and audio towers, their projectors and MTP heads lie beside a language model. Others are leftovers.
HARMLESS_TENSORS = re.compile(
    r"^[^.]*(vision|visual|audio|projector|mtp|v_head|markov_head)|rotary_emb\.inv_freq$"
)


class UnappliedError(ModelError):
    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key

    @property
    def is_known_to_llama_cpp(self) -> bool:
        """Tells whether GGUF defines this key of an architecture. llama.cpp silently ignores others."""
        name = "{arch}." + self.key.partition(".")[2]
        return any(name in vars(group).values() for group in vars(Keys).values() if isinstance(group, type))


def refuse_unapplied(values: Mapping[str, Any], neutral: Neutral, where: str) -> None:
    for key, value in values.items():
        if key in neutral and value is not None and value not in neutral[key]:
            raise UnappliedError(f"{where} sets {key!r} to {value!r:.60}, which is not supported", key)


def check_config(settings: Mapping[str, Any], applied: set[str], context_length: int) -> None:
    # A window that spans the context has no effect. Qwen's has a switch, which is checked where it is read.
    window = settings.get("sliding_window")
    if str(settings["model_type"]).startswith("qwen") or (type(window) is int and window >= context_length):
        applied = applied | {"sliding_window"}
    unread = {key: value for key, value in settings.items() if key not in applied}
    refuse_unapplied(unread, NEUTRAL_IN_CONFIG, "the model's config")


def check_weight_transforms(metadata: Metadata, is_decoder: bool = True) -> None:
    """Lets only a Hadamard rotation pass, and only in a language model."""
    known = {GGUF_PREFIX + key for key in GgufKeys.model_fields} if is_decoder else set()
    transforms = {key: () for key in metadata if key.startswith(WEIGHT_TRANSFORMS) and key not in known}
    refuse_unapplied(metadata, transforms, "the GGUF file")


def check_architecture_keys(settings: Metadata, architecture: str, head_dim: int, own: Neutral) -> None:
    """Checks the keys that nothing has read. One that is not known here passes only as zero, for "off"."""
    unread = {key: value for key, value in settings.unread().items() if not HARMLESS_IN_GGUF.fullmatch(key)}
    window_head_dim = settings.get("attention.key_length_swa", head_dim)
    neutral: dict[str, tuple[Any, ...]] = {
        **dict.fromkeys(("attention.causal", "rope.mrope_interleaved"), (True,)),
        **dict.fromkeys(("expert_weights_norm", "norm_top_k_prob"), (True,)),
        **dict.fromkeys(("expert_group_count", "expert_group_used_count", "expert_shared_count"), (0, 1)),
        **dict.fromkeys(("expert_weights_scale", "embedding_scale", "residual_scale", "logit_scale"), (0, 1)),
        **dict.fromkeys(("attention.key_length_swa", "attention.value_length"), (head_dim,)),
        **dict.fromkeys(("attention.value_length_swa", "rope.dimension_count_swa"), (window_head_dim,)),
        "expert_gating_func": (0, 1),  # These mean none, and softmax.
        "pooling_type": (-1, 0),
        "embedding_length_out": (0, settings.get("embedding_length")),
        "attention.rope_pattern": ([True] * settings.typed("block_count", int),),
        "rope.freq_base_swa": (settings.get("rope.freq_base"),),
        "rope.section_order": ("tyxz",),
        "rope.scaling.attn_factor": (1,),
        "rope.scaling.yarn_ext_factor": (-1, 1),
        **own,
    }
    window = unread.get("attention.sliding_window")
    if isinstance(window, int) and window >= settings.typed("context_length", int, 1 << 31):
        del unread["attention.sliding_window"]
    refuse_unapplied(
        {f"{architecture}.{key}": value for key, value in unread.items()},
        {f"{architecture}.{key}": neutral.get(key, (0,)) for key in unread},
        "the GGUF file",
    )


def check_tensors(unread: Mapping[str, Place]) -> None:
    for name, place in unread.items():
        if not HARMLESS_TENSORS.search(name):
            raise ModelError(
                f"the tensor {place.name} has no part in the model that the config describes, "
                "and ignoring it could change the answers"
            )
