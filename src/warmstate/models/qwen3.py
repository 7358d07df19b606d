"""Qwen3 dense: attention only, with a norm on each query and key head."""

from functools import partial

from warmstate.errors import ModelError
from warmstate.kernels.ops import Ops
from warmstate.models.blocks import attention
from warmstate.models.decoder import Decoder, Loader
from warmstate.models.source import Source


def load(source: Source, ops: Ops) -> Decoder:
    if source.config.get("use_sliding_window"):
        raise ModelError("sliding-window attention is not supported")
    mixer = partial(attention, qk_norm=True)
    return Decoder(
        Loader(source, ops), {"attention": mixer}, lambda loader, name, _: loader.dense_block(f"{name}.mlp")
    )
