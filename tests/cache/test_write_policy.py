"""These tests check what the disk tier writes, when, and what it deletes, at the sizes of Qwen3.5-27B."""

import math
from itertools import count

import pytest

from warmstate.cache import CacheSpec, Ending, Keep, PromptLayout
from warmstate.cache.disk.budget import DAILY_BYTES, DAY_SECONDS, WriteBudget
from warmstate.cache.disk.queue import IDLE_SECONDS
from warmstate.cache.layout import Storage
from warmstate.cache.tokens import as_ids
from warmstate.core.request import Request
from warmstate.replay.run import SimulatedReplica

KV, STATE, GIB = 65_536, 156_893_184, 1 << 30
OPENER = [1, 2, 3]


class Machine:
    def __init__(self, memory=64 * GIB, disk=1024 * GIB, prefill_speed=None):
        self.replica = SimulatedReplica(CacheSpec(KV, STATE, memory), "value", disk, None, prefill_speed)
        self.disk, self.now = self.replica.disk, 0.0
        self._fresh = count(100)
        self.written = []  # These are the lengths of the prefixes whose states were written.
        begin = self.disk._begin

        def watch(write, files, plan):
            self.written += [name.length for name in files if name.is_end]
            begin(write, files, plan)

        self.disk._begin = watch

    def text(self, length):
        return [next(self._fresh) for _ in range(length)]

    def wait(self, seconds):
        self.now += seconds
        self.replica.idle_until(self.now)

    def send(self, tokens, system=0, reply=20, hints=(), storage=Storage.DISK_IF_WORTHWHILE, salt="/"):
        """Returns the conversation with its reply, and how many of the prompt's tokens were computed."""
        prompt, answer = tokens + OPENER, self.text(reply)
        layout = PromptLayout(
            (system,), system or None, len(tokens), keep=tuple(Keep(each, 300) for each in hints)
        )
        request = Request(as_ids(prompt), reply, salt, layout, storage=storage)
        match = self.replica.run(request, as_ids(answer), Ending.CALL)
        self.wait(1)
        return prompt + answer, len(prompt) - match.restored

    def crash(self):
        self.replica.cache.clear()
        self.disk.queue.clear("")

    @property
    def stored(self):
        return sorted(end.length for end in self.disk.index.ends)


@pytest.mark.parametrize("system", [0, 3000])
def test_short_questions_write_nothing_but_a_long_system_message(system):
    machine = Machine()
    opening = machine.text(system)
    for _ in range(20):
        machine.send(opening + machine.text(73), system, reply=400)
        machine.wait(100)
    machine.replica.shut_down()
    assert sorted(machine.written) == ([3000, 3073] if system else [])  # The first prompt was long and new.


@pytest.mark.parametrize("hinted", [False, True])
@pytest.mark.parametrize("memory", [64 * GIB, 2 * GIB])
def test_quick_tool_turns_write_few_states_and_a_restart_loses_none(memory, hinted):
    machine = Machine(memory)
    tokens = machine.text(3100)
    for _ in range(12):
        tokens += machine.text(500)
        tokens, _ = machine.send(tokens, system=3000, hints=(3000, len(tokens)) if hinted else ())
    machine.replica.shut_down()
    assert len(machine.written) <= 5
    machine.crash()
    assert machine.send(tokens + machine.text(10), system=3000)[1] <= 14
    assert machine.send(tokens[:3000] + machine.text(10), system=3000)[1] == 13


def test_an_idle_conversation_is_written_and_supersedes_its_earlier_state_across_restarts():
    machine = Machine()
    tokens = machine.text(1000)
    for turn in range(6):
        length = len(tokens := tokens + machine.text(400))
        tokens, computed = machine.send(tokens, system=1000)
        assert computed <= (1403 if turn == 0 else 430)
        machine.wait(IDLE_SECONDS)
        assert machine.stored == [1000, length]
        if turn % 2:
            machine.crash()


def test_a_branch_point_and_what_was_asked_for_are_never_superseded():
    machine = Machine()
    document, warmed, hinted = machine.text(2000), machine.text(50), machine.text(60)
    machine.send(document)
    machine.send(document + machine.text(30))
    machine.send(document + machine.text(30))
    machine.send(warmed, reply=1, storage=Storage.DISK)
    machine.send(hinted, hints=(40,))
    for tokens in (document, warmed, hinted):
        for _ in range(3):
            tokens, _ = machine.send(tokens + machine.text(400))
            machine.wait(IDLE_SECONDS)
    assert {40, 50, 2000} <= set(machine.stored) and len(machine.stored) <= 7


def test_work_is_written_before_it_is_evicted():
    machine = Machine(memory=3 * GIB)
    chats = [machine.text(20_000) for _ in range(4)]
    for turn in range(3):
        for number, tokens in enumerate(chats):
            chats[number], computed = machine.send(tokens + machine.text(1000))
            assert turn == 0 or computed <= 1030


def test_work_that_would_take_a_minute_to_redo_does_not_wait_for_idleness():
    machine = Machine(prefill_speed=20)
    tokens = machine.text(2000)
    for _ in range(12):
        tokens, _ = machine.send(tokens + machine.text(300))
        assert len(tokens) - machine.stored[-1] <= 20 * 60
    assert len(machine.stored) == 1 and len(machine.written) <= 4


@pytest.mark.parametrize("storage", [Storage.NONE, Storage.MEMORY])
def test_a_private_prompt_stays_off_the_disk_even_with_a_hint(storage):
    machine = Machine()
    tokens = machine.text(3000)
    machine.send(tokens, system=1000, hints=(2000,), storage=storage)
    machine.replica.shut_down()
    assert machine.written == []
    assert machine.send(tokens, storage=storage)[1] == (1 if storage == Storage.MEMORY else 3003)


def test_a_day_after_a_rest_may_use_the_whole_budget_and_any_other_day_half():
    machine, totals = Machine(), []
    for _ in range(48):
        for _ in range(12):
            machine.send(machine.text(300) * 20, hints=(3000,))
            machine.wait(299)
        totals.append(machine.replica.cache.counts["disk_written_bytes"])
    days = [later - earlier for earlier, later in zip([0, *totals], totals[23:], strict=False)]
    assert 0.9 * DAILY_BYTES < max(days) <= DAILY_BYTES and min(days) > 0.45 * DAILY_BYTES


def test_replicas_divide_the_budget():
    shares = WriteBudget.of(None, replicas=4)
    assert 4 * (shares.burst_bytes + DAY_SECONDS * shares.bytes_per_second) == pytest.approx(DAILY_BYTES)


def test_a_filling_drive_evicts_for_room_and_writing_goes_on():
    machine = Machine()
    index, others = machine.disk.index, [0]
    machine.disk._spare_bytes = lambda: GIB - others[0] - index.used_bytes
    for _ in range(8):
        machine.send(machine.text(1000))
        assert index.used_bytes <= GIB
    assert len(machine.stored) == 4
    others[0] = GIB // 2
    machine.wait(100)
    machine.send(machine.text(10))
    assert len(machine.stored) == 2 and machine.disk.writable


@pytest.mark.parametrize("expiry", [math.inf, 14 * DAY_SECONDS])
def test_unused_entries_expire_while_the_server_runs(expiry):
    machine = Machine()
    machine.disk._expiry_seconds = expiry
    used = machine.text(500)
    machine.send(machine.text(400))
    for _ in range(3):
        machine.send(used)
        machine.wait(8 * DAY_SECONDS)
    assert machine.stored == ([400, 500] if expiry == math.inf else [500])
