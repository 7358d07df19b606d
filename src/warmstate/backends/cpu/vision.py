"""Implements the VisionBackend protocol on the CPU. Each piece is one program."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import xxhash

from warmstate.backends.cpu.matmul.products import Products
from warmstate.backends.cpu.ops import patches, rowwise
from warmstate.backends.cpu.ops.patches import PADDING, StoredHeads
from warmstate.backends.cpu.ops.rowwise import row_tasks
from warmstate.backends.cpu.runtime.compiler import Compiler
from warmstate.backends.cpu.runtime.host import HOST
from warmstate.backends.cpu.runtime.program import Buffer, Program, new_arena, padded_stride
from warmstate.backends.cpu.runtime.simd import LANES
from warmstate.backends.cpu.runtime.threads import Threads
from warmstate.backends.cpu.weights.store import Packed, WeightStore
from warmstate.backends.matrix import Floats, Matrix
from warmstate.backends.ops import Origin, Role
from warmstate.backends.vision_ops import Affine, Gelu
from warmstate.system.region import Region, round_up

NUMERICS_VERSION = 1  # Each image's digest includes this. Raise it with any change that could move a bit.
KERNELS = (patches.layer_norm, patches.biased_gelu, patches.store_heads, patches.attend_patches, rowwise.add)


class _Kept(NamedTuple):
    memory: Region  # A unit is a row.
    width: int


class _Heads(NamedTuple):
    stored: StoredHeads
    memory: Region
    angles: Floats


class CpuVision:
    label = "vision kernels"

    def __init__(self, threads: int, quantize: str | None, progress: bool) -> None:
        self._compiler = Compiler(progress, self.label)
        for kernel in KERNELS:  # The tower runs in pieces, but one progress bar should count them all.
            self._compiler.kernel(kernel)
        self._threads = Threads(threads, self._compiler)
        self._store = WeightStore(quantize, self._compiler, self._threads, progress)
        self._vectors = xxhash.xxh3_128()
        self._arena = new_arena()
        # These belong to the latest piece.
        self._program: Program
        self._products: Products

    def matrix(self, source: Matrix, role: Role = "body") -> Packed:
        return self._store.add(source, role, 1)

    def vector(self, values: Floats) -> Floats:
        values = np.pad(values.astype(np.float32), (0, -len(values) % LANES))
        self._vectors.update(values.tobytes())
        return values

    def finish_loading(self, origin: Origin) -> str:
        weights = self._store.open(origin, may_grow=False)
        return f"cpu lanes={HOST.lanes} arithmetic={NUMERICS_VERSION} {weights} {self._vectors.hexdigest()}"

    def progress(self) -> int:
        return self._threads.progress()

    def close(self) -> None:
        self._threads.close()
        self._arena.release_all()
        self._store.close()

    def keep(self, rows: int, width: int) -> _Kept:
        return _Kept(Region(rows, 4 * padded_stride(width), huge_pages=True), width)

    def heads(self, count: int, head_dim: int, angles: Floats) -> _Heads:
        rows, dim = round_up(len(angles), PADDING), round_up(head_dim, PADDING)
        memory = Region(3 * count, 4 * rows * dim, huge_pages=True)
        stored = StoredHeads(memory.address, count, len(angles), rows, head_dim, dim)
        return _Heads(stored, memory, np.ascontiguousarray(angles))

    @contextmanager
    def piece(self) -> Iterator[None]:
        self._begin_program()
        yield
        self._execute(self._program)

    def rows(self, kept: _Kept, rows: range) -> Buffer:
        row_bytes = kept.memory.unit_bytes
        return Buffer(kept.memory.address + rows.start * row_bytes, len(rows), kept.width, row_bytes // 4)

    def write(self, kept: _Kept, rows: range, values: Floats) -> None:
        kept.memory.units[rows.start : rows.stop].view(np.float32)[:, : kept.width] = values

    def inputs(self, values: Floats) -> Buffer:
        x = self._program.buffer(*values.shape)
        self._program.view(x)[:] = values
        return x

    def read(self, x: Buffer) -> Floats:
        return self._program.view(x)

    def layer_norm(self, x: Buffer, norm: Affine, eps: float, joined: int = 1) -> Buffer:
        out = self._program.buffer(x.rows // joined, x.width * joined)
        args = patches.LayerNormArgs(x, out, norm.weight.ctypes.data, norm.bias.ctypes.data, eps)
        self._program.add(patches.layer_norm, row_tasks(x.rows), args)
        return out

    def linear(self, x: Buffer, *layers: Affine, activation: Gelu = "none") -> list[Buffer]:
        outputs = self._products.project(x, [layer.weight for layer in layers])
        for number, (out, layer) in enumerate(zip(outputs, layers, strict=True)):
            if activation == "none":
                biasing = rowwise.bias_args(out, layer.bias)
                self._program.add(rowwise.add, row_tasks(out.rows), biasing, independent=number > 0)
            else:
                args = patches.BiasedGeluArgs(out, layer.bias.ctypes.data, activation == "gelu_tanh")
                self._program.add(patches.biased_gelu, row_tasks(out.rows), args)
        return outputs

    def add_linear(self, total: Buffer, x: Buffer, layer: Affine) -> None:
        self._products.project_into(total, x, None, layer.weight, 1.0, add=True)
        self._program.add(rowwise.add, row_tasks(total.rows), rowwise.bias_args(total, layer.bias))

    def store(self, heads: _Heads, rows: range, q: Buffer, k: Buffer, v: Buffer) -> None:
        args = patches.StoreHeadsArgs(q, k, v, heads.stored, rows.start, heads.angles.ctypes.data)
        self._program.add(patches.store_heads, row_tasks(len(rows)), args)

    def attend(self, heads: _Heads, rows: range) -> Buffer:
        blocks = patches.query_blocks(rows, keys=range(heads.stored.rows))
        return self._attend(heads, rows, self._program.constant_table(blocks), len(blocks))

    def _attend(self, heads: _Heads, rows: range, blocks: int, block_count: int) -> Buffer:
        stored = heads.stored
        out = self._program.buffer(len(rows), stored.heads * stored.dim)
        args = patches.AttendPatchesArgs(stored, blocks, block_count, rows.start, out, scale=stored.dim**-0.5)
        self._program.add(patches.attend_patches, stored.heads * block_count, args)
        return out

    def _begin_program(self) -> None:
        self._program = Program(self._compiler, self._arena, self._threads.count, on_add=lambda: None)
        self._products = Products(self._program)

    def _execute(self, program: Program) -> None:
        self._store.check_unchanged()  # Reading a file that was cut would end the process.
        self._threads.run(program.stages)
        self._store.check_unchanged()
