"""A context is llama.cpp's memory for the running sequences. This module wraps its C API in arrays."""

import ctypes
from typing import Any, NamedTuple

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from warmstate.backends.llama.library import LlamaError
from warmstate.backends.llama.weights import Weights
from warmstate.backends.matrix import Bytes, Floats
from warmstate.cache.tokens import Ids
from warmstate.core.plan import MAX_STEP_DRAFTS

MIN_BATCH_TOKENS = 256  # A step that decodes for every sequence, with draft tokens, fits in such a batch.
SCORED_ROWS = MAX_STEP_DRAFTS  # A step scores a prompt's rows in the room that draft tokens have otherwise.


class ContextShape(NamedTuple):
    sequences: int
    tokens: int  # All the sequences together have at most so many.
    rollback: int = 0  # A recurrent state can be taken back by so many tokens.


class ContextSettings(NamedTuple):
    threads: int
    step_tokens: int
    key_type: int  # These are ggml's numbers.
    value_type: int


class Context:
    """The sequences have the ids from 0 to `scratch`, and the last of them only ever carries copies."""

    def __init__(self, weights: Weights, shape: ContextShape, settings: ContextSettings) -> None:
        self.shape = shape
        self.scratch = shape.sequences
        self.cells = shape.tokens + MAX_STEP_DRAFTS  # A cell holds the KV of one token.
        self.logits_shape = (shape.sequences + MAX_STEP_DRAFTS, weights.vocab_size)
        self._library = weights.library
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = self.cells
        options.n_seq_max = shape.sequences + 1
        options.n_rs_seq = shape.rollback
        options.n_batch = options.n_ubatch = max(MIN_BATCH_TOKENS, min(settings.step_tokens, self.cells))
        options.n_outputs_max = self.logits_shape[0]
        options.n_threads = options.n_threads_batch = settings.threads
        options.type_k = settings.key_type
        options.type_v = settings.value_type
        options.kv_unified = True  # Only then can two sequences share cells.
        options.swa_full = False
        self._handle = llama_cpp.llama_init_from_model(weights.handle, options)
        if not self._handle:
            raise self._library.failure()
        self._memory = llama_cpp.llama_get_memory(self._handle)
        if not self._memory:
            self.close()
            raise LlamaError("it keeps nothing from one token to the next, so it cannot write text")
        self.can_roll_back: bool = llama_cpp.llama_n_rs_seq(self._handle) > 0
        self._ids = np.arange(shape.sequences, dtype=np.int32)  # A batch points at these.

    def decode(self, tokens: Ids, positions: Ids, sequences: Ids, wanted: NDArray[np.bool_]) -> Floats:
        """Runs the tokens, and returns the logits after the wanted ones, which last until the next call."""
        fields: dict[str, NDArray[Any]] = {
            "token": tokens,
            "pos": positions,
            "n_seq_id": np.ones(len(tokens), np.int32),
            "seq_id": self._ids.ctypes.data + self._ids.itemsize * sequences.astype(np.intp),
            "logits": wanted,
        }
        batch = llama_cpp.llama_batch(n_tokens=len(tokens))
        for name, values in fields.items():
            setattr(batch, name, values.ctypes.data_as(type(getattr(batch, name))))
        if llama_cpp.llama_decode(self._handle, batch):
            raise self._library.failure()
        shape = (np.count_nonzero(wanted), self.logits_shape[1])
        if not shape[0]:
            return np.empty(shape, np.float32)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._handle), shape)

    def share(self, source: int, target: int, start: int = 0) -> None:
        """Gives the target the source's state, and adds its cells from `start` on. Nothing is copied."""
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, start, -1)

    def remove(self, sequence: int, start: int = 0, stop: int = -1) -> None:
        """Removes a range of tokens from a sequence, and by default all."""
        if not llama_cpp.llama_memory_seq_rm(self._memory, sequence, start, stop):
            raise LlamaError(f"a sequence cannot be taken back to {start} tokens")

    def saved_size(self, sequence: int, state_only: bool) -> int:
        return int(llama_cpp.llama_state_seq_get_size_ext(self._handle, sequence, _flags(state_only)))

    def save(self, sequence: int, state_only: bool, into: Bytes | None = None) -> Bytes:
        """Returns a saved sequence. Its state is the recurrent state and the sliding windows."""
        if into is None:
            into = np.empty(self.saved_size(sequence, state_only), np.uint8)
        size = llama_cpp.llama_state_seq_get_data_ext(
            self._handle, _pointer(into), len(into), sequence, _flags(state_only)
        )
        if not size:
            raise self._library.failure()
        return into[:size]

    def load(self, sequence: int, saved: Bytes, state_only: bool) -> None:
        size = llama_cpp.llama_state_seq_set_data_ext(
            self._handle, _pointer(saved), len(saved), sequence, _flags(state_only)
        )
        if size != len(saved):
            raise self._library.failure()

    def close(self) -> None:
        llama_cpp.llama_free(self._handle)


def _flags(state_only: bool) -> int:
    return int(llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY) if state_only else 0


def _pointer(data: Bytes) -> object:
    return data.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8))
