"""A model of a step on more threads than the machine has, from its tasks' measured times.

    python -m benchmarks.many_cores MODEL [--threads 16] [--tokens 1 512] [--context N] [--phases]

The program is built for that many threads, and its tasks are timed on one. They are then handed out as the
threads would take them. Efficiency is the time of the program built for one thread, over the modelled time of
all threads. It leaves out the limits of memory, and the Python between steps.
"""

import argparse
import heapq
from collections import Counter
from functools import partial

from benchmarks.steps import STEP_TOKENS, Stepper, label_of
from benchmarks.task_times import task_seconds

# Assumed, since they grow with a machine's size. Each is a few trips of a cache line between cores.
BARRIER_SECONDS = 1e-6
TAKING_SECONDS = 0.05e-6  # for which the counter of tasks is one thread's alone


def modelled_phases(recorded, seconds, threads):
    """Each phase's label, with its work and the time that it lasts."""
    phases = {}
    for stage, added in zip(recorded.stages.table, recorded.added, strict=True):
        labels, tasks = phases.setdefault(stage.waits_for, ([], []))
        labels.append(label_of(added))
        tasks += list(seconds[stage.first_task : stage.end_task])
    for labels, tasks in phases.values():
        free_at = [0.0] * threads
        taken_at = 0.0
        for number, task in enumerate(tasks):
            start = heapq.heappop(free_at)
            if number >= threads:  # the first ones are taken while the phase before ends
                taken_at = start = max(start, taken_at) + TAKING_SECONDS
            heapq.heappush(free_at, start + task)
        yield " + ".join(labels), sum(tasks), max(free_at) + BARRIER_SECONDS


def print_phases(phases, threads):
    idle = Counter()
    for label, work, length in phases:
        idle[label] += length - work / threads
    total = sum(length for _, _, length in phases)
    for label, seconds in idle.most_common(12):
        print(f"  {seconds / total:6.1%} idle in {label}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, default=16)
    parser.add_argument("--tokens", type=int, nargs="+", default=[1, STEP_TOKENS], help="in the step")
    parser.add_argument("--context", type=int, default=1024)
    parser.add_argument("--quantize", choices=("int8", "int4"))
    parser.add_argument("--phases", action="store_true", help="list where threads are idle")
    arguments = parser.parse_args()
    threads = arguments.threads
    one, many = (Stepper(arguments.model, n, arguments.quantize, arguments.context) for n in (1, threads))
    for tokens in arguments.tokens:
        recorded = many.record(tokens)
        one.forward(tokens)
        rounds = 21 if tokens < 32 else 3
        alone, shared = task_seconds([partial(each.forward, tokens) for each in (one, many)], rounds)
        phases = list(modelled_phases(recorded, shared, threads))
        length = sum(length for _, _, length in phases)
        print(
            f"{tokens} tokens, {len(phases)} phases: {1000 * alone.sum():.1f} ms on one thread, "
            f"{1000 * length:.2f} ms on {threads}: {alone.sum() / (threads * length):.0%} efficiency"
        )
        if arguments.phases:
            print(f"  the smaller tasks take {shared.sum() / alone.sum():.2f} times as long in all")
            print_phases(phases, threads)


if __name__ == "__main__":
    main()
