"""The packer reads a model's matrices and packs them, on all threads."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from warmstate.backends.cpu.runtime.compiler import Compiler
from warmstate.backends.cpu.runtime.structs import new_table
from warmstate.backends.cpu.runtime.threads import Threads
from warmstate.backends.cpu.weights import compact
from warmstate.backends.cpu.weights.formats import BLOCK, FORMATS, GROUP, Codes, pack_codes, pack_floats
from warmstate.backends.cpu.weights.ggml_blocks import split_blocks
from warmstate.backends.cpu.weights.layout import Planned
from warmstate.backends.cpu.weights.quantise import quantise, search_kernel
from warmstate.backends.matrix import (
    FLOAT_TYPES,
    FP8_TYPES,
    TERNARY_TYPES,
    Bytes,
    Rows,
    is_damaged_fp8,
    to_floats,
)
from warmstate.errors import ModelError
from warmstate.system.progress import byte_bar

log = logging.getLogger("warmstate")

BATCH_VALUES = 1 << 19
BATCHES_AHEAD = 4  # Each thread may be this many batches ahead of the writer.

T = TypeVar("T")


@dataclass(frozen=True)
class Summary:
    formats: list[str]  # Each matrix has one entry.
    content_digest: str  # This covers panels, outliers and tables, and enters a cache folder's fingerprint.
    source_digest: str  # This covers all that was read.


@dataclass(frozen=True)
class Trailer:
    """The trailer follows the panels in a packed file."""

    outliers: Bytes  # Each block's first index comes first, and then the outliers. See compact.py.
    row_checksums: NDArray[np.uint64]  # These check the embedding tables, which are not packed.
    summary: Summary


def row_checksums(rows: Bytes) -> NDArray[np.uint64]:
    return np.fromiter((xxhash.xxh3_64_intdigest(row.data) for row in rows), np.uint64, len(rows))


class Packer:
    def __init__(
        self, matrices: Sequence[Planned], tables: Sequence[Planned], compiler: Compiler, threads: Threads
    ) -> None:
        self._matrices = matrices
        self._tables = tables
        self._compiler = compiler
        self._threads = threads

    def pack(self, write: Callable[[Bytes], object], may_grow: bool, progress: bool) -> Trailer:
        """Writes the panels. `may_grow` keeps a matrix in 12 bits even if its outliers make it the larger."""
        content = xxhash.xxh3_128()
        source = xxhash.xxh3_128()
        formats: list[str] = []
        outliers = []
        counts = [np.zeros(1, np.int64)]  # Their running sum says where each block's outliers start.
        checksums = [np.zeros(0, np.uint64)]

        def final(matrix: Planned) -> Planned:
            if matrix.format == "BF12" and not may_grow:
                matrix = self._smaller_of_12_and_16_bits(pool, matrix)
            formats.append(matrix.format)
            return matrix

        for matrix in self._matrices:  # The compiler's progress bar must not appear in the middle of ours.
            if matrix.source.dtype in FLOAT_TYPES and FORMATS[matrix.format].quantised:
                search_kernel(matrix.format, self._compiler).load()
        bar = byte_bar("packing weights", sum(matrix.total_bytes for matrix in self._matrices), progress)
        with bar, ThreadPoolExecutor(self._threads.count) as pool:
            for read_digest, part, digested in self._each_batch(pool, map(final, self._matrices), self._pack):
                source.update(read_digest)
                outliers.append(part.outliers.view(np.uint8))
                counts.append(part.outliers_per_block)
                content.update(digested.ravel().data)
                write(part.panels.ravel())
                bar.update(part.panels.size)
            listed = np.concatenate([np.concatenate(counts).cumsum().view(np.uint8), *outliers])
            content.update(listed.data)
            for rows in self._each_batch(pool, self._tables, lambda table, data: data):
                source.update(_digest(rows))
                content.update(rows.data)
                checksums.append(row_checksums(rows))
        summary = Summary(formats, content.hexdigest(), source.hexdigest())
        return Trailer(listed, np.concatenate(checksums), summary)

    def source_digest(self) -> str:
        """Returns the source digest that `pack` would compute, without packing."""
        source = xxhash.xxh3_128()
        matrices = [*self._matrices, *self._tables]
        with ThreadPoolExecutor(self._threads.count) as pool:
            for read_digest in self._each_batch(pool, matrices, lambda matrix, data: _digest(data)):
                source.update(read_digest)
        return source.hexdigest()

    def _each_batch(
        self, pool: ThreadPoolExecutor, matrices: Iterable[Planned], work: Callable[[Planned, Bytes], T]
    ) -> Iterator[T]:
        """Yields each batch's result in order. Only a few run ahead, so a slow disk cannot fill memory."""

        def read_and_work(matrix: Planned, rows: Rows) -> T:
            return work(matrix, matrix.source.read(rows))

        ahead: deque[Future[T]] = deque()
        try:
            for matrix in matrices:
                for batch in _batches(matrix):
                    ahead.append(pool.submit(read_and_work, matrix, batch))
                    if len(ahead) > BATCHES_AHEAD * self._threads.count:
                        yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        except BaseException as raised:
            for future in ahead:  # Nobody will read these now.
                error = None if future.cancel() else future.exception()
                if error and str(error) != str(raised):
                    log.error("another batch of weights failed too: %s", error)
            raise

    def _smaller_of_12_and_16_bits(self, pool: ThreadPoolExecutor, matrix: Planned) -> Planned:
        plain = replace(matrix, format="BF16")
        outliers = sum(self._each_batch(pool, [matrix], lambda _, data: compact.count_outliers(data)))
        return plain if matrix.total_bytes + outliers * compact.OUTLIER_BYTES > plain.total_bytes else matrix

    def _pack(self, matrix: Planned, data: Bytes) -> tuple[bytes, compact.Compacted, Bytes]:
        """Returns the digest of the rows, their packed form, and the bytes that the content digest covers."""
        digest = _digest(data)
        data = np.pad(data, ((0, -len(data) % BLOCK), (0, 0)))
        if matrix.format == "BF12":
            compacted = compact.compact(data, matrix.depth)
            return digest, compacted, compacted.panels
        if matrix.source.dtype in FP8_TYPES and is_damaged_fp8(data, matrix.source.dtype):
            raise _damaged(matrix)  # The kernels would read a NaN as 480.
        if FORMATS[matrix.format].quantised:
            codes = self._codes(matrix, data)
            panels = digested = pack_codes(codes, matrix.format)
            if matrix.source.dtype in TERNARY_TYPES:  # Cache folders know ternary weights in this format.
                digested = pack_codes(codes, "TERNARY")
        else:
            panels = digested = pack_floats(data, matrix.format, matrix.depth)
        no_outliers = new_table(compact.Outlier, 0)
        none_per_block = np.zeros(len(data) // BLOCK, np.int64)
        return digest, compact.Compacted(panels, no_outliers, none_per_block), digested

    def _codes(self, matrix: Planned, data: Bytes) -> Codes:
        source = matrix.source
        if source.dtype not in FLOAT_TYPES:
            parts = split_blocks(data, source.dtype)
            groups = matrix.depth // GROUP  # The row's last block may be padded beyond these.
            return replace(parts, codes=parts.codes[:, : matrix.depth], scales=parts.scales[:, :groups])
        values = np.pad(to_floats(data, source.dtype), ((0, 0), (0, matrix.depth - source.columns)))
        if not np.isfinite(values).all():  # Rounding would hide the damage.
            raise _damaged(matrix)
        return quantise(values, matrix.format, self._compiler, self._threads)


def _damaged(matrix: Planned) -> ModelError:
    return ModelError(f"the tensor {matrix.source.name} is damaged: it holds NaN or infinite weights")


def _digest(data: Bytes) -> bytes:
    return xxhash.xxh3_128_digest(data.data)


def _batches(matrix: Planned) -> Iterator[Rows]:
    """Yields batches of whole blocks of rows, each within one expert."""
    size = max(1, BATCH_VALUES // matrix.depth // BLOCK) * BLOCK
    for first in range(0, matrix.source.rows, matrix.outputs):
        for start in range(first, first + matrix.outputs, size):
            yield np.arange(start, min(start + size, first + matrix.outputs))
