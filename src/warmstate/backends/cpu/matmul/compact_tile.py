"""Reads the 12-bit weights of compact.py in a kernel."""

from llvmlite import ir
from numba import types

from warmstate.backends.cpu.matmul.tile_parts import InOrder, prefetch_weights
from warmstate.backends.cpu.runtime.simd import (
    I8,
    I32,
    INT,
    Builder,
    Value,
    at,
    constant,
    floats,
    helper,
    load,
    primitive,
    store,
)
from warmstate.backends.cpu.weights.compact import FOURTH_PAIR_BITS, OWN_BITS
from warmstate.backends.cpu.weights.formats import BLOCK, PANEL, WEAVE


def emit_pair(b: Builder, stored: InOrder, pair: int, lane: int, words: ir.VectorType) -> Value:
    """Two inputs' weights from a slice of eight, as BF16 has them."""

    def in_both_halves(mask: int) -> Value:
        return constant(words, mask * 0x10001)

    def vector(number: int) -> Value:
        return stored.vector(number, lane)

    if pair < 3:
        return b.and_(vector(pair), in_both_halves(OWN_BITS))
    gathered = constant(words, 0)
    for number, mask, shift in FOURTH_PAIR_BITS:
        shift_back = b.lshr if shift > 0 else b.shl
        moved = shift_back(vector(number), constant(words, abs(shift)))
        gathered = b.or_(gathered, b.and_(moved, in_both_halves(mask)))
    return gathered


@primitive(types.void, INT, INT)
def _widen_slice(b: Builder, source: Value, target: Value) -> None:
    words = ir.VectorType(I32, PANEL)
    source = b.inttoptr(source, I8.as_pointer())
    target = b.inttoptr(target, I8.as_pointer())
    prefetch_weights(b, [source], 3 * 64)
    pairs = [emit_pair(b, InOrder(b, source, PANEL, is_strict=False), pair, 0, words) for pair in range(4)]
    for pair, value in enumerate(pairs):
        b.store(value, at(b, target, 64 * pair, words), align=4)


@helper
def widen(source: int, target: int, depth: int) -> None:
    """One block, as BF12_WIDE: where many rows meet it, taking the bits apart once is cheaper."""
    for _ in range(BLOCK // PANEL // WEAVE):
        for _ in range(WEAVE):  # each panel's scales
            store(floats(target), 0, load(floats(source), 0))
            source += 64
            target += 64
        for _ in range(WEAVE * depth // 8):
            _widen_slice(source, target)
            source += 3 * 64
            target += 4 * 64
