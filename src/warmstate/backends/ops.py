"""Defines what a model may ask of a backend.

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
from warmstate.cache.allocator import Units
from warmstate.cache.windows import Window

Tensor: TypeAlias = Any  # A tensor holds activations.
Weight: TypeAlias = Any  # A weight is a matrix, or a stack of them.
Vector: TypeAlias = Any  # A vector holds small float32 parameters.
Role = Literal["body", "head", "exact"]  # `--quantize` is gentler on the head, and skips "exact".
PositionFunction = Callable[[NDArray[np.int32]], Floats]
RELATIVE_PADDING = 64  # A block of keys may reach so far beyond either end of a profile.


@dataclass(frozen=True)
class DeltaRule:
    """A gated delta rule takes the queries, keys and values side by side as its input."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    tiled: bool  # Value head v reads key head v % key_heads, as in GGUF files, rather than v // group.
    conv: Vector  # The shape is [CONV_TAPS, channels], oldest tap first.
    decay: Vector  # Each value head has its -exp(A_log).
    dt_bias: Vector
    norm: Vector  # The length is value_dim.
    eps: float
    gate: Activation = SILU  # This is applied to z.


@dataclass(frozen=True)
class Mamba2:
    """A Mamba2 scan takes x, B and C side by side as its input."""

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
    """This causal convolution treats each channel by itself."""

    taps: Vector  # The shape is [count, channels], oldest first.
    count: int
    dilation: int
    activation: Activation
    own_taps_scale: float = 1.0  # This multiplies the taps that a token brings.


@dataclass(frozen=True)
class RelativeBias:
    """A query adds to each score a weighted sum of *profiles*, which are functions of the key's distance."""

    weights: Tensor  # The shape is [tokens, heads * profiles].
    profiles: Vector  # These are as `lay_out` returns them.

    @staticmethod
    def lay_out(profiles: Floats) -> Floats:
        """Puts [profiles, distance] in the order of the keys, between zeros for the keys with no bias."""
        return np.pad(profiles[:, ::-1], ((0, 0), (RELATIVE_PADDING, RELATIVE_PADDING)))


@dataclass(frozen=True)
class Mlp:
    """An MLP computes down(activation(gate(x)) * up(x)). Stacked weights make one for each expert."""

    gate: Weight
    up: Weight | None
    down: Weight
    activation: Activation = SILU

    @property
    def inputs(self) -> list[Weight]:
        return [self.gate] if self.up is None else [self.gate, self.up]


@dataclass(frozen=True)
class Experts:
    """Each row goes to the `top_k` that the router scores highest, weighted by their scores' softmax."""

    router: Weight
    routed: Mlp
    top_k: int
    normalise: bool  # The weights of the chosen experts add up to 1.
    shared: Mlp | None = None  # Every row goes to this expert.
    shared_gate: Weight | None = None  # The sigmoid of its one output weighs the shared expert.
    router_bias: Vector | None = None
    # This bias makes the weights sigmoids. It is added to them only for the choice.
    choice_bias: Vector | None = None
    sum_offset: float = 0.0  # This is added to the sum that normalises sigmoids.
    scales: Vector | None = None  # These multiply each expert's weight.
    biases: tuple[Vector, Vector, Vector] | None = None  # Gate, up and down have [experts, outputs].


@dataclass(frozen=True)
class StreamMix:
    """These weights say how a layer reads and writes the residual streams of hyper-connections."""

    streams: int
    down: Weight
    up: Weight
    inject: Vector | None  # The shape is [streams, streams * hidden].


@dataclass(frozen=True, eq=False)
class NgramTable:
    """This embedding is too large to load or to check, so only the rows in use are read."""

    source: Matrix
    # This maps [tokens, ids], newest first and -1 before the sequence, to [tokens, heads] of row numbers.
    rows: Callable[[NDArray[np.int32]], Rows]
    heads: int

    def read(self, ids: NDArray[np.int32]) -> Floats:
        wanted, places = np.unique(self.rows(ids), return_inverse=True)
        return self.source.floats(wanted)[places].reshape(len(ids), -1)


@dataclass(frozen=True)
class Origin:
    """An origin names the files that a model's matrices are read from."""

    name: str
    paths: Sequence[str]
    stamp: str  # This is taken before the first read, and differs whenever the content may.
    check_unchanged: Callable[[], None]  # This raises if the files have changed since then.


