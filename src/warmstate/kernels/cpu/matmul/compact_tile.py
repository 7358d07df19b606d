"""Reads the 12-bit weights of compact.py in a kernel."""

from llvmlite import ir
from numba import types

from warmstate.kernels.cpu.matmul.tile_parts import prefetch_weights
from warmstate.kernels.cpu.runtime.simd import (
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
from warmstate.kernels.cpu.weights.compact import LODGERS, OWN_BITS
from warmstate.kernels.cpu.weights.formats import BLOCK, PANEL, WEAVE


def emit_pair(b: Builder, turn: Value, pair: int, lane: int, words: ir.VectorType) -> Value:
    """Two inputs' weights, as BF16 has them."""

    def both(mask: int) -> Value:
        return constant(words, mask * 0x10001)

    def vector(number: int) -> Value:
        return b.load(at(b, turn, 64 * number + 4 * lane, words), align=4)

    if pair < 3:
        return b.and_(vector(pair), both(OWN_BITS))
    gathered = constant(words, 0)
    for number, mask, shift in LODGERS:
        moved = (b.lshr if shift > 0 else b.shl)(vector(number), constant(words, abs(shift)))
        gathered = b.or_(gathered, b.and_(moved, both(mask)))
    return gathered


@primitive(types.void, INT, INT)
def _widen_turn(b: Builder, source: Value, target: Value) -> None:
    words = ir.VectorType(I32, PANEL)
    source, target = (b.inttoptr(address, I8.as_pointer()) for address in (source, target))
    prefetch_weights(b, [source], 3 * 64)
    for pair, value in enumerate([emit_pair(b, source, pair, 0, words) for pair in range(4)]):
        b.store(value, at(b, target, 64 * pair, words), align=4)


@helper
def widen(source: int, target: int, depth: int) -> None:
    """One block, as BF12_WIDE: where many rows meet it, taking the bits apart once is cheaper."""
    for _ in range(BLOCK // PANEL // WEAVE):
        for _ in range(WEAVE):
            store(floats(target), 0, load(floats(source), 0))
            source, target = source + 64, target + 64
        for _ in range(WEAVE * depth // 8):
            _widen_turn(source, target)
            source, target = source + 3 * 64, target + 4 * 64
