"""Implements the Ops protocol in torch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from warmstate.backends.activation import Activation
from warmstate.backends.batch import Batch, RecentTokens
from warmstate.backends.matrix import Bytes, Floats, Matrix
from warmstate.backends.memory import MemoryShape
from warmstate.backends.ops import (
    DeltaRule,
    Experts,
    Mamba2,
    Mlp,
    NgramTable,
    Ops,
    Origin,
    Role,
    ShortConvolution,
    StreamMix,
)
from warmstate.backends.support import refusal
from warmstate.backends.torch import attention, feed_forward, recurrence
from warmstate.backends.torch.batch import DeviceBatch
from warmstate.backends.torch.feed_forward import activate, gated, linear, run_mlp
from warmstate.cache.allocator import Units
from warmstate.cache.spans import NO_SLOT
from warmstate.cache.windows import BLOCK_TOKENS, Window
from warmstate.errors import ModelError, first_line

NUMERICS_VERSION = 1
ROWS_PER_READ = 4096

T = TypeVar("T")


class TorchBackend:
    name = "torch"
    kv: torch.Tensor

    def __init__(self, threads: int, kv_dtype: str, device: str | None) -> None:
        try:
            self._device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
            torch.zeros(1, device=self._device)
        except (RuntimeError, AssertionError) as error:
            raise ModelError(f"cannot use the device {device!r}: {first_line(error)}") from error
        torch.set_num_threads(threads)
        self._kv_name = kv_dtype
        self._is_int8 = kv_dtype == "int8"
        self._kv_dtype = torch.float32 if kv_dtype == "float32" else torch.bfloat16
        self._dtype = torch.float32 if self._device.type == "cpu" else self._kv_dtype  # CPUs lag in bf16.
        self._prepare = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        self._digest = xxhash.xxh3_128()
        self._blocks_begun = 0
        self._batch: DeviceBatch
        self._windows: dict[str, Tensor] = {}  # Each layer with a window has a pool of its own.
        self._journal: list[tuple[Callable[..., object], list[Tensor]]] = []

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Refuses an op that only the CPU has. The load's warm-up step gets here if no layer declared it."""
        if name in vars(Ops) and not name.startswith("_"):
            raise refusal(self.name, f"the op {name}")
        raise AttributeError(name)

    def matrix(self, source: Matrix, role: Role = "body", experts: int = 1) -> Tensor:
        """Returns [experts, outputs, inputs]."""
        dtype = torch.float32 if role == "exact" else self._dtype
        with self._loading("--backend triton keeps quantised weights small"):
            weight = torch.empty(source.rows, source.columns, dtype=dtype, device=self._device)
            for start in range(0, source.rows, ROWS_PER_READ):
                stop = min(source.rows, start + ROWS_PER_READ)
                weight[start:stop] = self.vector(source.floats(np.arange(start, stop)))
        return weight.view(experts, -1, source.columns)

    def table(self, source: Matrix) -> Tensor:
        return self.matrix(source)[0]

    def vector(self, values: Floats) -> Tensor:
        values = np.ascontiguousarray(values, np.float32)
        self._digest.update(values.data)
        return torch.from_numpy(values).to(self._device)

    def finish_loading(self, origin: Origin, numerics: int | None = None) -> str:
        origin.check_unchanged()
        weights = self._digest.hexdigest()
        return f"torch {self._device.type} {self._dtype} arithmetic={NUMERICS_VERSION} {weights}"

    def older_numerics(self) -> list[int]:
        return []

    def free_device_bytes(self) -> int | None:
        if self._device.type != "cuda":
            return None
        torch.cuda.empty_cache()  # This frees what loading has left behind.
        return torch.cuda.mem_get_info(self._device)[0]

    def slot_bytes(self, memory: MemoryShape) -> int:
        return memory.state_bytes(self._kv_name)

    def allocate(
        self,
        memory: MemoryShape,
        page_size: int,
        extent_tokens: int,
        extents: int,
        slots: int,
        blocks: int = 0,
    ) -> None:
        self._memory = memory
        self._page_size = page_size
        self._state_ranges = memory.state_ranges(self._kv_name)
        recent_bytes = memory.recent.state_bytes(self._kv_name)
        self._recent_tokens = np.zeros((slots, recent_bytes // 4), np.int32)
        device_bytes = memory.state_bytes(self._kv_name) - recent_bytes
        try:
            self._reserve_kv(extents * extent_tokens)
            self._windows = {
                layer: self.kv.new_empty(
                    blocks * BLOCK_TOKENS, shape.kv_heads, 2, shape.head_dim, dtype=self._kv_dtype
                )
                for shape, layers in memory.window_groups.items()
                for layer in layers
            }
            # NO_SLOT indexes the extra slot. Draft tokens leave their state there, and nothing reads it.
            self.states = torch.empty(slots + 1, device_bytes // 4, device=self._device)
        except RuntimeError as error:
            raise ModelError(
                "the device cannot reserve twice the cache budget: lower --cache-memory"
            ) from error

    @torch.no_grad()
    def run(self, forward: Callable[[], Tensor], batch: Batch) -> Floats:
        self._begin(batch)
        for stored in self._windows.values():
            for source, target in batch.block_copies:
                blocks = stored.unflatten(0, (-1, BLOCK_TOKENS))
                blocks[target] = blocks[source]
        self._journal = []
        output = forward()
        self._synchronise()
        return output.cpu().numpy()

    @torch.no_grad()
    def multiply(self, x: Floats, weight: Tensor, outputs: int, cap: float = 0.0) -> Floats:
        out = linear(torch.from_numpy(x).to(self._device), weight[0, :outputs])
        if cap:
            self.soft_cap(out, cap)
        return out.cpu().numpy()

    @torch.no_grad()
    def replay(self, batch: Batch, journal_rows: Sequence[int]) -> None:
        if not self._journal:
            return
        self._begin(batch)
        firsts = zip(batch.sequences, journal_rows, strict=True)
        rows = [first + row for sequence, first in firsts for row in range(sequence.rows)]
        for recur, inputs in self._journal:
            recur(*(x[rows] for x in inputs))
        self._synchronise()

    def progress(self) -> int:
        return self._blocks_begun

    def restore(self, batch: Batch) -> None:
        """Gives each sequence's first span its state. On CUDA the host waits for none of it."""
        with self._preparing():
            for sequence in batch.sequences:
                span = sequence.spans[0]
                if span.source == NO_SLOT:
                    self.states[span.slot].zero_()
                elif span.source != span.slot:
                    self.states[span.slot].copy_(self.states[span.source])

    def release(self, units: Units) -> None:
        """Torch cannot hand back part of a tensor."""

    def make_resident(self, slots: Sequence[int]) -> None:
        """Device memory is resident from the start."""

    def read_kv(self, indices: NDArray[np.int64]) -> Bytes:
        parts = [pool[torch.from_numpy(indices)].flatten(1) for pool in self._pools_as_bytes()]
        return torch.cat(parts, dim=1).cpu().numpy()

    def write_kv(self, indices: NDArray[np.int64], data: Bytes) -> None:
        if len(indices):
            pools = self._pools_as_bytes()
            parts = torch.from_numpy(data).to(self._device).split([pool[0].numel() for pool in pools], dim=1)
            for pool, part in zip(pools, parts, strict=True):
                pool[torch.from_numpy(indices)] = part.reshape(len(indices), *pool.shape[1:])

    def read_state(self, slot: int) -> Bytes:
        state = self.states[slot].view(torch.uint8).cpu().numpy()
        recent = self._recent_tokens[slot].view(np.uint8)
        return np.concatenate([state, recent]) if len(recent) else state

    def write_state(self, slot: int, data: Bytes) -> None:
        state, recent = np.split(data, [self.states[slot].nbytes])
        self.states[slot].copy_(torch.from_numpy(state).view(torch.float32))
        self._recent_tokens[slot] = recent.view(np.int32)

    def read_windows(self, window: Window, stop: int) -> Bytes:
        rings = []
        for rows, indices, places, size in self._ring_rows(window, stop):
            rings.append(torch.zeros(size, rows.shape[1], dtype=torch.uint8))
            rings[-1][places] = rows[indices].cpu()
        return torch.cat([ring.flatten() for ring in rings]).numpy()

    def write_windows(self, window: Window, stop: int, data: Bytes) -> None:
        for rows, indices, places, size in self._ring_rows(window, stop):
            ring, data = np.split(data, [size * rows.shape[1]])
            rows[indices] = torch.from_numpy(ring).view(size, -1)[places].to(self._device)
        self._synchronise()

    def close(self) -> None:
        self.kv = self.index = self.states = torch.empty(0)
        self._windows.clear()
        self._journal = []
        if self._device.type == "cuda":
            torch.cuda.empty_cache()  # Torch would otherwise keep the memory from other processes.

    def scope(self) -> AbstractContextManager[None]:
        self._blocks_begun += 1
        return nullcontext()

    def embed(self, table: Tensor, scale: float) -> Tensor:
        rows = table[self._batch.tokens].float() * scale
        for first_row, embedded in self._batch.image_rows:
            rows[first_row : first_row + len(embedded)] = torch.from_numpy(embedded)
        return rows

    def embed_ngrams(self, table: NgramTable) -> Tensor:
        assert self._batch.recent is not None
        return torch.from_numpy(table.read(self._batch.recent.ids)).to(self._device)

    def zeros(self, like: Tensor) -> Tensor:
        return torch.zeros_like(like)

    def repeat(self, x: Tensor, times: int) -> Tensor:
        return x.repeat(1, times)

    def add(self, total: Tensor, x: Tensor, scale: float = 1.0) -> None:
        total.add_(x).mul_(scale)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        x.div_(cap).tanh_().mul_(cap)

    def inputs(self, width: int) -> Tensor:
        assert self._batch.inputs is not None
        return self._batch.inputs

    def columns(self, x: Tensor, start: int, stop: int) -> Tensor:
        return x[:, start:stop]

    def output_rows(self, x: Tensor) -> Tensor:
        return x[self._batch.output_rows]

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, group: int = 0) -> Tensor:
        width = group or x.shape[1]
        normed = functional.rms_norm(x.unflatten(1, (-1, width)), (width,), eps=eps)
        return (normed * weight.view(-1, width)).flatten(1)

    def gate(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        return gated(activation, gate[..., None], x.unflatten(1, (gate.shape[1], -1))).flatten(1)

    def add_bias(self, x: Tensor, bias: Tensor) -> None:
        x.add_(bias)

    def project(self, x: Tensor, *weights: Tensor) -> list[Tensor]:
        return [linear(x, weight[0]) for weight in weights]

    def add_projection(self, total: Tensor, x: Tensor, weight: Tensor, scale: float = 1.0) -> None:
        total.add_(linear(x, weight[0]), alpha=scale)

    def add_mlp(self, total: Tensor, x: Tensor, mlp: Mlp, scale: float = 1.0) -> None:
        total.add_(run_mlp(x, mlp), alpha=scale)

    def add_experts(
        self, total: Tensor, x: Tensor, experts: Experts, scale: float = 1.0, routed_by: Tensor | None = None
    ) -> None:
        feed_forward.add_experts(total, x, x if routed_by is None else routed_by, experts, scale)

    def mix_streams(self, normed: Tensor, mix: StreamMix) -> tuple[Tensor, Tensor]:
        gates = linear(functional.silu(linear(normed, mix.down[0]) / mix.streams), mix.up[0]).sigmoid()
        mixed = (gates * normed).unflatten(1, (mix.streams, -1)).mean(dim=1)
        if mix.inject is None:
            return mixed, mixed[:, :0]
        return mixed, 2 * (linear(normed, mix.inject) / mix.streams).sigmoid()

    def inject(self, total: Tensor, x: Tensor, shares: Tensor) -> None:
        total.add_((shares[:, :, None] * x[:, None]).flatten(1))

    def gate_streams(self, value: Tensor, keys: Tensor, queries: Tensor) -> Tensor:
        width = value.shape[1]
        scores = (keys * queries).unflatten(1, (-1, width)).sum(dim=2, keepdim=True) / width**0.5
        roots: Tensor = scores.abs().clamp(min=1e-6).sqrt() * scores.sign()
        return (roots.sigmoid() * value[:, None]).flatten(1)

    def attention(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: str,
        sinks: Tensor | None = None,
        picks: list[Tensor] | None = None,
    ) -> Tensor:
        if len(q) < len(self._batch.tokens):
            return self.output_rows(self.attention(self._in_all_rows(q), k, v, layer, sinks))
        if layer in self._windows:
            return self._attend_in_window(q, k, v, layer, sinks)
        shape, groups = self._paged, self._batch.sequence_groups
        out = torch.empty_like(q)
        if k is not None and v is not None:
            self.store_kv(k, v, layer)
        q = attention.rotated_heads(q, shape, self._batch)
        if self._is_int8:
            q = attention.mix_int8(q, is_key=False)
        q = q.to(self._dtype)
        for group, mask in zip(groups, picks or [group.mask for group in groups], strict=True):
            kv = self.kv[group.keys, self._memory.number(layer)]
            if self._is_int8:
                kv = attention.load_int8(kv, self._dtype)
            group.rows.scatter(out, attention.attend(q[group.rows.indices], kv, mask, shape.scale, sinks))
        return out

    def store_kv(self, k: Tensor, v: Tensor, layer: str) -> None:
        kv = attention.keys_and_values(k, v, self._paged, self._batch)
        if self._is_int8:
            kv[:, :, 0] = attention.mix_int8(kv[:, :, 0], is_key=True)
            kv = attention.store_int8(kv)
        self.kv[self._batch.kv_indices, self._memory.number(layer)] = kv.to(self.kv.dtype)

    def pick_keys(self, q: Tensor, k: Tensor, norm: Tensor, eps: float, layer: str) -> list[Tensor]:
        stored = self.index[:, self._memory.number(layer)]
        return attention.pick_keys(q, k, norm, eps, stored, self._paged, self._batch)

    def delta_rule(
        self, qkv: Tensor, z: Tensor, beta: Tensor, dt: Tensor, rule: DeltaRule, layer: str
    ) -> Tensor:
        recur = partial(recurrence.delta_rule, rule=rule, half=self._dtype != torch.float32)
        out = self._recur(recur, layer, qkv, beta, dt)
        return self.rms_norm(out, rule.norm, rule.eps, rule.value_dim) * activate(rule.gate, z)

    def mamba2(self, xbc: Tensor, dt: Tensor, scan: Mamba2, layer: str) -> Tensor:
        return self._recur(partial(recurrence.mamba2, scan=scan), layer, xbc, dt)

    def convolve(
        self, x: Tensor, convolution: ShortConvolution, layer: str, own_taps: Tensor | None = None
    ) -> Tensor:
        if own_taps is not None:
            raise refusal(self.name, "the op convolve(own taps)")
        return self._recur(partial(recurrence.short_convolution, conv=convolution), layer, x)

    def _recur(self, recur: Callable[..., Tensor], layer: str, *inputs: Tensor) -> Tensor:
        states = self._layer_states(layer)
        return self._with_journal(
            lambda *x: recur(*x, states=states, groups=self._batch.span_groups), *inputs
        )

    @contextmanager
    def _loading(self, advice: str) -> Iterator[None]:
        try:
            yield
        except torch.OutOfMemoryError as error:
            raise ModelError(f"the weights do not fit in the memory of {self._device}: {advice}") from error

    def _reserve_kv(self, tokens: int) -> None:
        ((self._paged, layers),) = self._memory.paged_groups.items()  # `check_support` has refused more.
        sizes = tokens, len(layers)
        rows = *sizes, self._paged.kv_heads, 2, self._paged.row_bytes(self._kv_name)
        self.kv = torch.empty(rows, dtype=torch.int8, device=self._device)
        if not self._is_int8:
            self.kv = self.kv.view(self._kv_dtype)
        self.index = self.kv.new_empty(*sizes, self._paged.index_values, dtype=self._kv_dtype)

    @contextmanager
    def _preparing(self) -> Iterator[None]:
        """Launches what is inside on the prepare stream, which the main stream then joins by an event."""
        if not self._prepare:
            yield
            return
        main = torch.cuda.current_stream(self._device)
        self._prepare.wait_stream(main)
        with torch.cuda.stream(self._prepare):
            yield
        main.wait_event(self._prepare.record_event())

    def _pools_as_bytes(self) -> list[Tensor]:
        return [pool.view(torch.uint8) for pool in (self.kv, self.index) if pool.numel()]

    def _in_all_rows(self, x: Tensor) -> Tensor:
        """Spreads the output rows over all rows, with zeros between them."""
        return x.new_zeros(len(self._batch.tokens), x.shape[1]).index_copy_(0, self._batch.output_rows, x)

    def _begin(self, batch: Batch) -> None:
        if self.states.shape[1]:
            self.restore(batch)
        count = self._memory.recent.tokens
        recent = RecentTokens(batch, count, lambda slot: self._recent_tokens[slot]) if count else None
        self._batch = DeviceBatch(batch, self._page_size, self._device, recent)

    def _layer_states(self, layer: str) -> Tensor:
        """Returns a view of the layer's part of every slot."""
        own = self._state_ranges[layer]
        return self.states[:, own.start // 4 : own.stop // 4]

    def _attend_in_window(
        self, q: Tensor, k: Tensor | None, v: Tensor | None, layer: str, sinks: Tensor | None
    ) -> Tensor:
        shape, stored, batch = self._memory.attention(layer), self._windows[layer], self._batch
        if k is not None and v is not None:
            stored[batch.window_indices] = attention.keys_and_values(k, v, shape, batch).to(stored.dtype)
        q = attention.rotated_heads(q, shape, batch).to(self._dtype)
        return attention.attend_in_window(q, stored, shape, batch, sinks).flatten(1).float()

    def _ring_rows(self, window: Window, stop: int) -> Iterator[tuple[Tensor, Tensor, Tensor, int]]:
        """Yields each layer's pool as bytes, its window's rows there and in a ring, and its size."""
        for layer, stored in self._windows.items():
            size = self._memory.attention(layer).window
            start = max(stop - size, window.first * BLOCK_TOKENS)
            indices = torch.from_numpy(window.indices(start, stop))
            yield stored.flatten(1).view(torch.uint8), indices, torch.arange(start, stop) % size, size

    def _with_journal(self, recur: Callable[..., T], *inputs: Tensor) -> T:
        if len(drafts := self._batch.draft_rows):
            self._journal.append((recur, [x[drafts] for x in inputs]))
        return recur(*inputs)

    def _synchronise(self) -> None:
        """Waits for the device, so that the disk tier's threads may read."""
        if self._prepare:
            torch.cuda.current_stream(self._device).synchronize()
