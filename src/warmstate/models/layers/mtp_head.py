"""The multi-token prediction (MTP) head of Qwen3-Next, Qwen3.5 and later is one more attention layer.

Its row for token x[p] takes that token's embedding and the backbone's final state h[p - 1]. What comes out
guesses x[p + 1] through the model's own output matrix, and stands in for h[p] when the next guess is made.
"""

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.matrix import Floats
from warmstate.backends.memory import MemoryShape
from warmstate.backends.ops import Ops, Tensor
from warmstate.errors import ModelError
from warmstate.models.formats.tensors import Tensors
from warmstate.models.layers.attention import Attention
from warmstate.models.layers.layer import Loader
from warmstate.models.model import Model

FIRST_TENSOR = "mtp.fc.weight"
LAYER = "mtp.layers.0"


def mtp_memory(model: Model) -> MemoryShape:
    """Returns the head's own memory, which is one more layer of the backbone's paged KV."""
    return MemoryShape.gather({LAYER: next(iter(model.memory.paged_groups))})


class MtpHead:
    def __init__(self, model: Model, tensors: Tensors, ops: Ops) -> None:
        config = model.config
        mixers = config.mixers()
        attention = next(
            (each for each in mixers if isinstance(each, Attention) and each.has_gate_in_queries), None
        )
        if attention is None or not model.memory.state_layers or attention.keeps.indexer:
            raise ModelError("only those of Qwen3-Next and Qwen3.5 to 3.8 are supported")
        hidden = config.hidden_size
        loader = Loader(tensors, ops, hidden, config.rms_norm_eps, model.from_gguf, config.norm_offset, 1.0)
        self._ops = ops
        self._eps = loader.eps
        self._hidden = hidden
        self._embedding = tensors.matrix("embed_tokens.weight", config.vocab_size, hidden)
        self._fc = loader.linear("mtp.fc", hidden, 2 * hidden)
        norms = [loader.norm_values(f"mtp.pre_fc_norm_{part}", hidden) for part in ("embedding", "hidden")]
        self._input_norms = ops.vector(np.concatenate(norms))
        self._before = loader.norm(f"{LAYER}.input_layernorm", hidden)
        self._after = loader.norm(f"{LAYER}.post_attention_layernorm", hidden)
        self._attention = attention.load(loader, LAYER)
        self._feed_forward = config.feed_forward(len(mixers)).load(loader, LAYER)
        self._norm = loader.norm("mtp.norm", hidden)

    def embeddings(self, tokens: NDArray[np.int32]) -> Floats:
        """Returns the first half of the head's inputs. The second half is the earlier hidden states."""
        return self._embedding.floats(tokens.astype(np.int64))

    def forward(self) -> Tensor:
        """Returns the head's hidden states, as [tokens, hidden]."""
        ops = self._ops
        total = self._joined()
        self._attention(total, ops.rms_norm(total, self._before, self._eps))
        self._feed_forward(total, ops.rms_norm(total, self._after, self._eps))
        return ops.rms_norm(total, self._norm, self._eps)

    def store_kv(self) -> Tensor:
        """Stores only the KV, for tokens after which nothing is guessed. The result has no columns."""
        total = self._joined()
        self._attention.store_kv(self._ops.rms_norm(total, self._before, self._eps))
        return self._ops.columns(total, 0, 0)

    def _joined(self) -> Tensor:
        both = self._ops.inputs(2 * self._hidden)
        normed = self._ops.rms_norm(both, self._input_norms, self._eps, self._hidden)
        return self._ops.project(normed, self._fc)[0]
