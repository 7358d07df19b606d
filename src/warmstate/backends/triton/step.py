"""A batch as the tables that kernels read, all sent in one copy."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from warmstate.backends.batch import Batch
from warmstate.backends.rotation import Rotation
from warmstate.backends.triton.pool import NO_LINE, Lines

ALIGNMENT = 4  # entries. Triton compiles other code, which may round otherwise, for an unaligned table
Table = NDArray[Any]


class Step(NamedTuple):
    tokens: Tensor
    positions: Tensor  # in the sequence
    kv_lines: Tensor
    angles: Tensor  # [rows, (cosines, sines), pairs]
    inputs: Tensor
    output_rows: Tensor
    draft_rows: Tensor
    journal_rows: Tensor  # in a replay
    sequences: Tensor  # [sequences, (first span, end span)]
    spans: Tensor  # [spans, (first row, end row, slot)]
    query_tiles: Tensor  # [tiles, (sequence, first row, rows)]


# What a padded entry holds, if not 0. Such a row belongs to no span or tile, and stores no KV.
PADDING = {"positions": -1, "kv_lines": NO_LINE}
FLOATS = ("angles", "inputs")


def step_tables(
    batch: Batch, kv_lines: Lines, rotation: Rotation, tile_rows: int, journal_rows: Sequence[int] = ()
) -> dict[str, Table]:
    spans = [span[:3] for each in batch.sequences for span in each.spans]
    span_ends = np.cumsum([len(each.spans) for each in batch.sequences])
    tiles = [
        (number, each.first_row + first, min(tile_rows, each.rows - first))
        for number, each in enumerate(batch.sequences)
        for first in range(0, each.rows, tile_rows)
    ]
    tables = {
        "tokens": batch.tokens,
        "positions": np.concatenate([np.arange(each.start, each.stop) for each in batch.sequences]),
        "kv_lines": kv_lines,
        "angles": rotation.angles(batch.positions),
        "inputs": () if batch.inputs is None else batch.inputs,
        "output_rows": batch.output_rows,
        "draft_rows": batch.draft_rows,
        "journal_rows": journal_rows,
        "sequences": np.stack([[0, *span_ends[:-1]], span_ends], axis=1),
        "spans": spans,
        "query_tiles": tiles,
    }
    return {
        name: np.asarray(each, np.float32 if name in FLOATS else np.int32) for name, each in tables.items()
    }


def padded(tables: Mapping[str, Table], length: int) -> dict[str, Table]:
    """No table is longer than the step has rows. Empty ones stay so."""
    longer = {}
    for name, table in tables.items():
        longer[name] = np.full(
            (length if len(table) else 0, *table.shape[1:]), PADDING.get(name, 0), table.dtype
        )
        longer[name][: len(table)] = table
    return longer


def packed(tables: Mapping[str, Table]) -> NDArray[np.int32]:
    parts = []
    for table in tables.values():
        parts += [table.ravel().view(np.int32), np.zeros(-table.size % ALIGNMENT, np.int32)]
    return np.concatenate(parts)


def unpacked(buffer: Tensor, tables: Mapping[str, Table]) -> Step:
    views, start = {}, 0
    for name, table in tables.items():
        view = buffer[start : start + table.size].view(table.shape)
        views[name] = view.view(torch.float32) if name in FLOATS else view
        start += table.size + -table.size % ALIGNMENT
    return Step(**views)
