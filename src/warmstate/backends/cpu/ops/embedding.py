"""Embeds a step's tokens, with the same bits as `Matrix.floats` gives.

That method takes dozens of NumPy calls for a quantised row, which would all fall between two steps. So the
types that GGUF files usually have for their tables are dequantised by a stage of the program.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.backends.cpu.ops.rowwise import row_tasks, task_rows
from warmstate.backends.cpu.runtime.program import Buffer, Program, row_of
from warmstate.backends.cpu.runtime.simd import I8, I64, INT, floats, inlined, primitive
from warmstate.backends.matrix import BLOCK_SIZES, Floats, Matrix, row_bytes

# This gives each float16's value by its bits, since not every processor can convert one.
HALVES = np.arange(1 << 16, dtype=np.uint16).view(np.float16).astype(np.float32)

_byte = primitive(INT, INT)(lambda b, address: b.zext(b.load(b.inttoptr(address, I8.as_pointer())), I64))


class DequantiseArgs(NamedTuple):
    blocks: int  # The rows' blocks lie one after the other, as in ggml.
    is_given: int  # Each row has a byte here, which is set if the row is to stay as it is.
    halves: int
    out: Buffer
    scale: float


@inlined
def _half(args: DequantiseArgs, address: int) -> Any:
    return floats(args.halves)[_byte(address) | _byte(address + 1) << 8]


@inlined
def _signed(address: int) -> np.float32:
    return np.float32((_byte(address) ^ 128) - 128)


@inlined
def _q8_0(args: DequantiseArgs, block: int, i: int) -> Any:
    return _half(args, block) * _signed(block + 2 + i)


@inlined
def _q4_0(args: DequantiseArgs, block: int, i: int) -> Any:
    return _half(args, block) * np.float32((_byte(block + 2 + i % 16) >> i // 16 * 4 & 15) - 8)


@inlined
def _with_minimum(args: DequantiseArgs, block: int, group: int, code: int) -> Any:
    """Scales a code of Q4_K or Q5_K. Twelve bytes hold eight scales and eight minimums of six bits."""
    scale, minimum = _byte(block + 4 + group % 4), _byte(block + 8 + group % 4)
    if group >= 4:
        low_bits = _byte(block + 8 + group)
        scale, minimum = low_bits & 15 | scale >> 6 << 4, low_bits >> 4 | minimum >> 6 << 4
    step = _half(args, block) * np.float32(scale & 63)
    return step * np.float32(code) - _half(args, block + 2) * np.float32(minimum & 63)


@inlined
def _nibble(codes: int, i: int, run: int) -> Any:
    """Returns code i, where each run of bytes gives its low nibbles and then its high ones."""
    return _byte(codes + i // (2 * run) * run + i % run) >> i // run % 2 * 4 & 15


@inlined
def _q4_k(args: DequantiseArgs, block: int, i: int) -> Any:
    return _with_minimum(args, block, i // 32, _nibble(block + 16, i, 32))


@inlined
def _q5_k(args: DequantiseArgs, block: int, i: int) -> Any:
    fifth_bit = _byte(block + 16 + i % 32) >> i // 32 & 1
    return _with_minimum(args, block, i // 32, _nibble(block + 48, i, 32) | fifth_bit << 4)


@inlined
def _q6_k(args: DequantiseArgs, block: int, i: int) -> Any:
    high_bits = _byte(block + 128 + i // 128 * 32 + i % 32) >> i // 32 % 4 * 2 & 3
    code = (_nibble(block, i, 64) | high_bits << 4) - 32
    return _half(args, block + 208) * _signed(block + 192 + i // 16) * np.float32(code)


# Each of these returns a block's value number i.
VALUES = {"Q8_0": _q8_0, "Q4_0": _q4_0, "Q4_K": _q4_k, "Q5_K": _q5_k, "Q6_K": _q6_k}


def dequantise(dtype: str) -> Callable[[DequantiseArgs, int, int], None]:
    value_of = VALUES[dtype]
    block_values, block_bytes = BLOCK_SIZES[dtype]

    def kernel(args: DequantiseArgs, task: int, scratch: int) -> None:
        blocks = args.out.width // block_values
        for row in task_rows(task, args.out.rows):
            target = row_of(args.out, row)
            for number in range(0 if _byte(args.is_given + row) else blocks):
                block = args.blocks + (row * blocks + number) * block_bytes
                for i in range(block_values):
                    target[number * block_values + i] = value_of(args, block, i) * args.scale

    return kernel


class Embedding:
    """An embedding looks a step's tokens up in one table. Its program points into it, so it must last."""

    def __init__(self, program: Program, table: Matrix, scale: float, rows: int) -> None:
        self.out = program.buffer(rows, table.columns)
        self._view = program.view(self.out)
        self._table = table
        self._scale = np.float32(scale)
        self._has_stage = table.dtype in VALUES and not (table.scales or table.hadamard)
        self._is_given = np.zeros(rows, np.bool_)
        if self._has_stage:
            self._blocks = np.zeros((rows, row_bytes(table.dtype, table.columns)), np.uint8)
            addresses = self._blocks.ctypes.data, self._is_given.ctypes.data, HALVES.ctypes.data
            program.add(dequantise, row_tasks(rows), DequantiseArgs(*addresses, self.out, scale), table.dtype)

    def fill(self, tokens: NDArray[np.int64], given: Sequence[tuple[int, Floats]]) -> None:
        """Prepares the rows of these tokens. `given` has (first row, rows) that replace some of them."""
        if self._has_stage:
            self._blocks[:] = self._table.read(tokens)
        else:
            np.multiply(self._table.floats(tokens), self._scale, out=self._view)
        self._is_given[:] = False
        for first_row, rows in given:
            self._view[first_row : first_row + len(rows)] = rows
            self._is_given[first_row : first_row + len(rows)] = True
