"""Multiplies tiles, whose shapes and splits follow from the model's shapes alone, never from a batch.

A change here that can move a bit must raise `NUMERICS_VERSION` in backend.py.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

PROGRAMS = 144  # A lone row's product is split towards so many programs, about one for each multiprocessor.
MOST_SPLITS = 16
LEAST_STEPS = 8  # A split has at least so many steps.

# Keys go by absolute position: runs of RUN_KEYS are dealt out to the splits in turn.
RUN_KEYS = 256
KEY_SPLITS = 32

ALL_REGISTERS = 255
ELEMENTS = 2048  # A kernel that works value by value has so many in a tile.
STRIP_FLOATS = 1024  # One program holds so much of a head's state: all its keys, and a strip of its values.


@dataclass(frozen=True)
class ProductTile:
    outputs: int
    rows: int
    depth: int
    warps: int
    stages: int
    registers: int | None = 128  # This lets two programs of eight warps share a multiprocessor.


class AttentionTile(NamedTuple):
    queries: int  # These are the heads that share a key, for as many tokens as fit.
    keys: int
    warps: int


def product_tile(is_half: bool, is_quantised: bool, is_experts: bool) -> ProductTile:
    """No tile takes more than 99 KiB of shared memory, which is all that consumer cards have."""
    if not is_half:  # No tensor core multiplies in float32.
        return ProductTile(outputs=64, rows=32, depth=32, warps=8, stages=2)
    if is_experts:
        return ProductTile(outputs=64, rows=32, depth=64, warps=4, stages=4, registers=ALL_REGISTERS)
    # A lone row pays for a whole tile of rows, and with fewer bytes to wait for, that would show.
    if is_quantised:
        return ProductTile(outputs=128, rows=64, depth=64, warps=8, stages=4)
    # Ampere needs more than the usual registers for this tile.
    return ProductTile(outputs=128, rows=128, depth=64, warps=8, stages=3, registers=None)


def depth_splits(output_tiles: int, steps: int) -> int:
    return max(1, min(PROGRAMS // output_tiles, steps // LEAST_STEPS, MOST_SPLITS))


def attention_tile(heads_per_key: int, head_dim: int, is_half: bool) -> AttentionTile:
    queries = max(64 if is_half else 16, triton.next_power_of_2(heads_per_key))
    if is_half:
        return AttentionTile(queries, keys=32 if head_dim > 128 else 64, warps=8 if head_dim > 128 else 4)
    return AttentionTile(queries, keys=16, warps=8)


def elementwise_tile(width: int) -> tuple[int, int]:
    """Returns a tile's rows and columns."""
    columns = min(triton.next_power_of_2(width), ELEMENTS // 4)
    return ELEMENTS // columns, columns


def options(warps: int = 4, stages: int = 1, registers: int | None = 128) -> dict[str, Any]:
    """Returns a launch's options. With no limit on registers, the assembler may spill to fit more warps.

    A compiler that may fuse a product with a sum may do so in only one copy of a loop.
    """
    return {"num_warps": warps, "num_stages": stages, "maxnreg": registers, "enable_fp_fusion": False}


@triton.jit
def _on_a_gpu(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Adds the product of two tiles to a third. No entry depends on its place in the tile."""
    return tl.dot(a, b, total, input_precision="ieee")


def _interpreted(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """NumPy's BLAS sums some rows in another order than others, so this rounds that away from float64."""
    a, b = (each.to(tl.float32).to(tl.float64) for each in (a, b))
    return total + tl.dot(a, b, input_precision="ieee", out_dtype=tl.float64).to(tl.float32)


dot = _interpreted if triton.knobs.runtime.interpret else _on_a_gpu
