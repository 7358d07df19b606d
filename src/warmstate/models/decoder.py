"""The skeleton that every family shares: embed, mix and feed forward with residuals, then the head."""

from collections.abc import Callable
from dataclasses import dataclass

from warmstate.errors import ModelError
from warmstate.kernels.ops import MemoryShape, Mlp, Ops, Role, Tensor, Vector, Weight
from warmstate.models.config import Config
from warmstate.models.memory import memory_shape
from warmstate.models.source import Source

# block(total, x) adds its output for the normalised x to the residual stream `total`.
Block = Callable[[Tensor, Tensor], None]


@dataclass(frozen=True)
class Loader:
    """What a family needs to load its blocks."""

    source: Source
    ops: Ops
    norm_offset: float = 0.0  # some families store a norm's weight less one
    residual_scale: float = 1.0

    @property
    def config(self) -> Config:
        return self.source.config

    @property
    def hidden(self) -> int:
        return int(self.config["hidden_size"])

    @property
    def eps(self) -> float:
        return float(self.config.get("rms_norm_eps", 1e-6))

    def linear(self, name: str, outputs: int, inputs: int, role: Role = "body") -> Weight:
        if f"{name}.bias" in self.source:
            raise ModelError(f"{name} has a bias, which is not supported")
        return self.ops.matrix(self.source.matrix(f"{name}.weight", outputs, inputs), role)

    def vector(self, name: str, length: int) -> Vector:
        return self.ops.vector(self.source.vector(name, length))

    def norm(self, name: str, length: int, scale: float = 1.0) -> Vector:
        offset = 0.0 if self.source.from_gguf else self.norm_offset  # the converter has added it
        return self.ops.vector((self.source.vector(f"{name}.weight", length) + offset) * scale)

    def mlp(self, name: str, width: int) -> Mlp:
        gate, up = (self.linear(f"{name}.{part}_proj", width, self.hidden) for part in ("gate", "up"))
        return Mlp(gate, up, self.linear(f"{name}.down_proj", self.hidden, width))

    def dense_block(self, name: str) -> Block:
        mlp = self.mlp(name, self.config["intermediate_size"])
        return lambda total, x: self.ops.add_mlp(total, x, mlp, self.residual_scale)


# make(loader, "layers.N", number): a mixer's number counts the layers of its kind, for its share of the
# cache.
BlockMaker = Callable[[Loader, str, int], Block]


class Decoder:
    def __init__(
        self,
        loader: Loader,
        mixers: dict[str, BlockMaker],
        feed_forward: BlockMaker,
        embedding_scale: float = 1.0,
        logit_scale: float = 1.0,
    ) -> None:
        config, source, hidden = loader.config, loader.source, loader.hidden
        if config.get("hidden_act", "silu") != "silu":
            raise ModelError(f"the activation {config['hidden_act']!r} is not supported")
        self.memory: MemoryShape = memory_shape(config)
        self.vocab_size = int(config["vocab_size"])
        self._ops, self._eps, self._embedding_scale = loader.ops, loader.eps, embedding_scale
        embedding = source.matrix("embed_tokens.weight", self.vocab_size, hidden)
        self._embedding = loader.ops.table(embedding)
        self._layers: list[tuple[Vector, Block, Vector, Block]] = []
        kinds = config.layer_kinds()
        for number, kind in enumerate(kinds):
            name = f"layers.{number}"
            if kind not in mixers:
                raise ModelError(f"{name} is of a kind that {config['model_type']} does not have")
            before, after = (
                loader.norm(f"{name}.{n}_layernorm", hidden) for n in ("input", "post_attention")
            )
            mixer = mixers[kind](loader, name, kinds[:number].count(kind))
            self._layers.append((before, mixer, after, feed_forward(loader, name, number)))
        self._norm = loader.norm("norm", hidden, logit_scale)
        tied = "lm_head.weight" not in source and config.get("tie_word_embeddings", True)
        self._head = (
            loader.ops.matrix(embedding, "head")
            if tied
            else loader.linear("lm_head", self.vocab_size, hidden, "head")
        )

    def forward(self) -> Tensor:
        """[chunks that draw a token, vocabulary]"""
        ops, eps = self._ops, self._eps
        total = ops.embed(self._embedding, self._embedding_scale)  # [tokens, hidden]
        for number, (before, mixer, after, feed_forward) in enumerate(self._layers, 1):
            with ops.scope():
                mixer(total, ops.rms_norm(total, before, eps))
            if number == len(self._layers):
                total = ops.sampled_rows(total)  # nothing after the last mixer reaches another token
            with ops.scope():
                feed_forward(total, ops.rms_norm(total, after, eps))
        return ops.project(ops.rms_norm(total, self._norm, eps), self._head)[0]
