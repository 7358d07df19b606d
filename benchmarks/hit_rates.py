"""Prints the cache's hit rates on two public traces, as the tables of the docs give them.

python -m benchmarks.hit_rates CONFIG CONVERSATION_TRACE AGENT_TRACE [--tables memory cut disk replicas]

CONFIG is Qwen3.5-27B's config.json. The traces are Mooncake's conversation trace and the coding agents of
kv-cache-tester. Each figure is one `warmstate replay`, and takes up to a minute.
"""

import argparse
import json
import subprocess
import sys
from functools import cache

from warmstate.system.sizes import format_size

ROUTERS = ("checkpoint", "text", "round-robin")


def memory_table(replay):
    yield "trace, budget", "warmstate", "with `--policy lru`", "ceiling"
    for trace, budgets in (("conversation", (32, 128, 512)), ("coding agents", (128, 256))):
        for gibibytes in budgets:
            ours, lru = replay(trace, gibibytes), replay(trace, gibibytes, "--policy", "lru")
            yield f"{trace}, {gibibytes} GiB", hit_rate(ours), hit_rate(lru), f"{100 * ours['ceiling']:.2f}"


def cut_table(replay):
    yield "conversation, cut", "warmstate"
    for gibibytes in (32, 128, 512):
        yield f"{gibibytes} GiB", hit_rate(replay("conversation", gibibytes, "--cut-partial-block"))


def disk_table(replay):
    headings = "hit rate", "from memory", "from disk", "of the ceiling", "written"
    yield "32 GiB and 2 TiB", "writes a second", *headings
    for trace, rate, *flags in (
        ("conversation", "2 GiB"),
        ("conversation", "1 GiB"),
        ("conversation", "500 MiB"),
        ("conversation", "1 GiB", "--kv-dtype", "int8"),
        ("coding agents", "2 GiB"),
    ):
        outcome = replay(trace, 32, "--cache-disk", "2TiB", "--cache-disk-rate", rate, *flags)
        by_tier = [outcome["reused_by_tier"][tier] / outcome["prompt_tokens"] for tier in ("memory", "disk")]
        yield (
            f"{trace}, `{' '.join(flags)}`" if flags else trace,
            "no timestamps" if outcome["seconds"] is None else rate,
            hit_rate(outcome),
            *(f"{100 * share:.1f}" for share in by_tier),
            f"{outcome['hit_rate'] / outcome['ceiling']:.0%}" if outcome["ceiling"] else "-",
            format_size(outcome["written_bytes"]),
        )


def replicas_table(replay):
    yield "replicas", "one cache of their size", *(f"`{router}`" for router in ROUTERS)
    for count, gibibytes in ((8, 16), (8, 64), (64, 16)):
        cells = [f"{count} of {gibibytes} GiB", hit_rate(replay("conversation", count * gibibytes))]
        for router in ROUTERS:
            outcome = replay("conversation", gibibytes, "--replicas", count, "--router", router)
            cells.append(f"{hit_rate(outcome)} ({outcome['load_spread']:.2f})")
        yield cells


TABLES = {"memory": memory_table, "cut": cut_table, "disk": disk_table, "replicas": replicas_table}


def hit_rate(outcome):
    return f"{100 * outcome['hit_rate']:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("config", help="Qwen3.5-27B's config.json")
    parser.add_argument("conversation_trace")
    parser.add_argument("agent_trace")
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES), help="default: all")
    parser.add_argument("--limit", type=int, default=4000, help="requests of each trace; default: 4000")
    arguments = parser.parse_args()
    paths = {"conversation": arguments.conversation_trace, "coding agents": arguments.agent_trace}

    @cache
    def replay(trace, gibibytes, *flags):
        command = [sys.executable, "-m", "warmstate", "replay", paths[trace], "--model", arguments.config]
        command += ["--cache-memory", f"{gibibytes}GiB", "--limit", arguments.limit, "--json", *flags]
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        if result.returncode:
            sys.exit(result.stderr.strip())
        return json.loads(result.stdout)

    for name in arguments.tables:
        rows = TABLES[name](replay)
        headings = next(rows)
        print("|", " | ".join(headings), "|")
        print("|---" * len(headings) + "|")
        for row in rows:
            print("|", " | ".join(row), "|", flush=True)
        print()


if __name__ == "__main__":
    main()
