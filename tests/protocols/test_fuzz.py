"""Good requests and replies are damaged at random. WARMSTATE_FUZZ_ROUNDS=20 lengthens the slow runs."""

import copy
import json
import os
import random

import pytest

from tests.support.chats import TOOLS
from tests.support.protocols import REPORTED_REQUESTS
from tests.support.replies import SAMPLES, UNTIDY, read
from warmstate.frontend.tool_formats.json_tags import JsonTags
from warmstate.frontend.tool_formats.llama3 import Llama3
from warmstate.frontend.tool_formats.qwen_xml import QwenXml

ROUNDS = int(os.environ.get("WARMSTATE_FUZZ_ROUNDS", 1))
COUNTS = [150, pytest.param(1500 * ROUNDS, marks=[pytest.mark.slow, pytest.mark.timeout(600 * ROUNDS)])]
HI = {"role": "user", "content": "hi"}
CALL = {"id": "c", "type": "function", "function": {"name": "open", "arguments": "{}"}}
HINT = {"cache_control": {"ttl": "5m"}}
SHORT = {"max_tokens": 1, "max_output_tokens": 1, "unknown_field": 1}
FULL_BODIES = {
    "/v1/chat/completions": {
        "messages": [
            HI,
            {"role": "assistant", "tool_calls": [CALL]},
            {"role": "tool", "content": [{"text": "a", **HINT}]},
        ],
        "tools": TOOLS,
        "tool_choice": "required",
        "stop": ["x"],
        "logit_bias": {"5": 1},
        "seed": 1,
        "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
        "reasoning_effort": "low",
        "stream_options": {},
        "cache_control": {"tokens": 1},
        "chat_template_kwargs": {"enable_thinking": False},
    },
    "/v1/completions": {
        "prompt": ["a", "b"],
        "n": 2,
        "logprobs": 1,
        "temperature": 1,
        "top_k": 5,
        "frequency_penalty": 1,
        "stop_token_ids": [5],
        "guided_regex": "a+",
        "cache_salt": "a",
    },
    "/v1/messages": {
        "system": [{"type": "text", "text": "a", **HINT}],
        "messages": [
            HI,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "open", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "a"}]},
        ],
        "tools": [{"name": "open", "input_schema": TOOLS[0]["function"]["parameters"]}],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "enabled"},
    },
    "/v1/responses": {
        "input": [
            HI,
            {"type": "reasoning", "summary": []},
            {"type": "function_call", "name": "open", "arguments": "{}"},
        ],
        "tools": [
            {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "p", "format": {}}]}
        ],
        "text": {"format": {"type": "text"}},
        "reasoning": {"effort": "low"},
        "tool_choice": "auto",
    },
}
GOOD_REQUESTS = [
    *FULL_BODIES.items(),
    *((case["route"], case["body"]) for case in REPORTED_REQUESTS.values()),
]
WRONG_TYPES = [None, 0, 7, "", [[]], {"a": {}}]
ODD_VALUES = [*WRONG_TYPES, True, -1, 0.5, 1e308, 2**64, [], {}, [None], "\0", "\ud83d", "<|im_end|>", "#"]
SCHEMA_KEYWORDS = ["$ref", "anyOf", "allOf", "enum", "items", "format", "pattern", "minimum", "strict"]
TAGS = ["<tool_call>", "</tool_call>", "</think>", "</parameter>", "</function>"]
MARKUP = [*TAGS, "\\u", *"\n{}[]\"'\\<=,😀"]


def places(value):
    """Yields every (holder, key) in the value."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def check(server, route, body):
    response = server.http.post(route, content=json.dumps(body | SHORT))
    assert response.status_code in (200, 400), (route, body, server.log[-2000:])
    assert response.status_code == 200 or response.json()["error"]["message"]
    return response.status_code


@pytest.mark.slow
@pytest.mark.parametrize("route", FULL_BODIES)
def test_no_wrong_type_anywhere_is_a_500(server, route):
    body = copy.deepcopy(FULL_BODIES[route])
    assert check(server, route, body) == 200
    for holder, key in list(places(body)):
        right = holder[key]
        for wrong in WRONG_TYPES:
            holder[key] = wrong
            check(server, route, body)
        holder[key] = right


def damage_request(body, donors):
    """Takes a part away, or puts in an odd value or a part of another request."""
    holder, key = random.choice(list(places(body)) or [(body, "prompt")])
    donor, donor_key = random.choice(donors)
    value = copy.deepcopy(random.choice([donor[donor_key], random.choice(ODD_VALUES)]))
    action = random.randrange(3)
    if action == 0 and holder:
        del holder[key]
    elif action == 1:
        holder[key] = value
    elif isinstance(holder, list):
        holder.insert(key, value)
    else:
        holder[random.choice([str(donor_key), random.choice(SCHEMA_KEYWORDS)])] = value


@pytest.mark.parametrize("count", COUNTS)
def test_a_damaged_request_is_answered_or_refused(server, count):
    donors = [place for _, body in GOOD_REQUESTS for place in places(body)]
    statuses = []
    for _ in range(count):
        route, body = copy.deepcopy(random.choice(GOOD_REQUESTS))
        for _ in range(random.randint(1, 4)):
            damage_request(body, donors)
        statuses.append(check(server, route, body))
    assert 0.2 < statuses.count(200) / len(statuses) < 0.8  # The damage neither misses nor ruins them all.


def damage_reply(text, donors):
    start, stop = sorted(random.randint(0, len(text)) for _ in range(2))
    donor = random.choice(donors)
    piece = random.choice(["", random.choice(MARKUP), donor[random.randrange(len(donor)) :][:40]])
    return text[:start] + piece + text[random.choice([start, min(stop, start + 3), stop]) :]


@pytest.mark.parametrize(
    "tool_format",
    [QwenXml(), JsonTags(), Llama3(), *UNTIDY],
    ids=lambda each: type(each).__name__,
)
@pytest.mark.parametrize("count", COUNTS)
def test_a_damaged_reply_reads_the_same_however_it_is_cut(tool_format, count):
    """`read` also checks that what was streamed of a call is its arguments."""
    arguments = {"path": "a\n", "count": 1, "labels": ["é", '"'], "options": {"a": [None, 1.5]}}
    call = tool_format.write("save", arguments)
    good = [call, f"Saving.\n{call}\n{call}", f"Hm.\n</think>\n\n{call}"]
    donors = good + [case["text"] for case in SAMPLES]
    if tool_format in UNTIDY:
        good[2] = f"{tool_format.reasoning_tags.start}Hm.{tool_format.reasoning_tags.end} {call}"
        donors = good + [reply for reply, _ in UNTIDY[tool_format]]
    replies_with_calls = 0
    for _ in range(count):
        reply = random.choice(random.choice([good, donors]))
        for _ in range(random.randint(1, 3)):
            reply = damage_reply(reply, donors)
        options = {name: random.random() < 0.2 for name in ("in_reasoning", "cut", "single")}
        options |= {"tools": SAMPLES[0]["tools"], "tool_format": tool_format}
        cuts = sorted(random.choices(range(len(reply) + 1), k=random.choice([1, 5, len(reply)])))
        pieces = [reply[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
        whole = read([reply], **options)
        assert read(pieces, **options) == whole, (pieces, options)
        replies_with_calls += bool(whole[2])
    assert replies_with_calls > count / 15
