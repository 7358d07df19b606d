"""Implements the VisionBackend protocol in torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from warmstate.backends.matrix import Floats, Matrix
from warmstate.backends.ops import Backend, Origin, Role
from warmstate.backends.torch.attention import rotate
from warmstate.backends.vision_ops import Affine, Gelu

NUMERICS_VERSION = 1


class _Heads(NamedTuple):
    stored: Tensor  # The shape is [(queries, keys, values), 1, heads, rows, head_dim].
    angles: Tensor


class TorchVision:
    def __init__(self, loader: Backend) -> None:
        """`loader` is a torch backend of its own, which chooses the device and the type of the weights."""
        self._loader = loader
        self._device = loader.vector(np.zeros(1, np.float32)).device
        self._dtype = torch.float32
        self._pieces = 0

    def matrix(self, source: Matrix, role: Role = "body") -> Tensor:
        weight: Tensor = self._loader.matrix(source, role)[0]
        if role == "body":
            self._dtype = weight.dtype
        return weight

    def vector(self, values: Floats) -> Tensor:
        vector: Tensor = self._loader.vector(values)
        return vector

    def finish_loading(self, origin: Origin) -> str:
        return f"{self._loader.finish_loading(origin)} vision={NUMERICS_VERSION}"

    def progress(self) -> int:
        return self._pieces

    def close(self) -> None:
        self._loader.close()

    def keep(self, rows: int, width: int) -> Tensor:
        return torch.empty(rows, width, device=self._device)

    def heads(self, count: int, head_dim: int, angles: Floats) -> _Heads:
        stored = torch.empty(3, 1, count, len(angles), head_dim, dtype=self._dtype, device=self._device)
        return _Heads(stored, self.inputs(angles))

    @contextmanager
    def piece(self) -> Iterator[None]:
        with torch.no_grad():
            yield
        if self._device.type == "cuda":  # The executor must know when an image's turn is over.
            torch.cuda.synchronize(self._device)
        self._pieces += 1

    def rows(self, kept: Tensor, rows: range) -> Tensor:
        return kept[rows.start : rows.stop]

    def write(self, kept: Tensor, rows: range, values: Floats) -> None:
        self.rows(kept, rows).copy_(self.inputs(values))

    def inputs(self, values: Floats) -> Tensor:
        return torch.from_numpy(values).to(self._device)

    def read(self, x: Tensor) -> Floats:
        return x.cpu().numpy()

    def layer_norm(self, x: Tensor, norm: Affine, eps: float, joined: int = 1) -> Tensor:
        return functional.layer_norm(x, x.shape[1:], norm.weight, norm.bias, eps).view(len(x) // joined, -1)

    def linear(self, x: Tensor, *layers: Affine, activation: Gelu = "none") -> list[Tensor]:
        outputs = [functional.linear(x.to(each.weight.dtype), each.weight) + each.bias for each in layers]
        if activation == "none":
            return outputs
        form = "tanh" if activation == "gelu_tanh" else "none"
        return [functional.gelu(out, approximate=form) for out in outputs]

    def add_linear(self, total: Tensor, x: Tensor, layer: Affine) -> None:
        total += self.linear(x, layer)[0]

    def store(self, heads: _Heads, rows: range, q: Tensor, k: Tensor, v: Tensor) -> None:
        angles = self.rows(heads.angles, rows)
        q, k, v = (x.view(len(rows), -1, heads.stored.shape[-1]) for x in (q, k, v))
        for stored, x in zip(heads.stored, (rotate(q, angles), rotate(k, angles), v), strict=True):
            stored[0, :, rows.start : rows.stop] = x.transpose(0, 1)

    def attend(self, heads: _Heads, rows: range) -> Tensor:
        q, k, v = heads.stored
        out = functional.scaled_dot_product_attention(q[:, :, rows.start : rows.stop], k, v)
        return out[0].transpose(0, 1).flatten(1)
