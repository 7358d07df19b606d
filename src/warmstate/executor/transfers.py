"""Moves KV and states between memory and the cache folder, on threads beside the steps."""

import contextlib
import errno
import os
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Protocol, cast

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.batch import token_indices
from warmstate.backends.ops import Backend
from warmstate.cache.disk.files import Bytes, Content, DamagedFileError, read_file, write_file
from warmstate.cache.disk.folder import delete_files, write_budget_level
from warmstate.cache.spans import NO_SLOT
from warmstate.core.plan import Piece, StepPlan, Transfer, TransferResult, Upkeep
from warmstate.executor.daemon_pool import DaemonPool
from warmstate.executor.mtp import MtpDrafter


class Pools(Protocol):
    """Pools hold the cache's pages and slots. Only a `Backend` also has blocks for sliding windows."""

    def read_kv(self, indices: NDArray[np.int64]) -> Bytes: ...

    def write_kv(self, indices: NDArray[np.int64], rows: Bytes) -> None: ...

    def read_state(self, slot: int) -> Bytes: ...

    def write_state(self, slot: int, state: Bytes) -> None: ...


class Transfers:
    def __init__(
        self,
        pools: Pools,
        folder: Path,
        page_size: int,
        head: MtpDrafter | None = None,
        window_bytes: int = 0,
    ) -> None:
        """The last `window_bytes` of a file's state are the sliding windows."""
        self._window_bytes = window_bytes
        self._head = head
        self._pools, self._folder, self._page_size = pools, folder, page_size
        self._reader, self._writer = (DaemonPool(1, f"warmstate-{name}") for name in ("load", "store"))
        self._running: list[Future[TransferResult]] = []

    def start(self, plan: StepPlan) -> None:
        if self._head and (plan.loads or plan.stores):
            self._head.catch_up()
        self._running += [self._reader.submit(self._each_piece, load, self._load) for load in plan.loads]
        self._running += [self._writer.submit(self._each_piece, store, self._store) for store in plan.stores]

    def collect(self) -> list[TransferResult]:
        done = [future for future in self._running if future.done()]
        self._running = [future for future in self._running if future not in done]
        return [future.result() for future in done]

    def close(self) -> None:
        self._reader.shutdown()
        self._writer.shutdown()

    def _each_piece(self, transfer: Transfer, move: Callable[[Transfer, Piece], None]) -> TransferResult:
        started = time.perf_counter()
        result = TransferResult(
            transfer.id, deletion_error=delete_files(self._folder, transfer.upkeep.delete)
        )
        try:
            self._record(transfer.upkeep)
            for piece in transfer.pieces:
                result.path = piece.path
                move(transfer, piece)
        except (OSError, DamagedFileError) as error:
            result.error = getattr(error, "strerror", None) or str(error)
            result.is_drive_full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        result.seconds = time.perf_counter() - started
        return result

    def _record(self, upkeep: Upkeep) -> None:
        for path in upkeep.used:
            with contextlib.suppress(OSError):
                os.utime(self._folder / path)
        if upkeep.budget_level is not None:
            write_budget_level(self._folder, upkeep.budget_level)
        for path in upkeep.labels:
            (self._folder / path).parent.mkdir(mode=0o700, exist_ok=True)
            (self._folder / path).touch(mode=0o600)

    def _load(self, transfer: Transfer, piece: Piece) -> None:
        content = read_file(self._folder / piece.path)
        start = max(piece.start, transfer.skip)
        indices = token_indices(transfer.pages, self._page_size, start, piece.stop)
        self._pools.write_kv(indices, content.kv[start - piece.start :])
        if self._head:
            self._head.write_kv(
                indices, None if content.draft_kv is None else content.draft_kv[start - piece.start :]
            )
        if piece.with_state:
            state, windows = np.split(content.state, [len(content.state) - self._window_bytes])
            if transfer.slot != NO_SLOT:
                self._pools.write_state(transfer.slot, state)
            if len(windows):  # The full blocks before `skip` are shared, and hold their rows already.
                cast(Backend, self._pools).write_windows(
                    transfer.window.cut(transfer.skip, piece.stop), piece.stop, windows
                )
            if self._head:
                self._head.write_state(transfer.slot, content.draft_state)

    def _store(self, transfer: Transfer, piece: Piece) -> None:
        indices = token_indices(transfer.pages, self._page_size, piece.start, piece.stop)
        has_state = piece.with_state and transfer.slot != NO_SLOT
        state = self._pools.read_state(transfer.slot) if has_state else np.empty(0, np.uint8)
        if piece.with_state and self._window_bytes:
            windows = cast(Backend, self._pools).read_windows(transfer.window, piece.stop)
            state = np.concatenate([state, windows]) if has_state else windows
        content = Content(
            kv=self._pools.read_kv(indices),
            state=state,
            draft_kv=self._head.backend.read_kv(indices) if self._head else None,
            draft_state=self._head.read_state(transfer.slot) if self._head and has_state else None,
        )
        write_file(self._folder / piece.path, content)
