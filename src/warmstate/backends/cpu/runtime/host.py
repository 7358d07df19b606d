"""This module detects the processor's vector features, and picks tile shapes. No shape changes a result."""

from dataclasses import dataclass, replace
from typing import Literal

from llvmlite.binding import get_host_cpu_name
from numba.core import config
from numba.core.registry import cpu_target

from warmstate.system.machine import arm_extensions

Shapes = tuple[tuple[int, int], ...]  # Each shape is (rows, panels of 16 columns), shortest first.
ByteDot = Literal["vnni", "maddubs", "smmla", "sdot", "smull", "portable"]
ARM_TRIPLES = ("aarch64", "arm64")


@dataclass(frozen=True)
class Host:
    lanes: int  # A register holds this many float32 values.
    float_tiles: Shapes
    byte_dot: ByteDot
    byte_lanes: int
    byte_tiles: Shapes
    byte_dots: int  # The registers have room for this many vectors of dot products that are under way.
    converts_halves: bool
    is_x86: bool
    tall_rows: int = 0  # The tile of tile_tall.py takes up to this many rows, if it is used.
    prefetched_pages: int = 1  # See prefetching.py.
    non_temporal: bool = False  # Weights come faster with non-temporal prefetches.
    reads_ahead: bool = False  # The hardware prefetches well by itself, if loads come in order.
    arm_features: str = ""  # LLVM gets the features of Numba's target, and those that the system reports.

    @property
    def is_arm(self) -> bool:
        return self.byte_dot in ("smmla", "sdot", "smull")


def describe(triple: str, feature_list: str) -> Host:
    features = {feature[1:] for feature in feature_list.split(",") if feature.startswith("+")}
    if triple.startswith(ARM_TRIPLES):
        best_dot: ByteDot = "smmla" if "i8mm" in features else "sdot"
        return Host(
            lanes=4,
            float_tiles=((1, 2), (2, 2), (4, 1), (6, 1)),
            byte_dot=best_dot if "dotprod" in features else "smull",
            byte_lanes=4,
            byte_tiles=((1, 2), (2, 1), (4, 1)),
            byte_dots=1,
            converts_halves=True,
            is_x86=False,
            arm_features=feature_list,
        )
    avx2 = Host(
        lanes=8,
        float_tiles=((1, 2), (2, 2), (3, 1), (4, 1), (5, 1)),
        byte_dot="maddubs",
        byte_lanes=8,
        byte_tiles=((1, 2), (2, 2), (3, 2), (4, 2)),
        byte_dots=8,
        converts_halves="f16c" in features,
        is_x86=True,
        tall_rows=64,
    )
    if "avx512f" in features:
        tiles = ((1, 2), (2, 2), (3, 2), (4, 2), (6, 2), (8, 2), (12, 2))
        avx512 = replace(avx2, lanes=16, float_tiles=tiles, converts_halves=True)
        if "avx512vnni" not in features:
            return avx512
        byte_tiles = ((1, 2), (2, 2), (3, 2), (4, 2), (6, 2), (8, 2))
        return replace(avx512, byte_dot="vnni", byte_lanes=16, byte_tiles=byte_tiles, byte_dots=16)
    if "avx2" in features:
        return replace(avx2, byte_dot="vnni") if "avxvnni" in features else avx2
    return Host(
        lanes=4,
        float_tiles=((1, 2), (2, 1)),
        byte_dot="portable",
        byte_lanes=4,
        byte_tiles=((1, 1),),
        byte_dots=4,
        converts_halves=False,
        is_x86=triple.startswith("x86"),
    )


def _detect() -> Host:
    triple, _, feature_list = cpu_target.target_context.codegen().magic_tuple()
    if triple.startswith(ARM_TRIPLES) and config.CPU_FEATURES is None:  # NUMBA_CPU_FEATURES overrides this.
        added = [f"+{name}" for name in sorted(arm_extensions())]
        feature_list = ",".join(filter(None, [feature_list, *added]))
    host = describe(triple, feature_list)
    if host.lanes == 4:
        return host
    name = get_host_cpu_name()
    if name.startswith("znver"):
        return replace(host, reads_ahead=name in ("znver4", "znver5"), non_temporal=name == "znver5")
    return replace(host, prefetched_pages=8)


HOST = _detect()
FLOAT_ROWS = HOST.float_tiles[-1][0]  # The tallest tile has this many rows.
BYTE_ROWS = HOST.byte_tiles[-1][0]
