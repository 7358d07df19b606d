"""Records matrix products as jobs: plain projections, gated MLPs and experts."""

from dataclasses import dataclass

import numpy as np

from warmstate.kernels.cpu.matmul import multiply as matmul
from warmstate.kernels.cpu.matmul.tile_bytes import code_offset
from warmstate.kernels.cpu.matmul.tiles import tile_shapes
from warmstate.kernels.cpu.ops import experts
from warmstate.kernels.cpu.ops.rowwise import ROWS_PER_TASK
from warmstate.kernels.cpu.runtime.compiler import Compiler
from warmstate.kernels.cpu.runtime.program import Buffer, Program
from warmstate.kernels.cpu.weights.compact import INPUT_SCALE
from warmstate.kernels.cpu.weights.formats import FORMATS, GROUP, RECORD_BYTES
from warmstate.kernels.cpu.weights.store import Packed
from warmstate.kernels.ops import Mlp

TASK_WEIGHT_BYTES = 512 << 10  # long enough for the prefetchers to get going
MIN_TASKS_PER_THREAD = 4


@dataclass(frozen=True)
class Tiling:
    """How rows are laid into tiles, and which weights each group of them meets."""

    tiles: int
    groups: int  # the address of matmul.GROUP_WORDS words for each
    group_count: int
    out_rows: int
    sources: int = 0  # each tile row's row of the input, if they are not in order


@dataclass(frozen=True)
class Packing:
    """How a weight wants its input. Weights that agree share one packed copy."""

    scale: float = 1.0
    rounding: tuple[int, ...] = ()  # the last arguments of pack_bytes


