"""Embeddings beside llama-server's, on the same GGUF file and as many threads.

    python -m benchmarks.embeddings FILE --llama-server PATH [--rounds N]

The servers take turns, and each request has new text. A ratio is the median of those in each round.
llama-server runs in two set-ups, and the faster one counts: its defaults, and 32 slots with large batches.
"""

import argparse
import statistics
import time

from tests.support.servers import Process, Server, words

# Each case has so many requests in a row, of so many texts, of so many words.
CASES = {"one query": (50, 1, 12), "64 sentences": (3, 64, 20), "16 passages": (1, 16, 250)}
PAUSE_SECONDS = 0.2  # llama.cpp's threads spin for a while after their work.


def tokens_per_second(server, requests, texts, length):
    bodies = [
        {"input": [words(length) for _ in range(texts)], "encoding_format": "base64"} for _ in range(requests)
    ]
    time.sleep(PAUSE_SECONDS)
    started = time.perf_counter()
    answers = [server.http.post("/v1/embeddings", json=body).raise_for_status() for body in bodies]
    seconds = time.perf_counter() - started
    return sum(answer.json()["usage"]["prompt_tokens"] for answer in answers) / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file")
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    peer = [arguments.llama_server, "-m", arguments.file, "-t", arguments.threads, "--embeddings"]
    with (
        Server(arguments.file, "-t", arguments.threads) as ours,
        Process(peer) as plain,
        Process([*peer, "-np", 32, "-c", 16384, "-b", 1024, "-ub", 1024]) as batching,
    ):
        print(f"{'tokens a second':<16}{'warmstate':>12}{'llama-server':>14}{'ratio':>8}")
        for name, case in CASES.items():
            rounds = [
                [tokens_per_second(server, *case) for server in (ours, plain, batching)]
                for _ in range(arguments.rounds)
            ]
            own, *peers = zip(*rounds, strict=True)
            theirs = max(peers, key=statistics.median)
            ratio = statistics.median(one / other for one, other in zip(own, theirs, strict=True))
            print(f"{name:<16}{statistics.median(own):>12.0f}{statistics.median(theirs):>14.0f}{ratio:>8.2f}")


if __name__ == "__main__":
    main()
