"""Llama-style models, such as SmolLM2: attention only."""

from functools import partial

from warmstate.kernels.ops import Ops
from warmstate.models.blocks import attention
from warmstate.models.decoder import Decoder, Loader
from warmstate.models.source import Source


def load(source: Source, ops: Ops) -> Decoder:
    mixer = partial(attention, interleaved=source.from_gguf)  # the converter pairs up the rotated rows
    return Decoder(
        Loader(source, ops), {"attention": mixer}, lambda loader, name, _: loader.dense_block(f"{name}.mlp")
    )