def row_tasks(rows: int) -> int:
    return -(-rows // ROWS_PER_TASK)


def _tile_rows(weight: Packed) -> int:
    return tile_shapes(weight.layout.format)[-1][0]


def _packing(weight: Packed) -> Packing:
    layout = FORMATS[weight.layout.format]
    if layout.quantised:
        part_sums = layout.has_minimum and layout.scales_per_group > 1
        return Packing(rounding=(code_offset(layout), layout.scales_per_group, part_sums))
    return Packing(INPUT_SCALE if weight.layout.format == "BF12" else 1.0)


def _tile_bytes(weight: Packed) -> int:
    row_bytes = (
        weight.layout.depth // GROUP * RECORD_BYTES if _packing(weight).rounding else 4 * weight.layout.depth
    )
    return _tile_rows(weight) * row_bytes


class Products:
    def __init__(self, compiler: Compiler, threads: int) -> None:
        self._compiler, self._threads = compiler, threads
        self._ones = np.ones(64, np.float32)

    def project(
        self, program: Program, x: Buffer, weights: list[Packed], tilings: list[Tiling] | None = None
    ) -> list[Buffer]:
        tilings = tilings or [self._in_order(program, x.rows, weight) for weight in weights]
        packed: dict[Packing, int] = {}
        for weight, tiling in zip(weights, tilings, strict=True):
            if _packing(weight) not in packed:
                packed[_packing(weight)] = self._pack(program, x, None, 1.0, weight, tiling)
        outputs = [
            program.buffer(t.out_rows, weight.layout.outputs)
            for weight, t in zip(weights, tilings, strict=True)
        ]
        for number, (weight, tiling, out) in enumerate(zip(weights, tilings, outputs, strict=True)):
            self._multiply(
                program, packed[_packing(weight)], weight, tiling, out, False, independent=number > 0
            )
        return outputs

    def finish(
        self,
        program: Program,
        out: Buffer,
        x: Buffer,
        up: Buffer | None,
        weight: Packed,
        scale: float,
        add: bool,
    ) -> None:
        """out = or += weight(scale * x), with silu(x) * up in place of x if there is an `up`."""
        tiling = self._in_order(program, x.rows, weight)
        self._multiply(program, self._pack(program, x, up, scale, weight, tiling), weight, tiling, out, add)

    def add_experts(
        self,
        program: Program,
        total: Buffer,
        x: Buffer,
        scores: Buffer,
        mlp: Mlp,
        top_k: int,
        normalise: bool,
        scale: float,
    ) -> None:
        count, pairs, kernel = mlp.gate.layout.experts, x.rows * top_k, self._compiler.address
        chosen, weights, places = (program.reserve(8 * pairs) for _ in range(3))
        arguments = scores.address, scores.stride, x.rows, count, top_k, normalise, chosen, weights
        program.jobs.add(kernel(experts.choose), row_tasks(x.rows), *arguments)

        by_row, by_place, active = {}, {}, min(count, pairs)
        for height in {_tile_rows(weight) for weight in (mlp.gate, mlp.up, mlp.down)}:
            tiles = (pairs + active * (height - 1)) // height
            groups = program.reserve(8 * matmul.GROUP_WORDS * active)
            rows_in, places_in = (program.reserve(8 * tiles * height) for _ in range(2))
            tables = groups, active, places, rows_in, places_in
            program.jobs.add(
                kernel(experts.sort_rows), min(1, pairs), chosen, pairs, top_k, count, height, tiles, *tables
            )
            by_row[height] = Tiling(tiles, groups, active, pairs, rows_in)
            by_place[height] = Tiling(tiles, groups, active, pairs, places_in)

        gate, up = self.project(
            program, x, [mlp.gate, mlp.up], [by_row[_tile_rows(w)] for w in (mlp.gate, mlp.up)]
        )
        tiling, out = by_place[_tile_rows(mlp.down)], program.buffer(pairs, total.width)
        self._multiply(
            program, self._pack(program, gate, up, scale, mlp.down, tiling), mlp.down, tiling, out, False
        )
        sizes = out.address, out.stride, total.address, total.stride, x.rows, total.width
        program.jobs.add(kernel(experts.combine), row_tasks(x.rows), *sizes, top_k, places, weights)

    def _in_order(self, program: Program, rows: int, weight: Packed) -> Tiling:
        """One group, or several if the matrix is too narrow to give every thread its share of tasks."""
        height = _tile_rows(weight)
        tiles, wanted = -(-rows // height), -(-MIN_TASKS_PER_THREAD * self._threads // weight.layout.blocks)
        span = height * max(1, -(-tiles // wanted))
        groups = tuple((0, row // height, row, min(span, rows - row)) for row in range(0, rows, span))
        return Tiling(tiles, program.constant(groups), len(groups), rows)

    def _pack(
        self, program: Program, x: Buffer, up: Buffer | None, scale: float, weight: Packed, tiling: Tiling
    ) -> int:
        packed, packing = program.reserve(tiling.tiles * _tile_bytes(weight)), _packing(weight)
        kernel = self._compiler.address(matmul.pack_bytes if packing.rounding else matmul.pack_floats)
        source = (
            x.address,
            up.address if up else 0,
            x.stride,
            x.rows,
            x.width,
            weight.layout.depth,
            tiling.sources,
        )
        program.jobs.add(kernel, tiling.tiles, *source, scale * packing.scale, packed, *packing.rounding)
        return packed

    def _multiply(
        self,
        program: Program,
        packed: int,
        weight: Packed,
        tiling: Tiling,
        out: Buffer,
        add: bool,
        independent: bool = False,
    ) -> None:
        fair_share = weight.layout.blocks * tiling.group_count // (MIN_TASKS_PER_THREAD * self._threads)
        passes = max(1, tiling.tiles // max(1, tiling.group_count))
        span = max(1, min(fair_share, TASK_WEIGHT_BYTES // (4 * weight.layout.panel_bytes * passes)))
        program.jobs.add(
            self._compiler.address(matmul.matmul, weight.layout.format),
            tiling.group_count * -(-weight.layout.blocks // span),
            *(weight.address, weight.layout.panel_bytes, weight.layout.blocks, weight.layout.depth),
            *(packed, _tile_bytes(weight), out.address, out.stride),
            *(self._ones.ctypes.data if add else 0, tiling.groups, span),
            *(weight.strays, weight.stray_starts),
            independent=independent,
        )
