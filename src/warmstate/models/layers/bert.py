"""BERT's layers attend in both directions, and normalise after each residual sum."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.matrix import Floats, Matrix
from warmstate.backends.ops import Tensor
from warmstate.backends.rotation import Rotation
from warmstate.backends.vision_ops import MAX_PATCH_HEAD_DIM, Affine, Gelu
from warmstate.errors import ModelError
from warmstate.models.encoder import EncoderConfig
from warmstate.models.formats.tensors import Tensors
from warmstate.models.unapplied import check_tensors

if TYPE_CHECKING:
    from warmstate.backends.cpu.encoder import CpuEncoder

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class _Layer:
    qkv: list[Affine]
    out: Affine
    attention_norm: Affine
    up: list[Affine]  # A gated MLP has its gate here too, in front.
    down: Affine
    output_norm: Affine


class Bert:
    def __init__(self, config: EncoderConfig, tensors: Tensors, ops: "CpuEncoder") -> None:
        hidden = config.hidden_size
        config.check_multiple("hidden_size", of="num_attention_heads")
        if hidden % 16 or config.head_dim % 2 or config.head_dim > MAX_PATCH_HEAD_DIM:
            raise ModelError(
                f"{config.num_attention_heads} heads of size {config.head_dim} are not supported"
            )
        self._config = config
        self._tensors = tensors
        self._ops = ops
        self._words = ops.table(tensors.matrix("token_embd.weight", config.vocab_size, hidden))
        self._positions = None
        if not config.is_nomic:
            rows = config.max_position_embeddings
            self._positions = ops.table(tensors.matrix("position_embd.weight", rows, hidden))
        types = (1, *tensors.shape("token_types.weight"))[-2]
        self._types = tensors.matrix("token_types.weight", types, hidden).floats()
        self._norm = self._read_norm("token_embd_norm")
        self._layers = [self._read_layer(f"blk.{number}") for number in range(config.num_hidden_layers)]
        check_tensors(tensors.unread())

    def embed(self, tokens: Ints, positions: Ints, is_second_text: NDArray[np.bool_]) -> Floats:
        types = np.minimum(is_second_text, len(self._types) - 1)  # RoBERTa has only one token type.
        rows = self._words.floats(tokens) + self._types[types]
        if self._positions:
            rows += self._positions.floats(positions + self._config.first_position)
        return np.asarray(rows)

    def angles(self, positions: Ints) -> Floats:
        """Returns each row's rotation, which turns nothing in a model with learned positions."""
        pairs = self._config.head_dim // 2
        frequencies = self._config.rope_theta ** -(np.arange(pairs) / pairs) * self._config.is_nomic
        return Rotation(tuple(frequencies.tolist())).angles(positions.astype(np.int32))

    def forward(self, embedded: Tensor) -> Tensor:
        """Returns the final hidden states, in the memory of `embedded`."""
        ops, eps, x = self._ops, self._config.layer_norm_eps, embedded
        gelu: Gelu = "gelu" if self._config.hidden_act == "gelu" else "gelu_tanh"
        ops.normalise(x, self._norm, eps)
        for layer in self._layers:
            with ops.scope():
                ops.add_linear(x, ops.attend_within_texts(*ops.linear(x, *layer.qkv)), layer.out)
            ops.normalise(x, layer.attention_norm, eps)
            with ops.scope():
                if self._config.is_nomic:
                    ops.add_gated_mlp(x, layer.up, layer.down)
                else:
                    ops.add_linear(x, ops.linear(x, *layer.up, activation=gelu)[0], layer.down)
            ops.normalise(x, layer.output_norm, eps)
        return x

    def _read_layer(self, name: str) -> _Layer:
        hidden, wide = self._config.hidden_size, self._config.intermediate_size
        if self._config.is_nomic:
            fused = self._tensors.matrix(f"{name}.attn_qkv.weight", 3 * hidden, hidden)
            qkv = [self._unbiased(fused.take(rows)) for rows in np.arange(3 * hidden).reshape(3, hidden)]
        else:
            qkv = [self._read_linear(f"{name}.attn_{part}", hidden, hidden) for part in "qkv"]
        ups = ("gate", "up") if self._config.is_nomic else ("up",)
        return _Layer(
            qkv=qkv,
            out=self._read_linear(f"{name}.attn_output", hidden, hidden),
            attention_norm=self._read_norm(f"{name}.attn_output_norm"),
            up=[self._read_linear(f"{name}.ffn_{part}", wide, hidden) for part in ups],
            down=self._read_linear(f"{name}.ffn_down", hidden, wide),
            output_norm=self._read_norm(f"{name}.layer_output_norm"),
        )

    def _read_linear(self, name: str, outputs: int, inputs: int) -> Affine:
        matrix = self._tensors.matrix(f"{name}.weight", outputs, inputs)
        if self._config.is_nomic:
            return self._unbiased(matrix)
        return Affine(
            self._ops.matrix(matrix), self._ops.vector(self._tensors.vector(f"{name}.bias", outputs))
        )

    def _unbiased(self, matrix: Matrix) -> Affine:
        return Affine(self._ops.matrix(matrix), self._ops.vector(np.zeros(matrix.rows, np.float32)))

    def _read_norm(self, name: str) -> Affine:
        hidden = self._config.hidden_size
        parts = (self._tensors.vector(f"{name}.{part}", hidden) for part in ("weight", "bias"))
        return Affine(*map(self._ops.vector, parts))
