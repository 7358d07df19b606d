"""A model's memory is what its layers keep between steps: KV for each token, windows, and state.

Each layer declares the shape of what it keeps, and layers with equal shapes form a group. All sizes and
offsets follow from the groups. Cache folders store these bytes, so the order of the groups must not change.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple, Self

from warmstate.backends.batch import RECENT_TOKEN_BYTES
from warmstate.backends.int8_kv import int8_row_bytes
from warmstate.backends.rotation import NO_ROTATION, Rotation
from warmstate.cache import CacheSpec
from warmstate.errors import ModelError

CONV_TAPS = 4


class MemoryKind(IntEnum):
    """The kinds that are state lie in a slot in this order. In a cache file, the windows follow them."""

    PAGED_KV = 0
    SHARED_KV = 1
    RECURRENT_STATE = 2
    CONVOLUTION_HISTORY = 3
    RECENT_TOKENS = 4
    SLIDING_WINDOW = 5


def float_bytes(kv_dtype: str) -> int:
    """Returns the size of a stored float. With int8 KV, windows and an indexer's keys stay in bfloat16."""
    return 4 if kv_dtype == "float32" else 2


@dataclass(frozen=True)
class IndexerShape:
    """Each query sees the whole groups of tokens that an indexer scores highest, and its unfinished one."""

    heads: int
    head_dim: int
    group: int  # The group and the budget are both counted in tokens.
    budget: int

    @property
    def first_sparse(self) -> int:
        """Returns the first position in a sequence that cannot see all the tokens before it."""
        return self.budget + self.group - 1


@dataclass(frozen=True)
class AttentionShape:
    """Full attention keeps paged KV. A sliding window keeps only its last keys, in blocks of their own."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rotation: Rotation = NO_ROTATION
    window: int = 0  # Unless this is 0, a query sees only so many keys, its own included.
    indexer: IndexerShape | None = None
    journal_floats = 0

    @property
    def kind(self) -> MemoryKind:
        return MemoryKind.SLIDING_WINDOW if self.window else MemoryKind.PAGED_KV

    @property
    def index_values(self) -> int:
        return self.indexer.head_dim if self.indexer else 0

    def row_bytes(self, kv_dtype: str) -> int:
        """Returns the size of one head's key, or of its value, as it is stored."""
        is_int8 = kv_dtype == "int8" and not self.window
        return int8_row_bytes(self.head_dim) if is_int8 else self.head_dim * float_bytes(kv_dtype)

    def token_bytes(self, kv_dtype: str) -> int:
        return 2 * self.kv_heads * self.row_bytes(kv_dtype) + self.index_values * float_bytes(kv_dtype)

    def state_bytes(self, kv_dtype: str) -> int:
        return 0


@dataclass(frozen=True)
class StateShape:
    """A state of fixed size is counted in floats. So is what its layer must journal for each draft token."""

    kind: MemoryKind
    floats: int = 0
    journal_floats: int = 0

    def state_bytes(self, kv_dtype: str) -> int:
        return 4 * self.floats


def recurrent_state(conv_channels: int, ssm_floats: int) -> StateShape:
    """Describes a delta rule or Mamba2 layer: its convolution's last inputs, and then its matrices."""
    return StateShape(MemoryKind.RECURRENT_STATE, (CONV_TAPS - 1) * conv_channels + ssm_floats, conv_channels)


def convolution_history(inputs: int, channels: int) -> StateShape:
    """Describes a convolution that has no recurrence behind it, and that remembers so many inputs."""
    return StateShape(MemoryKind.CONVOLUTION_HISTORY, inputs * channels, inputs * channels)


