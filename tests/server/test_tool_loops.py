"""Agents' tool loops on a real server keep their place in a small cache, and cost it little."""

import time

import pytest

from tests.support.chats import SAVE, SAVED
from tests.support.protocols import xml_call
from tests.support.reciting import RecitingServer
from tests.support.servers import computed, words

pytestmark = pytest.mark.slow


class Agent:
    """It calls a tool in every turn but the last."""

    def __init__(self, server, opening_tokens, turns, thought=""):
        self._server, self._thinks = server, bool(thought)
        replies = [*[xml_call("save", **SAVED)] * (turns - 1), "Done."]
        script = server.script(*(f"{thought}\n</think>\n\n{each}" if thought else each for each in replies))
        self._messages = [
            {"role": "system", "content": words(opening_tokens // 2)},
            {"role": "user", "content": f"{words(opening_tokens // 2)} {script}"},
        ]

    def turn(self, result_tokens=20):
        options = {"enable_thinking": self._thinks}
        response = self._server.chat(
            self._messages, tools=[SAVE], max_tokens=200, chat_template_kwargs=options
        )
        self._messages.append(said := response["choices"][0]["message"])
        for call in said.get("tool_calls") or ():
            self._messages.append(
                {"role": "tool", "tool_call_id": call["id"], "content": words(result_tokens)}
            )
        return response


@pytest.mark.parametrize("turns", [10, 40])
def test_an_agent_outlasts_its_sub_agents(model, turns):
    with RecitingServer(model("tiny"), "--cache-memory", "4MiB") as server:
        agent = Agent(server, 3300, turns=2)
        assert agent.turn()["choices"][0]["finish_reason"] == "tool_calls"
        for _ in range(3):
            helper = Agent(server, 1500, turns)
            for _ in range(turns):
                helper.turn(result_tokens=1500 // turns)
            server.settle()
        assert server.metrics()["warmstate_evictions_total", "kv_token"] > 3600
        assert computed(agent.turn()) <= 200


def test_twelve_quick_turns_write_at_most_five_states(model, tmp_path):
    with RecitingServer(model("tiny"), "--cache-dir", tmp_path) as server:
        agent, states = Agent(server, 2000, turns=12, thought=words(20)), set()
        for _ in range(12):
            agent.turn(result_tokens=200)
            time.sleep(0.8)  # The tool runs for longer than a first write or a prewarm waits.
            states.update(tmp_path.rglob("end-*.safetensors"))
    assert 2 <= len(states.union(tmp_path.rglob("end-*.safetensors"))) <= 5
