"""What a model keeps between steps: its KV for each token, and the state in a slot."""

from dataclasses import dataclass
from typing import NamedTuple

from warmstate.backends.int8_kv import int8_row_bytes
from warmstate.backends.recent import RECENT_TOKEN_BYTES
from warmstate.backends.rotation import NO_ROTATION, Rotation

CONV_TAPS = 4


@dataclass(frozen=True)
class IndexerShape:
    """Each query sees the whole groups of tokens that an indexer scores highest, and its unfinished one."""

    heads: int
    head_dim: int
    group: int  # tokens
    budget: int  # tokens in the chosen groups

    @property
    def first_sparse(self) -> int:
        """The first token of a sequence that cannot see all before it."""
        return self.budget + self.group - 1


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rotation: Rotation = NO_ROTATION
    window: int = 0  # if not 0, a query sees only so many keys, its own included
    indexer: IndexerShape | None = None

    @property
    def kv_values(self) -> int:
        """Of one token in one layer."""
        return 2 * self.kv_heads * self.head_dim


class StateLayout(NamedTuple):
    """Where the parts of a state begin, in bytes. The recurrent layers come first."""

    convolutions: int
    windows: int
    recent_tokens: int
    end: int


def float_bytes(kv_dtype: str) -> int:
    """Of a value that is kept as a float. With int8, windows and an indexer's keys stay in bfloat16."""
    return 4 if kv_dtype == "float32" else 2


@dataclass(frozen=True)
class MemoryShape:
    """Layers of each kind are numbered from 0."""

    attention: AttentionShape
    attention_layers: int
    state_layers: int = 0
    conv_channels: int = 0
    ssm_floats: int = 0
    # Convolutions that stand alone, and the inputs that each remembers.
    convolution_layers: int = 0
    history_floats: int = 0
    # A sliding window cannot be rewound, so its ring of keys and values is state.
    window: AttentionShape | None = None
    window_layers: int = 0
    shares_keys: bool = False  # the last layers have none of their own, and so need only the output rows
    recent_tokens: int = 0  # whose ids and positions are remembered

    @property
    def layer_state_floats(self) -> int:
        return (CONV_TAPS - 1) * self.conv_channels + self.ssm_floats

    def state_layout(self, kv_dtype: str) -> StateLayout:
        convolutions = 4 * self.state_layers * self.layer_state_floats
        windows = convolutions + 4 * self.convolution_layers * self.history_floats
        recent_tokens = windows + self.window_layers * self.ring_values * float_bytes(kv_dtype)
        cache_lines = -(-self.recent_tokens * RECENT_TOKEN_BYTES // 64)
        return StateLayout(convolutions, windows, recent_tokens, recent_tokens + 64 * cache_lines)

    @property
    def ring_values(self) -> int:
        return self.window.window * self.window.kv_values if self.window else 0

    @property
    def index_values(self) -> int:
        return self.attention.indexer.head_dim if self.attention.indexer else 0

    @property
    def journal_floats(self) -> int:
        """About so many are kept for each draft."""
        windows = self.window_layers * self.window.kv_values if self.window else 0
        return (
            self.state_layers * self.conv_channels + self.convolution_layers * self.history_floats + windows
        )

    def state_bytes(self, kv_dtype: str) -> int:
        return self.state_layout(kv_dtype).end

    def kv_row_bytes(self, kv_dtype: str) -> int:
        """Of one head's key, or its value."""
        head_dim = self.attention.head_dim
        return int8_row_bytes(head_dim) if kv_dtype == "int8" else head_dim * float_bytes(kv_dtype)

    def kv_bytes_per_token(self, kv_dtype: str) -> int:
        own = 2 * self.attention.kv_heads * self.kv_row_bytes(kv_dtype)
        return self.attention_layers * (own + self.index_values * float_bytes(kv_dtype))
