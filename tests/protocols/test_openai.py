"""OpenAI's SDK uses Chat Completions and Completions on a real server."""

import json

import jsonschema
import openai
import pytest

from tests.support.chats import FORCED, PARAMETERS, TOOLS
from tests.support.protocols import PERSON_SCHEMA
from tests.support.servers import NO_THINKING, cached, computed, words

GREEDY = {"model": "any", "temperature": 0, "extra_body": NO_THINKING}


def user(count=20):
    return {"role": "user", "content": words(count)}


def test_a_streamed_chat_reports_cached_tokens_on_later_turns(server):
    history, previous = [{"role": "developer", "content": [{"type": "text", "text": words(100)}]}], 0
    for _ in range(3):
        history.append(user())
        request = {"messages": history, "max_completion_tokens": 12, **GREEDY}
        *chunks, last = server.openai.chat.completions.create(
            **request, stream=True, stream_options={"include_usage": True}
        )
        text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason, last.choices) == (
            "assistant",
            "length",
            [],
        )
        assert (
            previous - 8
            <= last.usage.prompt_tokens_details.cached_tokens
            == last.warmstate["restored_tokens"]
        )
        whole = server.openai.chat.completions.create(**request)
        assert whole.choices[0].message.content == text and whole.usage.completion_tokens == 12
        previous = last.usage.prompt_tokens
        history.append({"role": "assistant", "content": text})


def test_after_a_pause_a_turn_costs_only_the_users_words(server):
    history = [user(50)]
    history += [server.chat(history, max_tokens=100)["choices"][0]["message"], user(20)]
    server.settle()
    assert computed(server.chat(history)) <= 20 + 14


