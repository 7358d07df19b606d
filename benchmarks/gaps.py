"""How long a stream waits for each token while a long prompt prefills, and what the stream costs that prompt.

    python -m benchmarks.gaps MODEL [--prompt N] [--rounds N] [--backend NAME]

Each round times the prompt alone, and then beside a stream. Each figure is the median of the rounds.
"""

import argparse
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

from benchmarks.compare import Case, fresh_prompt, over_http
from tests.support.servers import Server, wait_until

TOKENS_ALONE = 24  # The stream has so many tokens before the prompt arrives.


def stream(server, times, over):
    """Notes when each token arrives. Log-probabilities give an event even to a token with no text."""
    body = {"prompt": fresh_prompt(16), "max_tokens": 2048, "ignore_eos": True, "top_k": 20, "logprobs": 0}
    with server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                times.append(time.perf_counter())
            if over.is_set():
                return


def play_round(server, prompt):
    case, times, over = Case(prompt, 1), [], threading.Event()
    alone = over_http(server, case)["prefill"]
    with ThreadPoolExecutor(1) as pool:
        streaming = pool.submit(stream, server, times, over)
        wait_until(lambda: len(times) >= TOKENS_ALONE or streaming.done())
        before = len(times)
        beside = over_http(server, case)["prefill"]
        gaps = [1000 * (later - earlier) for earlier, later in pairwise(times[before - 1 :])]
        over.set()
        streaming.result()
    server.settle()
    return {
        "a token alone, ms": 1000 * (times[before - 1] - times[0]) / (before - 1),
        "median gap, ms": statistics.median(gaps),
        "longest gap, ms": max(gaps),
        "prefill alone, tokens a second": alone,
        "prefill beside the stream": beside,
        "the ratio of the two": beside / alone,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--prompt", type=int, default=1024, help="tokens; default: 1024")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--backend", default="cpu")
    arguments = parser.parse_args()
    flags = ["--threads", arguments.threads, "--backend", arguments.backend, "--no-drafts"]
    with Server(arguments.model, *flags, "--cache-memory", "2GiB") as server:
        rounds = [play_round(server, arguments.prompt) for _ in range(arguments.rounds)]
    for name in rounds[0]:
        print(f"{name}: {statistics.median(each[name] for each in rounds):.2f}")


if __name__ == "__main__":
    main()
