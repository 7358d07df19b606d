"""These helpers write GGUF files that are too large to keep, or that llama.cpp's tools do not write."""

import json

import gguf
import numpy as np
import torch
from safetensors.torch import load_file

GRANITE_NAMES = {
    "embed_tokens": "token_embd",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    "self_attn.o_proj": "attn_output",
    "shared_mlp.output_linear": "ffn_down",
    "mamba.in_proj": "ssm_in",
    "mamba.out_proj": "ssm_out",
    "mamba.conv1d": "ssm_conv1d",
    "mamba.dt_bias": "ssm_dt.bias",
    "mamba.A_log": "ssm_a",
    "mamba.D": "ssm_d",
    "mamba.norm": "ssm_norm",
}


def read(path):
    """Returns the file's metadata, and each tensor's data and type."""
    reader = gguf.GGUFReader(path)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return metadata, {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}


def write(path, metadata, tensors):
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            is_wide = isinstance(value, list) and any(type(each) is int and each >> 31 > 0 for each in value)
            items = gguf.GGUFValueType.UINT64 if is_wide else None
            is_count = type(value) is int and value >= 0  # llama.cpp insists that these are unsigned.
            kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind, items)
    _finish(writer, tensors)
    return path


def widened(source, path, **changes):
    """Writes a copy in float32, on which llama.cpp does not round its activations."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, changes.get(key, field.contents()), *field.types[:2])
    _finish(
        writer, {each.name: (gguf.dequantize(each.data, each.tensor_type), None) for each in reader.tensors}
    )
    return path


def with_types(source, path, kind, encode=None):
    """Writes a copy with every matrix in one type. A type that the gguf package lacks needs `encode`."""
    metadata, tensors = read(source)
    for name, (data, stored_kind) in tensors.items():
        if data.ndim > 1:
            values = gguf.dequantize(data, stored_kind)
            if encode:
                tensors[name] = encode(values).view(np.int8), kind, values.shape
            else:
                known = gguf.GGMLQuantizationType[kind]
                tensors[name] = gguf.quantize(values, known), known
    return write(path, metadata, tensors)


def _finish(writer, tensors):
    for name, (data, kind, *shape) in tensors.items():
        writer.add_tensor(name, data, *shape, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def changed(source, path, **metadata):
    """Writes a copy with other metadata. None removes a key."""
    old, tensors = read(source)
    return write(path, old | metadata, tensors)


def as_ollama_writes_it(source, path):
    """Rewrites the file of a Qwen hybrid that has a recurrent layer and then an attention layer."""
    metadata, tensors = read(source)
    name = metadata["general.architecture"]
    heads = metadata[f"{name}.attention.head_count_kv"]
    metadata |= {f"{name}.attention.head_count_kv": [0, heads], f"{name}.vision.block_count": 1}
    metadata |= dict.fromkeys((f"{name}.attention.recurrent_layers", f"{name}.full_attention_interval"))
    metadata |= {"tokenizer.chat_template": None, "tokenizer.ggml.eos_token_ids": [1, 40]}
    tensors["blk.0.ssm_dt"] = tensors.pop("blk.0.ssm_dt.bias")
    for other in ("v.blk.0.attn_q.weight", "v.merger.norm.bias", "mm.0.weight", "mtp.fc.weight"):
        tensors[other] = tensors["output_norm.weight"]
    return write(path, metadata, tensors)


def tokenizer_metadata(folder, pre_tokenizer):
    whole = json.loads((folder / "tokenizer.json").read_text())
    tokens = sorted(whole["model"]["vocab"], key=whole["model"]["vocab"].get)
    special = {token["content"] for token in whole["added_tokens"]}
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre_tokenizer,
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [3 if token in special else 1 for token in tokens],
        "tokenizer.ggml.merges": whole["model"]["merges"],
        "tokenizer.ggml.eos_token_id": tokens.index(settings["eos_token"]),
        "tokenizer.chat_template": settings["chat_template"],
    }


def convert_talking_hybrid(folder, path):
    """Converts like llama.cpp, but with RoPE on, which its converter assumes that no Granite hybrid has."""
    config = json.loads((folder / "config.json").read_text())
    kv_heads = [config["num_key_value_heads"] * (kind == "full_attention") for kind in config["layer_types"]]
    settings = {
        "block_count": len(kv_heads),
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["shared_intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": kv_heads,
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "attention.scale": config["attention_multiplier"],
        "rope.freq_base": float(config["rope_parameters"]["rope_theta"]),
        "rope.scaling.finetuned": True,
        "ssm.conv_kernel": config["mamba_d_conv"],
        "ssm.state_size": config["mamba_d_state"],
        "ssm.group_count": config["mamba_n_groups"],
        "ssm.inner_size": 2 * config["hidden_size"],
        "ssm.time_step_rank": config["mamba_n_heads"],
    }
    tensors = {}
    for name, values in load_file(folder / "model.safetensors").items():
        name = name.replace("model.norm", "output_norm").removeprefix("model.").replace("layers.", "blk.")
        for theirs, ours in GRANITE_NAMES.items():
            name = name.replace(theirs, ours)
        if name.endswith(("attn_q.weight", "attn_k.weight")):  # Rotated pairs become neighbours.
            values = values.unflatten(0, (-1, 2, 32)).transpose(1, 2).flatten(0, 2)
        if name.endswith("ssm_a"):
            values = -values.float().exp()
        if "shared_mlp.input_linear" in name:
            for part, half in zip(("ffn_gate", "ffn_up"), values.chunk(2), strict=True):
                tensors[name.replace("shared_mlp.input_linear", part)] = stored(half)
        else:
            tensors[name] = stored(values)
    metadata = {f"granitehybrid.{key}": value for key, value in settings.items()}
    metadata |= {"general.architecture": "granitehybrid", **tokenizer_metadata(folder, "smollm")}
    return write(path, metadata, tensors)


def stored(values):
    if values.ndim == 2:
        return values.contiguous().view(torch.uint8).numpy(), gguf.GGMLQuantizationType.BF16
    return values.squeeze().float().numpy(), gguf.GGMLQuantizationType.F32
