"""A step's speed with int8 KV over that with bfloat16, behind a long context.

    python -m benchmarks.kv_speed MODEL [--context N] [--tokens 1 512] [--quantize int4]

The two take turns in one process. Each has the whole context in memory, filled with copies of its first keys.
"""

import argparse
import statistics

from benchmarks.steps import STEP_TOKENS, Stepper
from benchmarks.widths import milliseconds

KV_DTYPES = ("int8", "bfloat16")
TOKENS_PER_TURN = 8


def tokens_a_second(stepper, tokens):
    steps = -(-TOKENS_PER_TURN // tokens)
    return 1000 * tokens * steps / sum(milliseconds(stepper.forward, tokens) for _ in range(steps))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--context", type=int, default=16000)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, STEP_TOKENS], help="in the step")
    parser.add_argument("--quantize", choices=("int8", "int4"))
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    steppers = [
        Stepper(arguments.model, arguments.threads, arguments.quantize, arguments.context, kv_dtype=kv_dtype)
        for kv_dtype in KV_DTYPES
    ]
    print(f"{'tokens':>6}{KV_DTYPES[0]:>10}{KV_DTYPES[1]:>10}{'ratio':>8}  its quartiles")
    for tokens in arguments.tokens:
        rounds = 61 if tokens < 32 else 7
        # The first round builds the programs.
        _, *rates = ([tokens_a_second(stepper, tokens) for stepper in steppers] for _ in range(1 + rounds))
        ours, usual = map(statistics.median, zip(*rates, strict=True))
        low, ratio, high = statistics.quantiles([first / second for first, second in rates])
        print(f"{tokens:>6}{ours:>10.1f}{usual:>10.1f}{ratio:>8.2f}  {low:.2f} to {high:.2f}", flush=True)
    for stepper in steppers:
        stepper.worker.close()


if __name__ == "__main__":
    main()
