"""Runs a list of residual blocks."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from warmstate.backends.ops import Ops, Tensor, Vector
from warmstate.models.layers.block import Backbone, Forward, Loader


class Residual(NamedTuple):
    add_to: Callable[[Tensor], None]  # the residual stream
    mixes: bool  # it carries something from one token to the next


def behind_norm(loader: Loader, norm: Vector, forward: Forward, mixes: bool) -> Residual:
    return Residual(lambda total: forward(total, loader.ops.rms_norm(total, norm, loader.eps)), mixes)


def with_input(forward: Forward, x: Tensor) -> Residual:
    """For one step: a block that reads x, which has a row for each token."""
    return Residual(lambda total: forward(total, x), mixes=True)


def run_blocks(ops: Ops, blocks: Sequence[Residual], total: Tensor, all_rows: bool) -> Tensor:
    last_mixer = max(number for number, block in enumerate(blocks) if block.mixes)
    for number, block in enumerate(blocks):
        with ops.scope():
            block.add_to(total)
        if number == last_mixer and not all_rows:
            total = ops.output_rows(total)  # nothing after it reaches another token
    return total


def plain_backbone(loader: Loader, blocks: Sequence[Residual], norm: Vector) -> Backbone:
    def backbone(embedded: Tensor, all_rows: bool) -> Tensor:
        return loader.ops.rms_norm(run_blocks(loader.ops, blocks, embedded, all_rows), norm, loader.eps)

    return backbone
