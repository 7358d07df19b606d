"""Drafts on a model that writes English: where they help most, and where they cannot help.

    python -m benchmarks.copying MODEL [--llama-server PATH --gguf FILE]

The servers stay loaded and take turns. Every round has a fresh text, so none gains from an earlier one.

The case `noise` draws tokens that nothing can guess. On a model with an MTP head, such as `0.8b+head`, it
shows what a head costs that drafts nothing, since `--no-drafts` leaves the head out.
"""

import argparse
import json
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count, cycle
from pathlib import Path

from tests.support.servers import Process, Server

PASSAGE_CHARS = 1000
TOPICS = (
    "a lighthouse keeper,the history of tea,a walk in winter,bees,an old map,a night train,rivers,a lost key"
)
QUIET_SECONDS = 0.5


def passages():
    pages = sorted((Path(__file__).parents[1] / "docs").rglob("*.md"))
    lines = (line for page in pages for line in page.read_text().splitlines())
    text = " ".join(line for line in lines if line[:1].isalpha())
    return cycle(
        text[start : start + PASSAGE_CHARS] for start in range(0, len(text) - PASSAGE_CHARS, PASSAGE_CHARS)
    )


def copy_request(passage):
    opening = " ".join(passage.split()[:12])
    return {
        "prompt": f"Text:\n{passage}\n\nThe same text again:\n{opening}",
        "temperature": 0,
        "max_tokens": 160,
    }


def prose_request(seed, tokens):
    topics = TOPICS.split(",")
    prompt = f"Chapter {seed}. This is a long story about {topics[seed % len(topics)]}.\n\n"
    return {
        "prompt": prompt,
        "temperature": 0.8,
        "top_k": 40,
        "top_p": 0.95,
        "seed": seed,
        "max_tokens": tokens,
    }


def stream(server, body):
    """When each piece of text arrived, the text, and the number of tokens."""
    times, text, tokens = [], "", 0
    body = body | {"stream": True, "ignore_eos": True, "stream_options": {"include_usage": True}}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        response.raise_for_status()
        for line in response.iter_lines():
            event = json.loads(line[6:]) if line.startswith("data: {") else {}
            if event.get("choices") and event["choices"][0]["text"]:
                times.append(time.perf_counter())
                text += event["choices"][0]["text"]
            tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
    return times, text, tokens


def decode_speed(server, bodies):
    time.sleep(QUIET_SECONDS)
    with ThreadPoolExecutor(len(bodies)) as pool:
        streams = list(pool.map(lambda body: stream(server, body), bodies))
    seconds = max(times[-1] for times, _, _ in streams) - min(times[0] for times, _, _ in streams)
    return sum(tokens - 1 for _, _, tokens in streams) / seconds, [text for _, text, _ in streams]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--llama-server")
    parser.add_argument("--gguf")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--cases", default="copy,prose,eight", help="any of those, and noise")
    arguments = parser.parse_args()
    texts, seeds = passages(), count(1)
    cases = {
        "copy": lambda: [copy_request(next(texts))],
        "prose": lambda: [prose_request(next(seeds), 96)],
        "eight": lambda: [prose_request(next(seeds), 48) for _ in range(8)],
        "noise": lambda: [prose_request(next(seeds), 96) | {"temperature": 100}],
    }
    with ExitStack() as stack:
        flags = ["--threads", arguments.threads, "--cache-memory", "1GiB"]
        servers = {
            "drafts": stack.enter_context(Server(arguments.model, *flags)),
            "no drafts": stack.enter_context(Server(arguments.model, *flags, "--no-drafts")),
        }
        if arguments.llama_server:
            command = [arguments.llama_server, "-m", arguments.gguf, "-t", arguments.threads, "-c", 8192]
            servers["llama.cpp"] = stack.enter_context(Process([*command, "--spec-default"]))
        for case in arguments.cases.split(","):
            names = [name for name in servers if case == "copy" or name != "llama.cpp"]
            speeds = defaultdict(list)
            for number in range(arguments.rounds):
                bodies, replies = cases[case](), {}
                for name in names if number % 2 else reversed(names):
                    speed, replies[name] = decode_speed(servers[name], bodies)
                    speeds[name].append(speed)
                assert replies["drafts"] == replies["no drafts"]
            print(f"{case}: {statistics.median(speeds['drafts']):.0f} tokens a second", flush=True)
            for name in names[1:]:
                ratio = statistics.median(a / b for a, b in zip(speeds["drafts"], speeds[name], strict=True))
                print(f"  {ratio:.3f} times {name} ({statistics.median(speeds[name]):.0f})", flush=True)


if __name__ == "__main__":
    main()
