"""A real server names the true cause of a miss."""

import pytest

from tests.support.protocols import fields, tool
from tests.support.servers import Server, words


def messages(system, question):
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


@pytest.mark.slow
def test_prompts_that_passed_through_a_small_budget_are_reported_as_evicted(model):
    system = words(100)
    prompts = [messages(system, words(1500)) for _ in range(60)]
    with Server(model("tiny"), "--cache-memory", "2MiB") as server:
        first, again = ([server.chat(each, max_tokens=1)["warmstate"] for each in prompts] for _ in range(2))
    assert {report["reason"] for report in first} <= {"never_seen", "diverged"}
    reasons = [report["reason"] for report in again]
    assert set(reasons) <= {None, "kv_evicted", "checkpoint_evicted"} and reasons.count("kv_evicted") > 45


def test_only_a_version_of_an_earlier_prompt_is_said_to_diverge(model):
    rules, reading, searching = words(200), [tool("read", fields())], [tool("search", fields())]
    with Server(model("tiny")) as server:

        def explain(chat, **body):
            return server.chat(chat, **body)["warmstate"]["explanation"]

        explain(messages(f"It is 09:00. {rules}", "What now?"))
        assert explain(messages(f"It is 09:01. {rules}", "And then?")) == "diverged in message 0"
        assert explain(messages(f"It is your job to {words(200)}", words(9))).endswith("never seen")
        explain([{"role": "user", "content": "What is the capital of Spain?"}])
        assert explain([{"role": "user", "content": "What is a good way to boil eggs?"}]).endswith(
            "never seen"
        )

        agent = messages(words(200), words(50))
        explain(agent, tools=reading)
        assert explain(messages(words(200), words(50)), tools=searching).endswith("never seen")
        assert "the tools" in explain(agent, tools=[tool("list", fields()), *reading])

        server.complete(f"Page 1. {rules}")
        assert server.complete(f"Page 2. {rules}")["warmstate"]["reason"] == "diverged"
        assert server.complete(f"Page layout is {words(200)}")["warmstate"]["reason"] == "never_seen"
