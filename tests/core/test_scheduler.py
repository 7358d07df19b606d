"""Placement, bursts, eviction and hints, through the real scheduler and cache with the fake worker."""

import random
from itertools import accumulate, pairwise

import pytest

from tests.support.scheduling.fake_executor import run_to_end, true_continuation
from tests.support.scheduling.rig import KV, STATE, Rig
from warmstate.cache import CacheSpec, Keep, PrefixCache, PromptLayout, accounts
from warmstate.cache.policy.eviction_score import ValuePolicy
from warmstate.cache.policy.placement import SparsePlacement
from warmstate.cache.tokens import as_ids
from warmstate.core.plan import ExecutorLimits
from warmstate.core.request import Request
from warmstate.core.scheduler.scheduler import RETRY_STEPS


@pytest.mark.parametrize("seed", range(25))
def test_a_divergence_redoes_little(seed):
    pick, rig = random.Random(seed), Rig()
    ends = list(
        accumulate(
            pick.choice([3, 40, 150, 700, 2500]) + pick.randrange(20) for _ in range(pick.randint(1, 4))
        )
    )
    prompt = rig.text(ends[-1])
    rig.ask(prompt, message_starts=tuple(ends[:-1]))
    for position in [
        *ends[:-1],
        *(pick.randrange(len(prompt)) for _ in range(200)),
        *range(len(prompt))[-200:],
    ]:
        distance = min(end for end in ends if end >= position) - position
        redone = position - rig.cache.peek([*prompt[:position], 0, 0]).restored
        assert redone <= (8 if position in ends else min(3 * distance + 32, 1024))
    branch = pick.randrange(len(prompt))
    rig.ask(prompt[:branch] + rig.text(5))
    assert branch - rig.cache.peek([*prompt[:branch], 0, 0]).restored <= 8


@pytest.mark.parametrize("length", [20, 131, 700, 2100])
def test_the_same_holds_inside_a_reply_with_few_checkpoints(length):
    rig = Rig()
    tokens = rig.ask(rig.text(7), reply=length).tokens.ids.tolist()
    for position in range(7, len(tokens)):
        redone = position - rig.cache.peek([*tokens[:position], 99, 99]).restored
        assert redone <= min(3 * (len(tokens) - position) + 32, 1024)
    assert accounts(rig.cache)["checkpoints"] <= 14


def test_a_tool_call_in_a_reply_gets_a_checkpoint():
    rig = Rig()
    prompt = rig.text(5)
    reply = true_continuation(prompt, 20)
    rig.ask(prompt, reply=20, call_opener=tuple(reply[8:12]))
    assert rig.cache.peek([*prompt, *reply[:14], 99, 99]).restored == 5 + 12


def test_many_saves_fall_in_one_step_and_each_restore_is_one_copy():
    rig = Rig()
    rig.add(rig.text(100), message_starts=(10, 20, 30, 40, 70))
    (chunk,) = rig.step().chunks
    assert [span.stop for span in chunk.spans] == [10, 20, 30, 40, 70, 99, 100]
    for before, after in zip(chunk.spans, chunk.spans[1:], strict=False):
        assert before.op.save_dst_slot_id == before.op.linear_state_id == after.op.restore_src_slot_id
    # The last save has no copy, and every checkpoint is the very slot that its row wrote.
    assert (rig.cache.counts["promotions"], rig.cache.counts["state_copies"]) == (7, 6)
    assert [each.slot for each in rig.cache.table.by_digest.values()] == [
        span.op.linear_state_id for span in chunk.spans
    ]


def test_with_pages_a_reply_ends_on_the_last_page_boundary():
    rig = Rig(page_size=16)
    tokens = rig.ask(rig.text(40), reply=50).tokens.ids.tolist()
    assert rig.cache.peek([*tokens, 99]).restored == 80


def test_salts_share_nothing():
    rig = Rig()
    prompt = rig.text(100)
    assert [rig.ask(prompt, salt=salt).match.seen for salt in ("a", "b", "a")] == [0, 0, 99]


@pytest.mark.parametrize("state", [0, STATE])
def test_a_burst_computes_its_prefix_once_even_if_the_leader_aborts(state):
    rig = Rig(step_tokens=100, state=state)
    shared = rig.text(777)
    leader, *followers = [rig.add(shared + rig.text(10)) for _ in range(4)]
    rig.step()
    followers.append(rig.add(shared + rig.text(10)))
    rig.step()
    rig.scheduler.finish(leader, "abort")
    run_to_end(rig.scheduler, rig.executor)
    assert [request.finish_reason for request in followers] == ["length"] * 4
    assert rig.cache.counts["computed_tokens"] == 777 + 4 * 10


