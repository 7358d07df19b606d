"""These tests check what the disk tier writes and keeps, and how a replay reports it."""

import json
import math
from dataclasses import replace
from functools import partial

import pytest

from tests.support.servers import run_cli
from warmstate.cache import CacheSpec
from warmstate.cache.disk.budget import DAILY_BURST_BYTES
from warmstate.errors import WarmstateError
from warmstate.replay.run import Disk, replay
from warmstate.replay.target import reach_target
from warmstate.replay.traces import TraceReader

MIB = 1 << 20
BLOCKS, CHATS = 8, 24
SPEC = CacheSpec(1 << 16, 16 * MIB, 1024 * MIB)  # A chat takes about 300 MiB.


def write_trace(path, turns, seconds_apart):
    """Writes chats that take turns, each one block longer than before."""
    rows = [
        {
            "input_length": 512 * (BLOCKS + turn) + 9,
            "output_length": 5,
            "hash_ids": [*(f"{chat}.{block}" for block in range(BLOCKS + turn)), f"end of {chat}.{turn}"],
        }
        for turn in range(turns)
        for chat in range(CHATS)
    ]
    if seconds_apart is not None:
        rows = [row | {"timestamp": 5e11 + 1000 * seconds_apart * number} for number, row in enumerate(rows)]
    path.write_text(json.dumps(rows))
    return path


@pytest.fixture
def run(tmp_path):
    def run(disk, turns=3, seconds_apart=1.0, **options):
        trace = TraceReader().read(write_trace(tmp_path / "trace", turns, seconds_apart))
        return replay(trace, SPEC, disk=disk, **options)

    return run


def test_a_disk_with_room_brings_a_small_memory_to_the_ceiling_and_writes_each_token_once(run):
    alone, outcome = run(None), run(Disk(1 << 40, 1024 * MIB))
    assert alone.hit_rate < 0.3 * alone.ceiling and alone.written_bytes == alone.reused_by_tier["disk"] == 0
    assert outcome.hit_rate == outcome.ceiling
    assert sum(outcome.reused_by_tier.values()) == outcome.reused_tokens
    once = CHATS * (512 * (BLOCKS + 2) * SPEC.kv_bytes_per_token + 3 * SPEC.state_bytes)
    assert 0.95 * once < outcome.written_bytes < 1.05 * once


def test_the_traces_clock_limits_the_writes(run):
    disk = Disk(1 << 40, 100 * MIB)
    hurried, calm, unclocked = (run(disk, seconds_apart=each) for each in (0.1, 10, None))
    burst_and_last_write = (1024 + 400) * MIB
    assert hurried.seconds == pytest.approx(0.1 * (3 * CHATS - 1))
    assert hurried.written_bytes < disk.bytes_per_second * hurried.seconds + burst_and_last_write
    assert hurried.hit_rate < calm.hit_rate == unclocked.hit_rate == calm.ceiling
    assert unclocked.seconds is None


def test_a_disk_too_small_for_all_keeps_some_where_taking_turns_would_keep_none(run):
    outcome = run(Disk(CHATS // 2 * 400 * MIB, math.inf), turns=8)
    assert outcome.reused_by_tier["disk"] > 0.25 * outcome.ceiling * outcome.prompt_tokens


def test_by_default_the_daily_budget_limits_the_writes(tmp_path):
    trace = TraceReader().read(write_trace(tmp_path / "trace", 3, 1.0))
    outcome = replay(trace, CacheSpec(1 << 20, 16 * MIB, 16384 * MIB), disk=Disk(1 << 40))
    assert 0.7 * DAILY_BURST_BYTES < outcome.written_bytes < 1.01 * DAILY_BURST_BYTES


@pytest.mark.parametrize("share", [0.5, 0.9])
def test_a_target_finds_about_the_least_memory_that_reaches_it(tmp_path, share):
    trace = TraceReader().read(write_trace(tmp_path / "trace", 3, None))
    found = reach_target(share, trace, SPEC, partial(replay, trace))
    less = replay(trace, replace(SPEC, budget_bytes=int(0.8 * found.cache_bytes)))
    assert less.hit_rate < share * found.ceiling <= found.hit_rate


def test_a_target_that_no_budget_reaches_is_refused(tmp_path):
    (tmp_path / "trace").write_text(json.dumps([{"prompt": [*range(1000)]}, {"prompt": [*range(300), 7, 7]}]))
    trace = TraceReader().read(tmp_path / "trace")
    with pytest.raises(WarmstateError, match="no budget reaches 90% of the ceiling"):
        reach_target(0.9, trace, SPEC, partial(replay, trace))


def test_replicas_divide_the_disk(run):
    disk = Disk(CHATS * 400 * MIB, math.inf)
    assert run(disk).hit_rate > run(disk, replicas=5, router_name="round-robin").hit_rate


def test_the_command_reports_hits_by_tier_and_bytes_written(model, tmp_path):
    trace = write_trace(tmp_path / "trace", 2, None)
    command = "replay", trace, "--model", model("tiny"), "--cache-memory", "4MiB"
    table = run_cli(*command, "--cache-disk", "1GiB")
    assert "from memory  from disk" in table.stdout and "no timestamps" in table.stderr
    outcome = json.loads(run_cli(*command, "--cache-disk", "1GiB", "--json").stdout)
    assert outcome["hit_rate"] == outcome["ceiling"] and outcome["disk_bytes"] == 1 << 30
    assert outcome["written_bytes"] > 256 * outcome["reused_by_tier"]["disk"] > 0
    assert "--cache-disk-rate needs --cache-disk" in run_cli(*command, "--cache-disk-rate", "1GiB").stderr
    both = run_cli(*command, "--cache-disk", "0,1GiB", "--json", "--prefill-speed", "100").stdout.splitlines()
    without, with_disk = map(json.loads, both)
    assert without["hit_rate"] < with_disk["hit_rate"] and without["written_bytes"] == 0
    assert with_disk["saved_seconds"] == with_disk["reused_tokens"] / 100
    assert (with_disk["computed_median"], with_disk["computed_p99"]) == (512 + 9, 512 * BLOCKS + 9)
    write_trace(trace, 2, 0.5)
    assert "milliseconds, the trace lasts 23.5 s" in run_cli(*command, "--cache-disk", "1GiB").stderr
