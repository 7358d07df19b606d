"""These tests check what can be checked of ARM on any machine. `make test-arm` runs the kernels."""

import mmap
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

from warmstate.backends.cpu.runtime.host import HOST
from warmstate.system import machine

EMULATED = {"cortex-a72": "smull", "neoverse-n1": "sdot", "max": "smmla"}


@pytest.mark.skipif("QEMU_PAGESIZE" not in os.environ, reason="runs under tests/support/scripts/arm.sh")
def test_the_emulated_processor_gets_its_own_tile():
    assert HOST.byte_dot == EMULATED[os.environ["QEMU_CPU"].partition(",")[0]]
    assert int(os.environ["QEMU_PAGESIZE"]) == mmap.PAGESIZE


@pytest.mark.parametrize(
    ("features", "expected"),
    [("", {"smull"}), ("-sve,+dotprod", {"sdot"}), ("+dotprod,+i8mm", {"sdot", "smmla"})],
)
def test_tiles_compile_with_the_extensions_that_were_found_and_no_others(features, expected):
    command = [sys.executable, "-m", "tests.support.scripts.arm_tiles", features, "IQ4_NL"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert {"smull", "sdot", "smmla", "tbl"} & set(result.stdout.split()) == {*expected, "tbl"}, result.stderr


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ({16: 0x8FB, 26: 0}, set()),
        ({16: 0x119FFB, 26: 0}, {"dotprod"}),
        ({16: 0xECFFFFFB, 26: 0x7F877FFF}, {"dotprod", "i8mm"}),
    ],
)
def test_extensions_are_read_from_linux(words, expected):
    """The words are those of qemu's cortex-a72, neoverse-n1 and max."""
    assert machine._arm_extensions_of_linux(SimpleNamespace(getauxval=lambda kind: words[kind])) == expected


@pytest.mark.parametrize(
    ("known", "expected"),
    [
        ({}, {"dotprod"}),
        ({b"FEAT_DotProd": 1, b"FEAT_I8MM": 0}, {"dotprod"}),
        ({b"FEAT_DotProd": 1, b"FEAT_I8MM": 1}, {"dotprod", "i8mm"}),
    ],
)
def test_extensions_are_read_from_macos(known, expected):
    def sysctlbyname(key, value, size, new_value, new_size):
        name = key.removeprefix(b"hw.optional.arm.")
        if name not in known or size[0] < 4:
            return -1
        value[0] = known[name]
        return 0

    assert machine._arm_extensions_of_macos(SimpleNamespace(sysctlbyname=sysctlbyname)) == expected


@pytest.mark.parametrize(
    ("present", "expected"), [({34}, set()), ({34, 43}, {"dotprod"}), ({43, 66}, {"dotprod", "i8mm"})]
)
def test_extensions_are_read_from_windows(present, expected):
    kernel32 = SimpleNamespace(IsProcessorFeaturePresent=lambda number: int(number in present))
    assert machine._arm_extensions_of_windows(kernel32) == expected
