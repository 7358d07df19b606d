"""Checks and times the Triton backend on a GPU, with random weights and no network.

python -m benchmarks.gpu [--shape 27b] [--only checks|speed] [--device cuda]
TRITON_INTERPRET=1 python -m benchmarks.gpu --device cpu    # a rehearsal, whose times mean nothing
"""

import argparse
import gc
import logging
import sys
import time
from typing import NamedTuple

import torch
import transformers
import triton

from benchmarks.gpu.checks import check
from benchmarks.gpu.speed import card_limits, our_speeds, their_speeds

DECODE_TARGET, PREFILL_TARGET = 0.7, 0.5


class Sizes(NamedTuple):
    checked: list  # These shapes are checked, each with its `quantize`.
    checked_prompt: int
    timed_shape: str
    timed_prompt: int
    reply: int
    matrix_side: int


CHECKED = [("27b-cut", None), ("moe-cut", "int4"), ("granite-cut", None), ("llama-cut", "int8")]
ON_A_GPU = Sizes(CHECKED, 900, "27b", 2048, 32, 8192)
REHEARSAL = Sizes([("rehearsal", None)], 20, "rehearsal", 2, 3, 64)


def free_memory():
    gc.collect()
    torch.cuda.empty_cache()


def run_checks(sizes, device):
    passed = True
    for shape, quantize in sizes.checked:
        for name, has_held, evidence in check(shape, quantize, device, sizes.checked_prompt, sizes.reply):
            print(
                f"{'ok  ' if has_held else 'FAIL'} {shape} {quantize or 'bf16'}, {name}: {evidence}",
                flush=True,
            )
            passed &= has_held
        free_memory()
    return passed


def run_speed(sizes, shape, device):
    bytes_per_second, operations_per_second = card_limits(device, sizes.matrix_side)
    print(f"limits: {bytes_per_second / 1e9:.0f} GB/s, {operations_per_second / 1e12:.0f} TFLOP/s")
    print(f"{shape}: a prompt of {sizes.timed_prompt} tokens. In brackets, the share of each limit")
    for quantize in (None, "int4"):
        free_memory()
        prefill, decode, weight_bytes, operations = our_speeds(
            shape, quantize, device, sizes.timed_prompt, sizes.reply
        )
        print(
            f"triton {quantize or 'bf16'}: prefill {prefill:.0f} tokens/s "
            f"({prefill * operations / operations_per_second:.0%}, target {PREFILL_TARGET:.0%}), "
            f"decode {decode:.1f} tokens/s "
            f"({decode * weight_bytes / bytes_per_second:.0%}, target {DECODE_TARGET:.0%})",
            flush=True,
        )
    free_memory()
    prefill, decode = their_speeds(shape, device, sizes.timed_prompt, sizes.reply)
    print(f"transformers bf16: prefill {prefill:.0f} tokens/s, decode {decode:.1f} tokens/s")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda")
    parser.add_argument(
        "--shape", choices=["27b", "27b-cut", "0.8b"], help="to time; the default takes 60 GB"
    )
    parser.add_argument("--only", choices=["checks", "speed"])
    arguments = parser.parse_args()
    device, started = arguments.device, time.perf_counter()
    if device != "cpu" and not torch.cuda.is_available():
        parser.error("there is no GPU; TRITON_INTERPRET=1 with --device cpu rehearses without one")
    sizes = REHEARSAL if device == "cpu" else ON_A_GPU
    logging.getLogger("warmstate").setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    card = "Triton's interpreter" if device == "cpu" else torch.cuda.get_device_name(device)
    print(f"{card};", *(f"{each.__name__} {each.__version__}" for each in (torch, triton, transformers)))
    passed = arguments.only == "speed" or run_checks(sizes, device)
    if arguments.only != "checks":
        run_speed(sizes, arguments.shape or sizes.timed_shape, device)
    print(f"done in {time.perf_counter() - started:.0f} s")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
