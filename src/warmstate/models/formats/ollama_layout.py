"""This module translates a GGUF file from Ollama's converters into llama.cpp's terms.

Ollama lists the differences in its llama/compat/llama-ollama-compat.cpp.
"""

import re
from collections.abc import Mapping

from warmstate.models.formats.gguf import Metadata, Strings
from warmstate.models.formats.place import Place

Places = dict[str, Place]

# Ollama keeps vision and audio towers, their projectors and MTP heads in the language model's file.
OTHER_MODELS = ("v.", "a.", "mm.", "mtp.", "model.vision_tower.")
ARCHITECTURES = {"gptoss": "gpt-oss", "nemotron_h_omni": "nemotron_h_moe"}
TENSOR_NAMES = {
    "attn_out.weight": "attn_output.weight",
    "attn_out.bias": "attn_output.bias",
    "attn_sinks": "attn_sinks.weight",
    "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
    "ffn_latent_in.weight": "ffn_latent_down.weight",
    "ffn_latent_out.weight": "ffn_latent_up.weight",
}
LAYER_PREFIX = re.compile(r"(blk\.\d+\.)?(.*)", re.DOTALL)
PRE_TOKENIZER = "tokenizer.ggml.pre"

GEMMA3_KEYS = {
    "gemma3.rope.global.freq_base": "gemma3.rope.freq_base",
    "gemma3.rope.local.freq_base": "gemma3.rope.freq_base_swa",
    "gemma3.rope.scaling.extrapolation_factor": "gemma3.rope.scaling.yarn_ext_factor",
    "gemma3.rope.scaling.beta_fast": "gemma3.rope.scaling.yarn_beta_fast",
    "gemma3.rope.scaling.beta_slow": "gemma3.rope.scaling.yarn_beta_slow",
}
GEMMA3_MARKS = {
    *GEMMA3_KEYS,
    *("gemma3.mm.tokens_per_image", "gemma3.vision.block_count"),
    *("tokenizer.ggml.add_padding_token", "tokenizer.ggml.add_unknown_token"),
}
GEMMA3_LONG_CONTEXT = 131072
LAYERS_OF_GEMMA3_1B = 26
# Gemma 3 has no system role, so a system prompt opens the first turn.
GEMMA3_TEMPLATE = r"""{{ bos_token }}
{%- set has_system = messages[0].role == "system" and messages | length > 1 %}
{%- for message in (messages[1:] if has_system else messages) %}
    {{- "<start_of_turn>" + ("model" if message.role == "assistant" else "user") + "\n" }}
    {{- messages[0].content + "\n\n" if has_system and loop.first else "" }}
    {{- message.content | trim + "<end_of_turn>\n" }}
{%- endfor %}
{{- "<start_of_turn>model\n" if add_generation_prompt else "" }}"""


def from_ollama(stored: Metadata, stored_places: Mapping[str, Place]) -> tuple[Metadata, Places]:
    """Returns the metadata and tensors that llama.cpp's converter would write for the language model."""
    theirs = stored.typed("general.architecture", str)
    name = ARCHITECTURES.get(theirs, theirs)
    metadata = Metadata(
        (name + key.removeprefix(theirs) if key.startswith(f"{theirs}.") else key, value)
        for key, value in stored.items()
    )
    metadata["general.architecture"] = name
    places = {
        LAYER_PREFIX.sub(lambda found: (found[1] or "") + TENSOR_NAMES.get(found[2], found[2]), key, 1): place
        for key, place in stored_places.items()
        if not key.startswith(OTHER_MODELS)
    }
    if theirs == "gptoss":
        _complete_gpt_oss(metadata, places)
    elif name == "gemma3":
        _complete_gemma3(metadata, places, has_tower=len(places) < len(stored_places))
    elif name == "gemma4" and metadata.get("tokenizer.ggml.model") == "llama":
        metadata["tokenizer.ggml.model"] = "gemma4"
    elif name == "lfm2":
        _complete_lfm2(metadata, places)
    elif name == "llama":
        _complete_llama3(metadata)
    elif latent := next((places[key] for key in places if key.endswith(".ffn_latent_down.weight")), None):
        metadata.setdefault(f"{name}.moe_latent_size", latent.shape[0])
    return metadata, places


def _complete_gpt_oss(metadata: Metadata, places: Places) -> None:
    metadata[PRE_TOKENIZER] = "gpt-4o"
    for key, value in {"type": "yarn", "factor": 32.0, "original_context_length": 4096}.items():
        metadata.setdefault(f"gpt-oss.rope.scaling.{key}", value)
    if (gate := places.get("blk.0.ffn_gate_exps.weight")) and len(gate.shape) == 3:
        metadata.setdefault("gpt-oss.feed_forward_length", gate.shape[1])


def _complete_gemma3(metadata: Metadata, places: Places, has_tower: bool) -> None:
    has_epsilon = "gemma3.attention.layer_norm_rms_epsilon" in metadata
    if has_epsilon and not has_tower and GEMMA3_MARKS.isdisjoint(metadata):
        return
    for theirs, usual in GEMMA3_KEYS.items():
        if theirs in metadata:
            metadata.setdefault(usual, metadata.pop(theirs))
    if metadata.typed("gemma3.context_length", int, 0) >= GEMMA3_LONG_CONTEXT:
        metadata.setdefault("gemma3.rope.scaling.type", "linear")
        metadata.setdefault("gemma3.rope.scaling.factor", 8.0)
    if metadata.get("gemma3.block_count") == LAYERS_OF_GEMMA3_1B:  # This file has Gemma 2's cap in error.
        metadata.pop("gemma3.final_logit_softcapping", None)
    metadata.setdefault("tokenizer.chat_template", GEMMA3_TEMPLATE)
    metadata.setdefault("tokenizer.ggml.add_space_prefix", False)
    if embedding := places.get("token_embd.weight"):  # The vocabulary may go on, with tokens for images.
        del metadata.typed("tokenizer.ggml.token_type", list)[embedding.shape[0] :]


def _complete_lfm2(metadata: Metadata, places: Places) -> None:
    if "output_norm.weight" in places:  # llama.cpp has another name for this norm.
        metadata[PRE_TOKENIZER] = "lfm2"
    if gate := places.get("blk.0.ffn_gate.weight"):
        metadata["lfm2.feed_forward_length"] = gate.shape[0]


def _complete_llama3(metadata: Metadata) -> None:
    is_unnamed = metadata.get(PRE_TOKENIZER) in (None, "", "default")
    if is_unnamed and "<|eot_id|>" in metadata.typed("tokenizer.ggml.tokens", Strings):
        metadata[PRE_TOKENIZER] = "llama-bpe"