def test_cached_work_goes_first_but_nothing_starves():
    rig = Rig(step_tokens=64, max_running=1)
    known = rig.text(500)
    rig.ask(known)
    cold, quick = rig.add(rig.text(400)), []
    while cold.finish_reason is None:
        quick.append(rig.add(known + rig.text(20)))
        rig.step()
        assert len(quick) < 60
    assert quick[0].finish_reason and not quick[-1].finish_reason


def test_a_short_prompt_never_waits_for_long_ones():
    rig = Rig(step_tokens=64)
    long = [rig.add(rig.text(2000)) for _ in range(3)]
    steps = 0
    while not all(request.finish_reason for request in long):
        short = rig.add(rig.text(20))
        rig.step()
        steps += 1
        if not short.finish_reason:  # the end of a long prompt is short too, and is older
            assert any(request.finish_reason for request in long)
            rig.step()
            assert short.finish_reason
    assert steps <= 3 * 2000 // (64 - 20) + 1


def test_a_prompts_own_work_does_not_age_it():
    rig = Rig(step_tokens=64)
    long = rig.add(rig.text(2000))
    while long.remaining > 700:
        rig.step()
    medium, before = rig.add(rig.text(200)), long.remaining
    while not medium.finish_reason:
        rig.step()
    assert before - long.remaining < 64


def test_preemption_resumes_from_the_cache():
    rig = Rig(budget=2 * STATE + 1500 * KV)
    requests = [rig.add(rig.text(50), reply=900) for _ in range(2)]
    run_to_end(rig.scheduler, rig.executor)
    assert rig.cache.counts["preemptions"] > 0
    for request in requests:
        tokens = request.tokens.ids.tolist()
        assert tokens[50:] == true_continuation(tokens[:50], 900)


@pytest.mark.parametrize("side_tokens", [60, 1500])
def test_one_off_prompts_do_not_push_out_a_live_conversation(side_tokens):
    rig = Rig(budget=6 * STATE + 5000 * KV)
    history = rig.text(1500)
    for turn in range(8):
        request = rig.ask(history := history + rig.text(30), reply=10)
        assert turn == 0 or len(history) - request.match.restored <= 48
        history = request.tokens.ids.tolist()
        for _ in range(12 if turn else 1):
            rig.ask(rig.text(side_tokens), reply=5)


def test_the_split_between_kv_and_states_follows_the_load():
    rig = Rig(budget=20 * STATE)
    for length, kind in ((20, "checkpoint_bytes"), (5000, "kv_bytes")):
        for _ in range(25):
            rig.ask(rig.text(length))
        assert accounts(rig.cache)[kind] > 0.55 * 20 * STATE


def test_a_hint_keeps_a_prefix_until_it_expires():
    def flood():
        for _ in range(30):
            prompt = rig.text(2000)
            for _ in range(3):
                rig.ask(prompt)

    rig = Rig(budget=10 * STATE)
    kept = rig.text(300)
    rig.ask(kept, keep=(Keep(200, 1000),))
    flood()
    assert rig.cache.peek(kept).restored == 200
    rig.now = 2000
    flood()
    assert rig.cache.peek(kept).restored == 0


def test_hints_have_a_bounded_share_and_yield_to_a_lone_request():
    rig = Rig(budget=10 * STATE)
    for _ in range(20):
        rig.ask(rig.text(300), keep=(Keep(300, 1e4),))
        assert 0 < accounts(rig.cache)["kept_bytes"] <= 5 * STATE
    assert rig.ask(rig.text(rig.cache.spec.max_tokens - 1)).finish_reason == "length"


def test_prewarm_yields_to_a_request_and_spares_what_is_worth_more():
    rig = Rig(budget=4 * STATE + 2000 * KV)
    popular = rig.text(2400)
    for _ in range(6):
        rig.ask(popular)
    for length in (3000, 200):
        rig.scheduler.prewarms.add(Request(as_ids(rig.text(length)), 0, prewarm=True), 5)
        rig.now += 100
        rig.step()
    assert rig.cache.counts["prewarm_computed_tokens"] == 32
    rig.add(popular)
    assert [len(chunk.tokens) for chunk in rig.step().chunks] == [1]


