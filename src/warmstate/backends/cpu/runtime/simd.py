"""This module defines a vector of 16 floats for Numba kernels, with raw pointers and the few operations that
they need.

The width is 16 on every processor (LLVM splits it as it must), and nothing is reassociated, so a sum's order
is fixed by the kernel's source alone.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

LANES = 16
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()
FLOATS = ir.VectorType(F32, LANES)
INTS = ir.VectorType(I32, LANES)
SHORTS = ir.VectorType(I16, LANES)

Vec = Any
Pointer = Any
Builder = Any
Value = Any
Decorator = Callable[[Callable[..., Any]], Any]

# These mark functions that kernels call. LLVM inlines the second kind; Numba's inlining has miscompiled some.
helper: Decorator = register_jitable(error_model="numpy", _nrt=False)
inlined: Decorator = register_jitable(error_model="numpy", _nrt=False, forceinline=True)


class VecType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("warmstate.Vec")


@register_model(VecType)
class VecModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


VEC = VecType()
FLOAT_POINTER = types.CPointer(types.float32)
INT = types.int64


def primitive(result: Any, *parameters: Any) -> Decorator:
    """Makes a function that emits LLVM IR, `emit(builder, *values)`, callable from kernels."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def typer(_: Any, *arguments: Any) -> Any:
            def generate(context: Any, b: Builder, signature: Any, values: Any) -> Value:
                given = cgutils.unpack_tuple(b, values[0])
                cast = [context.cast(b, *each) for each in zip(given, arguments, parameters, strict=True)]
                value = emit(b, *cast)
                return context.get_dummy_value() if result is types.void else value

            return result(types.StarArgTuple.from_types(arguments)), generate

        typer.__name__ = typer.__qualname__ = emit.__name__
        return intrinsic(typer)

    return decorate


def call(b: Builder, name: str, result: Any, *arguments: Value) -> Value:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), arguments)


def constant(kind: Any, value: float) -> Value:
    return ir.Constant(kind, [value] * kind.count)


def shuffle(b: Builder, first: Value, second: Value, lanes: list[int]) -> Value:
    return b.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def broadcast(b: Builder, value: Value, lanes: int) -> Value:
    single = b.insert_element(ir.Constant(ir.VectorType(value.type, lanes), None), value, I32(0))
    return shuffle(b, single, single, [0] * lanes)


def emit_fma(b: Builder, x: Value, y: Value, z: Value) -> Value:
    return call(b, f"llvm.fma.v{x.type.count}f32", x.type, x, y, z)


def at(b: Builder, pointer: Value, offset: Value | int, kind: Any) -> Value:
    """Returns a pointer to `kind`, `offset` elements of the pointer's own type further on."""
    return b.bitcast(b.gep(pointer, [I64(offset) if isinstance(offset, int) else offset]), kind.as_pointer())


def emit_prefetch(b: Builder, pointer: Value, locality: int = 3) -> None:
    call(b, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(locality), I32(1))


def _pointer_cast(kind: Any, llvm_kind: Any) -> Any:
    pointer = llvm_kind.as_pointer()
    return primitive(types.CPointer(kind), INT)(lambda b, address: b.inttoptr(address, pointer))


# Each of these turns an address into a pointer.
floats = _pointer_cast(types.float32, F32)
ints = _pointer_cast(types.int32, I32)
longs = _pointer_cast(INT, I64)


@primitive(FLOAT_POINTER, FLOAT_POINTER, INT)
def ahead(b: Builder, pointer: Value, offset: Value) -> Value:
    return b.gep(pointer, [offset])


@primitive(VEC, FLOAT_POINTER, INT)
def load(b: Builder, pointer: Value, offset: Value) -> Value:
    return b.load(at(b, pointer, offset, FLOATS), align=4)


@primitive(types.void, FLOAT_POINTER, INT, VEC)
def store(b: Builder, pointer: Value, offset: Value, value: Value) -> None:
    b.store(value, at(b, pointer, offset, FLOATS), align=4)


@primitive(VEC, INT)
def load_bfloat16(b: Builder, address: Value) -> Value:
    halves = b.load(b.inttoptr(address, SHORTS.as_pointer()), align=2)
    return b.bitcast(b.shl(b.zext(halves, INTS), constant(INTS, 16)), FLOATS)


def _bfloat16_bits(b: Builder, value: Value) -> Value:
    """Rounds to nearest, ties to even."""
    bits = b.bitcast(value, INTS)
    odd = b.and_(b.lshr(bits, constant(INTS, 16)), constant(INTS, 1))
    return b.lshr(b.add(b.add(bits, constant(INTS, 0x7FFF)), odd), constant(INTS, 16))


@primitive(VEC, VEC)
def round_to_bfloat16(b: Builder, value: Value) -> Value:
    return b.bitcast(b.shl(_bfloat16_bits(b, value), constant(INTS, 16)), FLOATS)


