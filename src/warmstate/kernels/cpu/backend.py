"""The Ops protocol on the CPU. Each op records jobs; `run` then executes a whole step in one call."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import xxhash
from numpy.typing import NDArray
from tqdm import tqdm

from warmstate.errors import ModelError
from warmstate.kernels.batch import Batch
from warmstate.kernels.cpu.matmul.products import Products, row_tasks
from warmstate.kernels.cpu.ops import attention, recurrence, rowwise
from warmstate.kernels.cpu.runtime import pools
from warmstate.kernels.cpu.runtime.compiler import Compiler
from warmstate.kernels.cpu.runtime.host import HOST
from warmstate.kernels.cpu.runtime.program import Buffer, Program, Shape, new_arena, shape_of
from warmstate.kernels.cpu.runtime.threads import Threads
from warmstate.kernels.cpu.weights.store import Packed, WeightStore
from warmstate.kernels.matrix import Bytes, Floats, Matrix
from warmstate.kernels.ops import DeltaRule, Mamba2, MemoryShape, Mlp, Origin, Role

# Stored cache entries are keyed on it. A change that could move a bit makes a new version, and keeps the old.
# 2: a bf16 matrix that 12 bits would make larger stays in 16, and so adds its tiny weights in their order.
ARITHMETIC_VERSION = 2
KEPT_PROGRAMS = 16
CONV_TASK_CHANNELS = 256


def _check_width(what: str, width: int, limit: int | None = None) -> None:
    if width % 16 or (limit and width > limit):
        at_most = f", at most {limit}" if limit else ""
        raise ModelError(f"the CPU backend needs {what} to be a multiple of 16{at_most}, not {width}")


class CpuBackend:
    def __init__(self, threads: int, kv_dtype: str, quantize: str | None, progress: bool) -> None:
        self._kv_dtype, self._progress = kv_dtype, progress
        self._bar: tqdm[Any] | None = None
        self._compiler = Compiler(self._show_compiling)
        self._threads = Threads(threads, self._compiler)
        self._store = WeightStore(quantize, self._compiler, self._threads, progress)
        self._products = Products(self._compiler, threads)
        self._vectors = xxhash.xxh3_128()
        self._arena = new_arena()
        self._programs: OrderedDict[Shape, Program] = OrderedDict()
        self.pools: pools.Pools
        self._program: Program

    def matrix(self, source: Matrix, role: Role = "body", experts: int = 1) -> Packed:
        return self._store.add(source, role, experts)

    def table(self, source: Matrix) -> Matrix:
        _check_width("the hidden size", source.columns)
        return self._store.add_table(source)

    def vector(self, values: Floats) -> Floats:
        values = np.ascontiguousarray(values, np.float32)
        self._vectors.update(values.tobytes())
        return values

    def finish_loading(self, origin: Origin, arithmetic: int | None = None) -> str:
        weights = self._store.open(origin, may_grow=arithmetic == 1)
        # Most models get the same bits from every version, and so keep the first one's fingerprint.
        version = ARITHMETIC_VERSION if self.older_arithmetic() else 1
        return f"cpu lanes={HOST.lanes} arithmetic={version} {weights} {self._vectors.hexdigest()}"

    def older_arithmetic(self) -> list[int]:
        return [1] if self._store.left_12_bits else []

    def free_device_bytes(self) -> None:
        return None

    def slot_bytes(self, shape: MemoryShape) -> int:
        return pools.slot_bytes(shape)

    def allocate(
        self, shape: MemoryShape, page_size: int, extent_tokens: int, extents: int, slots: int
    ) -> None:
        _check_width("the attention head size", shape.attention.head_dim, attention.MAX_HEAD_DIM)
        self.pools = pools.Pools(shape, self._kv_dtype, page_size, extent_tokens, extents, slots)
        self._programs.clear()
        if self._progress:
            self._bar = tqdm(desc="compiling kernels", unit=" kernels", delay=1.0)

    def run(self, forward: Callable[[], Buffer], batch: Batch) -> Floats:
        shape = shape_of(batch)
        program = self._programs.pop(shape, None)
        if program is None:
            program = self._program = Program(shape, self.pools, self._arena, self._threads.count)
            program.logits = forward()
            if self._bar is not None:
                self._bar.close()
                self._bar = None
        self._programs[shape] = program
        if len(self._programs) > KEPT_PROGRAMS:
            self._programs.popitem(last=False)
        self._store.check_unchanged()  # reading a file that was cut would end the process
        program.fill(batch)
        self._threads.run(program.jobs)
        self._store.check_unchanged()
        assert program.logits is not None
        return program.view(program.logits)

    def progress(self) -> int:
        return self._threads.progress()

    def release(self, extents: Sequence[int], slots: Sequence[int]) -> None:
        self.pools.kv.release(extents)
        self.pools.states.release(slots)

    def make_resident(self, slots: Sequence[int]) -> None:
        for slot in slots:
            self.pools.state(slot).fill(0)

    def read_kv(self, indices: NDArray[np.int64]) -> Bytes:
        return self.pools.read_kv(indices)

    def write_kv(self, indices: NDArray[np.int64], data: Bytes) -> None:
        self.pools.write_kv(indices, data)

    def read_state(self, slot: int) -> Bytes:
        return self.pools.state(slot)

    def write_state(self, slot: int, data: Bytes) -> None:
        self.pools.state(slot)[:] = data

    def close(self) -> None:
        self._threads.close()
        self._programs.clear()
        self._store.close()

    def scope(self) -> AbstractContextManager[None]:
        return self._program.scope()

    def embed(self, table: Matrix, scale: float) -> Buffer:
        out = self._program.buffer(self._program.tokens, table.columns)
        self._program.embedding = (table, scale, out)
        return out

    def columns(self, x: Buffer, start: int, stop: int) -> Buffer:
        return replace(x, address=x.address + 4 * start, width=stop - start)

    def output_rows(self, x: Buffer) -> Buffer:
        out = self._program.buffer(len(self._program.output_rows), x.width)
        return self._by_rows(rowwise.gather, x, out, self._program.output_rows.ctypes.data)

    def rms_norm(self, x: Buffer, weight: Floats, eps: float, group: int = 0) -> Buffer:
        _check_width("a norm's width", group or x.width)
        out = self._program.buffer(x.rows, x.width)
        return self._by_rows(
            rowwise.rms_norm, x, out, group or x.width, weight.ctypes.data, len(weight), float(eps)
        )

    def gate(self, x: Buffer, gate: Buffer, activation: Literal["sigmoid", "silu"]) -> Buffer:
        out = self._program.buffer(x.rows, x.width)
        return self._by_rows(rowwise.gate, x, out, gate.address, gate.stride, activation == "silu")

    def add_bias(self, x: Buffer, bias: Floats) -> None:
        self._by_rows(rowwise.add_bias, x, x, bias.ctypes.data)

    def project(self, x: Buffer, *weights: Packed) -> list[Buffer]:
        return self._products.project(self._program, x, list(weights))

    def add_projection(self, total: Buffer, x: Buffer, weight: Packed, scale: float = 1.0) -> None:
        self._products.finish(self._program, total, x, None, weight, scale, add=True)

    def add_mlp(
        self, total: Buffer, x: Buffer, mlp: Mlp, scale: float = 1.0, gate: Buffer | None = None
    ) -> None:
        opening, up = self.project(x, mlp.gate, mlp.up)
        out = self._program.buffer(x.rows, total.width) if gate else total
        self._products.finish(self._program, out, opening, up, mlp.down, scale, add=gate is None)
        if gate:
            self._by_rows(rowwise.add_gated, out, total, gate.address, gate.stride)

    def add_experts(
        self, total: Buffer, x: Buffer, scores: Buffer, mlp: Mlp, top_k: int, normalise: bool, scale: float
    ) -> None:
        self._products.add_experts(self._program, total, x, scores, mlp, top_k, normalise, scale)

    def attention(self, q: Buffer, k: Buffer, v: Buffer, layer: int) -> Buffer:
        program, shape = self._program, self.pools.shape.attention
        pool = self.pools.kv_address(layer), self.pools.kv.unit_bytes, self.pools.extent_tokens
        program.jobs.add(
            self._compiler.address(attention.rotate_and_store),
            row_tasks(q.rows),
            *(*pool, self.pools.value_bytes, shape.heads, shape.kv_heads, shape.head_dim, *_places(q, k, v)),
            *(q.rows, program.angles.ctypes.data, len(shape.rope_frequencies), program.indices.ctypes.data),
        )
        out = program.buffer(q.rows, q.width)
        program.jobs.add(
            self._compiler.address(attention.attend, "F32" if self._kv_dtype == "float32" else "BF16"),
            len(program.attention_tasks),
            *(*pool, self.pools.page_size, shape.head_dim, float(shape.scale), *_places(q, out)),
            program.attention_tasks.ctypes.data,
        )
        return out

    def delta_rule(
        self, qkv: Buffer, z: Buffer, beta: Buffer, dt: Buffer, rule: DeltaRule, layer: int
    ) -> Buffer:
        for width in (rule.key_dim, rule.value_dim):
            _check_width("a linear head's size", width, recurrence.MAX_STATE_DIM)
        out = self._program.buffer(z.rows, z.width)
        sizes = rule.key_heads, rule.value_heads, rule.key_dim, rule.value_dim, rule.tiled
        parameters = _addresses(rule.conv, rule.decay, rule.dt_bias, rule.norm)
        tensors = _places(qkv, z, beta, dt, out)
        self._by_sequence(
            recurrence.delta_rule, rule.key_heads, layer, *sizes, *parameters, float(rule.eps), *tensors
        )
        return out

    def mamba2(self, xbc: Buffer, dt: Buffer, scan: Mamba2, layer: int) -> Buffer:
        for width in (scan.head_dim, scan.state_dim):
            _check_width("Mamba's head and state sizes", width, recurrence.MAX_STATE_DIM)
        mixed = self._program.buffer(xbc.rows, xbc.width)
        out = self._program.buffer(xbc.rows, scan.heads * scan.head_dim)
        conv = xbc.width, CONV_TASK_CHANNELS, *_addresses(scan.conv, scan.conv_bias), *_places(xbc, mixed)
        self._by_sequence(recurrence.convolve, -(-xbc.width // CONV_TASK_CHANNELS), layer, *conv)
        sizes = scan.heads, scan.head_dim, scan.groups, scan.state_dim
        parameters = *_addresses(scan.decay, scan.dt_bias, scan.skip), *map(float, scan.dt_limits)
        self._by_sequence(recurrence.mamba2, scan.heads, layer, *sizes, *parameters, *_places(mixed, dt, out))
        return out

    def _by_rows(self, kernel: Callable[..., None], x: Buffer, out: Buffer, *rest: float) -> Buffer:
        address = self._compiler.address(kernel)
        self._program.jobs.add(address, row_tasks(out.rows), *_places(x, out), out.rows, x.width, *rest)
        return out

    def _by_sequence(self, kernel: Callable[..., None], tasks: int, layer: int, *rest: float) -> None:
        program, states = self._program, (self.pools.state_address(layer), self.pools.states.unit_bytes)
        rows = _addresses(program.first_rows, program.rows)
        program.jobs.add(self._compiler.address(kernel), program.sequences * tasks, *states, *rows, *rest)

    def _show_compiling(self, name: str) -> None:
        if self._bar is not None:
            self._bar.set_postfix_str(name, refresh=False)
            self._bar.update()


def _places(*buffers: Buffer) -> list[int]:
    return [word for buffer in buffers for word in (buffer.address, buffer.stride)]


def _addresses(*arrays: NDArray[Any]) -> list[int]:
    return [array.ctypes.data for array in arrays]
