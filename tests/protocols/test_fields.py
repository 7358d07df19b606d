"""The reported requests are answered, and the fields that other servers' clients send are obeyed."""

import datetime
import json
import re

import anthropic.types
import pytest

from tests.support.protocols import (
    PROTOCOLS,
    REPORTED_REQUESTS,
    ROUTES,
    answer,
    body_for,
    fields,
    send_reported,
    tool,
)
from tests.support.servers import cached, computed, words

SCHEMA = fields(on={"type": "boolean"})
WAIT = {"logit_bias": {"5847": 100}}  # This is the token " wait".


def user(count=10):
    return {"role": "user", "content": words(count)}


def said(server, name):
    return send_reported(server, name)["choices"][0]["message"]


@pytest.mark.parametrize("name", REPORTED_REQUESTS)
def test_each_reported_request_is_answered(server, name):
    assert send_reported(server, name)["warmstate"]["prompt_tokens"] > 0


def test_the_reported_requests_get_the_right_answers(server):
    def arguments(name):
        return json.loads(said(server, name)["tool_calls"][0]["function"]["arguments"])

    thinking, text = send_reported(server, "thinking.budget_tokens")["content"]
    assert (len(thinking["thinking"].split()), text["text"].split()[0]) == (1024, "wait")
    message = said(server, "thinking_token_budget")
    assert (len(message["reasoning_content"].split()), message["content"].split()[0]) == (20, "wait")
    assert "reasoning_content" not in said(server, "top-level enable_thinking false")
    assert len(said(server, "stop string inside the thought")["reasoning_content"].split()) == 20
    assert "kind" in arguments("top-level oneOf, forced call")
    assert "ok" in arguments("root $ref, as pydantic writes recursive models")
    assert datetime.date.fromisoformat(arguments("a string's format in a forced call")["day"])
    assert list(json.loads(said(server, "keys that the schema does not name")["content"])) == ["v"]
    dropped = send_reported(server, "lookahead pattern (required)")["warmstate"]["dropped_keywords"]
    assert dropped == [{"keyword": "pattern", "path": "other.to"}]
    half = "half an emoji in a tool result"
    whole = json.loads(json.dumps(REPORTED_REQUESTS[half]["body"]).replace("\\ud83d", "\\ufffd"))
    send_reported(server, half)
    assert send_reported(server, half, **whole)["usage"]["input_tokens"] == 1
    continued = said(server, "continue_final_message")["content"]
    messages = REPORTED_REQUESTS["continue_final_message"]["body"]["messages"]
    same = server.post(ROUTES["messages"], messages=messages, max_tokens=4, temperature=0)
    assert (same["content"][0]["text"], same["usage"]["input_tokens"]) == (continued, 1)


def test_the_reported_deferred_tool_keeps_the_prefix(server):
    name = "a deferred tool arrives by tool_reference"
    before = server.post(ROUTES["messages"], **REPORTED_REQUESTS[name]["before"], cache_salt=name)[
        "warmstate"
    ]
    assert (
        send_reported(server, name, cache_salt=name)["warmstate"]["restored_tokens"]
        > 0.9 * before["prompt_tokens"]
    )


FORMATS = [
    ({"grammar": 'root ::= ("yes" | "no") "!"'}, "(yes|no)!"),
    ({"guided_grammar": "root ::= [0-9]{3}"}, "[0-9]{3}"),
    ({"guided_regex": r"\d{2}/x"}, "[0-9]{2}/x"),
    ({"guided_choice": ["red", "a\nb"]}, "red|a\nb"),
    ({"structured_outputs": {"choice": ["red"]}}, "red"),
    ({"structured_outputs": {"regex": "a|b"}}, "a|b"),
    *(
        (asked, r'\{\s*"on"\s*:\s*(true|false)\s*\}')
        for asked in (
            {"json_schema": SCHEMA},
            {"guided_json": json.dumps(SCHEMA)},
            {"structured_outputs": {"json": SCHEMA}},
            {"response_format": {"type": "json_object", "schema": SCHEMA}},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        )
    ),
]


