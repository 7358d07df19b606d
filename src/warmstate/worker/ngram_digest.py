"""Digests all of a model's n-gram tables once, and keeps the result among the derived files."""

import contextlib

import numpy as np
import xxhash

from warmstate import derived
from warmstate.kernels.matrix import Matrix, row_bytes
from warmstate.kernels.ops import Origin
from warmstate.models.blocks.ngrams import table_contents
from warmstate.models.files.tensors import Tensors
from warmstate.models.model import Model
from warmstate.progress import ProgressBar
from warmstate.worker.fingerprints import digest

READ_BYTES = 16 << 20


def ngram_digest(model: Model, tensors: Tensors, origin: Origin, progress: bool) -> str | None:
    """Returns None for a model without such a table. The decoder must have been loaded from `tensors`."""
    parts, hashes = table_contents(tensors, model.places.keys() - tensors.unread())
    if not parts:
        return None
    path = derived.home() / "ngrams" / f"{digest(origin.paths)}.digest"
    try:
        found = path.read_text(errors="replace")
    except OSError:
        found = ""
    # The note repeats the digest, so damage to either file only has the tables read again.
    if derived.read_note(path).get("stamp") != f"{origin.stamp} {found}":
        found = digest([_read_through(parts, progress), hashes])
        origin.check_unchanged()
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(found)
    derived.write_note(path, model=origin.name, stamp=f"{origin.stamp} {found}")
    return found


def _read_through(parts: list[Matrix], progress: bool) -> str:
    content = xxhash.xxh3_128()
    total = sum(part.rows * row_bytes(part.dtype, part.columns) for part in parts)
    with ProgressBar(
        total=total, desc="reading the n-gram table", unit="B", unit_scale=True, shown=progress, delay=1
    ) as bar:
        for part in parts:
            step = max(1, READ_BYTES // row_bytes(part.dtype, part.columns))
            for start in range(0, part.rows, step):
                data = part.read(np.arange(start, min(start + step, part.rows)))
                content.update(data.data)
                bar.update(data.nbytes)
    return content.hexdigest()
