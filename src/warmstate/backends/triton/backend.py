"""Implements the Ops protocol in Triton. Torch only holds, copies, converts, sorts and adds biases."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from warmstate.backends import ops
from warmstate.backends.activation import Activation
from warmstate.backends.batch import Batch
from warmstate.backends.cpu.weights.formats import WIDENED
from warmstate.backends.cpu.weights.layout import QUANTISED_FORMATS
from warmstate.backends.draws import Draw
from warmstate.backends.matrix import FLOAT_TYPES, FP8_TYPES, TERNARY_TYPES, Bytes, Floats, Matrix
from warmstate.backends.memory import MemoryShape
from warmstate.backends.ops import DeltaRule, Experts, Mamba2, Mlp, Origin, Role
from warmstate.backends.support import refusal
from warmstate.backends.torch.backend import TorchBackend
from warmstate.backends.triton import attention, matmul, recurrence, rowwise, sampling
from warmstate.backends.triton.pool import PageTables, Pool, lines_needed, upload
from warmstate.backends.triton.step import Graphs, Step, Table, step_tables
from warmstate.backends.triton.weights import Weight, load_weight
from warmstate.cache.allocator import Units
from warmstate.cache.spans import NO_SLOT
from warmstate.errors import ModelError

NUMERICS_VERSION = 1
LEAST_CAPABILITY = (8, 0)  # Earlier cards have no bfloat16 on tensor cores.
_Entry = tuple[Callable[..., Tensor], list[Tensor]]  # This pairs a recurrence with its draft rows' inputs.


class _Pass(NamedTuple):
    output: Tensor
    has_all_rows: bool  # Otherwise it has only the output rows.
    journal: list[_Entry]


class TritonBackend(TorchBackend):
    name = "triton"

    def __init__(self, threads: int, kv_dtype: str, device: str | None, quantize: str | None) -> None:
        super().__init__(threads, kv_dtype, device)
        self._check_device()
        self._quantize = quantize
        self._table: tuple[Matrix, Weight] | None = None
        self._graphs = Graphs(self._device)
        self._last: _Pass | None = None
        self._last_graph: Hashable = None
        # These belong to the pass that is being launched.
        self._step: Step
        self._entries: list[_Entry] = []
        self._has_all_rows = True
        self._device_inputs: Tensor | None = None
        self._image_rows: Sequence[tuple[int, Floats]] = ()

    def _check_device(self) -> None:
        if triton.knobs.runtime.interpret:
            if self._device.type != "cpu":
                raise ModelError("TRITON_INTERPRET is set, and Triton's interpreter needs --device cpu")
        elif self._device.type != "cuda":
            raise ModelError(
                "the triton backend needs an NVIDIA GPU and a CUDA build of torch: try --backend cpu"
            )
        elif torch.cuda.get_device_capability(self._device) < LEAST_CAPABILITY:
            raise ModelError("the triton backend needs an Ampere GPU or a later one: try --backend torch")

    def matrix(self, source: Matrix, role: Role = "body", experts: int = 1) -> ops.Weight:
        format_name = self._format_of(source)
        if self._quantize and role != "exact" and source.dtype in FLOAT_TYPES:
            return self._load(source, QUANTISED_FORMATS[self._quantize][role], experts, self._dtype)
        if self._table and self._table[0] is source:  # The output matrix is tied.
            return self._table[1]
        operands = torch.float32 if role == "exact" else self._dtype
        return self._load(source, format_name, experts, operands)

    def table(self, source: Matrix) -> ops.Weight:
        self._table = source, self._load(source, self._format_of(source), 1, self._dtype)
        return self._table[1]

    def _format_of(self, source: Matrix) -> str:
        if source.dtype in FP8_TYPES or source.scales or source.hadamard:
            lack = "rotated weights" if source.hadamard else "FP8 weights and separate scales"
            raise refusal(self.name, lack, "torch")
        return "TERNARY" if source.dtype in TERNARY_TYPES else WIDENED.get(source.dtype, source.dtype)

    def finish_loading(self, origin: Origin, numerics: int | None = None) -> str:
        """Names the compiler and the card too, since another may round differently."""
        origin.check_unchanged()
        target = "interpreter"
        if self._device.type == "cuda":
            target = "sm_{}{}".format(*torch.cuda.get_device_capability(self._device))
        rounded_by = f" torch={torch.__version__}" if self._quantize else ""
        versions = f"arithmetic={NUMERICS_VERSION}{rounded_by}"
        return f"triton {triton.__version__} {target} {self._dtype} {versions} {self._digest.hexdigest()}"

    def slot_bytes(self, memory: MemoryShape) -> int:
        line_bytes = memory.kv_bytes_per_token(self._kv_name)
        return -(-memory.state_bytes(self._kv_name) // line_bytes) * line_bytes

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
        slot_lines = self.slot_bytes(memory) // memory.kv_bytes_per_token(self._kv_name)
        try:
            self._reserve_kv(lines_needed(extents, extent_tokens, slots, slot_lines))
        except RuntimeError as error:
            raise ModelError("the device cannot reserve the cache budget: lower --cache-memory") from error
        self.pool = Pool(self.kv, extents, extent_tokens, slots, slot_lines)
        self._page_tables = PageTables(self.pool, page_size)

    def run(self, forward: Callable[[], Tensor], batch: Batch) -> Floats:
        return self.to_host(self.run_rows(forward, batch))

    def run_rows(self, forward: Callable[[], Tensor], batch: Batch) -> Tensor:
        def launch(step: Step) -> _Pass:
            self._step = step
            self._entries = []
            self._has_all_rows = True
            output = forward()
            return _Pass(output, self._has_all_rows, self._entries)

        with self._launching():
            if self._page_tables.update(batch.sequences):
                self._graphs.clear()
            self._image_rows = batch.image_rows
            own_inputs = batch.device_inputs
            self._device_inputs = None if own_inputs is None else self._graphs.held(own_inputs)
            kind = None if batch.image_rows else forward
            self._last = self._graphs.run(kind, self._prepared(batch), launch)
            self._last_graph = self._graphs.last_key
            self._synchronise()
        return self._last.output[: len(batch.tokens if self._last.has_all_rows else batch.output_rows)]

    def multiply(self, x: Floats, weight: ops.Weight, outputs: int, cap: float = 0.0) -> Floats:
        return self.to_host(self.multiply_rows(self.from_host(x), weight, outputs, cap))

    def multiply_rows(self, x: Tensor, weight: Weight, outputs: int, cap: float) -> Tensor:
        assert not cap
        with self._launching():
            return matmul.product(x, weight, outputs)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(parts))

    def set_inputs(self, batch: Batch, first_columns: Floats, last_columns: Tensor) -> None:
        batch.inputs, batch.device_inputs = first_columns, last_columns

    def draw(self, rows: Sequence[Tensor], draws: Sequence[Draw], known_tokens: int) -> list[int]:
        with self._launching():
            return sampling.draw(rows, draws, known_tokens)

    def to_host(self, x: Tensor) -> Floats:
        return x.cpu().numpy()

    def from_host(self, x: Floats) -> Tensor:
        return upload(x, self._device)

    def replay(self, batch: Batch, journal_rows: Sequence[int]) -> None:
        if not (self._last and (journal := self._last.journal)):
            return

        def launch(step: Step) -> None:
            for recur, inputs in journal:
                recur(*(x.index_select(0, step.journal_rows) for x in inputs), step=step)

        firsts = zip(batch.sequences, journal_rows, strict=True)
        rows = [first + row for sequence, first in firsts for row in range(sequence.rows)]
        with self._launching():
            # Only a graph's journal is in the same place each time.
            self._graphs.run(self._last_graph, self._prepared(batch, rows), launch)
            self._synchronise()

    def restore(self, batch: Batch) -> None:
        for sequence in batch.sequences:
            for span in sequence.spans:
                if span.slot != NO_SLOT:
                    self.pool.slot_lines(span.slot)
        with self._preparing():
            for sequence in batch.sequences:
                span = sequence.spans[0]
                if span.source != span.slot:
                    self.pool.copy_state(span.slot, span.source)

    def release(self, units: Units) -> None:
        if units.extents or units.slots:
            self.pool.release(units.extents, units.slots)
        if units.extents:
            self._page_tables.forget()

    def read_kv(self, indices: NDArray[np.int64]) -> Bytes:
        return super().read_kv(self.pool.token_lines(indices).astype(np.int64))

    def write_kv(self, indices: NDArray[np.int64], data: Bytes) -> None:
        super().write_kv(self.pool.token_lines(indices).astype(np.int64), data)

    def read_state(self, slot: int) -> Bytes:
        lines = self.pool.floats.view(torch.uint8).index_select(0, self.pool.slot_lines(slot))
        return lines.flatten().cpu().numpy()

    def write_state(self, slot: int, data: Bytes) -> None:
        lines = self.pool.slot_lines(slot).long()
        values = torch.from_numpy(data).to(self._device).view(len(lines), -1)
        self.pool.floats.view(torch.uint8).index_copy_(0, lines, values)

    def close(self) -> None:
        self._graphs.clear()
        self._table = self._last = None
        self._entries = []
        for name in ("pool", "_page_tables"):
            vars(self).pop(name, None)
        super().close()

    def embed(self, table: ops.Weight, scale: float) -> Tensor:
        rows = matmul.embed(self._step.tokens, table, scale)
        for first_row, embedded in self._image_rows:
            rows[first_row : first_row + len(embedded)] = upload(embedded, self._device)
        return rows

    def inputs(self, width: int) -> Tensor:
        if self._device_inputs is None:
            return self._step.inputs
        return torch.cat([self._step.inputs, self._device_inputs[: len(self._step.inputs)]], dim=1)

    def output_rows(self, x: Tensor) -> Tensor:
        self._has_all_rows = False
        return x.index_select(0, self._step.output_rows)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, group: int = 0) -> Tensor:
        return rowwise.rms_norm(x, weight, eps, group or x.shape[1])

    def gate(self, x: Tensor, gate: Tensor, activation: Activation) -> Tensor:
        return rowwise.gated(x, gate, activation)

    def project(self, x: Tensor, *weights: ops.Weight) -> list[Tensor]:
        operands = {dtype: x.to(dtype) for dtype in dict.fromkeys(weight.operands for weight in weights)}
        return [matmul.product(operands[weight.operands], weight) for weight in weights]

    def add_projection(self, total: Tensor, x: Tensor, weight: ops.Weight, scale: float = 1.0) -> None:
        rowwise.sum_parts(matmul.partial_products(x, weight), total, scale)

    def add_mlp(self, total: Tensor, x: Tensor, mlp: Mlp, scale: float = 1.0) -> None:
        rowwise.sum_parts(matmul.mlp_parts(x, mlp), total, scale)

    def add_experts(
        self, total: Tensor, x: Tensor, experts: Experts, scale: float = 1.0, routed_by: Tensor | None = None
    ) -> None:
        matmul.add_experts(total, x, experts, scale)

    def attention(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: str,
        sinks: Tensor | None = None,
        picks: list[Tensor] | None = None,
    ) -> Tensor:
        assert k is not None and v is not None
        self.store_kv(k, v, layer)
        kv, lines = self.kv[:, self._memory.number(layer)], self._page_tables.lines
        return attention.attend(q, kv, lines, self._step, self._paged, self._dtype)

    def store_kv(self, k: Tensor, v: Tensor, layer: str) -> None:
        attention.store_kv(k, v, self.kv[:, self._memory.number(layer)], self._step)

    def delta_rule(
        self, qkv: Tensor, z: Tensor, beta: Tensor, dt: Tensor, rule: DeltaRule, layer: str
    ) -> Tensor:
        out = self._recur(partial(recurrence.delta_rule, rule=rule), layer, qkv, beta, dt)
        return rowwise.rms_norm(out, rule.norm, rule.eps, rule.value_dim, (z, rule.gate), self._dtype)

    def mamba2(self, xbc: Tensor, dt: Tensor, scan: Mamba2, layer: str) -> Tensor:
        return self._recur(partial(recurrence.mamba2, config=scan), layer, xbc.contiguous(), dt)

    def _recur(self, recur: Callable[..., Tensor], layer: str, *inputs: Tensor) -> Tensor:
        recur = partial(recur, layer=self._memory.number(layer), pool=self.pool)
        if len(drafts := self._step.draft_rows):
            self._entries.append((recur, [x.index_select(0, drafts) for x in inputs]))
        return recur(*inputs, step=self._step)

    def _load(self, source: Matrix, format_name: str, experts: int, operands: torch.dtype) -> Weight:
        self._digest.update(f"{source.dtype} {format_name}".encode())
        with self._loading("try --quantize, or a smaller GGUF file"):
            return load_weight(source, format_name, experts, operands, self._device, self._digest.update)

    def _prepared(self, batch: Batch, journal_rows: Sequence[int] = ()) -> dict[str, Table]:
        """Restores the states, and returns the step's tables."""
        if self._memory.state_layers:
            self.restore(batch)
        heads = self._paged
        tile_rows = attention.tile_of(heads, self._dtype).queries // (heads.heads // heads.kv_heads)
        return step_tables(
            batch, self.pool.token_lines(batch.kv_indices), heads.rotation, tile_rows, journal_rows
        )

    @contextmanager
    def _launching(self) -> Iterator[None]:
        """Triton launches on the thread's current device, wherever its arguments are."""
        with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
            yield
