"""The vision transformer of Qwen3.5 and later turns each square of patches into one embedding."""

import math
from collections.abc import Generator
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, FiniteFloat

from warmstate.backends.matrix import Floats, Matrix
from warmstate.backends.ops import Role
from warmstate.backends.rotation import Rotation
from warmstate.backends.vision_ops import MAX_PATCH_HEAD_DIM, Affine, Gelu, VisionBackend
from warmstate.errors import ModelError
from warmstate.models.config import Count, Positive, Settings
from warmstate.models.formats.tensors import Tensors

EPS = 1e-6
PIECE_TOKENS = 120  # Their patches fill whole tiles of every kernel.
ACTIVATIONS: dict[str, Gelu] = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}
PATCH_WEIGHT = "patch_embed.proj.weight"

Colour = Annotated[list[FiniteFloat], Field(min_length=3, max_length=3)]
Places = NDArray[np.int32]  # The patches' places are [rows, (height, width)].


class VisionConfig(Settings):
    """These settings include those of the image processor that apply after the scaling."""

    depth: Annotated[Count, Field(le=4096)]
    hidden_size: Count
    intermediate_size: Count
    num_heads: Count
    out_hidden_size: Count
    hidden_act: Literal["gelu", "gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    patch_size: Count = 16
    spatial_merge_size: Count = 2
    temporal_patch_size: Count = 2
    num_position_embeddings: Count = 2304
    rope_theta: Positive = 10000.0
    rescale_factor: Positive = 1 / 255
    image_mean: Colour = Field([0.5] * 3)
    image_std: Annotated[list[Positive], Field(min_length=3, max_length=3)] = Field([0.5] * 3)

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads

    def working_bytes(self, tokens: int) -> int:
        """Returns what an image's residual stream, queries, keys, values and embeddings take."""
        return 4 * tokens * (4 * self.hidden_size * self.spatial_merge_size**2 + self.out_hidden_size)


@dataclass(frozen=True)
class _Layer:
    before: Affine
    qkv: list[Affine]
    out: Affine
    after: Affine
    up: Affine
    down: Affine


class VisionTransformer:
    def __init__(self, config: VisionConfig, tensors: Tensors, ops: VisionBackend) -> None:
        hidden = config.hidden_size
        config.check_multiple("hidden_size", of="num_heads")
        if hidden % 16 or config.head_dim % 4 or config.head_dim > MAX_PATCH_HEAD_DIM:
            raise ModelError(f"{config.num_heads} heads of size {config.head_dim} are not supported")
        self._config = config
        self._tensors = tensors
        self._ops = ops
        self._patches = self._affine(self._patch_matrix(), tensors.vector("patch_embed.proj.bias", hidden))
        side = math.isqrt(config.num_position_embeddings)
        self.learned_positions = tensors.matrix("pos_embed.weight", side**2, hidden).floats()
        self._layers = [self._layer(f"blocks.{number}") for number in range(config.depth)]
        merged = hidden * config.spatial_merge_size**2
        self._merger_norm = self._norm("merger.norm")
        self._merger_up = self._linear("merger.linear_fc1", merged, merged)
        self._merger_down = self._linear("merger.linear_fc2", config.out_hidden_size, merged)

    def encode(self, pixels: NDArray[np.uint8]) -> Generator[None, None, Floats]:
        """Yields after each piece of the work. `pixels` is [height, width, RGB], in whole tokens."""
        ops, config = self._ops, self._config
        size, joined = config.patch_size, config.spatial_merge_size**2
        grid = pixels.shape[0] // size, pixels.shape[1] // size
        places = _patch_places(*grid, config.spatial_merge_size)
        squares = pixels.reshape(grid[0], size, grid[1], size, 3).transpose(0, 2, 1, 3, 4)
        step = PIECE_TOKENS * joined
        pieces = [range(start, min(start + step, len(places))) for start in range(0, len(places), step)]
        total = ops.keep(len(places), config.hidden_size)
        heads = ops.heads(config.num_heads, config.head_dim, self._rotation().angles(places))
        for rows in pieces:
            here = places[rows.start : rows.stop]
            with ops.piece():
                ops.write(total, rows, self._position_embeddings(here, grid))
                patches = ops.inputs(self._normalised(squares[here[:, 0], here[:, 1]]))
                ops.add_linear(ops.rows(total, rows), patches, self._patches)
            yield
        for layer in self._layers:
            for rows in pieces:
                with ops.piece():
                    normed = ops.layer_norm(ops.rows(total, rows), layer.before, EPS)
                    ops.store(heads, rows, *ops.linear(normed, *layer.qkv))
                yield
            for rows in pieces:
                with ops.piece():
                    x = ops.rows(total, rows)
                    ops.add_linear(x, ops.attend(heads, rows), layer.out)
                    normed = ops.layer_norm(x, layer.after, EPS)
                    (hidden,) = ops.linear(normed, layer.up, activation=ACTIVATIONS[config.hidden_act])
                    ops.add_linear(x, hidden, layer.down)
                yield
        embeddings = np.empty((len(places) // joined, config.out_hidden_size), np.float32)
        for rows in pieces:
            with ops.piece():
                normed = ops.layer_norm(ops.rows(total, rows), self._merger_norm, EPS, joined)
                (hidden,) = ops.linear(normed, self._merger_up, activation="gelu")
                (out,) = ops.linear(hidden, self._merger_down)
            embeddings[rows.start // joined : rows.stop // joined] = ops.read(out)
            yield
        return embeddings

    def _normalised(self, squares: NDArray[np.uint8]) -> Floats:
        """Turns [patches, height, width, RGB] into a row for each patch, colour by colour."""
        config = self._config
        mean, std = np.array([config.image_mean, config.image_std], np.float32)[..., None, None]
        values = squares.transpose(0, 3, 1, 2).astype(np.float32, order="C")
        values *= np.float32(config.rescale_factor)
        return np.asarray((values - mean) / std, np.float32).reshape(len(squares), -1)

    def _position_embeddings(self, places: Places, grid: tuple[int, int]) -> Floats:
        """The learned square is stretched over the image, corner to corner, and read bilinearly."""
        side = math.isqrt(len(self.learned_positions))
        exact = (places * (side - 1)).astype(np.float32) / np.maximum(np.array(grid, np.float32) - 1, 1)
        low = np.floor(exact)
        taps = [
            (low.astype(np.intp), 1 - (exact - low)),
            (np.minimum(low + 1, side - 1).astype(np.intp), exact - low),
        ]
        result = np.zeros((len(places), self._config.hidden_size), np.float32)
        for rows, row_shares in taps:
            for columns, column_shares in taps:
                shares = row_shares[:, :1] * column_shares[:, 1:]
                result += shares * self.learned_positions[rows[:, 0] * side + columns[:, 1]]
        return result

    def _rotation(self) -> Rotation:
        """Half of the pairs turn with the height, and half with the width."""
        pairs = self._config.head_dim // 4
        frequencies = (self._config.rope_theta ** -(np.arange(pairs) / pairs)).tolist()
        return Rotation(tuple(2 * frequencies), axes=(0,) * pairs + (1,) * pairs)

    def _patch_matrix(self) -> Matrix:
        """A still image is a video of equal frames, so the frames' weights are added up."""
        config = self._config
        hidden, frames, area = config.hidden_size, config.temporal_patch_size, config.patch_size**2
        if f"{PATCH_WEIGHT}.1" in self._tensors:  # Each frame has its own tensor.
            parts = [self._tensors.vector(f"{PATCH_WEIGHT}{end}", hidden * 3 * area) for end in ("", ".1")]
            summed = parts[0] + parts[1]
        else:
            summed = self._tensors.vector(PATCH_WEIGHT, hidden * 3 * frames * area)
            summed = summed.reshape(-1, frames, area).sum(axis=1)
        data = summed.reshape(hidden, -1).view(np.uint8)
        return Matrix(PATCH_WEIGHT, "F32", hidden, 3 * area, data.__getitem__)

    def _layer(self, name: str) -> _Layer:
        hidden, wide = self._config.hidden_size, self._config.intermediate_size
        if f"{name}.attn.qkv.weight" in self._tensors:
            fused = self._tensors.matrix(f"{name}.attn.qkv.weight", 3 * hidden, hidden)
            biases = self._tensors.vector(f"{name}.attn.qkv.bias", 3 * hidden)
            thirds = np.arange(3 * hidden).reshape(3, hidden)
            qkv = [self._affine(fused.take(rows), biases[rows], "body") for rows in thirds]
        else:
            qkv = [self._linear(f"{name}.attn.{part}", hidden, hidden) for part in "qkv"]
        return _Layer(
            before=self._norm(f"{name}.norm1"),
            qkv=qkv,
            out=self._linear(f"{name}.attn.proj", hidden, hidden),
            after=self._norm(f"{name}.norm2"),
            up=self._linear(f"{name}.mlp.linear_fc1", wide, hidden),
            down=self._linear(f"{name}.mlp.linear_fc2", hidden, wide),
        )

    def _linear(self, name: str, outputs: int, inputs: int) -> Affine:
        matrix = self._tensors.matrix(f"{name}.weight", outputs, inputs)
        return self._affine(matrix, self._tensors.vector(f"{name}.bias", outputs), "body")

    def _affine(self, matrix: Matrix, bias: Floats, role: Role = "exact") -> Affine:
        return Affine(self._ops.matrix(matrix, role), self._ops.vector(bias))

    def _norm(self, name: str) -> Affine:
        parts = (
            self._tensors.vector(f"{name}.{part}", self._config.hidden_size) for part in ("weight", "bias")
        )
        return Affine(*map(self._ops.vector, parts))


def _patch_places(rows: int, columns: int, merge: int) -> Places:
    """The patches of one token follow each other."""
    places = np.indices((rows, columns), np.int32).transpose(1, 2, 0)
    return places.reshape(rows // merge, merge, columns // merge, merge, 2).swapaxes(1, 2).reshape(-1, 2)
