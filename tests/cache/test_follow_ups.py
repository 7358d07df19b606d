"""A real server, short of memory, keeps the conversation that will get a follow-up."""

import json

import pytest

from tests.support.protocols import tool, xml_call
from tests.support.reciting import RecitingServer
from tests.support.servers import cached, computed, run_cli, wait_until, words

SMALL = ["--cache-memory", "4MiB", "--threads", 1]
RELEASED_FIELDS = (
    *("warmstate_trace", "input_length", "output_length", "message_starts", "system_end", "next_turn"),
    *("block_size", "hashes"),
)


def read_tool():
    return tool("read", {"type": "object", "properties": {"path": {"type": "string"}}}, description=words(9))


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
def small(model, tmp_path):
    with RecitingServer(model("tiny"), *SMALL, "--record", tmp_path / "recording") as running:
        yield running


def read_recording(path, requests):
    wait_until(lambda: path.read_text().count("\n") == requests)
    return [json.loads(line) for line in path.read_text().splitlines()]


def replay(records, path, model):
    path.write_text(json.dumps(records))
    return json.loads(run_cli("replay", path, "--model", model, *SMALL[:2], "--json").stdout)


@pytest.mark.slow
def test_an_agent_outlasts_its_sub_agents_and_so_it_does_in_a_replay(small, model, tmp_path):
    call, tools = thinking(10, xml_call("read", path="a")), [read_tool()]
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

    records = read_recording(tmp_path / "recording", 13)
    assert [record["ending"] for record in records[:5]] == ["call", "answer", "call", "loop_answer", "call"]
    released = [{name: record[name] for name in RELEASED_FIELDS} for record in records]
    informed, without = (replay(each, tmp_path / "trace", model("tiny")) for each in (records, released))
    assert sum(informed["lost_tokens"].values()) <= 3 * 200  # The agent has three follow-ups.
    assert without["ceiling"] == informed["ceiling"] > without["hit_rate"] > 0


@pytest.mark.slow
def test_an_agent_outlasts_long_tool_loops_with_prewarm_between_their_turns(small):
    call, tools = thinking(10, xml_call("read", path="a")), [read_tool()]
    agent = Conversation(small, words(2600), words(700), [call], tools=tools)
    agent.ask()
    for _ in range(2):
        helper = Conversation(small, words(500), words(1500), [*[call] * 39, "</think>Done."], tools=tools)
        for _ in range(39):
            helper.ask()
            small.settle()
            helper.answer_call(60)
        assert computed(helper.ask()) <= 200
    assert small.metrics()["warmstate_prewarm_tokens_total", "computed"] > 0
    agent.answer_call()
    assert computed(agent.ask()) <= 200


def test_a_recording_has_each_protocols_request_features_but_not_the_key_itself(small, tmp_path):
    asked = [{"role": "user", "content": f"Hello. {small.script(thinking(5, 'Hi.'))}"}]
    small.post("/v1/chat/completions", messages=asked, tools=[read_tool()], prompt_cache_key="secret")
    small.post("/v1/responses", input=asked, instructions="Be brief.", prompt_cache_key="other")
    small.post("/v1/messages", messages=asked, max_tokens=2, metadata={"user_id": "secret"})
    small.post("/v1/chat/completions", messages=asked, metadata={"session_id": 7})
    records = read_recording(tmp_path / "recording", 4)
    assert [(each["tools"], each["system"], each["ending"]) for each in records] == [
        (True, False, "answer"),
        (False, True, "answer"),
        (False, False, "limit"),
        (False, False, "answer"),
    ]
    first, second, third, fourth = (each["key"] for each in records)
    assert first == third != second != fourth == ""
    assert "secret" not in json.dumps(records)


@pytest.mark.slow
def test_a_chat_outlasts_the_requests_that_quote_it(small):
    tasks, costs = [words(30) for _ in range(4)], []
    for _ in range(4):
        text = words(4300)
        chat = Conversation(small, None, text, [thinking(5, words(20))])
        chat.ask()
        for task in tasks:
            Conversation(small, None, f"{task}\n{text}", [thinking(5, "A title.")]).ask()
        chat.say(36)
        costs.append(computed(chat.ask()))
    assert max(costs) <= 100, costs


@pytest.mark.parametrize("sends_result", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_message_in_the_middle_of_a_tool_loop_finds_the_history_ready(small, sends_result):
    replies = [thinking(100, xml_call("read", path=name)) for name in "abcd"]
    agent = Conversation(small, words(400), words(100), replies, tools=[read_tool()])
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
