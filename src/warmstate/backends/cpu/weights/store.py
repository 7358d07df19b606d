"""A model's packed weights: built once, kept in one file, and checked and mapped on every start."""

import errno
import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from warmstate.backends.cpu.runtime.compiler import Compiler
from warmstate.backends.cpu.runtime.threads import Threads
from warmstate.backends.cpu.weights.layout import Panels, Planned, plan_matrix
from warmstate.backends.cpu.weights.packed_file import (
    Pack,
    PackedWeights,
    pack_in_memory,
    read_packed,
    write_packed,
)
from warmstate.backends.cpu.weights.packer import Packer, Trailer, row_checksums
from warmstate.backends.matrix import FLOAT_TYPES, Bytes, Matrix, Rows
from warmstate.backends.ops import Origin, Role
from warmstate.errors import ModelError
from warmstate.system import build_cache
from warmstate.system.locks import locked_folder
from warmstate.system.progress import ProgressBar
from warmstate.system.sizes import available_memory, format_size, free_disk

log = logging.getLogger("warmstate")

PACKING_VERSION = 2  # raise it whenever the same source would be packed to another file


@dataclass
class Packed:
    """A model holds it from the load on. Where it lies is known once the store is open."""

    layout: Planned
    panels: Panels = field(init=False, repr=False, compare=False)

    def first(self, outputs: int) -> "Packed":
        """The same memory, as a matrix with fewer outputs."""
        part = Packed(replace(self.layout, source=replace(self.layout.source, rows=outputs)))
        part.panels = self.panels._replace(blocks=part.layout.blocks)
        return part


