"""OpenAI's SDK uses Responses on a real server."""

import json

import jsonschema
import openai
import pytest

from tests.support.chats import PARAMETERS
from tests.support.protocols import PERSON_SCHEMA
from tests.support.servers import words

TOOLS = [
    {"type": "function", "name": "open", "parameters": PARAMETERS},
    {"type": "custom", "name": "patch"},
    {"type": "web_search"},
]


def create(server, streamed, **request):
    request = {"model": "any", "temperature": 0, **request}
    if not streamed:
        return server.openai.responses.create(**request)
    with server.openai.responses.stream(**request) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    done = [event.item.id for event in events if event.type == "response.output_item.done"]
    assert done == [item.id for item in events[-1].response.output]
    return events[-1].response


@pytest.mark.parametrize("streamed", [False, True])
def test_a_function_call_and_its_output_are_cached(server, streamed):
    items, request = (
        [{"role": "user", "content": [{"type": "input_text", "text": words(30)}]}],
        {"instructions": words(100), "tools": TOOLS},
    )
    first = create(server, streamed, input=items, tool_choice={"type": "function", "name": "open"}, **request)
    (call,) = first.output
    jsonschema.validate(json.loads(call.arguments), PARAMETERS)
    assert (first.status, call.type) == ("completed", "function_call")
    items += [call.to_dict(), {"type": "function_call_output", "call_id": call.call_id, "output": words(9)}]
    second = create(
        server, streamed, input=items, max_output_tokens=5, reasoning={"effort": "none"}, **request
    )
    assert (second.status, len(second.output_text.split())) == ("incomplete", 5)
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 1


@pytest.mark.parametrize("streamed", [False, True])
def test_a_custom_tool_takes_free_text(server, streamed, model):
    from warmstate.frontend.tokenizer import Tokenizer

    # Random weights would never end the text, so the tokens of its closing tag are encouraged.
    closing = Tokenizer(model("tiny")).encode("\n</parameter>\n").ids
    steering = {"logit_bias": dict.fromkeys(map(str, closing), 100), "temperature": 5, "seed": 1}
    choice = {"type": "custom", "name": "patch"}
    (call,) = create(
        server,
        streamed,
        input="go",
        tools=TOOLS,
        tool_choice=choice,
        extra_body=steering,
        max_output_tokens=9000,
    ).output
    assert (call.type, call.name, type(call.input)) == ("custom_tool_call", "patch", str)
    items = [
        {"role": "user", "content": "go"},
        call.to_dict(),
        {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "ok"},
    ]
    assert (
        create(
            server, streamed, input=items, tools=TOOLS, max_output_tokens=1
        ).usage.input_tokens_details.cached_tokens
        > 0
    )


@pytest.mark.parametrize("streamed", [False, True])
def test_reasoning_items_go_out_and_come_back(server, streamed):
    question = {"role": "user", "content": words(10)}
    response = create(server, streamed, input=[question], reasoning={"effort": "medium"}, max_output_tokens=9)
    (item,) = response.output
    assert (
        item.type,
        len(item.content[0].text.split()),
        response.usage.output_tokens_details.reasoning_tokens,
    ) == ("reasoning", 9, 9)
    result = {"type": "function_call_output", "call_id": "c", "output": "ok"}
    forms = [{}, {"content": item.to_dict()["content"]}, {"encrypted_content": item.encrypted_content}]
    inputs = [[question, {"type": "reasoning", "summary": [], **form}, result] for form in forms]
    bare, plain, sealed = (
        create(server, False, input=each, max_output_tokens=1).usage.input_tokens for each in inputs
    )
    assert bare < plain == sealed


def test_structured_output_and_what_needs_stored_state(server):
    response = create(
        server,
        False,
        input="hi",
        text={"format": {"type": "json_schema", "name": "x", "schema": PERSON_SCHEMA}},
    )
    jsonschema.validate(json.loads(response.output_text), PERSON_SCHEMA)
    with pytest.raises(openai.BadRequestError, match="conversation"):
        create(server, False, input="hi", conversation="conv_1")


def test_a_custom_tools_grammar_is_never_dropped_in_silence(server):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "a"'}
    patch = {"type": "custom", "name": "patch", "format": grammar}
    body = {"input": "Hello", "max_output_tokens": 1}
    assert server.post("/v1/responses", **body, tools=[patch])["warmstate"]["unenforced_grammars"] == [
        "patch"
    ]
    assert (
        server.http.post("/v1/responses", json=body | {"tools": [patch | {"strict": True}]}).status_code
        == 400
    )
