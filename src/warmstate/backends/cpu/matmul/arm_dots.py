"""The dot products of the tile for quantised weights, in NEON. They are whole numbers, so all ways agree.

One `smull` makes 8 products, an `sdot` (the extension dotprod) 16, and an `smmla` (i8mm) 32.
"""

from collections.abc import Sequence

from llvmlite import ir

from warmstate.backends.cpu.matmul.byte_weights import BYTES, WORDS, Column, steps_in_16_bits
from warmstate.backends.cpu.runtime.host import HOST
from warmstate.backends.cpu.runtime.simd import I16, Builder, Value, at, call, constant, shuffle
from warmstate.backends.cpu.weights.formats import Format

HALF_WORDS = ir.VectorType(I16, 8)
STEPS_IN_VECTOR = 4  # of a row's inputs
MIN_PAIRED_ROWS = 4  # with fewer, pairing the codes costs as much as smmla saves


def emit_arm_dots(
    b: Builder, layout: Format, steps: range, column: Column, rows: list[Value], starts: list[Value]
) -> list[Value]:
    """For each row, its start plus its products with the column. `rows` point to rounded groups."""
    inputs = [
        [b.load(at(b, row, 4 * step, WORDS), align=4) for step in steps[::STEPS_IN_VECTOR]] for row in rows
    ]
    if HOST.byte_dot == "smmla" and len(rows) >= MIN_PAIRED_ROWS:
        codes = [column.paired_codes(step) for step in steps]
        pairs = [slice(row, row + 2) for row in range(0, len(rows), 2)]
        return [dot for pair in pairs for dot in _by_smmla(b, codes, inputs[pair], starts[pair])]
    codes = [column.codes(step) for step in steps]
    if HOST.byte_dot == "smull":
        return [_by_smull(b, layout, codes, *row) for row in zip(inputs, starts, strict=True)]
    return [_by_sdot(b, codes, *row) for row in zip(inputs, starts, strict=True)]


def _inputs_of(b: Builder, inputs: Sequence[Value], step: int) -> Value:
    """That step's four bytes, in every lane."""
    vector = inputs[step // STEPS_IN_VECTOR]
    return shuffle(b, vector, vector, [step % STEPS_IN_VECTOR] * WORDS.count)


def _by_smull(b: Builder, layout: Format, codes: list[Value], inputs: list[Value], total: Value) -> Value:
    together = steps_in_16_bits(layout)
    for first in range(0, len(codes), together):
        # Two outputs each, with four products for an output.
        halves = [constant(HALF_WORDS, 0)] * 2
        for step in range(first, min(first + together, len(codes))):
            x = _widened_half(b, _inputs_of(b, inputs, step), 0)
            for half in (0, 1):
                halves[half] = b.add(halves[half], b.mul(_widened_half(b, codes[step], half), x))
        pairs = call(b, "llvm.aarch64.neon.addp.v8i16", HALF_WORDS, *halves)
        total = b.add(total, call(b, "llvm.aarch64.neon.saddlp.v4i32.v8i16", WORDS, pairs))
    return total


def _widened_half(b: Builder, words: Value, half: int) -> Value:
    whole = b.bitcast(words, BYTES)
    return b.sext(shuffle(b, whole, whole, list(range(8 * half, 8 * half + 8))), HALF_WORDS)


def _by_sdot(b: Builder, codes: list[Value], inputs: list[Value], total: Value) -> Value:
    for step, step_codes in enumerate(codes):
        total = _multiply_add(b, "sdot", total, step_codes, _inputs_of(b, inputs, step))
    return total


def _by_smmla(b: Builder, codes: list[Value], inputs: list[list[Value]], starts: list[Value]) -> list[Value]:
    """Two rows at once. The instruction takes eight inputs of two rows and of two outputs."""
    # Each is [row][output]: the first has the column's outputs 0 and 1, and the second the others.
    squares = [_joined_halves(b, starts, half=0)] * 2
    for step in range(0, len(codes), 2):
        vectors = [row[step // STEPS_IN_VECTOR] for row in inputs]
        x = _joined_halves(b, vectors, half=step % STEPS_IN_VECTOR // 2)
        squares = [_multiply_add(b, "smmla", squares[half], x, codes[step + half]) for half in (0, 1)]
    return [_joined_halves(b, squares, half=row) for row in (0, 1)]


def _joined_halves(b: Builder, pair: list[Value], half: int) -> Value:
    first, second = pair
    return shuffle(b, first, second, [2 * half + lane for lane in (0, 1, 4, 5)])


def _multiply_add(b: Builder, instruction: str, total: Value, x: Value, y: Value) -> Value:
    # Numba's target may lack the extension, so this function asks for it. llvmlite's `add` would refuse.
    set.add(b.function.attributes, f'"target-features"="{HOST.arm_features}"')
    operands = b.bitcast(x, BYTES), b.bitcast(y, BYTES)
    return call(b, f"llvm.aarch64.neon.{instruction}.v4i32.v16i8", WORDS, total, *operands)
