"""Measures how much a client that renders long chats slows another client's decode.

    python -m benchmarks.interference MODEL [--threads N]

A busy process takes as much of the processor as the rendering does, so the ratio between the two shows what
sharing the server costs. The three cases take turns, and each figure is a median.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import threading
import time

import httpx

from tests.support.servers import Server, words

MESSAGES = 4000
TOKENS = 200


def milliseconds_a_token(server):
    """Times a stream as its client sees it, from the first token to the last."""
    body = {"prompt": words(16), "max_tokens": TOKENS, "ignore_eos": True, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        times = [time.perf_counter() for line in response.iter_lines() if line.startswith("data: {")]
    return 1000 * (times[-1] - times[0]) / (TOKENS - 1)


@contextlib.contextmanager
def busy_process(server):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


@contextlib.contextmanager
def rendering_client(server):
    roles = ("user", "assistant")
    messages = [{"role": roles[number % 2], "content": words(8)} for number in range(MESSAGES + 1)]
    body, over = json.dumps({"messages": messages}).encode(), threading.Event()

    def render():
        with httpx.Client(base_url=server.url, timeout=60) as http:
            while not over.is_set():
                http.post("/apply-template", content=body).raise_for_status()

    thread = threading.Thread(target=render)
    thread.start()
    try:
        yield
        assert thread.is_alive(), "the rendering client has failed"
    finally:
        over.set()
        thread.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    cases = {"alone": contextlib.nullcontext, "busy process": busy_process, "rendering": rendering_client}
    times = {name: [] for name in cases}
    with Server(arguments.model, "--threads", arguments.threads, "--no-drafts") as server:
        milliseconds_a_token(server)
        for _ in range(arguments.rounds):
            for name, beside in cases.items():
                with beside(server):
                    times[name].append(milliseconds_a_token(server))
    medians = {name: statistics.median(each) for name, each in times.items()}
    print(", ".join(f"{name}: {median:.1f} ms a token" for name, median in medians.items()))
    print(f"rendering over busy process: {medians['rendering'] / medians['busy process']:.2f}")


if __name__ == "__main__":
    main()
