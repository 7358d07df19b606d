"""This module digests all of a model's n-gram tables once, and keeps the result in the build cache."""

import numpy as np
import xxhash

from warmstate.backends.matrix import Matrix, row_bytes
from warmstate.backends.ops import Origin
from warmstate.executor.fingerprints import READ_BYTES, digest, remembered_digest
from warmstate.models.formats.tensors import Tensors
from warmstate.models.layers.ngrams import table_contents
from warmstate.models.model import Model
from warmstate.system.progress import byte_bar


def ngram_digest(model: Model, tensors: Tensors, origin: Origin, progress: bool) -> str | None:
    """Returns None for a model without such a table. The decoder must have been loaded from `tensors`."""
    parts, hashes = table_contents(tensors, model.places.keys() - tensors.unread())
    if not parts:
        return None
    return remembered_digest("ngrams", origin, lambda: digest([_read_through(parts, progress), hashes]))


def _read_through(parts: list[Matrix], progress: bool) -> str:
    content = xxhash.xxh3_128()
    total = sum(part.rows * row_bytes(part.dtype, part.columns) for part in parts)
    with byte_bar("reading the n-gram table", total, progress) as bar:
        for part in parts:
            step = max(1, READ_BYTES // row_bytes(part.dtype, part.columns))
            for start in range(0, part.rows, step):
                data = part.read(np.arange(start, min(start + step, part.rows)))
                content.update(data.data)
                bar.update(data.nbytes)
    return content.hexdigest()
