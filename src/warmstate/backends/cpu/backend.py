"""Implements the Ops protocol on the CPU. Each op adds stages to a program, and `run` executes it whole."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from warmstate.backends.activation import Activation
from warmstate.backends.batch import Batch, RecentTokens
from warmstate.backends.cpu.attending import plan_groups
from warmstate.backends.cpu.matmul.products import Products
from warmstate.backends.cpu.ops import depth, rowwise
from warmstate.backends.cpu.ops.attention import MAX_HEAD_DIM, MAX_QUERIES, Bias
from warmstate.backends.cpu.ops.draw import DrawArgs, draw
from warmstate.backends.cpu.ops.embedding import Embedding
from warmstate.backends.cpu.ops.experts import add_experts
from warmstate.backends.cpu.ops.rowwise import row_tasks
from warmstate.backends.cpu.ops.scan import MAX_CHANNELS, MAX_STATE_DIM
from warmstate.backends.cpu.recurrences import Journal, Recurrences
from warmstate.backends.cpu.runtime.activations import function_of
from warmstate.backends.cpu.runtime.compiler import Compiler
from warmstate.backends.cpu.runtime.host import HOST
from warmstate.backends.cpu.runtime.pools import Pools, slot_bytes
from warmstate.backends.cpu.runtime.program import NO_BUFFER, Buffer, Program, address_of, new_arena
from warmstate.backends.cpu.runtime.structs import pack
from warmstate.backends.cpu.runtime.threads import C_KERNEL, Threads
from warmstate.backends.cpu.step import Step, StepShape, shape_of
from warmstate.backends.cpu.weights.store import Packed, WeightStore
from warmstate.backends.draws import PlainDraw
from warmstate.backends.matrix import Bytes, Floats, Matrix
from warmstate.backends.memory import AttentionShape, MemoryShape
from warmstate.backends.ops import (
    DeltaRule,
    Experts,
    Mamba2,
    Mlp,
    NgramTable,
    Origin,
    PositionFunction,
    RelativeBias,
    Role,
    ShortConvolution,
    StreamMix,
)
from warmstate.cache.allocator import Units
from warmstate.cache.windows import Window
from warmstate.errors import ModelError

# Stored cache entries are keyed on this. A change that could move a bit adds a version and keeps the old. In
# version 2, a bf16 matrix that 12 bits would enlarge stays in 16, and so adds its tiny weights in order.
NUMERICS_VERSION = 2
KEPT_PROGRAMS = 64


def _check_width(what: str, width: int, limit: int | None = None) -> None:
    if width % 16 or (limit and width > limit):
        at_most = f", at most {limit}" if limit else ""
        raise ModelError(f"the CPU backend needs {what} to be a multiple of 16{at_most}, not {width}")


def _check_attention(shape: AttentionShape) -> None:
    _check_width("the attention head size", shape.head_dim, MAX_HEAD_DIM)
    if indexer := shape.indexer:
        _check_width("an indexer's head size", indexer.head_dim, MAX_HEAD_DIM)
        if indexer.heads > MAX_QUERIES:
            raise ModelError(f"the CPU backend needs an indexer to have at most {MAX_QUERIES} heads")


class _Product(NamedTuple):
    """This program is one matrix product, from `x` to `out`."""

    program: Program
    products: Products  # The program's stages point into this.
    x: Floats
    out: Floats


class CpuBackend:
    def __init__(self, threads: int, kv_dtype: str, quantize: str | None, progress: bool) -> None:
        self._kv_dtype = kv_dtype
        self._compiler = Compiler(progress)
        self._threads = Threads(threads, self._compiler)
        self._store = WeightStore(quantize, self._compiler, self._threads, progress)
        self._vectors = xxhash.xxh3_128()
        self._arena = new_arena()
        self._journal = Journal()
        self._step_program = lru_cache(KEPT_PROGRAMS)(self._build)
        self._replay_program = lru_cache(KEPT_PROGRAMS)(self._build_replay)
        self._products: dict[tuple[int, int, int, float], _Product] = {}
        self._stages_added = 0
        self._pools: Pools | None = None
        self._step: Step  # The ops add their stages to this step, while it is being built.

    @property
    def pools(self) -> Pools:
        assert self._pools is not None, "the backend has no pools before `allocate` or after `close`"
        return self._pools

    def matrix(self, source: Matrix, role: Role = "body", experts: int = 1) -> Packed:
        return self._store.add(source, role, experts)

    def table(self, source: Matrix) -> Matrix:
        _check_width("the hidden size", source.columns)
        return self._store.add_table(source)

    def vector(self, values: Floats) -> Floats:
        values = np.ascontiguousarray(values, np.float32)
        self._vectors.update(values.tobytes())
        # Kernels load 16 values at a time, whatever the length.
        return np.pad(values.ravel(), (0, 16))[: values.size].reshape(values.shape)

    def finish_loading(self, origin: Origin, numerics: int | None = None) -> str:
        weights = self._store.open(origin, may_grow=numerics == 1)
        # Most models get the same bits from every version, and so keep the first one's fingerprint.
        version = NUMERICS_VERSION if self.older_numerics() else 1
        return f"cpu lanes={HOST.lanes} arithmetic={version} {weights} {self._vectors.hexdigest()}"

    def older_numerics(self) -> list[int]:
        return [1] if self._store.fell_back_to_bf16 else []

    def free_device_bytes(self) -> None:
        return None

    def slot_bytes(self, memory: MemoryShape) -> int:
        return slot_bytes(memory, self._kv_dtype)

    def allocate(
        self,
        memory: MemoryShape,
        page_size: int,
        extent_tokens: int,
        extents: int,
        slots: int,
        blocks: int = 0,
    ) -> None:
        for shape in memory.attention_groups:
            _check_attention(shape)
        self._pools = Pools(memory, self._kv_dtype, page_size, extent_tokens, extents, slots, blocks)
        self._draw = self._compiler.kernel(draw)  # It is then loaded along with the first step's kernels.
        self._forget_programs()

    def run(self, forward: Callable[[], Buffer], batch: Batch) -> Floats:
        plans = list(plan_groups(self.pools.memory, batch, self._threads.count))
        step = self._step_program(forward, shape_of(batch, tuple(plan.cut for plan in plans)))
        self._store.check_unchanged()  # The embedding's checksums are in that file.
        step.fill(batch, plans, self._follow_tokens(batch))
        self.pools.copy_blocks(batch.block_copies)
        self._execute(step.program)
        return step.output

    def multiply(self, x: Floats, weight: Packed, outputs: int, cap: float = 0.0) -> Floats:
        key = id(weight), len(x), outputs, cap  # The store keeps every weight alive.
        if key not in self._products:
            self._products[key] = self._build_product(x.shape, weight.first(outputs), cap)
        product = self._products[key]
        product.x[:] = x
        self._execute(product.program)
        return product.out

    def draw_plainly(self, logits: Floats, rules: PlainDraw) -> int:
        out = np.empty(2 * rules.top_k, np.int64)
        args = DrawArgs(logits.ctypes.data, len(logits), rules, out.ctypes.data)
        C_KERNEL(self._draw.address)(pack(args), 0, 0)
        return out.item(0)

    def replay(self, batch: Batch, journal_rows: Sequence[int]) -> None:
        if not self.pools.states.unit_bytes:
            return
        self._follow_tokens(batch)
        spans = [
            [span.shifted(first_row - sequence.first_row) for span in sequence.spans]
            for sequence, first_row in zip(batch.sequences, journal_rows, strict=True)
        ]
        recurrences = self._replay_program(len(spans), sum(map(len, spans)))
        recurrences.fill(spans)
        self._execute(recurrences.program)

    def progress(self) -> int:
        return self._stages_added + self._threads.progress()

    def release(self, units: Units) -> None:
        self.pools.release(units)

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

    def read_windows(self, window: Window, stop: int) -> Bytes:
        return self.pools.read_windows(window, stop)

    def write_windows(self, window: Window, stop: int, data: Bytes) -> None:
        self.pools.write_windows(window, stop, data)

    def close(self) -> None:
        self._threads.close()  # This comes first, so that no kernel still runs.
        self._forget_programs()
        self._journal.close()
        self._arena.release_all()
        if self._pools:
            self._pools.release_all()
        self._pools = None
        self._store.close()

    def scope(self) -> AbstractContextManager[None]:
        return self._step.program.scope()

    def embed(self, table: Matrix, scale: float) -> Buffer:
        embedding = Embedding(self._step.program, table, scale, self._step.tokens)
        self._step.embeddings.append(embedding)
        return embedding.out

    def embed_ngrams(self, table: NgramTable) -> Buffer:
        out = self._step.program.buffer(self._step.tokens, table.heads * table.source.columns)
        self._step.ngrams.append((table, self._step.program.view(out)))
        return out

    def embed_positions(self, function: PositionFunction) -> Buffer:
        out = self._step.program.buffer(self._step.tokens, 1)
        self._step.position_columns.append((function, self._step.program.view(out)))
        return out

    def zeros(self, like: Buffer) -> Buffer:
        out = self._step.program.buffer(like.rows, like.width)
        return self._add_by_rows(rowwise.fill, out, rowwise.FillArgs(NO_BUFFER, out))

    def repeat(self, x: Buffer, times: int) -> Buffer:
        out = self._step.program.buffer(x.rows, times * x.width)
        return self._add_by_rows(rowwise.fill, out, rowwise.FillArgs(x, out))

    def concatenate(self, left: Buffer, right: Buffer) -> Buffer:
        out = self._step.program.buffer(left.rows, left.width + right.width)
        for x, start in ((left, 0), (right, left.width)):
            self._add_by_rows(
                rowwise.fill, out, rowwise.FillArgs(x, self.columns(out, start, start + x.width))
            )
        return out

    def add(self, total: Buffer, x: Buffer, scale: float = 1.0) -> None:
        self._add_by_rows(rowwise.add, x, rowwise.AddArgs(x, total, scale))

    def soft_cap(self, x: Buffer, cap: float) -> None:
        self._add_by_rows(rowwise.soft_cap, x, rowwise.SoftCapArgs(x, cap))

    def inputs(self, width: int) -> Buffer:
        out = self._step.program.buffer(self._step.tokens, width)
        self._step.inputs = self._step.program.view(out)
        return out

    def columns(self, x: Buffer, start: int, stop: int) -> Buffer:
        return Buffer(address=x.address + 4 * start, rows=x.rows, width=stop - start, stride=x.stride)

    def output_rows(self, x: Buffer) -> Buffer:
        rows = self._step.output_rows
        out = self._step.program.buffer(len(rows), x.width)
        return self._add_by_rows(rowwise.gather, out, rowwise.GatherArgs(x, out, sources=rows.ctypes.data))

    def rms_norm(self, x: Buffer, weight: Floats, eps: float, group: int = 0) -> Buffer:
        group = group or x.width
        _check_width("a norm's width", group)
        out = self._step.program.buffer(x.rows, x.width)
        args = rowwise.RmsNormArgs(x, out, NO_BUFFER, group, weight.ctypes.data, len(weight), eps)
        return self._add_by_rows(rowwise.rms_norm, out, args)

    def clip_norm(self, x: Buffer, weight: Floats, limit: float, group: int) -> Buffer:
        out = self._step.program.buffer(x.rows, x.width)
        return self._add_by_rows(
            rowwise.clip_norm, out, rowwise.ClipNormArgs(x, out, group, weight.ctypes.data, limit)
        )

    def gate(self, x: Buffer, gate: Buffer, activation: Activation) -> Buffer:
        out = self._step.program.buffer(x.rows, x.width)
        return self._add_by_rows(rowwise.gate, out, rowwise.GateArgs(x, gate, out, function_of(activation)))

    def add_bias(self, x: Buffer, bias: Floats) -> None:
        self._add_by_rows(rowwise.add, x, rowwise.bias_args(x, bias))

    def project(self, x: Buffer, *weights: Packed) -> list[Buffer]:
        return self._step.products.project(x, weights)

    def add_projection(self, total: Buffer, x: Buffer, weight: Packed, scale: float = 1.0) -> None:
        self._step.products.project_into(total, x, None, weight, scale, add=True)

    def add_mlp(self, total: Buffer, x: Buffer, mlp: Mlp, scale: float = 1.0) -> None:
        self._step.products.project_down(total, self.project(x, *mlp.inputs), mlp, scale, add=True)

    def add_experts(
        self, total: Buffer, x: Buffer, experts: Experts, scale: float = 1.0, routed_by: Buffer | None = None
    ) -> None:
        add_experts(self._step.program, self._step.products, total, x, routed_by or x, experts, scale)

    def mix_streams(self, normed: Buffer, mix: StreamMix) -> tuple[Buffer, Buffer]:
        program, products = self._step.program, self._step.products
        out = program.buffer(normed.rows, normed.width // mix.streams)
        shares = program.buffer(normed.rows, mix.streams)
        with program.scope():
            (low,) = products.project(normed, [mix.down])
            gates = program.buffer(normed.rows, normed.width)
            swish = Activation("swish", sharpness=1 / mix.streams)  # Scaled, it is silu(low / streams).
            products.project_into(gates, low, None, mix.up, 1 / mix.streams, add=False, activation=swish)
            args = rowwise.MixArgs(normed, gates, out, address_of(mix.inject), shares)
            self._add_by_rows(rowwise.mix, out, args)
        return out, shares

    def inject(self, total: Buffer, x: Buffer, shares: Buffer) -> None:
        self._add_by_rows(rowwise.inject, x, rowwise.InjectArgs(total, x, shares))

    def gate_streams(self, value: Buffer, keys: Buffer, queries: Buffer) -> Buffer:
        out = self._step.program.buffer(keys.rows, keys.width)
        args = rowwise.GateStreamsArgs(value, keys, queries, out)
        return self._add_by_rows(rowwise.gate_streams, out, args)

    def attend_over_depth(self, sources: Sequence[Buffer], queries: Floats) -> list[Buffer]:
        program, width = self._step.program, queries.shape[1]
        out = program.buffer(sources[0].rows, queries.size)
        table = program.constant_table(list(sources))
        args = depth.AttendOverDepthArgs(table, len(sources), queries.ctypes.data, width, out)
        self._add_by_rows(depth.attend_over_depth, out, args)
        return [self.columns(out, start, start + width) for start in range(0, out.width, width)]

    def gate_message(self, x: Buffer, message: Buffer, forget: Buffer, gain: Buffer) -> Buffer:
        out = self._step.program.buffer(x.rows, x.width)
        return self._add_by_rows(
            depth.gate_message, out, depth.GateMessageArgs(x, message, forget, gain, out)
        )

    def attention(
        self,
        q: Buffer,
        k: Buffer | None,
        v: Buffer | None,
        layer: str,
        sinks: Floats | None = None,
        picks: Buffer | None = None,
    ) -> Buffer:
        self._step.attending.store(q, k or NO_BUFFER, v or NO_BUFFER, layer)
        same_sinks = NO_BUFFER if sinks is None else Buffer(sinks.ctypes.data, q.rows, len(sinks), stride=0)
        return self._step.attending.attend(q, layer, same_sinks, picks or NO_BUFFER, Bias())

    def relative_attention(
        self, q: Buffer, k: Buffer, v: Buffer, layer: str, sinks: Buffer, bias: RelativeBias
    ) -> Buffer:
        self._step.attending.store(q, k, v, layer)
        own_bias = Bias(bias.weights, bias.profiles.ctypes.data, *bias.profiles.shape)
        return self._step.attending.attend(q, layer, sinks, NO_BUFFER, own_bias)

    def store_kv(self, k: Buffer, v: Buffer, layer: str) -> None:
        self._step.attending.store(self.columns(k, 0, 0), k, v, layer)

    def pick_keys(self, q: Buffer, k: Buffer, norm: Floats, eps: float, layer: str) -> Buffer:
        return self._step.attending.pick_keys(q, k, norm, eps, layer)

    def convolve(
        self, x: Buffer, convolution: ShortConvolution, layer: str, own_taps: Buffer | None = None
    ) -> Buffer:
        out = self._step.program.buffer(x.rows, x.width)
        self._update_state(Recurrences.add_convolution, convolution, layer, [x], out, own_taps or NO_BUFFER)
        return out

    def delta_rule(
        self, qkv: Buffer, z: Buffer, beta: Buffer, dt: Buffer, rule: DeltaRule, layer: str
    ) -> Buffer:
        for width in (rule.key_dim, rule.value_dim):
            _check_width("a linear head's size", width, MAX_STATE_DIM)
        _check_width("a recurrent layer's input", qkv.width, MAX_CHANNELS)
        out = self._step.program.buffer(z.rows, z.width)
        self._update_state(Recurrences.add_delta_rule, rule, layer, [qkv, beta, dt], z, out)
        return out

    def mamba2(self, xbc: Buffer, dt: Buffer, scan: Mamba2, layer: str) -> Buffer:
        for width in (scan.head_dim, scan.state_dim):
            _check_width("Mamba's head and state sizes", width, MAX_STATE_DIM)
        _check_width("a recurrent layer's input", xbc.width, MAX_CHANNELS)
        out = self._step.program.buffer(xbc.rows, scan.heads * scan.head_dim)
        self._update_state(Recurrences.add_mamba2, scan, layer, [xbc, dt], out)
        return out

    def _add_by_rows(self, kernel: Callable[..., None], out: Buffer, args: NamedTuple) -> Buffer:
        """Adds a stage whose tasks share out the rows of `out`, and returns `out`."""
        self._step.program.add(kernel, row_tasks(out.rows), args)
        return out

    def _update_state(
        self,
        add_stages: Callable[..., None],
        parameters: object,
        layer: str,
        inputs: list[Buffer],
        *rest: Buffer,
    ) -> None:
        """Calls `add_stages`, a method of Recurrences, and journals `inputs`, which a replay needs."""
        add_stages(self._step.recurrences, parameters, layer, *inputs, *rest)
        self._journal.record(self._step.program, self._step.draft_rows, add_stages, parameters, layer, inputs)

    def _follow_tokens(self, batch: Batch) -> RecentTokens | None:
        count = self.pools.memory.recent.tokens
        return RecentTokens(batch, count, self.pools.recent_tokens) if count else None

    def _new_program(self) -> Program:
        return Program(self._compiler, self._arena, self._threads.count, on_add=self._count_stage)

    def _build(self, forward: Callable[[], Buffer], shape: StepShape) -> Step:
        step = self._step = Step(self._new_program(), self.pools, shape)
        step.output = step.program.view(forward())  # This calls the ops, which add their stages.
        return step

    def _build_replay(self, sequences: int, spans: int) -> Recurrences:
        recurrences = Recurrences(self._new_program(), self.pools, sequences, spans)
        self._journal.add_replay(recurrences)
        return recurrences

    def _build_product(self, shape: tuple[int, ...], weight: Packed, cap: float) -> _Product:
        program = self._new_program()
        x = program.buffer(*shape)
        products = Products(program)
        (out,) = products.project(x, [weight])
        if cap:
            program.add(rowwise.soft_cap, row_tasks(out.rows), rowwise.SoftCapArgs(out, cap))
        return _Product(program, products, program.view(x), program.view(out))

    def _forget_programs(self) -> None:
        self._products.clear()
        self._step_program.cache_clear()
        self._replay_program.cache_clear()

    def _execute(self, program: Program) -> None:
        self._store.check_unchanged()  # Reading a file that was cut would end the process.
        self._threads.run(program.stages)
        self._store.check_unchanged()

    def _count_stage(self) -> None:
        self._stages_added += 1
