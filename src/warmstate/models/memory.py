"""What a model keeps between steps, from its config alone."""

import math

import numpy as np

from warmstate.errors import ModelError
from warmstate.kernels.ops import AttentionShape, MemoryShape
from warmstate.models.config import Config


def memory_shape(config: Config, with_rope: bool = True) -> MemoryShape:
    kinds = config.layer_kinds()
    if "attention" not in kinds:
        raise ModelError("models without any attention layer are not supported")
    scale = config.get("attention_multiplier") or config.head_dim**-0.5
    frequencies = _rope_frequencies(config) if with_rope else ()
    attention = AttentionShape(
        config["num_attention_heads"], config.kv_heads, config.head_dim, scale, frequencies
    )
    state = _state_sizes(config) if "state" in kinds else (0, 0)
    return MemoryShape(attention, kinds.count("attention"), kinds.count("state"), *state)


def _state_sizes(config: Config) -> tuple[int, int]:
    """Channels of the convolution, and floats of the recurrent state, in one layer."""
    if "linear_num_key_heads" in config:
        key_dim = config["linear_key_head_dim"]
        values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        return 2 * config["linear_num_key_heads"] * key_dim + values, values * key_dim
    if "mamba_d_state" in config:
        inner, state = int(config["mamba_expand"] * config["hidden_size"]), config["mamba_d_state"]
        return inner + 2 * config["mamba_n_groups"] * state, inner * state
    inner, state = config["mamba_num_heads"] * config["mamba_head_dim"], config["ssm_state_size"]
    return inner + 2 * config["n_groups"] * state, inner * state


def _rope_frequencies(config: Config) -> tuple[float, ...]:
    if "mamba_d_state" in config and config.get("position_embedding_type") != "rope":
        return ()
    rope = Config({**config, **(config.get("rope_scaling") or {}), **(config.get("rope_parameters") or {})})
    width = int(config.head_dim * rope.get("partial_rotary_factor", 1.0))
    exponents = np.arange(0, width, 2, dtype=np.float32) / np.float32(width)
    frequencies = 1 / (float(rope.get("rope_theta", 10000.0)) ** exponents.astype(np.float64)).astype(
        np.float32
    )
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind == "linear":
        frequencies /= rope["factor"]
    elif kind == "divisors":  # how GGUF files carry Llama 3's scaling
        frequencies /= np.array(rope["divisors"], np.float32)
    elif kind == "llama3":
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        kept = np.clip(
            (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1
        )
        frequencies *= kept + (1 - kept) / rope["factor"]
    elif kind != "default":
        raise ModelError(f"RoPE scaling of type {kind!r} is not supported")
    return tuple(frequencies.tolist())
