"""The Ops protocol in torch."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Literal

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from warmstate.errors import ModelError, first_line
from warmstate.kernels.batch import Batch
from warmstate.kernels.matrix import Bytes, Floats, Matrix
from warmstate.kernels.ops import DeltaRule, Experts, Mamba2, MemoryShape, Mlp, Origin, Role
from warmstate.kernels.torch import recurrence
from warmstate.kernels.torch.batch import DeviceBatch
from warmstate.plan import NO_SLOT

ARITHMETIC_VERSION = 1
ROWS_PER_READ = 4096


class TorchBackend:
    def __init__(self, threads: int, kv_dtype: str, device: str | None) -> None:
        try:
            self._device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
            torch.zeros(1, device=self._device)
        except (RuntimeError, AssertionError) as error:
            raise ModelError(f"cannot use the device {device!r}: {first_line(error)}") from error
        torch.set_num_threads(threads)
        self._kv_dtype = torch.float32 if kv_dtype == "float32" else torch.bfloat16
        self._dtype = torch.float32 if self._device.type == "cpu" else self._kv_dtype  # CPUs are slow in bf16
        self._prepare = torch.cuda.Stream(self._device) if self._device.type == "cuda" else None
        self._digest = xxhash.xxh3_128()
        self._blocks_begun = 0
        self._batch: DeviceBatch
        self._journal: list[tuple[Callable[..., Tensor], list[Tensor]]] = []  # recurrences, with inputs

    def matrix(self, source: Matrix, role: Role = "body", experts: int = 1) -> Tensor:
        """[experts, outputs, inputs]"""
        weight = torch.empty(
            source.rows,
            source.columns,
            dtype=torch.float32 if role == "exact" else self._dtype,
            device=self._device,
        )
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

    def finish_loading(self, origin: Origin, arithmetic: int | None = None) -> str:
        origin.check_unchanged()
        weights = self._digest.hexdigest()
        return f"torch {self._device.type} {self._dtype} arithmetic={ARITHMETIC_VERSION} {weights}"

    def older_arithmetic(self) -> list[int]:
        return []

    def free_device_bytes(self) -> int | None:
        return torch.cuda.mem_get_info(self._device)[0] if self._device.type == "cuda" else None

    def slot_bytes(self, shape: MemoryShape) -> int:
        return shape.state_bytes

    def allocate(
        self, shape: MemoryShape, page_size: int, extent_tokens: int, extents: int, slots: int
    ) -> None:
        self._shape = shape
        self._page_size = page_size
        heads = shape.attention
        try:
            sizes = extents * extent_tokens, shape.attention_layers, heads.kv_heads, 2, heads.head_dim
            self.kv = torch.empty(sizes, dtype=self._kv_dtype, device=self._device)
            # One more, which NO_SLOT names as an index: drafts leave their state there, and nobody reads it.
            self.states = torch.empty(
                slots + 1, shape.state_layers, shape.layer_state_floats, device=self._device
            )
        except RuntimeError as error:
            raise ModelError(
                "the device cannot reserve twice the cache budget: lower --cache-memory"
            ) from error

    @torch.no_grad()
    def run(self, forward: Callable[[], Tensor], batch: Batch) -> Floats:
        if self._shape.state_layers:
            self.restore(batch)
        self._batch = DeviceBatch(batch, self._page_size, self._device)
        self._journal = []
        output = forward()
        self._synchronise()
        return output.cpu().numpy()

    @torch.no_grad()
    def multiply(self, x: Floats, weight: Tensor, outputs: int, cap: float = 0.0) -> Floats:
        return _linear(torch.from_numpy(x).to(self._device), weight[0, :outputs]).cpu().numpy()

    @torch.no_grad()
    def replay(self, batch: Batch, journal_rows: Sequence[int]) -> None:
        if not self._journal:
            return
        self.restore(batch)
        self._batch = DeviceBatch(batch, self._page_size, self._device)
        firsts = zip(batch.sequences, journal_rows, strict=True)
        rows = [first + row for sequence, first in firsts for row in range(sequence.rows)]
        for recur, inputs in self._journal:
            recur(*(x[rows] for x in inputs))
        self._synchronise()

    def progress(self) -> int:
        return self._blocks_begun

    def restore(self, batch: Batch) -> None:
        """Gives each sequence's first span its state. On CUDA the host waits for none of it."""
        main = torch.cuda.current_stream(self._device) if self._prepare else None
        if self._prepare and main:
            self._prepare.wait_stream(main)
        with torch.cuda.stream(self._prepare) if self._prepare else nullcontext():
            for sequence in batch.sequences:
                span = sequence.spans[0]
                if span.source == NO_SLOT:
                    self.states[span.slot].zero_()
                elif span.source != span.slot:
                    self.states[span.slot].copy_(self.states[span.source])
        if self._prepare and main:
            main.wait_event(self._prepare.record_event())

    def release(self, extents: Sequence[int], slots: Sequence[int]) -> None:
        """Torch cannot hand back part of a tensor."""

    def expect(self, tokens: Sequence[int]) -> None:
        """The embedding is in memory already."""

    def make_resident(self, slots: Sequence[int]) -> None:
        """Device memory is resident from the start."""

    def read_kv(self, indices: NDArray[np.int64]) -> Bytes:
        return self.kv[torch.from_numpy(indices)].flatten(1).view(torch.uint8).cpu().numpy()

    def write_kv(self, indices: NDArray[np.int64], data: Bytes) -> None:
        if len(indices):
            rows = torch.from_numpy(data).view(self._kv_dtype).view(-1, *self.kv.shape[1:])
            self.kv[torch.from_numpy(indices)] = rows.to(self._device)

    def read_state(self, slot: int) -> Bytes:
        return self.states[slot].flatten().view(torch.uint8).cpu().numpy()

    def write_state(self, slot: int, data: Bytes) -> None:
        self.states[slot].copy_(torch.from_numpy(data).view(torch.float32).view(self.states.shape[1:]))

    def close(self) -> None:
        self.kv = self.states = torch.empty(0)
        self._journal = []
        if self._device.type == "cuda":
            torch.cuda.empty_cache()  # or torch would keep the memory from other processes

    def scope(self) -> AbstractContextManager[None]:
        self._blocks_begun += 1
        return nullcontext()

    def embed(self, table: Tensor, scale: float) -> Tensor:
        rows = table[self._batch.tokens].float() * scale
        for first_row, embedded in self._batch.image_rows:
            rows[first_row : first_row + len(embedded)] = torch.from_numpy(embedded)
        return rows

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

    def gate(self, x: Tensor, gate: Tensor, activation: Literal["sigmoid", "silu"]) -> Tensor:
        return x * (functional.silu(gate) if activation == "silu" else gate.sigmoid())

    def add_bias(self, x: Tensor, bias: Tensor) -> None:
        x.add_(bias)

    def project(self, x: Tensor, *weights: Tensor) -> list[Tensor]:
        return [_linear(x, weight[0]) for weight in weights]

    def add_projection(self, total: Tensor, x: Tensor, weight: Tensor, scale: float = 1.0) -> None:
        total.add_(_linear(x, weight[0]), alpha=scale)

    def add_mlp(self, total: Tensor, x: Tensor, mlp: Mlp, scale: float = 1.0) -> None:
        total.add_(_mlp(x, mlp, 0), alpha=scale)

    def add_experts(self, total: Tensor, x: Tensor, experts: Experts, scale: float = 1.0) -> None:
        top_k = experts.top_k
        weights, chosen = _linear(x, experts.router[0]).softmax(dim=1).topk(top_k, dim=1)
        if experts.normalise:
            weights = weights / weights.sum(dim=1, keepdim=True)
        choices_by_expert = chosen.flatten().argsort().split(chosen.flatten().bincount().tolist())
        for expert, choices in enumerate(choices_by_expert):
            if len(choices):
                rows = choices // top_k
                weighted = _mlp(x[rows], experts.routed, expert) * weights.flatten()[choices, None]
                total.index_add_(0, rows, weighted, alpha=scale)
        if experts.shared is not None:
            out = _mlp(x, experts.shared, 0)
            if experts.shared_gate is not None:
                out = out * _linear(x, experts.shared_gate[0]).sigmoid()
            total.add_(out, alpha=scale)

    def attention(self, q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        shape = self._shape.attention
        out = torch.empty_like(q)
        self.store_kv(k, v, layer)
        q = self._rotate(q.unflatten(1, (-1, shape.head_dim))).to(self._dtype)  # [rows, heads, head_dim]
        for group in self._batch.sequence_groups:
            keys, values = self.kv[group.keys, layer].to(self._dtype).transpose(1, 2).unbind(3)
            queries = q[group.rows.indices].transpose(1, 2)  # [sequences, heads, tokens, head_dim]
            mixed = functional.scaled_dot_product_attention(
                queries, keys, values, group.mask, scale=shape.scale, enable_gqa=True
            )
            group.rows.scatter(out, mixed.transpose(1, 2))
        return out

    def store_kv(self, k: Tensor, v: Tensor, layer: int) -> None:
        k, v = (x.unflatten(1, (-1, self._shape.attention.head_dim)) for x in (k, v))
        self.kv[self._batch.kv_indices, layer] = torch.stack([self._rotate(k), v], dim=2).to(self._kv_dtype)

    def delta_rule(
        self, qkv: Tensor, z: Tensor, beta: Tensor, dt: Tensor, rule: DeltaRule, layer: int
    ) -> Tensor:
        half = self._dtype != torch.float32

        def recur(qkv: Tensor, beta: Tensor, dt: Tensor) -> Tensor:
            states = self.states[:, layer]
            return recurrence.delta_rule(qkv, beta, dt, rule, states, self._batch.span_groups, half)

        out = self._with_journal(recur, qkv, beta, dt)
        return self.rms_norm(out, rule.norm, rule.eps, rule.value_dim) * functional.silu(z)

    def mamba2(self, xbc: Tensor, dt: Tensor, scan: Mamba2, layer: int) -> Tensor:
        def recur(xbc: Tensor, dt: Tensor) -> Tensor:
            return recurrence.mamba2(xbc, dt, scan, self.states[:, layer], self._batch.span_groups)

        return self._with_journal(recur, xbc, dt)

    def _with_journal(self, recur: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        if len(drafts := self._batch.draft_rows):
            self._journal.append((recur, [x[drafts] for x in inputs]))
        return recur(*inputs)

    def _synchronise(self) -> None:
        """After it, the disk tier's threads may read."""
        if self._prepare:
            torch.cuda.current_stream(self._device).synchronize()

    def _rotate(self, x: Tensor) -> Tensor:
        cosine, sine = self._batch.angles(self._shape.attention.rotation)[:, None].unbind(2)
        pairs = cosine.shape[-1]
        first, second, rest = x.tensor_split([pairs, 2 * pairs], dim=2)
        return torch.cat([first * cosine - second * sine, second * cosine + first * sine, rest], dim=2)


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    return functional.linear(x.to(weight.dtype), weight).float()


def _mlp(x: Tensor, mlp: Mlp, expert: int) -> Tensor:
    hidden = functional.silu(_linear(x, mlp.gate[expert])) * _linear(x, mlp.up[expert])
    return _linear(hidden, mlp.down[expert])
