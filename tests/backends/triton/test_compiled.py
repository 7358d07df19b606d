"""Checks what Triton makes of every kernel, at the shapes of published models."""

import json
import os
import subprocess
import sys

import pytest

SHARED_BYTES = 99 * 1024  # Consumer cards have this much.
KERNELS = {
    *("_product", "_embed", "_rms_norm", "_gate", "_sum_parts", "_route", "_list_choices", "_expert_product"),
    *("_place_heads", "_attend", "_join_splits", "_convolve", "_recur", "_copy_state"),
    *("_change", "_forbid", "_draw"),
}


@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_once_for_all_batches_and_spills_nothing(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.backends.triton.compiling", str(capability)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    assert {each["kernel"] for each in kernels} == KERNELS
    assert [each for each in kernels if each["spilled_bytes"] or each["shared_bytes"] > SHARED_BYTES] == []
    # Another batch could only round otherwise by running other code.
    assert [each for each in kernels if each["is_late"]] == []
    on_tensor_cores = {each["kernel"] for each in kernels if each["tensor_cores"]}
    assert on_tensor_cores == {"_product", "_expert_product", "_attend"}