class WeightStore:
    def __init__(self, quantize: str | None, compiler: Compiler, threads: Threads, progress: bool) -> None:
        self._quantize = quantize
        self._progress = progress
        self._planned: list[Planned] = []
        self._tables: list[Planned] = []
        self._packed: list[Packed] = []
        self._packer = Packer(self._planned, self._tables, compiler, threads)
        self._weights: PackedWeights | None = None

    def add(self, source: Matrix, role: Role, experts: int) -> Packed:
        self._planned.append(plan_matrix(source, role, experts, self._quantize))
        self._packed.append(Packed(self._planned[-1]))
        return self._packed[-1]

    def add_table(self, source: Matrix) -> Matrix:
        """A step needs few of its rows, so they are read from the source, and checked as they are."""
        first_row = sum(table.source.rows for table in self._tables)
        self._tables.append(Planned(source, source.dtype, 1))

        def read(rows: Rows) -> Bytes:
            assert self._weights is not None
            data = source.read(rows)
            if not np.array_equal(row_checksums(data), self._weights.trailer.row_checksums[first_row + rows]):
                raise ModelError("the model's files have changed while it was running")
            return data

        return replace(source, read=read)

    @property
    def left_12_bits(self) -> bool:
        """Whether a matrix went back to 16 bits, since its strays would have made it larger."""
        return any(each.layout != planned for each, planned in zip(self._packed, self._planned, strict=True))

    def open(self, origin: Origin, may_grow: bool) -> str:
        """Returns a digest of the content. `may_grow` is the packer's."""
        if self._quantize and any(matrix.source.dtype not in FLOAT_TYPES for matrix in self._planned):
            log.warning("--quantize leaves weights that are already quantised as they are")
        self.close()
        layout = [
            (m.source.name, m.source.dtype, m.source.rows, m.depth, m.format, m.experts)
            for m in self._planned
        ]
        name = hashlib.sha256(repr((PACKING_VERSION, may_grow, origin.paths, layout)).encode()).hexdigest()
        path = build_cache.home() / "weights" / f"{name[:32]}.packed"

        def pack(write: Callable[[Bytes], object]) -> Trailer:
            with self._bar("packing weights", self._size) as bar:

                def write_and_count(piece: Bytes) -> None:
                    write(piece)
                    bar.update(len(piece))

                trailer = self._packer.pack(write_and_count, may_grow)
            origin.check_unchanged()
            return trailer

        try:
            self._weights = self._reuse(path, origin) or self._rebuild(path, origin, pack)
            self._write_note(path, origin)
        except OSError as error:
            self._weights = self._keep_in_memory(f"{path.parent}: {error.strerror}", pack)
        origin.check_unchanged()
        build_cache.shrink(build_cache.limit_bytes())  # the limit may have been lowered since the last start
        self._place(self._weights)
        return self._weights.trailer.summary.content_digest

    def check_unchanged(self) -> None:
        if self._weights and self._weights.changed:
            raise ModelError("the file of packed weights has changed while the model was running")

    def close(self) -> None:
        if self._weights:
            self._weights.close()
        self._weights = None

    @property
    def _size(self) -> int:
        return sum(matrix.total_bytes for matrix in self._planned)

    def _reuse(self, path: Path, origin: Origin) -> PackedWeights | None:
        """Removes a file that is damaged, or was made from other weights."""
        if not path.exists():
            return None
        with self._bar("checking weights", path.stat().st_size) as bar:
            weights = read_packed(path, bar.update)
        if weights is None:
            log.warning("the packed weights in %s are damaged; packing them again", path)
        elif build_cache.read_note(path).get("stamp") == origin.stamp:
            return weights
        elif weights.trailer.summary.source_digest == self._packer.source_digest():
            return weights  # what had changed was a mode, a time or a setting
        else:
            weights.close()
            del weights  # Windows deletes no file that is mapped
        path.unlink(missing_ok=True)
        return None

    def _rebuild(self, path: Path, origin: Origin, pack: Pack) -> PackedWeights:
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked_folder(path.parent):  # replicas that start together pack once
            if not path.exists():
                self._make_room(path.parent)
                write_packed(path, pack)
                self._write_note(path, origin)
            if weights := self._reuse(path, origin):
                return weights
        raise OSError(errno.EIO, "what was written does not read back")

    def _write_note(self, path: Path, origin: Origin) -> None:
        label = f"{origin.name} --quantize {self._quantize}" if self._quantize else origin.name
        build_cache.write_note(path, model=label, stamp=origin.stamp)

    def _make_room(self, folder: Path) -> None:
        limit = build_cache.limit_bytes()
        if self._size > limit or build_cache.shrink(limit - self._size) + self._size > limit:
            raise OSError(errno.EDQUOT, f"{build_cache.LIMIT_VARIABLE} allows {format_size(limit)} in all")
        if self._size > (free := free_disk(folder)):
            advice = "`warmstate models prune` clears other models, and WARMSTATE_HOME names another folder"
            raise OSError(errno.ENOSPC, f"the disk has {format_size(free)} free; {advice}")

    def _keep_in_memory(self, cause: str, pack: Pack) -> PackedWeights:
        problem = f"cannot keep {format_size(self._size)} of packed weights in {cause}"
        if self._size > (available := available_memory()):
            raise ModelError(f"{problem}. Nor do they fit the {format_size(available)} of available memory")
        log.warning("%s. Packing them in memory", problem)
        widest = (replace(each, format="BF16") if each.format == "BF12" else each for each in self._planned)
        return pack_in_memory(pack, sum(each.total_bytes for each in widest))

    def _place(self, weights: PackedWeights) -> None:
        address = weights.panels.ctypes.data
        stray_starts = weights.trailer.strays.ctypes.data
        all_blocks = sum(each.experts * each.blocks for each in self._planned)
        strays = stray_starts + 8 * (all_blocks + 1)
        for packed, format_name in zip(self._packed, weights.trailer.summary.formats, strict=True):
            layout = replace(packed.layout, format=format_name)
            packed.layout = layout
            packed.panels = Panels(
                address=address,
                panel_bytes=layout.panel_bytes,
                blocks=layout.blocks,
                depth=layout.depth,
                strays=strays,
                stray_starts=stray_starts,
            )
            address += layout.total_bytes
            stray_starts += 8 * layout.experts * layout.blocks

    def _bar(self, doing: str, size_bytes: int) -> ProgressBar:
        return ProgressBar(
            total=size_bytes, desc=doing, unit="B", unit_scale=True, shown=self._progress, delay=1
        )
