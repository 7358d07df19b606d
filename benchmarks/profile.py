"""Where a step's time goes: by kernel, and from the kernels out to HTTP.

python -m benchmarks.profile MODEL [--tokens 1 512] [--context N] [--quantize int4]
"""

import argparse
import json
import statistics
import sys
import time
from collections import Counter
from functools import partial
from itertools import groupby
from unittest.mock import patch

from benchmarks.compare import Case, over_http
from benchmarks.steps import STEP_TOKENS, Stepper, label_of
from benchmarks.task_times import task_seconds
from tests.support.servers import Server
from warmstate.backends.cpu.runtime.threads import Threads


def print_parts(title, seconds_by_part):
    total = sum(seconds_by_part.values())
    print(f"{title}: {1000 * total:.2f} ms")
    for part, seconds in Counter(seconds_by_part).most_common():
        print(f"  {1000 * seconds:9.2f} {seconds / total:6.1%}  {part}")


def by_kernel(stepper, tokens, rounds):
    recorded = stepper.record(tokens)
    (seconds,) = task_seconds([partial(stepper.forward, tokens)], rounds)
    parts = Counter()
    stages = list(zip(recorded.stages.table, recorded.added, strict=True))
    for _, joined in groupby(stages, key=lambda pair: pair[0].end_task):  # these are one task
        (stage, *_), added = zip(*joined, strict=True)
        parts[" + ".join(map(label_of, added))] += seconds[stage.first_task : stage.end_task].sum()
    return parts


def forward_pass(stepper, tokens, rounds):
    run = Threads.run
    kernels = []
    python = []

    def timed(threads, stages):
        started = time.perf_counter()
        run(threads, stages)
        kernels.append(time.perf_counter() - started)

    with patch.object(Threads, "run", timed):
        for _ in range(rounds):
            started = time.perf_counter()
            stepper.forward(tokens)
            python.append(time.perf_counter() - started - kernels[-1])
    return {"kernels": statistics.median(kernels), "Python": statistics.median(python)}


def served_token(arguments):
    flags = ["--threads", arguments.threads, "--no-drafts"]
    if arguments.quantize:
        flags += ["--quantize", arguments.quantize]
    with Server(arguments.model, *flags, program=[sys.executable, "-m", "benchmarks.timed_server"]) as server:
        over_http(server, Case(16, 200))
        steps = [json.loads(line) for line in server.log.splitlines() if line.startswith("{")]
    return {part: statistics.median(step[part] for step in steps) for part in steps[0]}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, nargs="*", default=[1, STEP_TOKENS], help="in the step")
    parser.add_argument("--context", type=int, default=16)
    parser.add_argument("--quantize", choices=("int8", "int4"))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--no-server", action="store_true")
    arguments = parser.parse_args()
    stepper = Stepper(arguments.model, arguments.threads, arguments.quantize, arguments.context)
    for tokens in arguments.tokens:
        rounds = 21 if tokens < 32 else 3
        print_parts(f"{tokens} tokens, the kernels on one thread", by_kernel(stepper, tokens, rounds))
        print_parts(f"{tokens} tokens, the forward pass", forward_pass(stepper, tokens, rounds))
    stepper.worker.close()
    if not arguments.no_server:
        print_parts("a token through HTTP", served_token(arguments))


if __name__ == "__main__":
    main()
