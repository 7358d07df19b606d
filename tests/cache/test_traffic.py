"""Eviction keeps the conversations that get a follow-up, in seeded mixes of agents, chats and others."""

import itertools
import random

import numpy as np
import pytest

from tests.support.scheduling.mixes import ANSWERED_AGENTS, MIXES, Mix
from tests.support.scheduling.traffic import Traffic
from warmstate.cache import CacheSpec, Ending, PrefixCache, PromptLayout, Signs
from warmstate.cache.summary import summary
from warmstate.frontend.messages import Conversation, Message
from warmstate.frontend.prompt.features import FeatureReader, Quotes


def seeds(count, quick):
    return [*range(quick), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, count))]


def run_sub_agent(traffic, pick, system, length):
    """Returns the tokens redone in its own loop."""
    agent, message = traffic.conversation(system, tools=True), traffic.text(length - len(system))
    redone = 0
    for _ in range(calls := pick.randrange(4)):
        redone += agent.send(message, Ending.CALL)
        message = traffic.text(pick.randint(5, 60))
    finish_type = pick.choice([Ending.LOOP_ANSWER if calls else Ending.ANSWER] * 3 + [Ending.LIMIT])
    return redone + agent.send(message, finish_type)


@pytest.mark.parametrize("seed", seeds(12, quick=4))
def test_a_call_that_awaits_its_result_outlasts_all_that_has_finished(seed):
    pick, traffic = random.Random(seed), Traffic()
    count = pick.randint(1, 3)
    systems = [traffic.text(pick.randint(100, 1200)) for _ in range(3)]
    agents = [traffic.conversation(pick.choice(systems), tools=True) for _ in range(count)]
    for agent in agents:
        agent.send(traffic.text(4200 // count - 1000), Ending.CALL)
    redone = []
    for agent in agents * (9 // count):
        for _ in range(pick.randint(1, 3)):
            length = pick.randint(3000, 7600)
            if pick.random() < 0.6:
                redone.append(run_sub_agent(traffic, pick, pick.choice(systems), length))
            else:
                traffic.conversation(quotes=pick.random() < 0.5).send(traffic.text(length))
        redone.append(agent.send(traffic.text(pick.randint(5, 60)), Ending.CALL))
    assert not any(redone), redone


def waiting_agent(traffic, system, calls=1, reasons=False):
    agent = traffic.conversation(system, tools=True, reasons=reasons)
    for _ in range(calls):
        agent.send(traffic.text(1000 // calls), Ending.CALL)
    return agent


def run_loop(traffic, system, turns, finish_type=Ending.LOOP_ANSWER, reasons=False, wait=lambda: None):
    """Runs a sub-agent that grows to 7,000 tokens or so, and returns the tokens redone in its loop."""
    agent = traffic.conversation(system, tools=True, reasons=reasons)
    redone = agent.send(traffic.text(max(100, 6000 - 30 * turns)), Ending.CALL)
    for turn in range(2, turns + 1):
        wait()
        redone += agent.send(traffic.text(2), finish_type if turn == turns else Ending.CALL)
    return redone


@pytest.mark.parametrize("turns", [10, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize("same_system", [False, True])
@pytest.mark.parametrize("reasons", [False, True])
def test_an_agent_waits_however_many_turns_its_sub_agents_take(turns, same_system, reasons):
    traffic = Traffic()
    system = traffic.text(2600)
    agent = waiting_agent(traffic, system, calls=3, reasons=reasons)
    for _ in range(3):
        assert not run_loop(traffic, system if same_system else traffic.text(500), turns, reasons=reasons)
    assert not agent.send(traffic.text(20))


def test_an_agent_waits_for_hours_while_its_sub_agents_work():
    traffic, clock = Traffic(), itertools.count(0, 1800)
    agent = waiting_agent(traffic, traffic.text(2600))
    for _ in range(3):
        run_loop(traffic, traffic.text(500), 5, wait=lambda: traffic.replica.idle_until(next(clock)))
    assert not agent.send(traffic.text(20))


def test_an_agent_outlasts_sub_agents_that_end_with_a_call():
    traffic = Traffic(budget=5 << 20)
    agent, system = waiting_agent(traffic, traffic.text(2600)), traffic.text(500)
    assert not any(run_loop(traffic, system, 10, Ending.CALL) for _ in range(8))
    assert not agent.send(traffic.text(20))


def test_an_agent_that_is_run_again_waits_again():
    traffic = Traffic()
    system, task, reply = traffic.text(2600), traffic.text(1000), traffic.text(20)
    for _ in range(2):
        agent = traffic.conversation(system, tools=True)
        agent.send(task, Ending.CALL, reply=reply)
        for _ in range(3):
            run_loop(traffic, traffic.text(500), 10)
        assert not agent.send(traffic.text(20))


@pytest.mark.slow
@pytest.mark.parametrize("name", ANSWERED_AGENTS)
def test_if_all_calls_are_answered_an_agent_that_fits_is_never_evicted(name):
    waits = [redone for seed in range(2) for redone in Mix(seed, 5 << 20).run(MIXES[name]).waits]
    assert waits and max(waits) <= 200, waits


def chat_is_kept(traffic):
    """Tells whether a chat outlasts a side request, where only one other conversation has room."""
    chat = traffic.conversation()
    chat.send(traffic.text(6000))
    traffic.conversation(quotes=True).send(traffic.text(6000))
    return not chat.send(traffic.text(40))


@pytest.mark.parametrize("minutes", [59, 61])
def test_a_call_is_given_up_after_an_hour(minutes):
    traffic = Traffic()
    waiting_agent(traffic, traffic.text(5000))
    traffic.replica.idle_until(60 * minutes)
    assert chat_is_kept(traffic) == (minutes > 60)


@pytest.mark.parametrize("same_system", [False, True])
def test_a_flood_of_unanswered_calls_leaves_room_for_chats_and_agents(same_system):
    traffic = Traffic()
    system = traffic.text(100)
    for _ in range(20):
        extraction = traffic.conversation(system if same_system else traffic.text(100), tools=True)
        extraction.send(traffic.text(2000), Ending.CALL)
    assert chat_is_kept(traffic)
    agent = waiting_agent(traffic, traffic.text(2600))
    for _ in range(3):
        assert not run_loop(traffic, traffic.text(500), 10)
    assert not agent.send(traffic.text(20))


def test_the_router_is_told_a_held_agents_loss_in_tokens():
    traffic = Traffic()
    waiting_agent(traffic, traffic.text(2600))
    assert 0 < summary(traffic.replica.cache).loss(16000) < 10 * 3600


@pytest.mark.parametrize("length", [4300, 7000])
@pytest.mark.parametrize("task_comes", ["first", "as the system message", "last"])
def test_every_chat_outlasts_four_requests_that_quote_it(task_comes, length):
    traffic = Traffic()
    tasks, heading = [traffic.text(30) for _ in range(4)], traffic.text(1)
    for _ in range(5):
        chat, text = traffic.conversation(), traffic.text(length)
        chat.send(text)
        for task in tasks:
            forms = {"first": ((), task + text), "last": ((), heading + text + task)}
            system, message = forms.get(task_comes, (task, text))
            traffic.conversation(system, quotes=True).send(message)
        assert not chat.send(traffic.text(40))


def test_a_side_request_may_quote_a_chat_as_messages():
    reader, text = FeatureReader(), np.random.default_rng(0).integers(0, 50000, 2000)
    chat = [Message("user", "a"), Message("assistant", "b"), Message("user", "c")]
    assert not reader.read(Conversation(chat), text, PromptLayout(), "", None).quotes
    titling, moved = Conversation([Message("system", "Name this."), *chat]), np.append([1, 2, 3], text)
    assert reader.read(titling, moved, PromptLayout(system_end=3), "", None).quotes


FEATURES = {
    "quotes": ({}, {"quotes": True}),
    "the chat has a system message": ({"system": [7] * 200}, {}),
    "the others have one": ({}, {"system": [8] * 50}),
    "each has its own": ({"system": [7] * 50}, {"system": [8] * 50}),
    "the chat has a key": ({"key": "chat"}, {}),
    "the others have one key": ({}, {"key": "title"}),
}


@pytest.mark.parametrize("seed", seeds(3, quick=1))
@pytest.mark.parametrize("feature", FEATURES)
def test_any_feature_that_tells_chats_from_side_requests_is_learned(feature, seed):
    pick, traffic = random.Random(seed), Traffic()
    (of_chat, of_others), others, redone = FEATURES[feature], pick.randint(3, 4), []
    for _ in range(8):
        chat, length = traffic.conversation(**of_chat), pick.randint(4000, 4500)
        chat.send(traffic.text(length))
        for _ in range(others):
            traffic.conversation(**of_others).send(traffic.text(length + 30))
        redone.append(chat.send(traffic.text(40)))
    assert not any(redone[2:]), redone


@pytest.mark.parametrize("seed", seeds(6, quick=2))
def test_an_agent_and_chats_with_side_requests_share_the_memory(seed):
    pick, traffic = random.Random(seed), Traffic(budget=6 << 20)
    agent, system = traffic.conversation(traffic.text(2000), tools=True), traffic.text(500)
    agent.send(traffic.text(1500), Ending.CALL)
    of_agent, of_chats = [], []
    for _ in range(10):
        chat, length = traffic.conversation(), pick.randint(3500, 4500)
        chat.send(traffic.text(length))
        for _ in range(pick.randint(2, 4)):
            traffic.conversation(quotes=True).send(traffic.text(length + 30))
        if pick.random() < 0.5:
            of_agent.append(run_sub_agent(traffic, pick, system, pick.randint(3000, 6000)))
        of_chats.append(chat.send(traffic.text(40)))
        of_agent.append(agent.send(traffic.text(40), Ending.CALL))
    assert not any(of_agent), of_agent
    assert not any(of_chats[2:]), of_chats


def test_calls_that_are_never_answered_stop_counting():
    """Some clients force a call only to get JSON."""
    traffic, redone = Traffic(), []
    system = traffic.text(100)
    for _ in range(6):
        chat = traffic.conversation()
        chat.send(traffic.text(4300))
        for _ in range(3):
            traffic.conversation(system, tools=True).send(traffic.text(4300), Ending.CALL)
        redone.append(chat.send(traffic.text(40)))
    assert not any(redone[2:]), redone


def test_a_quote_is_the_same_text_at_another_place_in_the_same_namespace():
    draw, quotes = np.random.default_rng(0), Quotes()
    system, text, other, task = (draw.integers(0, 50000, length) for length in (3000, 2000, 2000, 7))

    def observe(*parts, start=0, salt=""):
        return quotes.observe(np.concatenate(parts), start, salt)

    assert not observe(system, text, start=3000)
    assert not observe(system, text, start=3000)
    assert not observe(system, other, start=3000)
    assert observe(task, text)
    assert observe(task, text[-600:], task)
    assert not observe(task, text[:300], draw.integers(0, 50000, 2000))
    assert not observe(task, text, salt="another")
    assert not observe(task)


def test_a_request_may_end_after_another_has_continued_it():
    cache, layout = PrefixCache(CacheSpec(8, 100, 10_000)), PromptLayout(signs=Signs())

    def run(tokens, finished=True):
        lease = cache.acquire(tokens, layout=layout)
        cache.prepare(lease)
        cache.commit(lease)
        cache.release(lease, finished)
        return lease

    preempted = run(range(50), finished=False)
    run(range(60))
    run(range(100, 150))
    cache.record_ending(preempted, Ending.ANSWER)
    assert run(range(70)).match.restored == 60
