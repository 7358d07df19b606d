"""Sequences leave llama.cpp's context and come back with no loss, and with few copies."""

import random
from dataclasses import replace

import pytest

from tests.backends.llama.models import HYBRID, LOOPED, MEMORIES
from tests.backends.llama.rig import FLOAT32, Rig, text
from warmstate.backends.llama import sequences
from warmstate.backends.llama.library import LlamaError
from warmstate.cache.allocator import Units
from warmstate.cache.layout import Storage
from warmstate.core.speculative.oracle import Oracle, future_among

each_memory = pytest.mark.parametrize("file", MEMORIES.values(), ids=MEMORIES)
ROUNDING = 5e-3  # In float32, other batches move a log-probability by less than this.


@pytest.mark.parametrize("file", [*MEMORIES.values(), LOOPED], ids=[*MEMORIES, "looped layers"])
@pytest.mark.parametrize("types", [{}, FLOAT32], ids=["f16", "f32"])
def test_a_restore_gives_the_bits_of_an_unbroken_run(file, types, monkeypatch):
    monkeypatch.setattr(sequences, "PIECE_BYTES", 50_000)
    first, more = text(1500), text(90)  # A window's ring of cells wraps round in the first part.
    runs = []
    for is_broken in (False, True):
        rig = Rig(file, max_running=1, **types)
        so_far = rig.ask(first, reply=20).tokens.ids.tolist()
        if is_broken:
            rig.ask(text(50))
        rig.copied()
        request = rig.ask(so_far + more, reply=20)
        has_rows = file != MEMORIES["a state alone"]
        assert request.match.restored == 1519 and rig.copied()[0] == 1519 * is_broken * has_rows
        runs.append(rig.samples[request])
    assert runs[0] == runs[1]


@each_memory
@pytest.mark.parametrize("page_size", [1, 7])
def test_random_traffic_in_a_small_context_agrees_with_plain_runs(file, page_size, monkeypatch, widened):
    """Requests fork, repeat, abort, pause and draft, and there is room for few of them."""
    monkeypatch.setattr(sequences, "PIECE_BYTES", 20_000)
    rig = Rig(
        widened(file),
        budget=1 << 21,
        max_model_len=200,
        max_running=3,
        step_tokens=48,
        page_size=page_size,
        **FLOAT32,
    )
    rig.scheduler._limits = replace(rig.info.limits, tokens=300)
    rig.scheduler._pacing.prompt_tokens = lambda decodes: 12  # The traffic must not depend on times.

    def future(tokens):
        """Half of the steps draft what a plain run would write."""
        ids = tokens.ids.tolist()
        for _ in range(3):
            ids.append(int(rig.plain_run(ids)[-1, :300].argmax()))
        return ids[-3:] if random.random() < 0.5 else []

    rig.scheduler.speculation.drafter = Oracle(future, 0.2)
    history, active = [text(60)], []
    while len(history) < 50 or active:
        if len(history) < 50 and len(active) < random.choice([1, 1, 5]):
            earlier = random.choice(history[-6:])
            prompt = earlier[: random.choice([150, 150, random.randrange(150)])] + text(
                random.choice([0, 1, 30])
            )
            fields = random.choice([{}, {}, {}, {}, {"salt": "other"}, {"storage": Storage.NONE}])
            active.append(rig.add(prompt[:160] or text(1), random.choice([1, 6, 40]), **fields))
        if active and not rig.scheduler.is_verifying and random.random() < 0.04:
            request = random.choice(active)
            if random.random() < 0.5:
                rig.scheduler.finish(request, "abort")
            else:
                rig.scheduler.pause(request)
                rig.scheduler.resume(request)
        rig.step()
        for request in [each for each in active if each.finish_reason]:
            active.remove(request)
            history.append(request.tokens.ids.tolist())
            assert request.error is None and rig.gap(request) < ROUNDING
    assert sum(request.match.restored for request in rig.samples if request.match) > 500
    assert bool(sum(request.accepted_tokens for request in rig.samples)) == bool(rig.info.limits.drafts)


@pytest.mark.parametrize("kind", ["attention", "delta rule", "sliding windows", "an indexer"])
def test_drafts_that_pass_a_checkpoint_leave_it_right(kind, widened):
    prompt, rig = text(100), Rig(widened(MEMORIES[kind]), **FLOAT32)
    reply = rig.ask(prompt, reply=200, storage=Storage.NONE).tokens.ids.tolist()
    rig.scheduler.speculation.drafter = Oracle(future_among([reply]), 0.1)
    drafted = rig.ask(prompt, reply=200)
    assert drafted.accepted_tokens > 50 and rig.gap(drafted) < ROUNDING
    rig.executor.release(Units())
    for length in (130, 258):
        fork = rig.ask(drafted.tokens.ids[:length].tolist() + text(5))
        assert fork.match.restored >= length - 2 and rig.gap(fork) < ROUNDING


@pytest.mark.parametrize("kind", ["attention", "delta rule", "sliding windows", "an indexer"])
def test_conversations_that_take_turns_stay_in_the_context_and_copy_only_new_rows(kind):
    rig, system = Rig(MEMORIES[kind]), text(400)
    rig.ask(system, reply=0)
    chats = [system + text(60) for _ in range(3)]
    rig.copied()
    for _ in range(4):
        for chat in chats:
            request = rig.ask(chat, reply=10)
            assert rig.copied() == (0, request.computed_tokens) and request.computed_tokens <= 70
            chat += text(40)  # The reply is not sent back, so the context must be rewound.


def test_a_conversation_that_has_left_the_context_loads_only_what_no_other_holds():
    rig, system = Rig(HYBRID, max_running=2), text(400)
    rig.ask(system, reply=0)
    chats = [rig.ask(system + text(60)).tokens.ids.tolist() for _ in range(3)]
    rig.copied()
    assert rig.ask(chats[0] + text(5)).match.restored == 463
    assert 60 <= rig.copied()[0] <= 63


def test_another_salt_never_shares_cells_and_clearing_empties_the_context():
    rig, prompt = Rig(HYBRID), text(100)
    rig.ask(prompt, salt="a")
    rig.executor.release(Units())
    rig.ask(prompt, salt="b")
    rig.copied()
    rig.ask(prompt, salt="a")
    assert rig.copied()[0] == 99


def test_a_step_that_fails_halfway_leaves_nothing_behind(monkeypatch, widened):
    rig, prompt = Rig(widened(HYBRID), **FLOAT32), text(200)
    context = rig.executor._model.context
    decode, failures = context.decode, iter([False, True])

    def failing(*arguments):
        logits = decode(*arguments)
        if next(failures, False):
            raise LlamaError("the device was lost")
        return logits

    monkeypatch.setattr(context, "decode", failing)
    requests = [rig.add(text(30)), rig.ask(prompt), rig.ask(prompt + text(5))]
    assert all(len(rig.samples[each]) == 4 and rig.gap(each) < ROUNDING for each in requests)
