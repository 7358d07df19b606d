"""The request patterns of agents and chats run on the published template of each newer family."""

import json
from os.path import commonprefix
from statistics import mean

import pytest

from benchmarks import workload
from tests.support.servers import NO_THINKING
from tests.support.tagged_models import SPECIAL_TOKENS, make_tagged_model
from warmstate import Engine
from warmstate.api.engine import chat_generation
from warmstate.cache.policy.placement import BACKOFF_TOKENS

FIRST, *OTHERS = SPECIAL_TOKENS


class Auditor(workload.Player):
    """Notes what a request computes beyond a cache that keeps every token, and the state after each."""

    def __init__(self, engine):
        super().__init__(None, seed=1)
        self.extra = []
        self._engine, self._seen = engine, []

    def pause(self):
        """Nothing is prewarmed."""

    def ask(self, messages, reply_tokens=8, counted=True, **options):
        body = {"max_tokens": reply_tokens, "temperature": 0, **NO_THINKING, **options}
        prepared = self._engine._frontend.prepare(chat_generation(messages, body))
        (reply,) = self._engine._complete([prepared], progress=False)
        prompt = prepared.prompt.tokens.tolist()
        known = max((len(commonprefix([prompt, old])) for old in self._seen), default=0)
        self._seen.append(prompt + list(reply.tokens))
        if counted:
            self.extra.append(min(known, len(prompt) - 1) - reply.cached_tokens)
        return {"role": "assistant", "content": reply.text}


@pytest.mark.parametrize("name", [FIRST, *(pytest.param(each, marks=pytest.mark.slow) for each in OTHERS)])
def test_the_workload_stays_within_8_tokens_a_request_of_a_perfect_cache(model, shared, tmp_path, name):
    tagged = make_tagged_model(model("tiny"), shared / f"data/templates/{name}.jinja", tmp_path / name)
    folder = shared / "data/transcripts"
    lines = (folder / "tau_bench_airline_gpt4o.jsonl").read_text().splitlines()[:2]
    tools = json.loads((folder / "tau_bench_airline_tools.json").read_text())

    def airline(player):
        workload.recorded(player, [json.loads(line)["messages"] for line in lines], tools)

    worst = {}
    with Engine(tagged, prewarm=False, cache_memory="256MiB", threads=1) as engine:
        player = Auditor(engine)
        for scenario in (*workload.SCENARIOS.values(), airline):
            player.extra = []
            scenario(player)
            # Any request of a burst may be the one that computes what they share.
            is_burst = scenario is workload.burst
            worst[scenario.__name__] = mean(player.extra) if is_burst else max(player.extra)
    print(name, worst)
    assert worst.pop("document") <= BACKOFF_TOKENS[0]  # Its prompts diverge inside a message.
    assert max(worst.values()) <= 8, worst
