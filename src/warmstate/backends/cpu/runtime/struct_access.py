"""Kernels read and write the structs of structs.py through this module. Unknown fields do not compile."""

from typing import Any

import numpy as np
from numba import types
from numba.core.typeconv import Conversion
from numba.extending import intrinsic, lower_cast, models, register_model

from warmstate.backends.cpu.runtime.simd import I8, I64, INT, Builder, Value, at
from warmstate.backends.cpu.runtime.structs import Struct, encoding_of

SCALAR_TYPES = {int: types.int64, np.int32: types.int32, float: types.float32, bool: types.boolean}


def numba_type(declaration: type[Struct]) -> Any:
    kinds = encoding_of(declaration).fields.values()
    members = [SCALAR_TYPES[kind] if kind in SCALAR_TYPES else numba_type(kind) for kind in kinds]
    return types.BaseTuple.from_types(members, declaration)


def _field_starts(b: Builder, start: Value, struct_type: Any) -> list[Value]:
    return [at(b, start, offset, I8) for offset in encoding_of(struct_type.instance_class).offsets]


def _load(context: Any, b: Builder, start: Value, kind: Any) -> Value:
    if not isinstance(kind, types.BaseNamedTuple):
        return context.unpack_value(b, kind, at(b, start, 0, context.get_data_type(kind)), align=1)
    starts = _field_starts(b, start, kind)
    fields = [_load(context, b, field, member) for field, member in zip(starts, kind, strict=True)]
    return context.make_tuple(b, kind, fields)


def _entry_start(b: Builder, table: Value, index: Value, struct_type: Any) -> Value:
    size_bytes = encoding_of(struct_type.instance_class).size_bytes
    return b.gep(b.inttoptr(table, I8.as_pointer()), [b.mul(index, I64(size_bytes))])


def _read(_: Any, declaration: Any, table: Any, index: Any) -> Any:
    """read(Declaration, table, index) returns one entry of the array of structs at the address `table`."""
    kind = numba_type(declaration.instance_class)

    def generate(context: Any, b: Builder, signature: Any, values: Any) -> Value:
        return _load(context, b, _entry_start(b, values[1], values[2], kind), kind)

    return kind(declaration, INT, INT), generate


def _write(_: Any, table: Any, index: Any, value: Any) -> Any:
    """write(table, index, value) is the reverse of `read`, for a struct with no other inside it."""
    kind = numba_type(value.instance_class)

    def generate(context: Any, b: Builder, signature: Any, values: Any) -> Value:
        start = _entry_start(b, values[0], values[1], kind)
        for number, field in enumerate(_field_starts(b, start, kind)):
            declared = context.cast(b, b.extract_value(values[2], number), value[number], kind[number])
            target = at(b, field, 0, context.get_data_type(kind[number]))
            context.pack_value(b, kind[number], declared, target, align=1)
        return context.get_dummy_value()

    return types.void(INT, INT, value), generate


read: Any = intrinsic(_read)
write: Any = intrinsic(_write)


class StructAddress(types.Opaque):  # type: ignore[misc]
    """This is a kernel's first parameter as C passes it. It becomes the struct that the kernel declares."""

    def can_convert_to(self, context: Any, other: Any) -> Any:
        return Conversion.safe if isinstance(other, types.BaseNamedTuple) else None


register_model(StructAddress)(models.OpaqueModel)
STRUCT_ADDRESS = StructAddress("warmstate.StructAddress")


@lower_cast(StructAddress, types.BaseNamedTuple)  # type: ignore[untyped-decorator]
def _load_arguments(context: Any, b: Builder, _: Any, kind: Any, start: Value) -> Value:
    """All fields are loaded on entry, so no loop reads one again after each of its stores."""
    return _load(context, b, start, kind)
