"""What a model may ask of a backend.

Activations are [tokens, width] in float32, over all the tokens of a step. A backend alone knows which
sequence, position, pages and slot each token has.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.activation import SILU, Activation
from warmstate.backends.batch import Batch
from warmstate.backends.matrix import Floats, Matrix, Rows
from warmstate.backends.memory import MemoryShape

Tensor: TypeAlias = Any  # activations
Weight: TypeAlias = Any  # a matrix, or a stack of them
Vector: TypeAlias = Any  # small float32 parameters
Role = Literal["body", "head", "exact"]  # `--quantize` is gentler on the head, and leaves "exact" alone


@dataclass(frozen=True)
class DeltaRule:
    """A gated delta rule's parameters. Its input is the queries, keys and values side by side."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    tiled: bool  # value head v reads key head v % key_heads, as in GGUF files, rather than v // group
    conv: Vector  # [CONV_TAPS, channels], oldest tap first
    decay: Vector  # -exp(A_log), [value_heads]
    dt_bias: Vector
    norm: Vector  # [value_dim]
    eps: float
    gate: Activation = SILU  # of z


@dataclass(frozen=True)
class Mamba2:
    """A Mamba2 scan's parameters. Its input is x, B and C side by side."""

    heads: int
    head_dim: int
    groups: int
    state_dim: int
    conv: Vector
    conv_bias: Vector
    decay: Vector
    dt_bias: Vector
    skip: Vector
    dt_limits: tuple[float, float]


@dataclass(frozen=True)
class ShortConvolution:
    """A causal convolution of each channel by itself."""

    taps: Vector  # [count, channels], oldest first
    count: int
    dilation: int
    activation: Activation


@dataclass(frozen=True)
class Mlp:
    """down(activation(gate(x)) * up(x)). With stacked weights, one for each expert."""

    gate: Weight
    up: Weight | None
    down: Weight
    activation: Activation = SILU

    @property
    def inputs(self) -> list[Weight]:
        return [self.gate] if self.up is None else [self.gate, self.up]


@dataclass(frozen=True)
class Experts:
    """Each row meets the `top_k` that the router scores highest, weighted by the softmax of their scores."""

    router: Weight
    routed: Mlp
    top_k: int
    normalise: bool  # the weights of the chosen experts add up to 1
    shared: Mlp | None = None  # an expert that every row meets
    shared_gate: Weight | None = None  # one output, whose sigmoid weighs that expert
    router_bias: Vector | None = None
    # With it, weights are sigmoids. It is added to them for the choice alone.
    choice_bias: Vector | None = None
    sum_offset: float = 0.0  # is added to the sum that normalises sigmoids
    scales: Vector | None = None  # of each expert's weight
    biases: tuple[Vector, Vector, Vector] | None = None  # [experts, outputs], of gate, up and down


@dataclass(frozen=True)
class StreamMix:
    """How a block reads the residual streams of a model with hyper-connections, and writes to them."""

    streams: int
    down: Weight
    up: Weight
    inject: Vector | None  # [streams, streams * hidden]


@dataclass(frozen=True, eq=False)
class NgramTable:
    """An embedding that is too large to load or to check: only the rows in use are read."""

    source: Matrix
    # From [tokens, ids], newest first and -1 before the sequence, to [tokens, heads] of row numbers.
    rows: Callable[[NDArray[np.int32]], Rows]
    heads: int

    def read(self, ids: NDArray[np.int32]) -> Floats:
        wanted, places = np.unique(self.rows(ids), return_inverse=True)
        return self.source.floats(wanted)[places].reshape(len(ids), -1)


@dataclass(frozen=True)
class Origin:
    """The files that a model's matrices are read from."""

    name: str
    paths: Sequence[str]
    stamp: str  # from before the first read; it differs if the content may
    check_unchanged: Callable[[], None]  # since then


