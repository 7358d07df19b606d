"""python -m warmstate.models.gguf.describe FOLDER PART...: writes a GGUF file's config, tokenizer
and index.
"""

import json
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from gguf import GGUFReader

from warmstate.errors import ModelError
from warmstate.kernels.matrix import FLOAT_TYPES, QUANTISED_TYPES, row_bytes
from warmstate.models.gguf.tokenizer import Metadata, write_tokenizer
from warmstate.models.source import GGUF_INDEX, Place

MODEL_TYPES = {"llama": "llama", "qwen3": "qwen3", "qwen35": "qwen3_5", "qwen35moe": "qwen3_5_moe"}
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
    "full_attention_interval": "full_attention_interval",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps.weight": f"mlp.experts.{part}_proj" for part in ("gate", "up", "down", "gate_up")},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
# Newer converters put two matrices one below the other. The setting gives the lower one's rows.
MERGED = {
    "attn_qkv_gate.weight": ("attn_qkv.weight", "attn_gate.weight", "ssm.inner_size"),
    "ssm_beta_alpha.weight": ("ssm_beta.weight", "ssm_alpha.weight", "ssm.time_step_rank"),
}


def describe(folder: Path, parts: list[Path]) -> None:
    readers = [_read(part) for part in parts]
    metadata = Metadata({name: field.contents() for name, field in readers[0].fields.items()})
    architecture = metadata["general.architecture"]
    if architecture not in MODEL_TYPES:
        raise ModelError(
            f"the GGUF architecture {architecture!r} is not supported; these are: {', '.join(MODEL_TYPES)}"
        )
    if metadata.get("split.count", 1) > len(parts):
        raise ModelError(f"{parts[0]} is one of {metadata['split.count']} parts, which must keep their names")
    settings = Metadata({key.removeprefix(f"{architecture}."): value for key, value in metadata.items()})
    config = _config(settings, MODEL_TYPES[architecture])
    places: dict[str, Place] = {}
    for part, reader in zip(parts, readers, strict=True):
        for tensor in reader.tensors:
            shape = tuple(int(size) for size in reversed(tensor.shape))
            if tensor.name == "rope_freqs.weight":
                config |= {"rope_type": "divisors", "divisors": tensor.data.tolist()}
            else:
                place = Place(str(part), int(tensor.data_offset), tensor.tensor_type.name, shape)
                places |= _translate(tensor.name, place, settings, config["num_hidden_layers"])
    if "embed_tokens.weight" not in places:
        raise ModelError(f"{parts[0]} has no token embedding")
    config["vocab_size"] = places["embed_tokens.weight"].shape[0]
    stops = [metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    config["eos_token_id"] = [token for token in stops if token is not None]
    sampling = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
    defaults = {ours: metadata.get(f"general.sampling.{theirs}") for theirs, ours in sampling.items()}
    write_tokenizer(metadata, folder)
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / GGUF_INDEX).write_text(json.dumps({name: asdict(place) for name, place in places.items()}))


def _read(path: Path) -> GGUFReader:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ModelError(f"{path} is not a GGUF file, nor a model folder")
        reader = GGUFReader(path)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, IndexError, KeyError, OverflowError) as error:
        if "GGMLQuantizationType" in str(error) or "version" in str(error):
            raise ModelError(f"{path} cannot be read: {error}") from error
        raise ModelError(f"{path} is truncated or damaged") from error
    if any(tensor.data_offset + tensor.n_bytes > path.stat().st_size for tensor in reader.tensors):
        raise ModelError(f"{path} is truncated")
    return reader


def _config(settings: Metadata, model_type: str) -> dict[str, Any]:
    config = {ours: settings[theirs] for theirs, ours in SETTINGS.items() if theirs in settings}
    layers = settings["block_count"] - settings.get("nextn_predict_layers", 0)
    config |= {"model_type": model_type, "num_hidden_layers": layers}
    head_dim = config.get("head_dim") or settings["embedding_length"] // settings["attention.head_count"]
    # Half a dimension more, so that rounding down gives the count back.
    config["partial_rotary_factor"] = (settings.get("rope.dimension_count", head_dim) + 0.5) / head_dim
    if settings.get("rope.scaling.type", "none") != "none":
        config["rope_type"] = settings["rope.scaling.type"]
    if "ssm.inner_size" in settings:
        config["linear_value_head_dim"] = settings["ssm.inner_size"] // settings["ssm.time_step_rank"]
    if recurrent := settings.get("attention.recurrent_layers"):
        config["layer_types"] = [
            "linear_attention" if flag else "full_attention" for flag in recurrent[:layers]
        ]
    return config


def _translate(name: str, place: Place, settings: Metadata, layers: int) -> dict[str, Place]:
    prefix, short = "", name
    if name.startswith("blk."):
        _, layer, short = name.split(".", 2)
        if int(layer) >= layers:  # multi-token prediction
            return {}
        prefix = f"layers.{layer}."
    if place.dtype not in FLOAT_TYPES + QUANTISED_TYPES:
        known = ", ".join(FLOAT_TYPES + QUANTISED_TYPES)
        raise ModelError(
            f"the tensor {name} has type {place.dtype}, which is not supported; these are: {known}"
        )
    parts = {short: place}
    if short in MERGED:
        upper, lower, setting = MERGED[short]
        rows, columns = place.shape[0] - settings[setting], place.shape[1]
        offset = place.offset + rows * row_bytes(place.dtype, columns)
        parts = {upper: replace(place, shape=(rows, columns))}
        parts[lower] = replace(place, offset=offset, shape=(settings[setting], columns))
    translated = {}
    for part, part_place in parts.items():
        stem, _, suffix = part.rpartition(".")
        if part not in NAMES and not (stem in NAMES and suffix == "weight"):
            raise ModelError(
                f"the tensor {name} belongs to no supported model"
            )  # ignoring it would change the answer
        translated[prefix + (NAMES.get(part) or f"{NAMES[stem]}.weight")] = part_place
    return translated


if __name__ == "__main__":
    try:
        describe(Path(sys.argv[1]), [Path(part) for part in sys.argv[2:]])
    except ModelError as failure:
        sys.exit(str(failure))
