import os
import subprocess
import sys


def test_the_benchmark_rehearses_in_the_plain_interpreter_with_no_network():
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", "--device", "cpu"],
        env=os.environ | {"TRITON_INTERPRET": "1", "HF_HUB_OFFLINE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    lines = done.stdout.splitlines()
    assert sum(line.startswith("ok ") for line in lines) == 4
    assert sum("tokens/s" in line for line in lines) == 3