def test_completions_take_text_or_ids_and_give_log_probabilities(server):
    request = {"model": "any", "max_tokens": 5, "temperature": 0, "logprobs": 3}
    whole = server.openai.completions.create(prompt="Hello world", **request).choices[0]
    assert "".join(whole.logprobs.tokens) == whole.text
    assert [max(top.values()) for top in whole.logprobs.top_logprobs] == whole.logprobs.token_logprobs
    pieces = [
        chunk.choices[0]
        for chunk in server.openai.completions.create(prompt=[19556, 905], stream=True, **request)
    ]
    assert [
        value for piece in pieces for value in piece.logprobs.token_logprobs
    ] == whole.logprobs.token_logprobs
    both = server.openai.completions.create(prompt=["Other", "Hello world"], **request)
    assert both.choices[1].text == whole.text != both.choices[0].text
    stop = whole.logprobs.tokens[2][1:]
    stopped = server.openai.completions.create(prompt="Hello world", stop=stop, **request).choices[0]
    assert (stopped.text, stopped.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")


def test_n_choices_differ_and_compute_the_prompt_once(server):
    before = server.settle()["counts"].get("computed_tokens", 0)
    sampling = {"temperature": 1, "seed": 3, "max_tokens": 5, "ignore_eos": True}
    response = server.chat([user(700)], n=4, logprobs=True, top_logprobs=2, cache_salt="choices", **sampling)
    assert len({choice["message"]["content"] for choice in response["choices"]}) == 4
    assert [len(entry["top_logprobs"]) for entry in response["choices"][3]["logprobs"]["content"]] == [2] * 5
    assert (cached(response), response["usage"]["completion_tokens"]) == (0, 20)
    assert server.cache()["counts"]["computed_tokens"] - before <= response["usage"]["prompt_tokens"] + 20


def test_reasoning_comes_apart_from_content_and_is_read_back(server):
    thinking = server.openai.chat.completions.create(
        model="any", messages=[user()], max_tokens=6, reasoning_effort="high"
    )
    assert thinking.choices[0].message.reasoning_content and not thinking.choices[0].message.content
    direct = server.openai.chat.completions.create(
        model="any", messages=[user()], max_tokens=6, reasoning_effort="none"
    )
    assert direct.choices[0].message.content
    question, result = user(), {"role": "tool", "content": "ok"}
    lengths = [
        server.chat([question, {"role": "assistant", "content": "x", **extra}, result])["usage"][
            "prompt_tokens"
        ]
        for extra in ({}, {"reasoning_content": words(9)}, {"reasoning": words(9)})
    ]
    assert lengths[0] + 8 <= lengths[1] == lengths[2]


def test_forced_calls_stream_with_stable_ids_and_indexes(server):
    request = {"messages": [user()], "max_tokens": 400, **GREEDY}
    whole = server.openai.chat.completions.create(**request, **FORCED).choices[0]
    (call,) = whole.message.tool_calls
    jsonschema.validate(json.loads(call.function.arguments), PARAMETERS)
    assert (whole.finish_reason, whole.message.content, call.function.name) == ("tool_calls", None, "open")
    # With EOS discouraged, a required call is followed by more of them.
    stream = server.openai.chat.completions.create(
        **request, tools=TOOLS, tool_choice="required", logit_bias={"2": -100}, stream=True
    )
    calls = [each for chunk in stream for each in chunk.choices[0].delta.tool_calls or []]
    firsts = [each for each in calls if each.id]
    assert [each.index for each in firsts] == list(range(len({each.id for each in firsts}))) and len(
        firsts
    ) > 1
    assert "".join(each.function.arguments for each in calls if each.index == 0) == call.function.arguments
    single = server.chat(
        request["messages"],
        max_tokens=400,
        tools=TOOLS,
        tool_choice="required",
        logit_bias={"2": -100},
        parallel_tool_calls=False,
    )
    assert len(single["choices"][0]["message"]["tool_calls"]) == 1


def test_tool_choice_none_keeps_the_prompt_and_makes_no_call(server):
    messages, opener = [user()], {"49154": 50}
    opened = server.chat(messages, tools=TOOLS, logit_bias=opener, logprobs=True)["choices"][0]
    assert "".join(each["token"] for each in opened["logprobs"]["content"]).startswith(
        "<tool_call>\n<function=open>"
    )
    response = server.chat(messages, tools=TOOLS, tool_choice="none", logit_bias=opener)
    assert "<tool_call>" not in response["choices"][0]["message"]["content"] and computed(response) == 1


def test_structured_output(server):
    def content(response_format, **options):
        answer = server.openai.chat.completions.create(
            model="any", messages=[user()], response_format=response_format, max_tokens=300, **options
        )
        return json.loads(answer.choices[0].message.content)

    jsonschema.validate(
        content({"type": "json_schema", "json_schema": {"name": "x", "schema": PERSON_SCHEMA}}), PERSON_SCHEMA
    )
    assert (
        content({"type": "json_object"}, logit_bias={"107": 100, "109": 100}) == {}
    )  # These are the braces.
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        content({"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "nonsense"}}})


def test_each_gap_has_its_reason(server):
    def why(messages, **body):
        report = server.chat(messages, cache_salt="reasons", max_tokens=1, **body)["warmstate"]
        return report["reason"], report["message"]

    system, question = {"role": "system", "content": words(100)}, user(60)
    assert why([system, question]) == ("never_seen", None)
    assert why([system, question]) == (None, None)
    assert why([system, {"role": "user", "content": question["content"][:150] + " other"}]) == ("diverged", 1)
    assert why([system, question, {"role": "assistant", "content": "Zebra"}, user()]) == (
        "history_rerendered",
        2,
    )
    assert server.chat([system, question], cache_salt="another")["warmstate"]["matched_tokens"] == 0
    assert "history re-rendered by the template" in server.log and question["content"] not in server.log


def test_hints_and_clearing(server):
    marked = {"type": "text", "text": words(300), "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    server.chat([{"role": "user", "content": [marked, {"type": "text", "text": " " + words(200)}]}])
    assert server.settle()["kept_bytes"] > 0
    assert cached(server.chat([{"role": "user", "content": marked["text"] + " Zebra"}])) >= 300
    cleared = server.http.delete("/v1/cache").json()
    assert (cleared["used_bytes"], cleared["kept_bytes"], cleared["tree"]) == (0, 0, [])
    server.complete(words(50), cache_control={"ttl": 60, "tokens": 20})
    assert server.cache()["kept_bytes"] > 0
