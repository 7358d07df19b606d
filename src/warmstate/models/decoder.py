"""The skeleton that every family shares: embed, mix and feed forward with residuals, then the head."""

from collections import Counter

from warmstate.errors import ModelError
from warmstate.kernels.ops import Ops, Tensor, Vector
from warmstate.models.blocks.block import Forward, Loader
from warmstate.models.files.tensors import Tensors
from warmstate.models.model import Model


class Decoder:
    """The order in which it and its blocks load their weights is part of a cache folder's fingerprint."""

    def __init__(self, model: Model, tensors: Tensors, ops: Ops) -> None:
        config, scales = model.config, model.config.scales
        if config.hidden_act != "silu":
            raise ModelError(f"the activation {config.hidden_act!r} is not supported")
        hidden, vocabulary = config.hidden_size, config.need("vocab_size")
        loader = Loader(
            tensors, ops, hidden, config.rms_norm_eps, model.from_gguf, config.norm_offset, scales.residual
        )
        self._ops, self._eps, self._embedding_scale = ops, loader.eps, scales.embedding
        self.logit_cap = 0.0
        embedding = tensors.matrix("embed_tokens.weight", vocabulary, hidden)
        self._embedding = ops.table(embedding)
        self._layers: list[tuple[Vector, Forward, Vector, Forward]] = []
        earlier: Counter[type] = Counter()
        for number, mixer in enumerate(config.mixers()):
            name = f"layers.{number}"
            before = loader.norm(f"{name}.input_layernorm", hidden)
            after = loader.norm(f"{name}.post_attention_layernorm", hidden)
            mix = mixer.load(loader, name, earlier[type(mixer.keeps)])
            earlier[type(mixer.keeps)] += 1
            self._layers.append((before, mix, after, config.feed_forward(number).load(loader, name)))
        self._norm = loader.norm("norm", hidden, scales.logits)
        if config.tie_word_embeddings and "lm_head.weight" not in tensors:
            self.head = ops.matrix(embedding, "head")
        else:
            self.head = loader.linear("lm_head", vocabulary, hidden, "head")

    def forward(self) -> Tensor:
        """[output rows, vocabulary]"""
        return self._ops.project(self._final_states(all_rows=False), self.head)[0]

    def hidden_states(self) -> Tensor:
        """[tokens, hidden]: what the head takes, for every row."""
        return self._final_states(all_rows=True)

    def _final_states(self, all_rows: bool) -> Tensor:
        ops, eps = self._ops, self._eps
        total = ops.embed(self._embedding, self._embedding_scale)  # [tokens, hidden]
        for number, (before, mixer, after, feed_forward) in enumerate(self._layers, 1):
            with ops.scope():
                mixer(total, ops.rms_norm(total, before, eps))
            if number == len(self._layers) and not all_rows:
                total = ops.output_rows(total)  # nothing after the last mixer reaches another token
            with ops.scope():
                feed_forward(total, ops.rms_norm(total, after, eps))
        return ops.rms_norm(total, self._norm, eps)
