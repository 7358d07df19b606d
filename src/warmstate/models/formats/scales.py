"""This module joins a weight with the scales that its file keeps in tensors of their own.

The layouts are those of llama.cpp's converter, transformers' FP8, NVIDIA's ModelOpt, compressed-tensors and
the Inkling 2 repositories. Scales for activations and for the KV cache serve only to round those to FP8 or
FP4, which warmstate does not do, so they are dropped.
"""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import Field

from warmstate.errors import ModelError
from warmstate.models.config import Count, Settings
from warmstate.models.formats.place import BlockScales, Place

ACTIVATION_SCALE = re.compile(r"(.*)[._](?:input|input_global|activation)_scale(?:_ub)?")
KV_CACHE_SCALES = (".k_scale", ".v_scale")
SHARD = re.compile(r"\.shard_\d+")  # The shards of Qwen4's n-gram table share one scale.
# A weight's name with these endings names its scales, and a factor or a divisor of it or of each expert.
SCALES = ("_scale", "_scale_inv")
FACTORS = ("_scale_2", "_amax")
DIVISORS = ("_global_scale", "_outer_scale_denominator")
SCALED_METHODS = ("fp8", "fbgemm_fp8", "mxfp8", "modelopt", "modelopt_mixed", "compressed-tensors")

Block = Annotated[list[Count], Field(min_length=2, max_length=2)]


class _Weights(Settings):
    type: str = "int"
    num_bits: int = 8
    block_structure: Block | None = None


class _Group(Settings):
    weights: _Weights = _Weights()


class Quantisation(Settings):
    """These are the parts of a config's `quantization_config` that say how the weights are stored."""

    quant_method: str = "modelopt"  # Only ModelOpt leaves its name out.
    quant_algo: str = ""
    weight_block_size: Block | None = None
    config_groups: dict[str, _Group] = {}  # noqa: RUF012
    transform_config: dict[str, Any] = {}  # noqa: RUF012

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Quantisation":
        return cls.parse(settings.get("quantization_config") or {}, "the model's quantization_config")

    def check(self, own_method: str | None) -> None:
        """Refuses all but FP8, NVFP4 and the family's own method."""
        kinds = {(each.weights.type, each.weights.num_bits) for each in self.config_groups.values()}
        refused = [f"{kind}{bits}" for kind, bits in sorted(kinds - {("float", 8), ("float", 4)})]
        if self.quant_method not in (*SCALED_METHODS, own_method):
            refused = [self.quant_method]
        elif re.search("INT|AWQ", self.quant_algo):
            refused = [self.quant_algo]
        elif self.transform_config:
            refused = ["transformed (transform_config)"]
        if refused:
            raise ModelError(
                f"{refused[0]} safetensors are not supported: use FP8, NVFP4, a GGUF file, "
                "or the 16-bit model with --quantize"
            )

    def block_side(self, axis: int, length: int, count: int) -> int:
        """Returns the side of the blocks that cut an axis into `count`, or 0. The last may be cut short."""
        blocks = [
            self.weight_block_size,
            *(each.weights.block_structure for each in self.config_groups.values()),
        ]
        sides = [*(block[axis] for block in blocks if block), length // max(1, count)]
        return next((side for side in sides if side and -(-length // side) == count), 0)


def with_gguf_scales(places: Mapping[str, Place], own_names: Collection[str]) -> dict[str, Place]:
    """Joins each `.scale` tensor with its weight, except for those in `own_names`, which a family reads."""
    joined = _without_activation_scales(places)
    for name in places:
        weight = name.removesuffix(".scale") + ".weight"
        if weight in places and name.endswith(".scale") and not name.endswith(tuple(own_names)):
            joined[weight] = replace(joined[weight], factors=(joined.pop(name),))
    return joined


def with_safetensors_scales(places: Mapping[str, Place], quantisation: Quantisation) -> dict[str, Place]:
    """Joins each FP8 or NVFP4 weight with its scales. Stray scales stay, and are refused as unread."""
    joined = _without_activation_scales(places)
    for stored_name, place in places.items():
        name = stored_name.removesuffix("_packed")
        owner = SHARD.sub("", name)
        scales, factors, divisors = (
            {owner + ending: places[owner + ending] for ending in endings if owner + ending in places}
            for endings in (SCALES, FACTORS, DIVISORS)
        )
        if len(scales) != 1 or place.dtype not in ("F8_E4M3", "U8") or len(place.shape) < 2:
            continue
        for used in (stored_name, *scales, *factors, *divisors):
            joined.pop(used, None)
        codes = replace(place, factors=tuple(factors.values()), divisors=tuple(divisors.values()))
        (own,) = scales.values()
        joined[name] = _nvfp4(codes, own) if place.dtype == "U8" else _fp8(codes, own, quantisation)
    return joined


def _without_activation_scales(places: Mapping[str, Place]) -> dict[str, Place]:
    def serves_a_weight(name: str) -> bool:
        found = ACTIVATION_SCALE.fullmatch(name)
        return bool(found and any(found[1] + end in places for end in ("", ".weight", ".weight_packed")))

    kept = (name for name in places if not name.endswith(KV_CACHE_SCALES) and not serves_a_weight(name))
    return {name: places[name] for name in kept}


def _nvfp4(codes: Place, scales: Place) -> Place:
    """A byte holds two codes, and 16 codes share a scale in FP8."""
    *leading, width = codes.shape
    if scales.dtype != "F8_E4M3" or scales.shape != (*leading, width / 8):
        raise ModelError(
            f"the tensor {codes.name} is packed in a form other than NVFP4, which is not supported"
        )
    return replace(codes, dtype="NVFP4", shape=(*leading, 2 * width), block_scales=BlockScales(scales, 1, 16))


def _fp8(codes: Place, scales: Place, quantisation: Quantisation) -> Place:
    *leading, rows, columns = codes.shape
    counts = scales.shape
    if len(counts) == 2 * len(codes.shape):  # ModelOpt adds an axis after each, so that they broadcast.
        counts = counts[::2]
    counts += (1,) * (len(codes.shape) - len(counts))
    if math.prod(counts) == 1 or counts in ((*leading, 1, 1), (*leading, rows, 1)):
        return replace(codes, factors=(*codes.factors, scales))
    height = quantisation.block_side(0, rows, counts[-2])
    width = 128 * -(-columns // 128) if counts[-1] == 1 else quantisation.block_side(1, columns, counts[-1])
    if list(counts[:-2]) != leading or not height or not width or width % 32:
        raise ModelError(
            f"the scales {scales.name} of shape {list(scales.shape)} do not cut {list(codes.shape)} into "
            "whole rows, or into blocks of a multiple of 32 columns"
        )
    dtype = "F8_E4M3_32" if width % 128 else "F8_E4M3_128"
    return replace(codes, dtype=dtype, block_scales=BlockScales(scales, height, width))
