"""Two models decode at once, in one server whose cores take turns, and in two servers that do not.

    python -m benchmarks.two_models MODEL [--rounds N] [FLAGS OF SERVE]

Each speed is the sum of both replies', as a share of one reply's speed alone in the same round.
"""

import argparse
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.servers import Server, words

TOKENS = 100
FLAGS = ("--no-drafts", "--no-prewarm")


def tokens_per_second(*targets):
    def decode(target):
        server, name = target
        server.complete(words(5), model=name, max_tokens=TOKENS, ignore_eos=True, logprobs=None)

    started = time.perf_counter()
    with ThreadPoolExecutor(len(targets)) as clients:
        list(clients.map(decode, targets))
    return len(targets) * TOKENS / (time.perf_counter() - started)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=5)
    arguments, flags = parser.parse_known_args()
    flags += FLAGS
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "models.toml")
        config.write_text("".join(f"[models.{name}]\nmodel = '{arguments.model}'\n" for name in "ab"))
        with Server(f"--config={config}", *flags) as both, Server(arguments.model, *flags) as other:
            cases = {"one server": [(both, "a"), (both, "b")], "two servers": [(both, "a"), (other, "b")]}
            tokens_per_second(*cases["one server"])  # This loads both.
            for name, targets in cases.items():
                shares = [
                    tokens_per_second(*targets) / tokens_per_second(targets[0])
                    for _ in range(arguments.rounds)
                ]
                print(f"{name}: {statistics.median(shares):.2f}")


if __name__ == "__main__":
    main()