@pytest.mark.parametrize(("asked", "pattern"), FORMATS, ids=range(len(FORMATS)))
def test_each_way_to_ask_for_a_format(server, asked, pattern):
    assert re.fullmatch(pattern, server.complete(words(5), max_tokens=50, **asked)["choices"][0]["text"])
    for protocol in PROTOCOLS:
        body = body_for(protocol, [user()]) | asked | {"max_tokens": 50}
        assert re.fullmatch(pattern, answer(server, protocol, False, **body).text)
    after_reasoning = answer(
        server, "chat", True, messages=[user()], thinking_token_budget=5, max_tokens=60, **asked
    )
    assert after_reasoning.reasoning and re.fullmatch(pattern, after_reasoning.text)


def test_a_prefill_is_the_start_of_the_format(server):
    messages = [user(), {"role": "assistant", "content": '{"on":'}]
    rest = answer(server, "messages", False, messages=messages, json_schema=SCHEMA).text
    assert re.fullmatch(r"\s*(true|false)\s*\}", rest)
    messages[-1]["content"] = "Sure"
    assert (
        server.http.post(ROUTES["messages"], json={"messages": messages, "json_schema": SCHEMA}).status_code
        == 400
    )


def test_llama_servers_and_vllms_fields(server):
    def made(**body):
        return server.complete("Hello", **body)["usage"]["completion_tokens"]

    ending = {"logit_bias": {"2": 100}}
    assert (made(n_predict=7), made(**ending), made(min_tokens=3, **ending)) == (7, 1, 4)
    assert made(max_tokens=-1, min_tokens=30, **ending) == 31
    assert made(stop_token_ids=[5847], **WAIT) == 1
    stopped = server.complete("Hello", stop="it w", include_stop_str_in_output=True, **WAIT)
    assert stopped["choices"][0]["text"] == " wait w"
    shown = server.complete("Hello", max_tokens=1, logit_bias={"1": 100}, skip_special_tokens=False)
    assert shown["choices"][0]["text"] == "<|im_start|>"
    assert len({server.complete("Hello", temperature=1, seed=-1)["choices"][0]["text"] for _ in range(3)}) > 1


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("asked", [{"max_tokens": 0}, {"prompt_cache_options": {"prewarm": True}}])
def test_a_call_to_fill_the_cache_generates_nothing_and_fills_it(server, protocol, asked):
    call = {"id": "c", "function": {"name": "run", "arguments": "{}"}}
    loop = [
        user(200),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": words(200)},
    ]
    body = body_for(protocol, loop, [tool("run", {})])
    for streamed in (True, False):
        nothing = answer(server, protocol, streamed, **body, **asked)
        assert (nothing.text, nothing.reasoning) == ("", "")
    report = server.post(ROUTES[protocol], **body, max_tokens=1)["warmstate"]
    assert report["restored_tokens"] == report["prompt_tokens"] - 1


def test_a_system_prompt_alone_can_be_cached(server):
    system = {"role": "system", "content": words(300)}
    server.chat([system], max_tokens=0)
    response = server.chat([system, user(5)])
    assert cached(response) > 300 and computed(response) < 25


def test_anthropics_model_info_and_context_window(server):
    (model,) = server.http.get("/v1/models").json()["data"]
    assert anthropic.types.ModelInfo.model_validate(model).max_input_tokens == 19999
    body = {"messages": [user(19_970)], "ignore_eos": True}
    reasons = [server.post(ROUTES["messages"], **body, max_tokens=limit)["stop_reason"] for limit in (2, 99)]
    assert reasons == ["max_tokens", "model_context_window_exceeded"]


@pytest.mark.parametrize("strict", [False, True])
def test_a_model_that_babbles_after_opening_a_call_leaves_no_markup(server, strict):
    asked = {
        "tools": [tool("run", SCHEMA, strict=strict)],
        "logit_bias": {"49154": 100},
    }  # That is <tool_call>.
    for limit in (1, 9, 30, 200):
        message = server.chat([user()], max_tokens=limit, temperature=1, seed=limit, **asked)["choices"][0][
            "message"
        ]
        assert not message["content"]
    arguments = {call["function"]["arguments"] for call in message.get("tool_calls", [])}
    assert arguments <= {'{"on": true}', '{"on": false}'} and bool(arguments) == strict
