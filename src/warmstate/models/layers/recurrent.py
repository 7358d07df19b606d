"""The parameters that the delta rule and Mamba2 have in common."""

import numpy as np

from warmstate.backends.memory import CONV_TAPS
from warmstate.backends.ops import Vector
from warmstate.errors import ModelError
from warmstate.models.layers.block import Loader


def conv_taps(loader: Loader, name: str, channels: int, taps: int) -> Vector:
    if taps > CONV_TAPS:
        raise ModelError(f"convolutions of more than {CONV_TAPS} taps are not supported")
    if loader.tensors.shape(f"{name}.conv1d.weight") == (channels, taps, 1) and taps > 1:
        # MLX also rewrites the norms, which nothing in the file would show.
        raise ModelError("these weights were converted for MLX: use the original model, or a GGUF file")
    weights = loader.tensors.vector(f"{name}.conv1d.weight", channels * taps).reshape(channels, taps).T
    return loader.ops.vector(np.pad(weights, ((CONV_TAPS - taps, 0), (0, 0))))


def decay_rates(loader: Loader, name: str, heads: int) -> Vector:
    rates = loader.tensors.vector(f"{name}.A_log", heads)
    if not loader.from_gguf:  # the converter has done it
        rates = (-np.exp(rates.astype(np.float64))).astype(np.float32)
    return loader.ops.vector(rates)
