"""List or clear the build cache: packed weights and compiled kernels."""

import argparse
import time

from warmstate.cli.flags import size
from warmstate.system import build_cache
from warmstate.system.sizes import format_size


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "action", choices=("list", "prune"), help="prune leaves downloads, and the weights of running engines"
    )
    parser.add_argument(
        "--keep", type=size, default=0, metavar="SIZE", help="for prune: so much of what was used last"
    )


def run(arguments: argparse.Namespace) -> None:
    if arguments.action == "prune":
        before = sum(entry.size_bytes for entry in build_cache.entries())
        print(f"freed {format_size(max(0, before - build_cache.shrink(arguments.keep)))}")
    entries, lines = build_cache.entries(), []
    for entry in reversed(entries):
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
        lines.append(f"{format_size(entry.size_bytes):>10}  {used}  {entry.kind:<18}  {entry.model}".rstrip())
    total = format_size(sum(entry.size_bytes for entry in entries))
    lines.append(f"{total} in {build_cache.home()}, of at most {format_size(build_cache.limit_bytes())}")
    print("\n".join(lines))