@dataclass(frozen=True)
class RecentShape:
    """A slot remembers the ids and positions of its last few tokens, padded to whole cache lines."""

    tokens: int
    kind = MemoryKind.RECENT_TOKENS
    journal_floats = 0

    def state_bytes(self, kv_dtype: str) -> int:
        return -(-self.tokens * RECENT_TOKEN_BYTES // 64) * 64


SHARED_KV = StateShape(MemoryKind.SHARED_KV)  # Such a layer reads an earlier layer's KV, and stores none.
Shape = AttentionShape | StateShape | RecentShape


class EntrySizes(NamedTuple):
    """These sizes are all that the cache needs to know of a model."""

    kv_bytes_per_token: int
    state_bytes: int
    window_tokens: int
    window_bytes_per_token: int

    @property
    def checkpoint_bytes(self) -> int:
        """Returns the size of a checkpoint that shares nothing, as on disk."""
        return self.state_bytes + self.window_tokens * self.window_bytes_per_token

    def spec(self, budget_bytes: int, page_size: int) -> CacheSpec:
        try:
            return CacheSpec(budget_bytes=budget_bytes, page_size=page_size, **self._asdict())
        except ValueError as error:
            raise ModelError(str(error)) from error


class Group(NamedTuple):
    shape: Shape
    layers: tuple[str, ...]  # Their memory lies in this order.


@dataclass(frozen=True)
class MemoryShape:
    groups: tuple[Group, ...]

    @classmethod
    def gather(cls, shapes: Mapping[str, Shape]) -> Self:
        """Groups the named layers by shape. Groups are ordered by kind, and then by their first layers."""
        layers: dict[Shape, list[str]] = {}
        for name, shape in sorted(shapes.items(), key=lambda item: item[1].kind):
            layers.setdefault(shape, []).append(name)
        return cls(tuple(Group(shape, tuple(names)) for shape, names in layers.items()))

    def of_kind(self, kind: MemoryKind) -> list[Group]:
        return [group for group in self.groups if group.shape.kind is kind]

    @cached_property
    def attention_groups(self) -> dict[AttentionShape, tuple[str, ...]]:
        return {shape: layers for shape, layers in self.groups if isinstance(shape, AttentionShape)}

    @property
    def paged_groups(self) -> dict[AttentionShape, tuple[str, ...]]:
        return {shape: layers for shape, layers in self.attention_groups.items() if not shape.window}

    @property
    def window_groups(self) -> dict[AttentionShape, tuple[str, ...]]:
        return {shape: layers for shape, layers in self.attention_groups.items() if shape.window}

    @property
    def state_layers(self) -> int:
        return sum(len(layers) for _, layers in self.of_kind(MemoryKind.RECURRENT_STATE))

    @property
    def window_tokens(self) -> int:
        """Returns the length of the longest sliding window, or 0."""
        return max((shape.window for shape in self.window_groups), default=0)

    @cached_property
    def recent(self) -> RecentShape:
        """Returns the one record of recent tokens that all layers share. Its bytes end the slot."""
        counts = [shape.tokens for shape, _ in self.groups if isinstance(shape, RecentShape)]
        return RecentShape(max(counts, default=0))

    @property
    def journal_floats(self) -> int:
        """Returns about how many floats are kept for each draft token, so that it can be replayed."""
        return sum(len(layers) * shape.journal_floats for shape, layers in self.groups)

    def attention(self, layer: str) -> AttentionShape:
        return next(shape for shape, layers in self.attention_groups.items() if layer in layers)

    def number(self, layer: str) -> int:
        """Returns the layer's place in its group."""
        return next(layers.index(layer) for _, layers in self.groups if layer in layers)

    def kv_bytes_per_token(self, kv_dtype: str) -> int:
        return sum(len(layers) * shape.token_bytes(kv_dtype) for shape, layers in self.paged_groups.items())

    def window_bytes_per_token(self, kv_dtype: str) -> int:
        return sum(len(layers) * shape.token_bytes(kv_dtype) for shape, layers in self.window_groups.items())

    def sizes(self, kv_dtype: str) -> EntrySizes:
        windows = self.window_tokens, self.window_bytes_per_token(kv_dtype)
        return EntrySizes(self.kv_bytes_per_token(kv_dtype), self.state_bytes(kv_dtype), *windows)

    def state_bytes(self, kv_dtype: str) -> int:
        """Returns the size of a slot, which holds no windows."""
        return sum(len(layers) * shape.state_bytes(kv_dtype) for shape, layers in self.groups)

    def state_ranges(self, kv_dtype: str) -> dict[str, slice]:
        """Returns the bytes of a slot that each layer owns."""
        ranges, start = {}, 0
        for shape, layers in self.groups:
            for layer in layers:
                ranges[layer] = slice(start, start + shape.state_bytes(kv_dtype))
                start = ranges[layer].stop
        return ranges
