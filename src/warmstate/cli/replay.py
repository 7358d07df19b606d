"""Estimate the cache's hit rate on recorded traffic, for several cache sizes, without running the model."""

import argparse
import contextlib
import json
import math
import sys
from collections.abc import Callable
from dataclasses import asdict
from functools import cache, partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from warmstate.api.options import CHOICES
from warmstate.cache import CacheSpec, PromptLayout
from warmstate.cache.policy.eviction_score import POLICIES
from warmstate.cache.tokens import Ids, as_ids
from warmstate.cli.flags import add_disk_rate, add_tool_flags, positive, size
from warmstate.cluster.routing import ROUTERS
from warmstate.errors import WarmstateError
from warmstate.frontend.messages import Conversation
from warmstate.replay.run import LOSSES, Disk, Outcome, clock_of, replay
from warmstate.replay.target import reach_target
from warmstate.replay.traces import MAX_TOKENS, Render, TraceReader
from warmstate.system.progress import ProgressBar
from warmstate.system.sizes import format_size

if TYPE_CHECKING:
    from warmstate.backends.memory import MemoryShape
    from warmstate.frontend.tokenizer import Tokenizer


def configure(parser: argparse.ArgumentParser) -> None:
    number: dict[str, Any] = {"type": positive, "metavar": "N"}
    add = parser.add_argument_group("common flags").add_argument
    add("trace", type=Path, metavar="TRACE", help="saved requests, or a file from `serve --record`")
    add("--model", required=True, help="a config.json, folder, GGUF file or hub id; no weights are loaded")
    add("--cache-memory", type=_sizes, metavar="SIZE,...", help="the cache sizes to compare")
    add(
        "--target",
        type=_share,
        metavar="PERCENT",
        help="or find the size that gets this share of the ceiling",
    )
    add("--prefill-speed", type=_speed, metavar="X", help="show the time saved at X prompt tokens a second")
    add("--limit", **number, help="replay only the first N requests")
    add("--json", action="store_true", help="print a line of JSON for each size, in place of the table")
    add("--plot", type=Path, metavar="FILE", help="draw hit rate against memory; needs the extra `plot`")
    add = parser.add_argument_group("a disk behind the memory").add_argument
    add("--cache-disk", type=_sizes, metavar="SIZE,...", help="the disk cache's sizes (default: no disk)")
    add_disk_rate(add)
    add = parser.add_argument_group("several replicas").add_argument
    add("--replicas", **number, default=1, help="each gets --cache-memory, and they divide the disk")
    add("--router", choices=ROUTERS, default="checkpoint", help="how to route (default: checkpoint)")
    add = parser.add_argument_group("cache details").add_argument
    add("--kv-dtype", choices=CHOICES["kv_dtype"], default="bfloat16", help="(default: bfloat16)")
    add("--page-size", **number, default=1, help="tokens in a KV page (default: 1)")
    add("--policy", choices=POLICIES, default="value", help="how to evict (default: value, as in `serve`)")
    add_tool_flags(add)
    add("--cut-partial-block", action="store_true", help="cut each prompt's partial last block to one token")


def run(arguments: argparse.Namespace) -> None:
    if arguments.plot and not find_spec("matplotlib"):
        raise WarmstateError("--plot needs matplotlib: install the extra `plot`")
    if bool(arguments.cache_memory) == bool(arguments.target):
        raise WarmstateError("give either --cache-memory SIZE or --target PERCENT")
    disks = _disks(arguments)
    shape, load_tokenizer = _read_model(arguments.model)
    sizes = shape.sizes(arguments.kv_dtype)
    specs = [sizes.spec(budget, arguments.page_size) for budget in arguments.cache_memory or [sys.maxsize]]
    tokenizer = cache(load_tokenizer) if load_tokenizer else None  # A trace of hashes never loads it.
    render = _renderer(tokenizer) if tokenizer else None
    reader = TraceReader(
        render, arguments.cut_partial_block, arguments.sort_tools, arguments.keep_tools, tokenizer
    )
    trace = reader.read(arguments.trace, arguments.limit)
    if reader.approximated:
        print("note: --model has no tokenizer, so chat requests were split into words", file=sys.stderr)
    if arguments.cache_disk:
        print(f"note: {_describe_clock(clock_of(trace))}", file=sys.stderr)

    def run_with(disk: Disk, spec: CacheSpec) -> Outcome:
        label = format_size(spec.budget_bytes)
        with ProgressBar(total=len(trace), desc=label, unit=" requests", leave=False, mininterval=0.5) as bar:
            setup = arguments.policy, arguments.replicas, arguments.router
            return replay(trace, spec, *setup, bar.update, disk, arguments.prefill_speed)

    outcomes = []
    for disk, spec in product(disks, specs):
        run_one = partial(run_with, disk)
        outcomes.append(
            reach_target(arguments.target, trace, spec, run_one) if arguments.target else run_one(spec)
        )
        if arguments.json:
            print(json.dumps(asdict(outcomes[-1])), flush=True)
    if not arguments.json:
        print(
            f"{len(trace):,} requests, {outcomes[0].prompt_tokens:,} prompt tokens; "
            f"{sizes.kv_bytes_per_token:,} B a token, {sizes.checkpoint_bytes:,} B a checkpoint"
        )
        _print_table([_cells(each, bool(arguments.cache_disk)) for each in outcomes])
    if arguments.plot:
        from warmstate.replay.plot import plot

        try:
            plot(outcomes, arguments.trace.name, arguments.plot)
        except (OSError, ValueError) as error:
            raise WarmstateError(f"cannot write {arguments.plot}: {error}") from error


