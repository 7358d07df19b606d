"""The Ops protocol in torch."""

from collections.abc import Callable, Iterator, Sequence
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
from warmstate.kernels.ops import CONV_TAPS, DeltaRule, Mamba2, MemoryShape, Mlp, Origin, Role
from warmstate.kernels.torch.batch import DeviceBatch, StateRows
from warmstate.kernels.torch.scan import chunked_scan, delta_scan
from warmstate.plan import NO_SLOT

ARITHMETIC_VERSION = 1
ROWS_PER_READ = 4096
HISTORY = CONV_TAPS - 1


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
        self._shape, self._page_size, heads = shape, page_size, shape.attention
        try:
            sizes = extents * extent_tokens, shape.attention_layers, heads.kv_heads, 2, heads.head_dim
            self.kv = torch.empty(sizes, dtype=self._kv_dtype, device=self._device)
            self.states = torch.empty(
                slots, shape.state_layers, shape.layer_state_floats, device=self._device
            )
        except RuntimeError as error:
            raise ModelError(
                "the device cannot reserve twice the cache budget: lower --cache-memory"
            ) from error
        self._frequencies = torch.tensor(heads.rope_frequencies, dtype=torch.float32, device=self._device)

    @torch.no_grad()
    def run(self, forward: Callable[[], Tensor], batch: Batch) -> Floats:
        if self._shape.state_layers:
            self.restore(batch)
        self._batch = DeviceBatch(batch, self._page_size, self._device)
        logits = forward()
        if self._prepare:
            torch.cuda.current_stream(self._device).synchronize()  # the disk tier's threads may now read
        return logits.cpu().numpy()

    def progress(self) -> int:
        return self._blocks_begun

    def restore(self, batch: Batch) -> None:
        """Gives each sequence's first run its state. On CUDA the host waits for none of it."""
        main = torch.cuda.current_stream(self._device) if self._prepare else None
        if self._prepare and main:
            self._prepare.wait_stream(main)
        with torch.cuda.stream(self._prepare) if self._prepare else nullcontext():
            for run in (sequence.runs[0] for sequence in batch.sequences):
                if run.source == NO_SLOT:
                    self.states[run.slot].zero_()
                elif run.source != run.slot:
                    self.states[run.slot].copy_(self.states[run.source])
        if self._prepare and main:
            main.wait_event(self._prepare.record_event())

    def release(self, extents: Sequence[int], slots: Sequence[int]) -> None:
        """Torch cannot hand back part of a tensor."""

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

    def scope(self) -> AbstractContextManager[None]:
        self._blocks_begun += 1
        return nullcontext()

    def embed(self, table: Tensor, scale: float) -> Tensor:
        return table[self._batch.tokens].float() * scale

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

    def add_mlp(
        self, total: Tensor, x: Tensor, mlp: Mlp, scale: float = 1.0, gate: Tensor | None = None
    ) -> None:
        total.add_(_mlp(x, mlp, 0) if gate is None else _mlp(x, mlp, 0) * gate.sigmoid(), alpha=scale)

    def add_experts(
        self, total: Tensor, x: Tensor, scores: Tensor, mlp: Mlp, top_k: int, normalise: bool, scale: float
    ) -> None:
        weights, chosen = scores.softmax(dim=1).topk(top_k, dim=1)
        weights = (weights / weights.sum(dim=1, keepdim=True) if normalise else weights).flatten()
        counts = chosen.flatten().bincount().tolist()
        for expert, pairs in enumerate(chosen.flatten().argsort().split(counts)):
            if len(pairs):
                total.index_add_(
                    0,
                    pairs // top_k,
                    _mlp(x[pairs // top_k], mlp, expert) * weights[pairs, None],
                    alpha=scale,
                )

    def attention(self, q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        shape, out = self._shape.attention, torch.empty_like(q)
        q, k, v = (x.unflatten(1, (-1, shape.head_dim)) for x in (q, k, v))  # [tokens, heads, head_dim]
        q, k = self._rotate(q).to(self._dtype), self._rotate(k)
        self.kv[self._batch.indices, layer] = torch.stack([k, v], dim=2).to(self._kv_dtype)
        for rows in self._batch.attention:
            keys, values = self.kv[rows.keys, layer].to(self._dtype).transpose(1, 2).unbind(3)
            queries = q[rows.runs.tokens].transpose(1, 2)  # [rows, heads, tokens, head_dim]
            mixed = functional.scaled_dot_product_attention(
                queries, keys, values, rows.mask, scale=shape.scale, enable_gqa=True
            )
            rows.runs.scatter(out, mixed.transpose(1, 2))
        return out

    def delta_rule(
        self, qkv: Tensor, z: Tensor, beta: Tensor, dt: Tensor, rule: DeltaRule, layer: int
    ) -> Tensor:
        out, keys, group = (
            torch.empty_like(z),
            rule.key_heads * rule.key_dim,
            rule.value_heads // rule.key_heads,
        )
        log_decay, beta = rule.decay * functional.softplus(dt + rule.dt_bias), beta.sigmoid()
        heads = torch.arange(rule.value_heads, device=self._device)
        key_head = heads % rule.key_heads if rule.tiled else heads // group
        for rows, mixed, state in self._convolved(qkv, rule.conv, 0.0, layer):
            q, k = (mixed[..., start : start + keys].unflatten(2, (-1, rule.key_dim)) for start in (0, keys))
            q, k = (
                (x * (x.square().sum(dim=3, keepdim=True) + 1e-6).rsqrt())[:, :, key_head] for x in (q, k)
            )
            v, state = (
                mixed[..., 2 * keys :].unflatten(2, (-1, rule.value_dim)),
                state.unflatten(1, (-1, rule.key_dim, rule.value_dim)),
            )
            factors = (x[rows.runs.tokens] * rows.runs.real[..., None] for x in (log_decay, beta))
            y, state = delta_scan(
                q * rule.key_dim**-0.5,
                k,
                v,
                next(factors),
                next(factors),
                state,
                self._dtype != torch.float32,
            )
            self._keep(rows, layer, state, y, out)
        return self.rms_norm(out, rule.norm, rule.eps, rule.value_dim) * functional.silu(z)

    def mamba2(self, xbc: Tensor, dt: Tensor, scan: Mamba2, layer: int) -> Tensor:
        inner = scan.heads * scan.head_dim
        out, step = (
            xbc.new_empty(len(xbc), inner),
            functional.softplus(dt + scan.dt_bias).clamp(*scan.dt_limits),
        )
        for rows, mixed, state in self._convolved(xbc, scan.conv, scan.conv_bias, layer):
            x, shared = (
                mixed[..., :inner].unflatten(2, (-1, scan.head_dim)),
                mixed[..., inner:].unflatten(2, (2, -1, scan.state_dim)),
            )
            b, c = shared.repeat_interleave(scan.heads // scan.groups, dim=3).unbind(2)
            gain, state = (
                step[rows.runs.tokens] * rows.runs.real[..., None],
                state.unflatten(1, (-1, scan.state_dim, scan.head_dim)),
            )
            y, state = chunked_scan(c, b, x, scan.decay * gain, gain, state, corrects=False)
            self._keep(rows, layer, state, y + scan.skip[:, None] * x, out)
        return out

    def _convolved(
        self, x: Tensor, taps: Tensor, bias: Tensor | float, layer: int
    ) -> Iterator[tuple[StateRows, Tensor, Tensor]]:
        """For each wave of rows: silu(convolution) as [rows, tokens, channels], and the flat
        recurrent state.
        """
        history = HISTORY * x.shape[1]
        for rows in self._batch.waves:
            state, tokens = self.states[rows.read, layer], rows.runs.tokens.shape[1]
            window = torch.cat([state[:, :history].unflatten(1, (HISTORY, -1)), x[rows.runs.tokens]], dim=1)
            last = rows.runs.lengths[:, None, None] + torch.arange(HISTORY, device=self._device)[:, None]
            self.states[rows.write, layer, :history] = window.take_along_dim(last, dim=1).flatten(1)
            mixed = torch.stack([window[:, tap : tap + tokens] * taps[tap] for tap in range(CONV_TAPS)]).sum(
                dim=0
            )
            yield rows, functional.silu(mixed + bias), state[:, history:]

    def _keep(self, rows: StateRows, layer: int, state: Tensor, y: Tensor, out: Tensor) -> None:
        self.states[rows.write, layer, -self._shape.ssm_floats :] = state.flatten(1)
        rows.runs.scatter(out, y)

    def _rotate(self, x: Tensor) -> Tensor:
        pairs = len(self._frequencies)
        angles = self._batch.positions[:, None, None].float() * self._frequencies
        first, second, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
        scale = self._shape.attention.rope_scale
        cosine, sine = angles.cos() * scale, angles.sin() * scale
        return torch.cat([first * cosine - second * sine, second * cosine + first * sine, rest], dim=2)


def _linear(x: Tensor, weight: Tensor) -> Tensor:
    return functional.linear(x.to(weight.dtype), weight).float()


def _mlp(x: Tensor, mlp: Mlp, expert: int) -> Tensor:
    return _linear(
        functional.silu(_linear(x, mlp.gate[expert])) * _linear(x, mlp.up[expert]), mlp.down[expert]
    )
