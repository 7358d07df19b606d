"""Prints what the disk cache gives one agent at a real pace, with the default size and write budget.

python -m benchmarks.one_agent CONFIG AGENT_TRACE

CONFIG is Qwen3.5-27B's config.json, and AGENT_TRACE is the coding agents of kv-cache-tester. That trace has
no timestamps, so each day some of its conversations run one after another, with random pauses.
"""

import argparse
import json
import random
from collections import defaultdict
from pathlib import Path

from warmstate.api.options import EngineOptions
from warmstate.cache.disk.budget import DAY_SECONDS, WriteBudget
from warmstate.core.request import Request
from warmstate.models.model import read_memory
from warmstate.replay.run import SimulatedReplica
from warmstate.replay.traces import TraceReader
from warmstate.system.sizes import format_size, parse_size

MEMORY_BYTES = 32 << 30
TOOL_SECONDS, PERSON_SECONDS = 5, 180
PERSON_SHARE = 0.15  # A person, and not a tool, writes this share of the messages.
KILL_EVERY = 20  # The server is killed before every so many requests.
IDS_PER_CONVERSATION = 1_000_000  # Each conversation of the trace has its own range of hash ids.


def read_conversations(path):
    records = [json.loads(line) for line in path.read_text().splitlines()]
    conversations = defaultdict(list)
    for record, request in zip(records, TraceReader().read(path), strict=True):
        conversations[record["hash_runs"][0][0] // IDS_PER_CONVERSATION].append(request)
    return list(conversations.values())


def arrivals(conversations, per_day):
    pick, seconds = random.Random(0), 0
    for number, requests in enumerate(conversations):
        seconds = max(seconds, number // per_day * DAY_SECONDS)
        for request in requests:
            seconds += PERSON_SECONDS if pick.random() < PERSON_SHARE else TOOL_SECONDS
            yield seconds, request


def run(conversations, per_day, spec, disk_bytes, rate):
    replica = SimulatedReplica(spec, disk_bytes=disk_bytes, budget=WriteBudget.of(rate))
    totals, after_kills = [0, 0], [0, 0]
    for number, (seconds, traced) in enumerate(arrivals(conversations, per_day), start=1):
        replica.idle_until(seconds)
        if number % KILL_EVERY == 0:
            replica.cache.clear()
        tokens, length = traced.tokens(), traced.input_length
        request = Request(tokens[:length], len(tokens) - length, layout=traced.layout)
        restored = replica.run(request, tokens[length:], traced.finish_type).restored
        for counts in (totals, after_kills) if number % KILL_EVERY == 0 else (totals,):
            counts[0] += restored
            counts[1] += length
    rates = (f"{100 * reused / total:.1f}" for reused, total in (totals, after_kills))
    days = -(-len(conversations) // per_day)
    return *rates, format_size(replica.cache.counts["disk_written_bytes"] / days)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config", type=Path)
    parser.add_argument("agent_trace", type=Path)
    arguments = parser.parse_args()
    spec = read_memory(arguments.config).sizes("bfloat16").spec(MEMORY_BYTES, page_size=1)
    conversations, default = read_conversations(arguments.agent_trace), parse_size(EngineOptions.cache_disk)
    print("| conversations a day | disk | hit rate | after a kill | written a day |\n|---|---|---|---|---|")
    settings = (
        (2, 0, None),
        (2, default, None),
        (8, default, None),
        (40, default, None),
        (8, 2 << 40, 2 << 30),
    )
    for per_day, size, rate in settings:
        disk = format_size(size) + (f", at {format_size(rate)} a second" if rate else "") if size else "none"
        cells = str(per_day), disk, *run(conversations, per_day, spec, size, rate)
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