@primitive(types.void, INT, VEC)
def store_bfloat16(b: Builder, address: Value, value: Value) -> None:
    b.store(b.trunc(_bfloat16_bits(b, value), SHORTS), b.inttoptr(address, SHORTS.as_pointer()), align=2)


@primitive(types.void, INT, VEC)
def store_int8(b: Builder, address: Value, whole_numbers: Value) -> None:
    kind = ir.VectorType(I8, LANES)
    b.store(b.trunc(b.fptosi(whole_numbers, INTS), kind), b.inttoptr(address, kind.as_pointer()), align=1)


@primitive(types.void, INT)
def prefetch(b: Builder, address: Value) -> None:
    emit_prefetch(b, b.inttoptr(address, I8.as_pointer()), locality=2)


@primitive(VEC, types.float32)
def splat(b: Builder, value: Value) -> Value:
    return broadcast(b, value, LANES)


@primitive(types.float32, VEC)
def first(b: Builder, value: Value) -> Value:
    return b.extract_element(value, I32(0))


@primitive(VEC, VEC, INT, types.float32)
def keep_first(b: Builder, value: Value, count: Value, filler: Value) -> Value:
    """Replaces the lanes from `count` on by `filler`."""
    kept = b.icmp_signed("<", ir.Constant(INTS, list(range(LANES))), broadcast(b, b.trunc(count, I32), LANES))
    return b.select(kept, value, broadcast(b, filler, LANES))


@primitive(VEC, VEC, VEC, VEC, VEC)
def where_less(b: Builder, x: Value, y: Value, if_less: Value, otherwise: Value) -> Value:
    return b.select(b.fcmp_ordered("<", x, y), if_less, otherwise)


def _larger(b: Builder, x: Value, y: Value) -> Value:
    return b.select(b.fcmp_ordered("<", x, y), y, x)


def _fold(combine: Callable[[Builder, Value, Value], Value]) -> Any:
    """Combines the lanes by halves, in the same order on every processor."""

    def emit(b: Builder, value: Value) -> Value:
        for half in (8, 4, 2, 1):
            low = shuffle(b, value, value, list(range(half)))
            high = shuffle(b, value, value, list(range(half, 2 * half)))
            value = combine(b, low, high)
        return b.extract_element(value, I32(0))

    return primitive(types.float32, VEC)(emit)


fma = primitive(VEC, VEC, VEC, VEC)(emit_fma)
maximum = primitive(VEC, VEC, VEC)(_larger)
minimum = primitive(VEC, VEC, VEC)(lambda b, x, y: b.select(b.fcmp_ordered("<", y, x), y, x))
absolute = primitive(VEC, VEC)(lambda b, x: call(b, "llvm.fabs.v16f32", FLOATS, x))
nearest = primitive(VEC, VEC)(lambda b, x: call(b, "llvm.rint.v16f32", FLOATS, x))
total = _fold(lambda b, x, y: b.fadd(x, y))
largest = _fold(_larger)


def _define_operator(symbol: Any, instruction: str) -> None:
    type_callable(symbol)(lambda _: lambda x, y: VEC if x == VEC and y == VEC else None)
    lower_builtin(symbol, VecType, VecType)(lambda _, b, signature, values: getattr(b, instruction)(*values))


for _symbol, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _symbol), _instruction)


def _emit_exp(b: Builder, x: Value) -> Value:
    """Computes e^x as 2^n * e^r, |r| <= ln(2) / 2, by Taylor's series. It is 1 at 0, and 0 below -87."""

    def number(value: float) -> Value:
        return constant(FLOATS, value)

    underflows = b.fcmp_ordered("<", x, number(-87.0))
    capped = b.select(b.fcmp_ordered(">", x, number(88.0)), number(88.0), x)
    x = b.select(underflows, number(-87.0), capped)
    # Adding 1.5 * 2^23 rounds x / ln(2) to a whole number, n, and leaves it in the low bits.
    shifted = emit_fma(b, x, number(1.4426950408889634), number(12582912.0))
    n = b.fsub(shifted, number(12582912.0))
    # The remainder r is x - n ln(2), with ln(2) in two parts so that the larger product is exact.
    r = emit_fma(b, n, number(2.12194440e-4), emit_fma(b, n, number(-0.693359375), x))
    series = number(1 / 5040)
    for factorial in (720, 120, 24, 6, 2, 1, 1):
        series = emit_fma(b, series, r, number(1 / factorial))
    power = b.add(b.shl(b.bitcast(shifted, INTS), constant(INTS, 23)), constant(INTS, 127 << 23))
    return b.select(underflows, number(0.0), b.fmul(series, b.bitcast(power, FLOATS)))


def _emit_sigmoid(b: Builder, x: Value) -> Value:
    return b.fdiv(constant(FLOATS, 1.0), b.fadd(constant(FLOATS, 1.0), _emit_exp(b, b.fneg(x))))


exp = primitive(VEC, VEC)(_emit_exp)
sigmoid = primitive(VEC, VEC)(_emit_sigmoid)
silu = primitive(VEC, VEC)(lambda b, x: b.fmul(x, _emit_sigmoid(b, x)))
