"""What the engine and its cache cost beyond the matrix products, each as a ratio in one run.

python -m benchmarks.overheads MODEL [products] [checkpoints] [prewarm] [scheduler] [restart] [loading]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from benchmarks.compare import Case, fresh_prompt, over_http
from tests.support.servers import Server, words
from warmstate import Engine
from warmstate.cache import CacheSpec, PrefixCache, accounts
from warmstate.cache.tokens import TokenList, as_ids
from warmstate.core.plan import ChunkResult, Sample, StepResult
from warmstate.core.request import Request
from warmstate.core.scheduler.scheduler import Scheduler

PREFILL_GFLOP, DECODE_GB = 1.0, 1.5  # a token of the 0.8b shape


def timed(function, *arguments, **options):
    started = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - started


def in_turns(runs, rounds):
    """The median of the first run's time over the second's. They swap places each round."""
    ratios = []
    for number in range(rounds):
        seconds = {index: runs[index]() for index in ((0, 1), (1, 0))[number % 2]}
        ratios.append(seconds[0] / seconds[1])
    return statistics.median(ratios)


def products(arguments):
    """Needs --gemm: a script that prints a bare bf16 matrix product's GFLOP/s as `N rows  SPEED`."""
    lines = subprocess.check_output([sys.executable, arguments.gemm], text=True).splitlines()
    bare = {int(line.split()[0]): float(line.split()[2]) for line in lines if " rows " in line}
    with Server(arguments.model) as server:
        prefill = statistics.median(over_http(server, Case(512, 1))["prefill"] for _ in range(3))
        decode = statistics.median(over_http(server, Case(16, 32))["decode"] for _ in range(3))
    print(
        f"of what the bare product allows: prefill {prefill * PREFILL_GFLOP / bare[512]:.0%}, decode "
        f"{decode * DECODE_GB / bare[1]:.0%}"
    )


def checkpoints(arguments):
    def prefill(engine):
        messages = [{"role": "system", "content": words(1500)}, {"role": "user", "content": words(530)}]
        time.sleep(arguments.pause)
        return timed(engine.chat, messages, max_tokens=1, cache_salt=words(9))

    with (
        Engine(arguments.model, prewarm=False) as saving,
        Engine(arguments.model, prefix_cache=False) as plain,
    ):
        ratio = in_turns([lambda: prefill(saving), lambda: prefill(plain)], arguments.rounds)
    print(f"a cold prefill of 2,048 tokens with checkpoints, over one without: {ratio:.3f}")


def prewarm(arguments):
    def conversation(server):
        history = [{"role": "system", "content": words(60)}]
        for _ in range(3):
            history.append({"role": "user", "content": words(24)})
            history.append(server.chat(history, max_tokens=16)["choices"][0]["message"])

    def run(server):
        seconds = timed(conversation, server)
        server.settle()
        return seconds

    with Server(arguments.model) as warming, Server(arguments.model, "--no-prewarm") as plain:
        print(
            "a chat with no pauses with prewarm, over one without: "
            f"{in_turns([lambda: run(warming), lambda: run(plain)], arguments.rounds):.3f}"
        )


def scheduler(arguments):
    def serve(loop, prompt, reply):
        request, steps = Request(as_ids(prompt), reply), 0
        loop.add(request)
        while loop.has_requests:
            plan = loop.schedule()
            results = [ChunkResult([Sample(7) for _ in chunk.output_rows]) for chunk in plan.chunks]
            loop.commit(StepResult(results))
            steps += 1
        return steps

    with Server(arguments.model) as server:
        step = 1 / over_http(server, Case(16, 32))["decode"]
    for prefixes in (100, 10_000):
        loop = Scheduler(PrefixCache(CacheSpec(12288, 20 << 20, prefixes * (80 << 20))))
        while len(loop.cache.tree.root("").children) < prefixes:
            serve(loop, [len(loop.cache.tree.root("").children), *fresh_prompt(200)], 1)
        prompts = [fresh_prompt(2000) for _ in range(100)]
        started = time.perf_counter()
        steps = sum(serve(loop, prompt, 64) for prompt in prompts)
        share = (time.perf_counter() - started) / steps / step
        tokens = TokenList(prompts[-1]).ids
        match = statistics.median(timed(loop.cache.peek, tokens) for _ in range(200))
        held = accounts(loop.cache)["checkpoints"]
        print(
            f"{prefixes} prefixes ({held} checkpoints): scheduler and cache take {share:.2%} of a "
            f"decode step; a match {match * 1e6:.0f} us"
        )


def restart(arguments):
    prompt, seconds = fresh_prompt(8000), []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(2):
            with Server(arguments.model, "--cache-dir", folder) as server:
                seconds.append(timed(server.complete, prompt, max_tokens=1))
            for path in Path(folder).rglob("*.safetensors"):  # so that it is read from the disk itself
                with path.open("rb") as file:
                    os.fsync(file.fileno())
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    print(
        f"first token of 8,000: cold {seconds[0]:.1f} s, after a restart {seconds[1]:.2f} s: "
        f"{seconds[0] / seconds[1]:.0f} times sooner"
    )


def loading(arguments):
    """A first start, with nothing compiled or packed."""
    peak, done = 0, threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(0.05):
            try:
                peak = max(
                    peak, sum(child.memory_info().rss for child in psutil.Process().children(recursive=True))
                )
            except psutil.NoSuchProcess:
                continue

    threading.Thread(target=watch).start()
    with (
        tempfile.TemporaryDirectory() as home,
        Server(arguments.model, env={**os.environ, "WARMSTATE_HOME": home}) as server,
    ):
        over_http(server, Case(512, 4))
        done.set()
        held = server.cache()["used_bytes"]
    model = Path(arguments.model)
    weights = sum(
        path.stat().st_size for path in ([model] if model.is_file() else model.glob("*.safetensors"))
    )
    print(
        f"first start {server.start_seconds:.0f} s; peak {peak / 1e6:.0f} MB, of which cache "
        f"{held / 1e6:.0f} MB, for {weights / 1e6:.0f} MB of weights"
    )


def main():
    parts = {part.__name__: part for part in (products, checkpoints, prewarm, scheduler, restart, loading)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--gemm", help=products.__doc__)
    parser.add_argument("--pause", type=float, default=3, help="idle seconds before each of `checkpoints`")
    parser.add_argument("--rounds", type=int, default=10)
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
