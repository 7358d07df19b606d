"""This script prints ARM assembly for the tiles of some weight formats, on any machine.

python -m tests.support.scripts.arm_tiles +dotprod,+i8mm Q4_K BF16
"""

import sys

from llvmlite import binding, ir

from warmstate.backends.cpu.runtime import host

TRIPLE = "aarch64-unknown-linux-gnu"


def assembly(format_name):
    # These modules read the host as they are imported, so it must be set first.
    from warmstate.backends.cpu.matmul.tiles import Operands, _emit_block
    from warmstate.backends.cpu.weights.formats import INTERLEAVE

    module = ir.Module()
    module.triple = TRIPLE
    kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * len(Operands._fields))
    function = ir.Function(module, kind, format_name)
    builder = ir.IRBuilder(function.append_basic_block())
    _emit_block(builder, format_name, INTERLEAVE, Operands(*function.args))
    builder.ret_void()
    # The target has no extensions, like Numba's for a processor that LLVM does not know.
    machine = binding.Target.from_triple(TRIPLE).create_target_machine(cpu="generic")
    parsed = binding.parse_assembly(str(module))
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_assembly(parsed)


def main(features, *format_names):
    host.HOST = host.describe(TRIPLE, features)
    host.FLOAT_ROWS = host.HOST.float_tiles[-1][0]
    host.BYTE_ROWS = host.HOST.byte_tiles[-1][0]
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    for name in format_names:
        print(assembly(name))


if __name__ == "__main__":
    main(*sys.argv[1:])
