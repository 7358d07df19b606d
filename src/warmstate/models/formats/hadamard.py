"""This module reads which weights have a Hadamard rotation folded into them, as in PrismML's Bonsai 2.

A GGUF file says so in its `prism.hadamard` keys, and a folder in hadamard_packing.json. The rules for both
are those of llama.cpp and its converter.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from warmstate.backends.hadamard import Hadamard
from warmstate.errors import ModelError
from warmstate.models.config import Count, Settings
from warmstate.models.formats.gguf import Metadata, Strings
from warmstate.models.formats.json_file import read_json
from warmstate.models.formats.place import Place
from warmstate.models.formats.safetensors import PREFIX

GGUF_PREFIX = "prism.hadamard."
MANIFEST = "hadamard_packing.json"

Signs = list[Literal[-1, 1]]


class _Blocks(Settings):
    block_size: Count
    sign_mode: Literal["identity", "explicit"]


class GgufKeys(_Blocks):
    version: Literal[1, 2]
    transform: Literal["normalized-sylvester-walsh-hadamard"]
    axis: Literal["input-last-dimension"]
    weight_names: Annotated[list[str], Field(min_length=1)]
    inverse_weight_names: list[Literal["token_embd.weight"]] = []  # noqa: RUF012
    sign_widths: list[Count] = []  # noqa: RUF012
    sign_values: Signs = []  # noqa: RUF012
    tied_output: bool = False
    # The output matrices of Gated DeltaNet have their inputs grouped by key head, though the heads are tiled.
    gdn_v_grouped: bool = False


class _Transform(_Blocks):
    name: Literal["normalized-signed-sylvester-walsh-hadamard"]


class _FoldedTensor(Settings):
    name: str
    axis: Literal[-1]
    role: Literal["fold-before-matmul", "inverse-after-lookup"] = "fold-before-matmul"


class _Manifest(Settings):
    schema_version: Literal[1, 2, 3]
    kind: Literal["hadamard-weight-fold"]
    transform: _Transform
    tensors: list[_FoldedTensor]
    signs: dict[str, Signs] = {}  # noqa: RUF012


def with_gguf_rotations(metadata: Metadata, places: Mapping[str, Place]) -> dict[str, Place]:
    if not (given := metadata.under(GGUF_PREFIX)):
        return dict(places)
    values = {key: list(value) if isinstance(value, Strings) else value for key, value in given.items()}
    keys = GgufKeys.parse(values, "the GGUF file's prism.hadamard")
    if sum(keys.sign_widths) != len(keys.sign_values):
        raise ModelError("the GGUF file's prism.hadamard.sign_values do not add up to its sign_widths")
    is_tied = bool(keys.inverse_weight_names) and "output.weight" not in places
    if keys.tied_output != is_tied or keys.version != (2 if is_tied else 1):
        raise ModelError(
            "the GGUF file's prism.hadamard.tied_output does not agree with its version or tensors"
        )
    if "token_embd.weight" in keys.weight_names:
        raise ModelError(
            "the GGUF file's prism.hadamard.weight_names has the embedding, which takes no input"
        )
    ends = np.cumsum(keys.sign_widths).tolist()
    signs = {
        width: keys.sign_values[end - width : end] for width, end in zip(keys.sign_widths, ends, strict=True)
    }
    heads = dict.fromkeys(keys.weight_names + list(keys.inverse_weight_names), (1, 1))
    for name in heads:
        if keys.gdn_v_grouped and ".ssm_out." in name:
            ssm = f"{metadata['general.architecture']}.ssm."
            heads[name] = (
                metadata.typed(f"{ssm}group_count", int),
                metadata.typed(f"{ssm}time_step_rank", int),
            )
    return _rotated(places, keys, signs, heads)


def with_folder_rotations(folder: Path, places: Mapping[str, Place]) -> dict[str, Place]:
    if not (folder / MANIFEST).exists():
        return dict(places)
    manifest = _Manifest.parse(read_json(folder / MANIFEST), MANIFEST)
    signs = {len(values): values for values in manifest.signs.values()}
    names = [PREFIX.sub("", each.name) for each in manifest.tensors]
    return _rotated(places, manifest.transform, signs, dict.fromkeys(names, (1, 1)))


def _rotated(
    places: Mapping[str, Place],
    blocks: _Blocks,
    signs: Mapping[int, Signs],
    heads: Mapping[str, tuple[int, int]],
) -> dict[str, Place]:
    """`heads` has each folded tensor's key and value heads, which are 1 unless its inputs are reordered."""
    block = blocks.block_size

    @cache  # Matrices with the same rotation can share their rotated input.
    def rotation(width: int, key_heads: int, value_heads: int) -> Hadamard:
        if block & (block - 1) or width % block:
            raise ModelError(
                f"the Hadamard block_size of {block} must be a power of two that divides {width}"
            )
        if blocks.sign_mode == "explicit" and width not in signs:
            raise ModelError(f"the Hadamard rotation has no signs for a width of {width}")
        if min(key_heads, value_heads) < 1 or value_heads % key_heads or width % value_heads:
            raise ModelError(
                "the GGUF file's prism.hadamard.gdn_v_grouped does not suit its numbers of heads"
            )
        own_signs = np.ones(width + 16, np.float32)[:width]  # Kernels load 16 values at a time.
        if blocks.sign_mode == "explicit":
            own_signs[:] = signs[width]
        tiled = np.arange(width).reshape(value_heads // key_heads, key_heads, -1)
        return Hadamard(block, own_signs, tiled.transpose(1, 0, 2).ravel())

    rotated = dict(places)
    for name, counts in heads.items():
        if name not in places or len(places[name].shape) < 2:
            raise ModelError(f"the Hadamard rotation names {name}, which is not one of the model's matrices")
        rotated[name] = replace(places[name], hadamard=rotation(places[name].shape[-1], *counts))
    return rotated
