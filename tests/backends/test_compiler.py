"""The compiler says how far it is, but only about the kernels that the build cache lacks."""

import re
from typing import NamedTuple

import numpy as np
import pytest

from tests.support.reuse import UNPATCHED_KERNEL
from warmstate.backends.cpu.runtime.compiler import Compiler
from warmstate.backends.cpu.runtime.simd import longs
from warmstate.backends.cpu.runtime.structs import pack
from warmstate.backends.cpu.runtime.threads import C_KERNEL
from warmstate.system import progress

ONCE = "compiling CPU kernels for this machine (this happens once)"


class Args(NamedTuple):
    out: int


def store_number(variant):
    number = int(variant)

    def kernel(args: Args, task: int, scratch: int) -> None:
        longs(args.out)[task] = number

    return kernel


@pytest.fixture
def start(tmp_path, monkeypatch, capsys):
    """Returns a function that runs kernels from a new compiler, and gives its lines and its last stage."""
    monkeypatch.setenv("WARMSTATE_HOME", str(tmp_path))
    monkeypatch.setattr(Compiler, "kernel", UNPATCHED_KERNEL)
    monkeypatch.setattr(progress, "LINE_SECONDS", 0)

    def run(numbers, shown=True):
        compiler, out = Compiler(shown), np.zeros(len(numbers), np.int64)
        kernels = [compiler.kernel(store_number, str(number)) for number in numbers]
        with progress.Stage("loading") as stage:
            for task, kernel in enumerate(kernels):
                C_KERNEL(kernel.address)(pack(Args(out.ctypes.data)), task, 0)
        assert out.tolist() == numbers and compiler.loaded == len(numbers)
        return re.sub(r", \S+ left", "", capsys.readouterr().err).splitlines(), stage.text

    return run


def test_only_missing_kernels_are_counted_and_a_warm_start_says_nothing(start):
    assert start([1], shown=False) == ([], f"{ONCE}, 100%")
    lines, _ = start([1, 2, 3])
    assert lines == [f"{ONCE}: {50 * done}%, {done} of 2 kernels" for done in range(3)]
    assert start([1, 2, 3]) == ([], "loading")


def test_kernels_that_cannot_be_kept_are_not_said_to_be_compiled_once(start, tmp_path):
    (tmp_path / "kernels").touch()
    lines, _ = start([1])
    assert f"(they cannot be kept in {tmp_path}): 0%, 0 of 1 kernels" in lines[0]
