"""Finds and describes a model's vision tower: in its own safetensors or GGUF, or in an `mmproj` file."""

import logging
import math
import re
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from warmstate.backends.vision_ops import VisionBackend
from warmstate.errors import ModelError
from warmstate.models.config import Count, Settings
from warmstate.models.formats.gguf import read_gguf
from warmstate.models.formats.json_file import read_json
from warmstate.models.formats.place import Place
from warmstate.models.formats.tensors import Tensors
from warmstate.models.hub.projectors import projectors_beside
from warmstate.models.image_size import Sizing
from warmstate.models.inventory import Inventory
from warmstate.models.layers.vision import VisionConfig, VisionTransformer
from warmstate.models.model import Model

log = logging.getLogger("warmstate")

SEEING_TYPES = ("qwen3_5", "qwen4")
PREFIX = "visual."
PROJECTOR_TYPE = "qwen3vl_merger"
# These turn llama.cpp's names and Ollama's into those of transformers, and are applied in this order.
GGUF_NAMES = {
    r"^v\.": "",
    r"^blk\.": "blocks.",
    r"^patch_embe?d\.(proj\.)?": "patch_embed.proj.",
    r"^position_embd\.": "pos_embed.",
    r"^post_ln\.": "merger.norm.",
    r"^mm\.0\.": "merger.linear_fc1.",
    r"^mm\.2\.": "merger.linear_fc2.",
    r"\.ln(\d)\.": r".norm\1.",
    r"\.attn_out\.": ".attn.proj.",
    r"\.attn_(qkv|q|k|v)\.": r".attn.\1.",
    r"\.ffn_up\.": ".mlp.linear_fc1.",
    r"\.ffn_down\.": ".mlp.linear_fc2.",
}
GGUF_SETTINGS = {
    "block_count": "depth",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_heads",
    "patch_size": "patch_size",
    "spatial_merge_size": "spatial_merge_size",
    "rope.freq_base": "rope_theta",
    "image_mean": "image_mean",
    "image_std": "image_std",
    "image_min_pixels": "min_pixels",
    "image_max_pixels": "max_pixels",
    "shortest_edge": "shortest_edge",
    "longest_edge": "longest_edge",
}


class _Bounds(Settings):
    """All four count pixels, despite two of the names. The defaults are those that Qwen publishes."""

    shortest_edge: Count = 1 << 16
    longest_edge: Count = 1 << 24
    min_pixels: Count | None = None
    max_pixels: Count | None = None


@dataclass(frozen=True)
class Tower:
    path: Path
    config: VisionConfig
    places: Mapping[str, Place]
    sizing: Sizing
    values: int
    packed_bytes: dict[str | None, int]  # The CPU backend needs so much for each choice of `quantize`.


def tower_quantisation(quantize: str | None) -> str | None:
    """A tower is bound by compute, not by memory, so fewer than 8 bits would only cost quality."""
    return "int8" if quantize else None


def find_tower(model: Model, mmproj: Path | None, max_tokens: int) -> Tower | None:
    """Returns the tower, if any. An unusable one is an error only if it was asked for by name."""
    can_see = str(model.settings.get("model_type")).startswith(SEEING_TYPES)
    if mmproj and not can_see:
        raise ModelError(f"--mmproj needs a model of the Qwen3.5 family or later, which {model.name} is not")
    if mmproj:
        try:
            return _read(model, mmproj, max_tokens)
        except ModelError as error:
            raise ModelError(f"--mmproj {mmproj}: {error}") from error
    for path in _candidates(model) if can_see else ():
        try:
            return _read(model, path, max_tokens)
        except ModelError as error:
            log.warning("the vision tower in %s is left out: %s", path, error)
    return None


def _candidates(model: Model) -> list[Path]:
    if not model.from_gguf:
        return [model.path] if any(name.startswith(PREFIX) for name in model.places) else []
    own = [model.path] if any(name.startswith("v.") for name in read_gguf(model.path)[1]) else []
    return [model.projector] if model.projector else own + projectors_beside(model.path)


def _read(model: Model, path: Path, max_tokens: int) -> Tower:
    settings, places = _in_folder(model) if path == model.path and path.is_dir() else _in_gguf(path)
    config = VisionConfig.parse(settings, "the vision tower's config")
    if any("deepstack" in name for name in places):
        raise ModelError("it has DeepStack layers, so it belongs to Qwen3-VL")
    if config.out_hidden_size != model.config.hidden_size:
        raise ModelError(
            f"it belongs to a model of width {config.out_hidden_size}, not {model.config.hidden_size}"
        )
    bounds = _Bounds.parse(settings, "the image processor's config")
    sizing = Sizing(
        token_side=config.patch_size * config.spatial_merge_size,
        min_pixels=bounds.min_pixels or bounds.shortest_edge,
        max_pixels=bounds.max_pixels or bounds.longest_edge,
    )
    inventory = Inventory()
    with closing(Tensors(places)) as tensors:
        VisionTransformer(config, tensors, cast(VisionBackend, inventory))
        packed = {how: inventory.packed_bytes(tower_quantisation(how)) for how in (None, "int8", "int4")}
    values = sum(math.prod(place.shape) for place in places.values())
    return Tower(path, config, places, sizing.at_most(max_tokens), values, packed)


def _in_folder(model: Model) -> tuple[dict[str, Any], dict[str, Place]]:
    older, newer = (model.path / f"{name}_config.json" for name in ("preprocessor", "processor"))
    processor = read_json(older) if older.exists() else {}
    if newer.exists():
        processor |= _section(read_json(newer), "image_processor")
    if processor.get("do_normalize") is False:
        processor |= {"image_mean": [0.0] * 3, "image_std": [1.0] * 3}
    if processor.get("do_rescale") is False:
        processor["rescale_factor"] = 1.0
    own = _section(model.settings, "vision_config")
    settings = processor | _section(processor, "size") | own | _section(own, "rope_parameters")
    places = {
        name.removeprefix(PREFIX): place for name, place in model.places.items() if name.startswith(PREFIX)
    }
    return settings, places


def _section(settings: Mapping[str, Any], name: str) -> dict[str, Any]:
    return settings[name] if isinstance(settings.get(name), dict) else {}


def _in_gguf(path: Path) -> tuple[dict[str, Any], dict[str, Place]]:
    if not path.is_file():
        raise ModelError("there is no such file")
    metadata, stored = read_gguf(path)
    architecture = metadata.typed("general.architecture", str)
    kind = metadata.get("clip.projector_type", metadata.get("clip.vision.projector_type"))
    if architecture == "clip" and kind != PROJECTOR_TYPE:
        raise ModelError(f"its projector is of type {kind!r}, not {PROJECTOR_TYPE!r}")
    places = {_renamed(name): place for name, place in stored.items() if name.startswith(("v.", "mm."))}
    settings = {
        ours: metadata.get(f"{architecture}.vision.{theirs}") for theirs, ours in GGUF_SETTINGS.items()
    }
    # Not every writer states these.
    for setting, name in {
        "intermediate_size": "blocks.0.mlp.linear_fc1.bias",
        "out_hidden_size": "merger.linear_fc2.bias",
        "num_position_embeddings": "pos_embed.weight",
    }.items():
        if name not in places:
            raise ModelError("the file holds no vision tower of this family")
        settings[setting] = places[name].shape[0]
    return settings, places


def _renamed(name: str) -> str:
    for pattern, replacement in GGUF_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name
