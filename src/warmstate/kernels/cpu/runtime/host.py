"""What the processor offers, and the register tiles that suit it. No shape changes any result."""

from dataclasses import dataclass
from typing import Literal

from numba.core.registry import cpu_target

Shapes = tuple[tuple[int, int], ...]  # (rows, panels of 16 columns), by rising rows


@dataclass(frozen=True)
class Host:
    lanes: int  # float32 values in a register
    float_tiles: Shapes
    byte_dot: Literal["vnni", "maddubs", "sdot", "portable"]
    byte_lanes: int
    byte_tiles: Shapes
    converts_halves: bool
    is_x86: bool


def describe(triple: str, feature_list: str) -> Host:
    features = {feature[1:] for feature in feature_list.split(",") if feature.startswith("+")}
    narrow_bytes = ((1, 2), (2, 2), (4, 1))
    if triple.startswith(("aarch64", "arm64")):
        sdot = "dotprod" in features or "apple" in triple
        return Host(
            4,
            ((1, 2), (2, 2), (4, 1), (6, 1)),
            "sdot" if sdot else "portable",
            4,
            ((1, 2), (2, 1), (4, 1)),
            True,
            False,
        )
    if "avx512f" in features:
        tiles = ((1, 2), (2, 2), (4, 2), (8, 2), (12, 2))
        if "avx512vnni" in features:
            return Host(16, tiles, "vnni", 16, ((1, 2), (2, 2), (4, 2), (8, 2)), True, True)
        return Host(16, tiles, "maddubs", 8, narrow_bytes, True, True)
    if "avx2" in features:
        tiles = ((1, 2), (2, 2), (3, 1), (4, 1), (5, 1))
        return Host(
            8,
            tiles,
            "vnni" if "avxvnni" in features else "maddubs",
            8,
            narrow_bytes,
            "f16c" in features,
            True,
        )
    return Host(4, ((1, 2), (2, 1)), "portable", 4, ((1, 1),), False, triple.startswith("x86"))


_triple, _, _features = cpu_target.target_context.codegen().magic_tuple()
HOST = describe(_triple, _features)
