"""Keeps what each layer with a state was given for drafts, so that the accepted ones can be replayed."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.cpu.ops.rowwise import GatherArgs, gather, row_tasks
from warmstate.backends.cpu.recurrences import Recurrences
from warmstate.backends.cpu.runtime.program import Buffer, Program, padded_stride
from warmstate.backends.cpu.runtime.region import Region
from warmstate.core.plan import MAX_STEP_DRAFTS


class _Entry(NamedTuple):
    add_stages: Callable[..., None]  # a method of Recurrences
    parameters: object
    inputs: list[Buffer]
    memory: list[Region]


class Journal:
    def __init__(self) -> None:
        self._layers: dict[str, _Entry] = {}

    def record(
        self,
        program: Program,
        rows: NDArray[np.int64],
        add_stages: Callable[..., None],
        parameters: object,
        layer: str,
        inputs: Sequence[Buffer],
    ) -> None:
        """Call it right after the layer's own stages, beside which the copies then run."""
        if not len(rows):
            return
        if layer not in self._layers:
            entry = self._layers[layer] = _Entry(add_stages, parameters, [], [])
            for x in inputs:
                stride = padded_stride(x.width)
                entry.memory.append(Region(MAX_STEP_DRAFTS, 4 * stride, huge_pages=False))
                entry.inputs.append(Buffer(entry.memory[-1].address, MAX_STEP_DRAFTS, x.width, stride))
        for x, kept in zip(inputs, self._layers[layer].inputs, strict=True):
            args = GatherArgs(x=x, out=kept._replace(rows=len(rows)), sources=rows.ctypes.data)
            program.add(gather, row_tasks(len(rows)), args, independent=True)

    def add_replay(self, recurrences: Recurrences) -> None:
        for layer, entry in self._layers.items():
            with recurrences.program.scope():
                entry.add_stages(recurrences, entry.parameters, layer, *entry.inputs)

    def close(self) -> None:
        self._layers.clear()
