"""Joins the parts that every model has: the embedding, the family's backbone, and the output matrix."""

from warmstate.backends.matrix import Matrix
from warmstate.backends.ops import Ops, Tensor
from warmstate.errors import ModelError
from warmstate.models.families.family import Config
from warmstate.models.formats.tensors import Tensors
from warmstate.models.layers.layer import Loader
from warmstate.models.model import Model
from warmstate.models.unapplied import check_tensors


def _token_rows(loader: Loader, config: Config, name: str) -> Matrix:
    """Returns a matrix with a row for each token. Its padding is left out, and so is never drawn."""
    tokens, padded = config.vocab_size, config.padded_vocab_size
    if tokens < padded and loader.tensors.shape(f"{name}.weight")[:1] == (padded,):
        return loader.matrix(name, padded, loader.hidden).take(range(tokens))
    return loader.matrix(name, tokens, loader.hidden)


class Decoder:
    """The order in which the decoder and its layers load their weights is part of the fingerprint."""

    def __init__(self, model: Model, tensors: Tensors, ops: Ops) -> None:
        config, scales = model.config, model.config.scales
        if config.hidden_act != config.activation:
            raise ModelError(f"the activation {config.hidden_act!r} is not supported")
        hidden, vocabulary = config.hidden_size, config.need("vocab_size")
        loader = Loader(
            tensors, ops, hidden, config.rms_norm_eps, model.from_gguf, config.norm_offset, scales.residual
        )
        self._ops = ops
        self._embedding_scale = scales.embedding
        self.logit_cap = scales.logit_cap
        embedding = _token_rows(loader, config, config.embedding_name)
        self._embedding = ops.table(embedding)
        self._backbone = config.load_backbone(loader)
        self.outputs = vocabulary if model.generates else 1  # So many logits are computed.
        if not model.generates:
            tensors.skip("lm_head.")
            self.head = ops.matrix(embedding.take(range(self.outputs)), "head")
        elif config.tie_word_embeddings and "lm_head.weight" not in tensors:
            self.head = ops.matrix(embedding, "head")
        else:
            self.head = ops.matrix(_token_rows(loader, config, "lm_head"), "head")
        check_tensors(tensors.unread())

    def forward(self) -> Tensor:
        """Returns the logits, as [output rows, vocabulary]."""
        (logits,) = self._ops.project(self._final_states(all_rows=False), self.head)
        if self.logit_cap:
            self._ops.soft_cap(logits, self.logit_cap)
        return logits

    def hidden_states(self) -> Tensor:
        """Returns the input of the output matrix for every row, as [tokens, hidden]."""
        return self._final_states(all_rows=True)

    def _final_states(self, all_rows: bool) -> Tensor:
        return self._backbone(self._ops.embed(self._embedding, self._embedding_scale), all_rows)
