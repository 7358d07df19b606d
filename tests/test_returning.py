"""A real server, short of memory, keeps the conversation that is coming back."""

import pytest

from tests.protocols import xml_call
from tests.reciting import RecitingServer
from tests.servers import cached, computed, words

SMALL = ["--cache-memory", "4MiB", "--threads", 1]


def tool(name):
    parameters = {"type": "object", "properties": {"path": {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "description": words(9), "parameters": parameters}}


def thinking(length, then):
    return f"{words(length)}\n</think>\n\n{then}"


class Conversation:
    def __init__(self, server, system, text, replies, **body):
        self.server, self.body = server, body
        self.messages = [{"role": "system", "content": system}] * bool(system)
        self.messages.append({"role": "user", "content": f"{text} {server.script(*replies)}"})

    def ask(self):
        response = self.server.post(
            "/v1/chat/completions", messages=self.messages, max_tokens=900, **self.body
        )
        self.messages.append(response["choices"][0]["message"])
        return response

    def answer_call(self, length=20):
        (call,) = self.messages[-1]["tool_calls"]
        self.messages.append({"role": "tool", "tool_call_id": call["id"], "content": words(length)})

    def say(self, length=20):
        self.messages.append({"role": "user", "content": words(length)})


@pytest.fixture
def small(model):
    with RecitingServer(model("tiny"), *SMALL) as running:
        yield running


def test_an_agent_outlasts_its_sub_agents(small):
    call, tools = thinking(10, xml_call("read", path="a")), [tool("read")]
    agent = Conversation(small, words(3200), words(1000), [call], tools=tools)
    assert computed(agent.ask()) > 4200
    for _ in range(3):
        for calls in (0, 1):
            replies = [*[call] * calls, thinking(10, "Done.")]
            helper = Conversation(small, words(1000), words(6300), replies, tools=tools)
            assert computed(helper.ask()) > 7000
            if calls:
                helper.answer_call()
                assert computed(helper.ask()) <= 200
        agent.answer_call()
        assert computed(agent.ask()) <= 200


def test_a_chat_outlasts_the_requests_that_quote_it(small):
    tasks, costs = [words(30) for _ in range(3)], []
    for _ in range(4):
        text = words(4300)
        chat = Conversation(small, None, text, [thinking(5, words(20))])
        chat.ask()
        for task in tasks:
            Conversation(small, None, f"{task}\n{text}", [thinking(5, "A title.")]).ask()
        chat.say(36)
        costs.append(computed(chat.ask()))
    assert max(costs[2:]) <= 100, costs


@pytest.mark.parametrize("sends_result", [True, False])
def test_a_message_in_the_middle_of_a_tool_loop_finds_the_history_ready(small, sends_result):
    replies = [thinking(100, xml_call("read", path=name)) for name in "abcd"]
    agent = Conversation(small, words(400), words(100), replies, tools=[tool("read")])
    for _ in replies[1:]:
        agent.ask()
        agent.answer_call(850)
    agent.ask()
    small.settle()
    if sends_result:
        agent.answer_call(5)
    agent.say(10)
    response = agent.ask()
    assert cached(response) > 3000
    assert computed(response) <= 64
