"""With --keep-tools, a request that continues a conversation without its tools still hits, and calls none."""

import json
from dataclasses import replace

import pytest

from tests.support.chats import COUNT, QUESTION, READERS, SAVE, SAVED, calling, result
from tests.support.protocols import ROUTES, body_for, xml_call
from tests.support.reciting import RecitingServer
from tests.support.servers import words
from warmstate.cache import CacheSpec
from warmstate.frontend.prompt.kept_tools import KeptTools
from warmstate.replay.run import replay
from warmstate.replay.traces import TraceReader

SYSTEM = {"role": "system", "content": "Be brief."}
ANSWER = {"role": "assistant", "content": "Done."}
SUMMARISE = {"role": "user", "content": "Summarise all this."}
STEP = [calling(("save", SAVED)), result("Saved.")]


def chat(*messages, tools=(), **body):
    return READERS["chat"]({"messages": messages, "tools": tools, **body})


def test_only_a_request_that_adds_to_a_known_one_gets_its_latest_tools():
    kept = KeptTools()

    def tools_for(*messages, salt="a/", **body):
        return kept.restore(chat(*messages, **body), salt).tools

    kept.observe(chat(SYSTEM, tools=[SAVE]), "a/")
    assert tools_for(SYSTEM, QUESTION) == []
    kept.observe(chat(SYSTEM, QUESTION, tools=[SAVE]), "a/")
    assert tools_for(SYSTEM, QUESTION, ANSWER, SUMMARISE) == tools_for(SYSTEM, QUESTION, SUMMARISE) == [SAVE]
    assert tools_for(SYSTEM, QUESTION) == tools_for(SYSTEM, SUMMARISE, ANSWER, QUESTION) == []
    assert (
        tools_for(SYSTEM, QUESTION, *STEP, salt="b/") == tools_for(SYSTEM, QUESTION, *STEP, salt=None) == []
    )
    assert tools_for(SYSTEM, QUESTION, *STEP, tools=[COUNT]) == [COUNT]

    kept.observe(chat(SYSTEM, QUESTION), "a/")  # A chat without tools has begun with the same words.
    assert tools_for(SYSTEM, QUESTION, ANSWER, SUMMARISE) == []
    assert tools_for(SYSTEM, QUESTION, *STEP, SUMMARISE) == [SAVE]

    kept.observe(chat(SYSTEM, QUESTION, *STEP, tools=[SAVE, COUNT]), "a/")
    with_loaded_tool = replace(chat(SYSTEM, QUESTION, *STEP, SUMMARISE, tools=[COUNT]), lists_no_tools=True)
    restored = kept.restore(with_loaded_tool, "a/")
    assert restored.tools == [SAVE, COUNT] and restored.callable_tools() == []
    kept.forget("a/")
    assert tools_for(SYSTEM, QUESTION, *STEP, SUMMARISE) == []


@pytest.mark.slow
def test_a_compaction_request_hits_calls_nothing_and_is_counted_alike(model):
    with RecitingServer(model("tiny"), "--keep-tools", "--cache-memory", "64MiB", "--threads", 1) as server:

        def respond(messages, tools=(), **body):
            settings = {"tool_choice": "auto", "store": False, "reasoning": {"effort": "none"}}
            return server.post(
                ROUTES["responses"], **body_for("responses", messages, tools), **settings, **body
            )

        def input_tokens(messages, **body):
            return respond(messages, max_output_tokens=1, **body)["usage"]["input_tokens"]

        script = server.script(xml_call("save", **SAVED), unruly=True)  # The model always tries to call.
        history = [SYSTEM, {"role": "user", "content": f"{words(500)} {script}"}]
        compaction = [*history, *STEP, SUMMARISE]
        without_tools = input_tokens(compaction, cache_salt="another")
        turn = respond(history, [SAVE])
        assert turn["output"][-1]["type"] == "function_call"

        counted = server.post("/tokenize", messages=compaction, reasoning_effort="none")["count"]
        summary = respond(compaction, parallel_tool_calls=False)
        assert summary["usage"]["input_tokens"] == counted > without_tools
        assert summary["usage"]["input_tokens_details"]["cached_tokens"] > turn["usage"]["input_tokens"] - 10
        assert [item["type"] for item in summary["output"]] == ["message"] and summary["tools"] == []
        assert input_tokens(compaction, cache_salt="a third") == without_tools
        unrelated = [SYSTEM, QUESTION, *STEP, SUMMARISE]
        assert input_tokens(unrelated) == input_tokens(unrelated, cache_salt="another")


@pytest.mark.parametrize("keep_tools", [False, True])
def test_replay_keeps_tools_too(tmp_path, keep_tools):
    history = [{"role": "user", "content": words(500)}]
    records = [{"messages": history, "tools": [SAVE]}, {"messages": [*history, *STEP, SUMMARISE]}]
    (tmp_path / "trace").write_text(json.dumps(records))
    trace = TraceReader(keep_tools=keep_tools).read(tmp_path / "trace")
    assert (replay(trace, CacheSpec(100, 1000, 1 << 24)).reused_tokens > 500) == keep_tools
