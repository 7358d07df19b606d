"""Adds the stages that change states, and journals draft tokens so that accepted ones can be replayed."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.batch import BatchSpan
from warmstate.backends.cpu.ops.convolution import (
    TASK_CHANNELS,
    Convolution,
    ConvolveArgs,
    ShortConvolutionArgs,
    convolve,
    short_convolution,
)
from warmstate.backends.cpu.ops.recurrence import DeltaRuleArgs, Mamba2Args, delta_rule, mamba2
from warmstate.backends.cpu.ops.rowwise import GatherArgs, RmsNormArgs, gather, rms_norm, row_tasks
from warmstate.backends.cpu.ops.scan import LayerStates
from warmstate.backends.cpu.runtime.activations import function_of
from warmstate.backends.cpu.runtime.pools import Pools
from warmstate.backends.cpu.runtime.program import NO_BUFFER, Buffer, Program, padded_stride
from warmstate.backends.cpu.runtime.structs import new_table
from warmstate.backends.ops import DeltaRule, Mamba2, ShortConvolution
from warmstate.core.plan import MAX_STEP_DRAFTS
from warmstate.system.region import Region

BUSY_ENOUGH = 0.85


class Recurrences:
    """This object must live as long as its program, whose stages point into it."""

    def __init__(self, program: Program, pools: Pools, sequences: int, spans: int) -> None:
        self.program = program
        self._pools = pools
        self._sequences = sequences
        self._spans = new_table(BatchSpan, spans)
        self._first_spans = np.zeros(sequences + 1, np.int64)

    def fill(self, spans_by_sequence: Sequence[Sequence[BatchSpan]]) -> None:
        self._spans[:] = [span for spans in spans_by_sequence for span in spans]
        self._first_spans[1:] = np.cumsum([len(spans) for spans in spans_by_sequence])

    def add_delta_rule(
        self,
        rule: DeltaRule,
        layer: str,
        qkv: Buffer,
        beta: Buffer,
        dt: Buffer,
        z: Buffer = NO_BUFFER,
        out: Buffer = NO_BUFFER,
    ) -> None:
        states = self._layer_states(layer)
        conv = Convolution(x=qkv, taps=rule.conv.ctypes.data, bias=0)
        heads = self._sequences * rule.value_heads
        gate = function_of(rule.gate)
        args = DeltaRuleArgs(
            states=states,
            qkv=self._convolve(states, conv, rule.key_dim, rule.key_heads),
            beta=beta,
            dt=dt,
            out=out,
            key_heads=rule.key_heads,
            value_heads=rule.value_heads,
            key_dim=rule.key_dim,
            value_dim=rule.value_dim,
            strips=self._strips(heads, rule.value_dim),
            decay=rule.decay.ctypes.data,
            dt_bias=rule.dt_bias.ctypes.data,
            tiled=rule.tiled,
            norm=RmsNormArgs(
                out, out, z, rule.value_dim, rule.norm.ctypes.data, len(rule.norm), rule.eps, gate
            ),
        )
        self.program.add(delta_rule, heads * args.strips, args)
        if args.strips > 1:
            self.program.add(rms_norm, row_tasks(out.rows), args.norm)

    def add_mamba2(self, scan: Mamba2, layer: str, xbc: Buffer, dt: Buffer, out: Buffer = NO_BUFFER) -> None:
        states = self._layer_states(layer)
        conv = Convolution(x=xbc, taps=scan.conv.ctypes.data, bias=scan.conv_bias.ctypes.data)
        args = Mamba2Args(
            states=states,
            xbc=self._convolve(states, conv, TASK_CHANNELS),
            dt=dt,
            out=out,
            heads=scan.heads,
            head_dim=scan.head_dim,
            groups=scan.groups,
            state_dim=scan.state_dim,
            decay=scan.decay.ctypes.data,
            dt_bias=scan.dt_bias.ctypes.data,
            skip=scan.skip.ctypes.data,
            dt_min=scan.dt_limits[0],
            dt_max=scan.dt_limits[1],
        )
        self.program.add(mamba2, self._sequences * scan.heads, args)

    def add_convolution(
        self,
        conv: ShortConvolution,
        layer: str,
        x: Buffer,
        out: Buffer = NO_BUFFER,
        own_taps: Buffer = NO_BUFFER,
    ) -> None:
        states = self._layer_states(layer)
        taps, function = conv.taps.ctypes.data, function_of(conv.activation)
        args = ShortConvolutionArgs(
            states, x, out, taps, conv.count, conv.dilation, function, own_taps, conv.own_taps_scale
        )
        self.program.add(short_convolution, self._sequences * -(-x.width // TASK_CHANNELS), args)

    def _convolve(
        self, states: LayerStates, conv: Convolution, task_channels: int, key_heads: int = 0
    ) -> Buffer:
        out = self.program.buffer(conv.x.rows, conv.x.width)
        args = ConvolveArgs(states, conv, out, task_channels, key_heads)
        self.program.add(convolve, self._sequences * -(-conv.x.width // task_channels), args)
        return out

    def _strips(self, heads: int, value_dim: int) -> int:
        """Returns the fewest strips that keep the threads busy, since narrow strips are slower."""

        def busy_share(strips: int) -> float:
            rounds = heads * strips / self.program.threads
            return rounds / math.ceil(rounds)

        possible = [strips for strips in (1, 2, 4, 8) if value_dim % (16 * strips) == 0]
        return max(possible, key=lambda strips: min(busy_share(strips), BUSY_ENOUGH))

    def _layer_states(self, layer: str) -> LayerStates:
        return LayerStates(
            address=self._pools.state_address(layer),
            slot_bytes=self._pools.states.unit_bytes,
            spans=self._spans.ctypes.data,
            first_spans=self._first_spans.ctypes.data,
        )


class _Entry(NamedTuple):
    add_stages: Callable[..., None]  # This is a method of Recurrences.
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
        """Copies the draft rows. Call this right after the layer's own stages, so that both run together."""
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