class Ops(Protocol):
    def matrix(self, source: Matrix, role: Role = "body", experts: int = 1) -> Weight:
        """At load. With `experts`, the source is that many matrices, one below the other."""

    def table(self, source: Matrix) -> Weight:
        """At load: an embedding."""

    def vector(self, values: Floats) -> Vector:
        """At load."""

    def scope(self) -> AbstractContextManager[None]:
        """Tensors made inside are not used after it."""

    def embed(self, table: Weight, scale: float) -> Tensor:
        """Images stand in for rows of a step's first embedding. This and the next come before any scope."""

    def embed_ngrams(self, table: NgramTable) -> Tensor:
        """Each token's rows, side by side."""

    def zeros(self, like: Tensor) -> Tensor: ...

    def repeat(self, x: Tensor, times: int) -> Tensor:
        """Copies of x, side by side."""

    def add(self, total: Tensor, x: Tensor, scale: float = 1.0) -> None:
        """total = (total + x) * scale"""

    def soft_cap(self, x: Tensor, cap: float) -> None:
        """x = cap * tanh(x / cap)"""

    def inputs(self, width: int) -> Tensor:
        """The batch's own."""

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor: ...

    def output_rows(self, x: Tensor) -> Tensor:
        """The rows that need logits."""

    def rms_norm(self, x: Tensor, weight: Vector, eps: float, group: int = 0) -> Tensor:
        """Over each `group` columns, or all of them. A weight as long as one group is repeated."""

    def add_bias(self, x: Tensor, bias: Vector) -> None:
        """To each row, in place."""

    def project(self, x: Tensor, *weights: Weight) -> Sequence[Tensor]: ...

    def add_projection(self, total: Tensor, x: Tensor, weight: Weight, scale: float = 1.0) -> None:
        """total += scale * weight(x)"""

    def add_mlp(self, total: Tensor, x: Tensor, mlp: Mlp, scale: float = 1.0) -> None:
        """total += scale * mlp(x)"""

    def add_experts(
        self, total: Tensor, x: Tensor, experts: Experts, scale: float = 1.0, routed_by: Tensor | None = None
    ) -> None:
        """total += scale * experts(x). The router and a shared expert may read `routed_by` in place of x."""

    def gate(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        """x * activation(gate)"""

    def mix_streams(self, normed: Tensor, mix: StreamMix) -> tuple[Tensor, Tensor]:
        """A block's input, and [tokens, streams]: how much of its output each stream is to get."""

    def inject(self, total: Tensor, x: Tensor, shares: Tensor) -> None:
        """Adds its share of x to each stream."""

    def gate_streams(self, value: Tensor, keys: Tensor, queries: Tensor) -> Tensor:
        """For each stream, value * sigmoid(the signed root of key . query / sqrt(width))."""

    def attention(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: str,
        sinks: Vector | None = None,
        picks: Tensor | None = None,
    ) -> Tensor:
        """Rotates q and k, stores k and v, and attends causally.

        Without k and v, it reads what the layer has stored. If the model `shares_keys`, q may then have
        only the output rows, as it may in `window_attention`. A sink is a head's score for a value of zero.
        """

    def pick_keys(self, q: Tensor, k: Tensor, norm: Vector, eps: float, layer: str) -> Tensor:
        """Runs the indexer, and returns `picks` for `attention`. Of two equal scores the earlier wins.

        A group's key is the mean of its k, normalised, and rotated as its first token. Its last token stores
        that. The others store their own k, so an unfinished group needs no memory of its own.
        """

    def window_keys(self, k: Tensor, v: Tensor, layer: str) -> Tensor:
        """Rotated and rounded as they will be stored, for the next two."""

    def window_attention(self, q: Tensor, keys: Tensor, layer: str, sinks: Vector | None = None) -> Tensor:
        """Rotates q, and attends to the layer's ring and to the step's own keys."""

    def slide_window(self, keys: Tensor, layer: str) -> None:
        """Moves the step's keys into each span's ring. Nothing may attend to the layer after it."""

    def convolve(self, x: Tensor, convolution: ShortConvolution, layer: str) -> Tensor:
        """Each `BatchSpan` starts from its source."""

    def store_kv(self, k: Tensor, v: Tensor, layer: str) -> None:
        """Only rotates and stores, for tokens that attend to nothing."""

    def delta_rule(
        self, qkv: Tensor, z: Tensor, beta: Tensor, dt: Tensor, rule: DeltaRule, layer: str
    ) -> Tensor:
        """Convolution, recurrence and the norm gated by z. Each `BatchSpan` starts from its source."""

    def mamba2(self, xbc: Tensor, dt: Tensor, scan: Mamba2, layer: str) -> Tensor:
        """Convolution and recurrence. Each `BatchSpan` starts from its source."""


class Backend(Ops, Protocol):
    """Ops, and what the worker needs around them."""

    def finish_loading(self, origin: Origin, numerics: int | None = None) -> str:
        """Make the weights ready. Returns a text that differs wherever the results could.

        Before `allocate`, it may be called again for another version of the arithmetic. None is the newest.
        """

    def older_numerics(self) -> Sequence[int]:
        """The earlier versions that give other bits for the model just loaded, newest first."""

    def free_device_bytes(self) -> int | None:
        """None if the pools live in main memory."""

    def slot_bytes(self, memory: MemoryShape) -> int:
        """What one state costs here, padding included."""

    def allocate(
        self, memory: MemoryShape, page_size: int, extent_tokens: int, extents: int, slots: int
    ) -> None:
        """Reserve the KV pool and the state slots."""

    def run(self, forward: Callable[[], Tensor], batch: Batch) -> Floats:
        """What `forward` returns for this batch. It is valid until the next call of this or the next two."""

    def multiply(self, x: Floats, weight: Weight, outputs: int, cap: float = 0.0) -> Floats:
        """The first `outputs` columns of weight(x), to the same bits as in a step. `cap` is `soft_cap`'s."""

    def replay(self, batch: Batch, journal_rows: Sequence[int]) -> None:
        """Runs only the recurrences, on the inputs that the last `run` kept of its drafts.

        Each sequence's rows are consecutive there, and `journal_rows` has the first of each.
        """

    def progress(self) -> int:
        """A number that keeps changing while a step gets on, in Python or in kernels. For any thread."""

    def release(self, extents: Sequence[int], slots: Sequence[int]) -> None: ...

    def make_resident(self, slots: Sequence[int]) -> None: ...

    def read_kv(self, indices: NDArray[np.int64]) -> NDArray[np.uint8]:
        """[len(indices), kv_bytes_per_token]. This and the next three may be called beside `run`."""

    def write_kv(self, indices: NDArray[np.int64], data: NDArray[np.uint8]) -> None: ...

    def read_state(self, slot: int) -> NDArray[np.uint8]: ...

    def write_state(self, slot: int, data: NDArray[np.uint8]) -> None: ...

    def close(self) -> None:
        """Frees the pools, the activations and the weights at once. No other call may be in progress."""