def _disks(arguments: argparse.Namespace) -> list[Disk]:
    rate = arguments.cache_disk_rate
    if rate == 0:
        raise WarmstateError("--cache-disk-rate must be above 0")
    if rate and not arguments.cache_disk:
        raise WarmstateError("--cache-disk-rate needs --cache-disk")
    return [Disk(limit, rate) for limit in arguments.cache_disk or [0]]


def _describe_clock(clock: list[float] | None) -> str:
    """Says how long the trace lasts, so that the user notices timestamps in another unit."""
    if clock is None:
        return "the trace has no timestamps, so requests come a second apart and writes have no budget"
    return f"with its timestamps read as milliseconds, the trace lasts {clock[-1]:,.1f} s"


def _sizes(text: str) -> list[int]:
    return [size(part) for part in text.split(",")]


def _share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 1 <= (percent := float(text.strip().removesuffix("%"))) <= 100:
            return percent / 100
    raise argparse.ArgumentTypeError(f"{text!r} is not a percentage from 1 to 100, such as 90%")


def _speed(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < (speed := float(text)) < math.inf:
            return speed
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of tokens a second")


def _read_model(name: str) -> tuple["MemoryShape", Callable[[], "Tokenizer"] | None]:
    from warmstate.frontend.tokenizer import Tokenizer
    from warmstate.models.hub.locate import locate
    from warmstate.models.model import Model, read_memory, read_model

    config = Path(name).expanduser()
    if config.suffix != ".json" or config.is_dir():
        location = locate(name, weights=False)
        if not location.path.is_dir():
            model = read_model(location)
            if not isinstance(model, Model):
                raise WarmstateError(f"{name} is an encoder, which has no cache")
            return model.memory, partial(Tokenizer, model.path, model.gguf_tokenizer)
        config = location.path / "config.json"
    has_tokenizer = config.name == "config.json" and config.with_name("tokenizer_config.json").exists()
    return read_memory(config), partial(Tokenizer, config.parent) if has_tokenizer else None


def _renderer(tokenizer: Callable[[], "Tokenizer"]) -> Render:
    from warmstate.frontend.prompt.builder import PromptBuilder
    from warmstate.frontend.prompt.template import ChatTemplate

    builder = cache(lambda: PromptBuilder(tokenizer(), ChatTemplate(tokenizer()), MAX_TOKENS))

    def render(given: Conversation | str) -> tuple[Ids, PromptLayout]:
        if isinstance(given, str):
            return as_ids(tokenizer().encode(given, special_tokens=True).ids), PromptLayout()
        prompt = builder().build(given)
        return prompt.tokens, prompt.layout

    return render


def _cells(outcome: Outcome, with_disk: bool) -> dict[str, str]:
    """Returns one row of the table, keyed by the columns' headings."""
    cells = {"memory": format_size(outcome.cache_bytes)}
    if with_disk:
        cells["disk"] = format_size(outcome.disk_bytes)
    cells["hit rate"] = f"{outcome.hit_rate:.2%}"
    if with_disk:
        for tier, tokens in outcome.reused_by_tier.items():
            cells[f"from {tier}"] = f"{tokens / outcome.prompt_tokens:.2%}"
        cells["written"] = format_size(outcome.written_bytes)
        if outcome.seconds:
            cells["a second"] = format_size(round(outcome.written_bytes / outcome.seconds))
    cells["ceiling without prewarm"] = f"{outcome.ceiling:.2%}"
    cells["computed: median"], cells["99th"] = f"{outcome.computed_median:,}", f"{outcome.computed_p99:,}"
    if outcome.saved_seconds is not None:
        cells["time saved"] = f"{outcome.saved_seconds:,.1f} s"
    several = outcome.replicas > 1
    losses = "lost: KV evicted" + " or elsewhere" * several, "checkpoint evicted", "no checkpoint", "too long"
    for heading, reason in zip(losses, LOSSES, strict=True):
        cells[heading] = f"{outcome.lost_tokens[reason]:,}"
    if several:
        cells["busiest / mean load"] = f"{outcome.load_spread:.2f}"
    return cells


def _print_table(cells: list[dict[str, str]]) -> None:
    rows = [list(cells[0]), *(list(each.values()) for each in cells)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)))
