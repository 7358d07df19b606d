"""A model's settings, under the names that config.json gives them."""

import json
from pathlib import Path
from typing import Any

from warmstate.errors import ModelError


class Config(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise ModelError(f"the model's config has no {key!r}")

    def layer_kinds(self) -> list[str]:
        """For each layer: "attention", "state", or "none" where it has no mixer."""
        if pattern := self.get("hybrid_override_pattern"):
            return [{"*": "attention", "M": "state"}.get(letter, "none") for letter in pattern]
        if names := self.get("layer_types") or self.get("layers_block_type"):
            kinds = {"full_attention": "attention", "attention": "attention", "mlp": "none", "moe": "none"}
            kinds |= {"linear_attention": "state", "mamba": "state"}
            if unknown := set(names) - set(kinds):
                raise ModelError(f"layers of type {min(unknown)!r} are not supported")
            return [kinds[name] for name in names]
        interval = self.get("full_attention_interval", 4 if "linear_num_key_heads" in self else 1)
        return [
            "state" if (layer + 1) % interval else "attention" for layer in range(self["num_hidden_layers"])
        ]

    @property
    def head_dim(self) -> int:
        return int(self.get("head_dim") or self["hidden_size"] // self["num_attention_heads"])

    @property
    def kv_heads(self) -> int:
        return int(self.get("num_key_value_heads") or self["num_attention_heads"])


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ModelError(f"{path} does not hold a JSON object")
    return content


def read_config(path: Path) -> Config:
    """Of the language model. Published multimodal repositories keep it under `text_config`."""
    outer = read_json(path)
    return Config({**outer, **(outer.get("text_config") or {})})
