"""This module adds matrix products to a program: one stage packs the rows, and another multiplies them."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from warmstate.backends.activation import IDENTITY, Activation
from warmstate.backends.cpu.matmul.byte_weights import cancels_in_16_bits, code_offset
from warmstate.backends.cpu.matmul.inputs import (
    ROUNDED_BYTES,
    Inputs,
    PackArgs,
    PackBytesArgs,
    Rounding,
    pack_bytes,
    pack_floats,
)
from warmstate.backends.cpu.matmul.multiply import BLOCK_PANELS, MatmulArgs, RowGroup, matmul
from warmstate.backends.cpu.matmul.rotate import RotateArgs, rotate
from warmstate.backends.cpu.matmul.tiles import pass_rows
from warmstate.backends.cpu.ops.rowwise import row_tasks
from warmstate.backends.cpu.runtime.activations import function_of
from warmstate.backends.cpu.runtime.host import BYTE_ROWS, FLOAT_ROWS
from warmstate.backends.cpu.runtime.program import Buffer, Program
from warmstate.backends.cpu.weights.formats import FORMATS, GROUP, INTERLEAVE
from warmstate.backends.cpu.weights.store import Packed
from warmstate.backends.hadamard import Hadamard
from warmstate.backends.ops import Mlp

# A task should read between these numbers of bytes, since the prefetchers take a while to get going in each.
MIN_TASK_BYTES, MAX_TASK_BYTES = 512 << 10, 2 << 20
TASKS_PER_THREAD = 4  # With several each, a thread that is held up does not keep the others waiting.
MIN_PACKED_VALUES = 2048  # A smaller task is not worth a phase of its own.


class Tiling(NamedTuple):
    """A tiling says how rows are laid into tiles, and which weights multiply each group of rows."""

    tiles: int
    groups: int  # This points to an array of RowGroup.
    group_count: int
    out_rows: int
    sources: int = 0  # See PackArgs.


class InputForm(NamedTuple):
    """This is the layout in which a weight needs its input. Weights that agree share one packed copy."""

    tile_rows: int
    scale: float = 1.0
    rounding: Rounding | None = None


class Tiles(NamedTuple):
    """This locates packed rows in memory."""

    address: int
    step_bytes: int  # This is the distance from one tile to the next.


@cache
def _input_form(format_name: str) -> InputForm:
    layout = FORMATS[format_name]
    if layout.quantised:
        rounding = Rounding(
            code_offset=code_offset(layout),
            parts=layout.scales_per_group,
            has_part_sums=layout.has_minimum and layout.scales_per_group > 1,
            cancels_in_16_bits=cancels_in_16_bits(layout),
        )
        return InputForm(BYTE_ROWS, rounding=rounding)
    return InputForm(FLOAT_ROWS, scale=layout.input_scale)


def tile_rows_of(weight: Packed) -> int:
    return _input_form(weight.layout.format).tile_rows


class Products:
    """This object must live as long as its program, whose stages point into it."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._wanted_tasks = TASKS_PER_THREAD * program.threads
        self._ones = np.ones(max(map(pass_rows, FORMATS)), np.float32)
        self._keep_all = self._ones.ctypes.data
        self._tilings: dict[tuple[int, int, int], Tiling] = {}

    def project(self, x: Buffer, weights: Sequence[Packed], tilings: Sequence[Tiling] = ()) -> list[Buffer]:
        tilings = tilings or [self._in_order(x.rows, weight) for weight in weights]
        forms = [(_input_form(weight.layout.format), weight.layout.source.hadamard) for weight in weights]
        plain = Inputs(x, 0, function_of(IDENTITY), 1.0)
        rotations = dict.fromkeys(rotation for _, rotation in forms)
        inputs = {rotation: self._rotated(plain, rotation, independent=False) for rotation in rotations}
        packed: dict[tuple[InputForm, Hadamard | None], Tiles] = {}
        for weight, tiling, form in zip(weights, tilings, forms, strict=True):
            if form not in packed:
                own_inputs = inputs[weight.layout.source.hadamard]
                packed[form] = self._pack(own_inputs, weight, tiling, independent=bool(packed))
        outputs: list[Buffer] = []
        for weight, tiling, form in zip(weights, tilings, forms, strict=True):
            out = self._program.buffer(tiling.out_rows, weight.layout.outputs)
            # Only the first product waits: the others read the same tiles, and write elsewhere.
            self._multiply(packed[form], weight, tiling, out, add=False, independent=bool(outputs))
            outputs.append(out)
        return outputs

    def project_into(
        self,
        out: Buffer,
        x: Buffer,
        up: Buffer | None,
        weight: Packed,
        scale: float,
        add: bool,
        tiling: Tiling | None = None,
        independent: bool = False,
        activation: Activation = IDENTITY,
    ) -> None:
        """Stores weight(scale * activation(x) * up) in `out`, or adds it. `up` may be absent.

        If `independent` is set, the rows are packed in parallel with the previous stage.
        """
        tiling = tiling or self._in_order(x.rows, weight)
        rotation = weight.layout.source.hadamard
        inputs = Inputs(x, up.address if up else 0, function_of(activation), scale)
        inputs = self._rotated(inputs, rotation, independent)
        tiles = self._pack(inputs, weight, tiling, independent=independent and not rotation)
        self._multiply(tiles, weight, tiling, out, add, independent=False)

    def project_down(
        self,
        out: Buffer,
        hidden: Sequence[Buffer],
        mlp: Mlp,
        scale: float,
        add: bool,
        tiling: Tiling | None = None,
        independent: bool = False,
    ) -> None:
        """Adds the second half of an MLP. `hidden` holds the outputs of its input projections."""
        up = None if mlp.up is None else hidden[1]
        self.project_into(out, hidden[0], up, mlp.down, scale, add, tiling, independent, mlp.activation)

    def _in_order(self, rows: int, weight: Packed) -> Tiling:
        """Returns one row group, or several if the matrix is too narrow to keep every thread busy."""
        tile_rows = tile_rows_of(weight)
        tiles = -(-rows // tile_rows)
        wanted_groups = -(-self._wanted_tasks // weight.panels.blocks)
        group_rows = tile_rows * max(1, -(-tiles // wanted_groups))
        key = (rows, tile_rows, group_rows)
        if key not in self._tilings:
            firsts = range(0, rows, group_rows)
            groups = [RowGroup(0, row // tile_rows, row, min(group_rows, rows - row)) for row in firsts]
            self._tilings[key] = Tiling(tiles, self._program.constant_table(groups), len(groups), rows)
        return self._tilings[key]

    def _task_count(self, read_bytes: int) -> int:
        """Returns a count that gives every thread the same number of tasks, so that all end together."""
        share = read_bytes // self._program.threads
        each = max(1, min(TASKS_PER_THREAD, share // MIN_TASK_BYTES), share // MAX_TASK_BYTES)
        return each * self._program.threads

    def _rotated(self, inputs: Inputs, rotation: Hadamard | None, independent: bool) -> Inputs:
        if rotation is None:
            return inputs
        out = self._program.buffer(inputs.x.rows, inputs.x.width)
        args = RotateArgs(
            inputs, out, rotation.block, rotation.signs.ctypes.data, rotation.sources.ctypes.data
        )
        self._program.add(rotate, row_tasks(out.rows), args, independent=independent)
        return Inputs(out, 0, function_of(IDENTITY), 1.0)

    def _pack(self, inputs: Inputs, weight: Packed, tiling: Tiling, independent: bool) -> Tiles:
        x = inputs.x
        if x.rows == 1:  # One tile serves all experts.
            tiling = tiling._replace(tiles=1, out_rows=1, sources=0)
        form = _input_form(weight.layout.format)
        depth = weight.panels.depth
        row_bytes = depth // GROUP * ROUNDED_BYTES if form.rounding else 4 * depth
        tile_bytes = form.tile_rows * row_bytes
        tile_values = depth * tiling.out_rows // max(1, tiling.tiles)
        parts = max(1, min(tile_values // MIN_PACKED_VALUES, self._wanted_tasks // max(1, tiling.tiles)))
        args = PackArgs(
            inputs=inputs._replace(scale=inputs.scale * form.scale),
            sources=tiling.sources,
            depth=depth,
            parts=parts,
            out=self._program.reserve(tiling.tiles * tile_bytes),
        )
        tasks = tiling.tiles * parts
        if form.rounding:
            self._program.add(pack_bytes, tasks, PackBytesArgs(args, form.rounding), independent=independent)
        else:
            self._program.add(pack_floats, tasks, args, independent=independent)
        return Tiles(args.out, step_bytes=tile_bytes if x.rows > 1 else 0)

    def _multiply(
        self, tiles: Tiles, weight: Packed, tiling: Tiling, out: Buffer, add: bool, independent: bool
    ) -> None:
        panels = weight.panels
        unit_panels = INTERLEAVE if tiling.out_rows <= tile_rows_of(weight) else BLOCK_PANELS
        units = panels.blocks * BLOCK_PANELS // unit_panels
        wanted = self._task_count(tiling.tiles * panels.blocks * BLOCK_PANELS * panels.panel_bytes)
        group_tasks = min(units, -(-wanted // max(1, tiling.group_count)))
        tasks = tiling.group_count * group_tasks
        args = MatmulArgs(
            weights=panels,
            tiles=tiles.address,
            tile_bytes=tiles.step_bytes,
            out=out,
            keep=self._keep_all if add else 0,
            groups=tiling.groups,
            group_tasks=group_tasks,
            unit_panels=unit_panels,
        )
        self._program.add(matmul, tasks, args, variant=weight.layout.format, independent=independent)