class Ops(Protocol):
    def matrix(self, source: Matrix, role: Role = "body", experts: int = 1) -> Weight:
        """Loads a matrix, or `experts` matrices that lie one below the other in the source."""

    def table(self, source: Matrix) -> Weight:
        """Loads an embedding table."""

    def vector(self, values: Floats) -> Vector:
        """Loads small parameters."""

    def scope(self) -> AbstractContextManager[None]:
        """Lets the backend reuse the memory of the tensors made inside, once it ends."""

    def embed(self, table: Weight, scale: float) -> Tensor:
        """Embeds the tokens, outside any scope. Images replace rows of a step's first embedding."""

    def embed_ngrams(self, table: NgramTable) -> Tensor:
        """Returns each token's rows of the table, side by side. Call it outside any scope."""

    def embed_positions(self, function: PositionFunction) -> Tensor:
        """Returns one column with a function of each token's position. Call it before any scope."""

    def zeros(self, like: Tensor) -> Tensor: ...

    def repeat(self, x: Tensor, times: int) -> Tensor:
        """Returns copies of x, side by side."""

    def concatenate(self, left: Tensor, right: Tensor) -> Tensor: ...

    def add(self, total: Tensor, x: Tensor, scale: float = 1.0) -> None:
        """Computes total = (total + x) * scale."""

    def soft_cap(self, x: Tensor, cap: float) -> None:
        """Computes x = cap * tanh(x / cap)."""

    def inputs(self, width: int) -> Tensor:
        """Returns the activations that the batch carries in place of tokens."""

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor: ...

    def output_rows(self, x: Tensor) -> Tensor:
        """Returns the rows that need logits."""

    def rms_norm(self, x: Tensor, weight: Vector, eps: float, group: int = 0) -> Tensor:
        """Normalises each `group` columns, or all of them. A weight as long as one group is repeated."""

    def clip_norm(self, x: Tensor, weight: Vector, limit: float, group: int) -> Tensor:
        """Multiplies x by the weight, and shortens each `group` columns to an L2 norm of at most `limit`."""

    def add_bias(self, x: Tensor, bias: Vector) -> None:
        """Adds the bias to each row, in place."""

    def project(self, x: Tensor, *weights: Weight) -> Sequence[Tensor]: ...

    def add_projection(self, total: Tensor, x: Tensor, weight: Weight, scale: float = 1.0) -> None:
        """Computes total += scale * weight(x)."""

    def add_mlp(self, total: Tensor, x: Tensor, mlp: Mlp, scale: float = 1.0) -> None:
        """Computes total += scale * mlp(x)."""

    def add_experts(
        self, total: Tensor, x: Tensor, experts: Experts, scale: float = 1.0, routed_by: Tensor | None = None
    ) -> None:
        """Adds scale * experts(x). The router and a shared expert may read `routed_by` in place of x."""

    def gate(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        """Returns x * activation(gate). A narrower gate has one column for each head of x, or one for all."""

    def mix_streams(self, normed: Tensor, mix: StreamMix) -> tuple[Tensor, Tensor]:
        """Returns a layer's input, and the share of its output for each stream, as [tokens, streams]."""

    def inject(self, total: Tensor, x: Tensor, shares: Tensor) -> None:
        """Adds its share of x to each stream."""

    def gate_streams(self, value: Tensor, keys: Tensor, queries: Tensor) -> Tensor:
        """Gives each stream value * sigmoid(the signed root of key . query / sqrt(width))."""

    def attend_over_depth(self, sources: Sequence[Tensor], queries: Vector) -> list[Tensor]:
        """Returns, for each row of `queries`, each token's attention over its own normalised sources."""

    def gate_message(self, x: Tensor, message: Tensor, forget: Tensor, gain: Tensor) -> Tensor:
        """Returns (1 - tanh(forget)) * x + tanh(gain) * message."""

    def attention(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: str,
        sinks: Vector | None = None,
        picks: Tensor | None = None,
    ) -> Tensor:
        """Rotates q and k, stores k and v, and attends causally, within the layer's window if it has one.

        A call without k and v reads what the layer has stored. If a layer declares SHARED_KV, q may then have
        only the output rows. A sink is a head's score for a value of zero.
        """

    def relative_attention(
        self, q: Tensor, k: Tensor, v: Tensor, layer: str, sinks: Tensor, bias: RelativeBias
    ) -> Tensor:
        """Does what `attention` does, with a bias on the scores, and with sinks for each token."""

    def pick_keys(self, q: Tensor, k: Tensor, norm: Vector, eps: float, layer: str) -> Tensor:
        """Runs the indexer, and returns `picks` for `attention`. Of two equal scores the earlier wins.

        A group's key is the mean of its k, normalised, and rotated as its first token. Its last token stores
        that. The others store their own k, so an unfinished group needs no memory of its own.
        """

    def convolve(
        self, x: Tensor, convolution: ShortConvolution, layer: str, own_taps: Tensor | None = None
    ) -> Tensor:
        """Convolves each channel. Each `BatchSpan` starts from its source slot's history.

        A token may bring taps of its own, as [heads * count] with the newest first, which are added to those
        of each channel in their head.
        """

    def store_kv(self, k: Tensor, v: Tensor, layer: str) -> None:
        """Rotates k and stores it with v, for tokens that attend to nothing."""

    def delta_rule(
        self, qkv: Tensor, z: Tensor, beta: Tensor, dt: Tensor, rule: DeltaRule, layer: str
    ) -> Tensor:
        """Runs the convolution, the recurrence and the norm gated by z, from each span's source slot."""

    def mamba2(self, xbc: Tensor, dt: Tensor, scan: Mamba2, layer: str) -> Tensor:
        """Runs the convolution and the recurrence, from each span's source slot."""


class Backend(Ops, Protocol):
    """A backend has the ops, and what the executor needs around them."""

    def finish_loading(self, origin: Origin, numerics: int | None = None) -> str:
        """Makes the weights ready, and returns a text that differs wherever the results could.

        Before `allocate`, this may be called again with another numerics version. None means the newest.
        """

    def older_numerics(self) -> Sequence[int]:
        """Returns the earlier versions that give other bits for the model just loaded, newest first."""

    def free_device_bytes(self) -> int | None:
        """Returns None if the pools live in main memory."""

    def slot_bytes(self, memory: MemoryShape) -> int:
        """Returns what one state costs here, padding included."""

    def allocate(
        self,
        memory: MemoryShape,
        page_size: int,
        extent_tokens: int,
        extents: int,
        slots: int,
        blocks: int = 0,
    ) -> None:
        """Reserves the KV pool, the state slots and the blocks of sliding windows."""

    def run(self, forward: Callable[[], Tensor], batch: Batch) -> Floats:
        """Runs `forward` on the batch. The result lasts until the next `run`, `multiply` or `replay`."""

    def multiply(self, x: Floats, weight: Weight, outputs: int, cap: float = 0.0) -> Floats:
        """Returns the first `outputs` columns of weight(x), soft-capped, with the same bits as in a step."""

    def replay(self, batch: Batch, journal_rows: Sequence[int]) -> None:
        """Runs only the recurrences, on the inputs that the last `run` kept of its draft tokens.

        Each sequence's rows are consecutive there, and `journal_rows` has the first of each.
        """

    def progress(self) -> int:
        """Returns a number that keeps changing while a step advances. Any thread may call this."""

    def release(self, units: Units) -> None: ...

    def make_resident(self, slots: Sequence[int]) -> None: ...

    def read_kv(self, indices: NDArray[np.int64]) -> NDArray[np.uint8]:
        """Returns [len(indices), kv_bytes_per_token]. This and the next five may overlap with `run`."""

    def write_kv(self, indices: NDArray[np.int64], data: NDArray[np.uint8]) -> None: ...

    def read_state(self, slot: int) -> NDArray[np.uint8]: ...

    def write_state(self, slot: int, data: NDArray[np.uint8]) -> None: ...

    def read_windows(self, window: Window, stop: int) -> NDArray[np.uint8]:
        """Returns each layer's window at `stop` as a ring buffer, with the token p at p % its length."""

    def write_windows(self, window: Window, stop: int, data: NDArray[np.uint8]) -> None:
        """Reverses `read_windows`, for the tokens that this page table covers."""

    def close(self) -> None:
        """Frees the pools, the activations and the weights at once. No other call may be in progress."""
