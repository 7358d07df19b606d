"""Inkling 2's backbone has attention residuals, and may run some of its layers in several passes.

The layers form *blocks*, and each block adds its layers' outputs up apart from the others. A layer's input is
an attention over those sums and the embedding, with a learned query. Each pass over the looped layers starts
from the same sums, and has KV and convolution states of its own. From the second pass on, each input of a
layer is mixed with a *message*, which is an attention over the sums of the pass before.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.matrix import Floats
from warmstate.backends.memory import StateShape, convolution_history
from warmstate.backends.ops import Tensor, Vector
from warmstate.models.layers.layer import Declaration, Layer, Loader
from warmstate.models.layers.relative_attention import (
    LoadedRelativeAttention,
    RelativeAttention,
    load_residual_convolution,
)

GATES = tuple(f"{part}_message_gate" for part in ("q", "k", "v", "mlp"))
OUTPUT_CONVOLUTIONS = ("post_attention_convolution", "post_mlp_convolution")


class Loop(NamedTuple):
    layers: range
    passes: int
    gate_rank: int


@dataclass(frozen=True)
class History:
    """This declares the last inputs of a convolution."""

    keeps: StateShape
    ops = frozenset({"convolve"})


@dataclass(frozen=True)
class InklingPlan:
    hidden: int
    attentions: Sequence[RelativeAttention]
    block_layers: int
    log_scaling_floor: int
    log_scaling_alpha: float
    loop: Loop

    def visits(self) -> Iterator[tuple[int, int, str]]:
        """Yields each layer that a token goes through, with its pass and the name of its memory."""
        looped = self.loop.layers
        runs = [(range(looped.start), 0), *((looped, number) for number in range(self.loop.passes))]
        for layers, number in (*runs, (range(looped.stop, len(self.attentions)), 0)):
            yield from ((layer, number, f"layers.{layer}.pass.{number}") for layer in layers)

    def declarations(self) -> dict[str, Declaration]:
        declared: dict[str, Declaration] = {}
        for layer, _, name in self.visits():
            declared[name] = attention = self.attentions[layer]
            widths = dict.fromkeys("kv", attention.kv_width) | dict.fromkeys(OUTPUT_CONVOLUTIONS, self.hidden)
            for part, width in widths.items():
                declared[f"{name}.{part}"] = History(convolution_history(attention.taps - 1, width))
        return declared

    def log_scales(self, positions: NDArray[np.int32]) -> Floats:
        """Returns the factors by which the full layers sharpen their scores in a long context."""
        growth = np.log(np.maximum((positions + 1.0) / self.log_scaling_floor, 1.0))
        return np.asarray(1 + self.log_scaling_alpha * growth, np.float32)


class MessageGate:
    def __init__(self, loader: Loader, name: str, rank: int) -> None:
        self._loader = loader
        self._ones = loader.ops.vector(np.ones(loader.hidden, np.float32))
        self._down = loader.linear(f"{name}.down_proj", rank, 2 * loader.hidden, "exact")
        self._gates = [
            loader.linear(f"{name}.{part}_gate_proj", loader.hidden, rank, "exact")
            for part in ("forget", "message")
        ]

    def __call__(self, x: Tensor, message: Tensor) -> Tensor:
        loader, ops = self._loader, self._loader.ops
        both = ops.rms_norm(ops.concatenate(x, message), self._ones, loader.eps, loader.hidden)
        return ops.gate_message(x, message, *ops.project(ops.project(both, self._down)[0], *self._gates))


class InklingLayer:
    def __init__(self, loader: Loader, plan: InklingPlan, number: int, mixture: Layer) -> None:
        self._loader, self._ops = loader, loader.ops
        name, attention, hidden = f"layers.{number}", plan.attentions[number], loader.hidden
        self._starts_block = number % plan.block_layers == 0
        # A full layer has a query and a norm for each of its three inputs. A sliding one shares them.
        prefixes = [""] if attention.keeps.window else ["q_", "k_", "v_"]
        self._norms = [loader.norm(f"{name}.{prefix}input_layernorm", hidden) for prefix in prefixes]
        self._queries = _queries(loader, f"{name}.attention_input.query", len(prefixes)) if number else None
        self._attention = LoadedRelativeAttention(attention, loader, f"{name}.self_attn")
        self._mlp_query = _queries(loader, f"{name}.mlp_input.query", 1)
        self._mlp_norm = loader.norm(f"{name}.post_attention_layernorm", hidden)
        self._experts = mixture.load(loader, name)
        self._convolutions = {
            part: load_residual_convolution(loader, f"{name}.{part}", hidden, attention.taps)
            for part in OUTPUT_CONVOLUTIONS
        }
        if number in plan.loop.layers:
            self._message_queries = _message_queries(loader, plan.loop.layers, number)
            self._gates = [MessageGate(loader, f"{name}.{gate}", plan.loop.gate_rank) for gate in GATES]

    def __call__(
        self, sums: list[Tensor], earlier_pass: Sequence[Tensor], log_scales: Tensor, name: str
    ) -> None:
        """Adds the layer's output to the last of `sums`, which is a new one if the layer starts a block."""
        ops, eps, before = self._ops, self._loader.eps, list(sums)
        if self._starts_block:
            sums.append(ops.zeros(sums[-1]))
        with ops.scope():
            messages = ops.attend_over_depth(earlier_pass, self._message_queries) if earlier_pass else []
            with ops.scope():
                attended = self._attention(self._attention_inputs(before, messages), log_scales, name)
                self._add_convolved(sums[-1], attended, name, OUTPUT_CONVOLUTIONS[0])
            (x,) = ops.attend_over_depth(sums, self._mlp_query)
            if messages:
                x = self._gates[-1](x, messages[-1])
            out = ops.zeros(x)
            self._experts(out, ops.rms_norm(x, self._mlp_norm, eps))
            self._add_convolved(sums[-1], out, name, OUTPUT_CONVOLUTIONS[1])

    def _attention_inputs(self, sums: Sequence[Tensor], messages: Sequence[Tensor]) -> list[Tensor]:
        """Returns the inputs of the queries, keys and values. They are one tensor wherever they can be."""
        inputs = list(sums) if self._queries is None else self._ops.attend_over_depth(sums, self._queries)
        if messages:
            inputs = [self._gates[n](inputs[n % len(inputs)], messages[n]) for n in range(3)]
        normed = [
            self._ops.rms_norm(inputs[n % len(inputs)], self._norms[n % len(self._norms)], self._loader.eps)
            for n in range(max(len(inputs), len(self._norms)))
        ]
        return normed * (3 // len(normed))

    def _add_convolved(self, total: Tensor, x: Tensor, name: str, part: str) -> None:
        self._ops.add(total, self._ops.convolve(x, self._convolutions[part], f"{name}.{part}"))


def _queries(loader: Loader, name: str, count: int) -> Vector:
    return loader.ops.vector(loader.tensors.matrix(name, count, loader.hidden).floats())


def _message_queries(loader: Loader, looped: range, layer: int) -> Vector:
    """Returns a layer's query for each of GATES, from GGUF's, transformers' or the published tensors."""
    if loader.from_gguf:
        return _queries(loader, f"layers.{layer}.message_input.query", len(GATES))

    def own_rows(name: str, count: int) -> Floats:
        whole = loader.tensors.matrix(f"message_input.{name}", count * len(looped), loader.hidden)
        return whole.floats(count * looped.index(layer) + np.arange(count))

    if "message_input.query" in loader.tensors:
        return loader.ops.vector(own_rows("query", len(GATES)))
    (q, mlp), (k, v) = own_rows("queries", 2), own_rows("kv_queries", 2)
    return loader.ops.vector(np.stack([q, k, v, mlp]))


class InklingBackbone:
    def __init__(self, loader: Loader, plan: InklingPlan, mixture: Layer) -> None:
        self._loader, self._plan = loader, plan
        self._embedding_norm = loader.norm("embed_tokens.embed_norm", loader.hidden)
        self._layers = [InklingLayer(loader, plan, number, mixture) for number in range(len(plan.attentions))]
        self._query = _queries(loader, "final_input.query", 1)
        self._norm = loader.norm("norm", loader.hidden)

    def __call__(self, embedded: Tensor, all_rows: bool) -> Tensor:
        ops, eps, plan = self._loader.ops, self._loader.eps, self._plan
        log_scales = ops.embed_positions(plan.log_scales)
        sums = [ops.rms_norm(embedded, self._embedding_norm, eps)]
        sums_before_loop = 1 + plan.loop.layers.start // plan.block_layers
        earlier_pass: list[Tensor] = []
        for layer, pass_number, name in plan.visits():
            if pass_number and layer == plan.loop.layers.start:
                sums, earlier_pass = sums[:sums_before_loop], sums[sums_before_loop:]
            self._layers[layer](sums, earlier_pass if pass_number else [], log_scales, name)
        (final,) = ops.attend_over_depth(sums if all_rows else list(map(ops.output_rows, sums)), self._query)
        return ops.rms_norm(final, self._norm, eps)