def blocked_rig(**layout):
    """Returns a rig with a long reply under way, and a request that waits for memory."""
    rig = Rig(budget=3000 * KV, state=0)
    rig.ask(rig.text(1000), **layout)
    rig.add(rig.text(500), reply=900)
    rig.step()
    large = rig.add(rig.text(2000 if layout else 2800))
    for _ in range(10):
        rig.step()
    assert large.lease is None and not large.finish_reason
    return rig, large


@pytest.mark.parametrize("event", ["abort", "pause", "none"])
def test_a_request_that_fits_does_not_wait_for_one_that_found_no_memory(event):
    rig, large = blocked_rig()
    if event == "abort":
        rig.scheduler.finish(large, "abort")
    elif event == "pause":
        rig.scheduler.pause(large)
    small = rig.add(rig.text(10))
    rig.step()
    assert small.finish_reason == "length"


@pytest.mark.parametrize("event", ["lapse", "clear"])
def test_a_request_is_admitted_when_a_hint_ends(event):
    rig, large = blocked_rig(keep=(Keep(1000, 60),))
    if event == "lapse":
        rig.now = 100
    else:
        rig.scheduler.clear()
    for _ in range(RETRY_STEPS):
        rig.step()
    assert large.match


def test_nothing_is_evicted_for_a_request_that_hints_keep_out():
    rig, _ = blocked_rig(keep=(Keep(1000, 60),))
    other = rig.text(100)
    rig.add(other)
    for _ in range(3 * RETRY_STEPS):
        rig.step()
    assert rig.cache.peek(other).restored == 99


@pytest.mark.parametrize("state", [0, 160])
def test_eviction_values_few_entries_for_each_victim_however_many_are_tied(state, monkeypatch):
    valued = []
    worth = ValuePolicy.score
    monkeypatch.setattr(ValuePolicy, "score", lambda self, node: valued.append(node) or worth(self, node))
    messages, length = 500, 5000
    cache = PrefixCache(CacheSpec(KV, state, 5 * (length * KV + messages * state) // 2))
    layout = PromptLayout(tuple(range(0, length, length // messages)))
    for number in range(4):
        lease = cache.acquire([number] * length, layout=layout)
        cache.prepare(lease)
        cache.commit(lease)
        cache.release(lease)
    assert cache.counts["evicted_checkpoints" if state else "evicted_tokens"] > messages
    assert len(valued) < 5 * 4 * messages


def test_no_plan_asks_for_more_than_the_executors_own_memory_holds():
    rig = Rig(limits=ExecutorLimits(sequences=3, tokens=500))
    requests = [rig.add(rig.text(length), reply=150) for length in (20, 30, 40, 50, 340, 10)]
    most = 0
    while rig.scheduler.has_requests:
        plan = rig.step()
        most = max(most, len(plan.leases))
        assert {chunk.sequence.number for chunk in plan.chunks} <= plan.leases
        assert sum(len(chunk.sequence.tokens) for chunk in plan.chunks) <= 500
    assert most == 3 and rig.cache.counts["preemptions"]
    assert all(
        each.tokens.ids[each.prompt_length :].tolist() == true_continuation(each.prompt.tolist(), 150)
        for each in requests
    )


def test_a_sparse_placement_keeps_the_expected_positions_and_few_guesses():
    layout = PromptLayout(message_starts=tuple(range(700, 20_000, 150)), system_end=700, next_turn=19_995)
    positions = sorted({each.position for each in SparsePlacement().in_prompt(20_000, layout)})
    assert {700, *layout.message_starts[-2:], 19_995, 19_999} <= set(positions) and len(positions) < 22
    assert max(later - earlier for earlier, later in pairwise(positions)) < 2300


@pytest.mark.parametrize(("at_once", "spare_slots"), [(1, 16), (8, 44)])
def test_an_idle_engine_makes_slots_resident_for_as_many_requests_as_just_ran(at_once, spare_slots):
    rig = Rig()
    for count in (3, at_once):
        for _ in range(count):
            rig.add(rig.text(16), reply=32)
        while rig.scheduler.has_requests:
            rig.step()
    for _ in range(100):
        rig.now += 100
        rig.step()
    assert len(rig.cache.allocator.slots.idle) == spare_slots
