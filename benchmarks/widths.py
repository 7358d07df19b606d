"""What a step of several tokens costs, with logits for each, and what replaying all its drafts adds.

python -m benchmarks.widths MODEL [--context N] [--quantize int4]
"""

import argparse
import statistics
import time

from benchmarks.steps import Stepper, batch_of


def milliseconds(function, *arguments):
    started = time.perf_counter()
    function(*arguments)
    return 1000 * (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--widths", default="1,2,3,4,6,8,12,16,24,32")
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--quantize", choices=("int8", "int4"))
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    context, widths = arguments.context, [int(width) for width in arguments.widths.split(",")]
    stepper = Stepper(arguments.model, arguments.threads, arguments.quantize, context)
    worker, pages = stepper.worker, stepper.pages
    steps, replays = ({width: [] for width in widths} for _ in range(2))
    for _ in range(arguments.rounds):
        for width in widths:
            steps[width].append(
                milliseconds(worker.forward, batch_of(context, context + 1, pages, width - 1))
            )
            if width > 1:
                replays[width].append(
                    milliseconds(worker.replay, batch_of(context + 1, context + width, pages), [0])
                )
    print(f"{'tokens':>6}{'step, ms':>10}{'over the first':>16}{'replay, ms':>12}")
    for width in widths:
        step, first = statistics.median(steps[width]), statistics.median(steps[widths[0]])
        print(
            f"{width:>6}{step:>10.1f}{step / first:>16.2f}{statistics.median(replays[width] or [0]):>12.1f}"
        )


if __name__ == "__main__":
    main()
