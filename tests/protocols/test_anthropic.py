"""Anthropic's SDK uses Messages on a real server."""

import anthropic
import jsonschema
import pytest

from tests.support.chats import PARAMETERS
from tests.support.servers import words

TOOLS = [{"name": "open", "description": "Opens a file", "input_schema": PARAMETERS}]
GREEDY = {"model": "any", "extra_body": {"temperature": 0}}


def create(server, streamed, **request):
    if not streamed:
        return server.anthropic.messages.create(**GREEDY, **request)
    with server.anthropic.messages.stream(**GREEDY, **request) as stream:
        return stream.get_final_message()


@pytest.mark.parametrize("streamed", [False, True])
def test_a_tool_loop_is_cached_although_the_billing_block_changes(server, streamed):
    instructions, history = words(200), [{"role": "user", "content": words(20)}]

    def request():
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={words(5)};"}
        system = [billing, {"type": "text", "text": instructions, "cache_control": {"type": "ephemeral"}}]
        return {"system": system, "messages": history, "tools": TOOLS}

    first = create(
        server, streamed, **request(), max_tokens=300, tool_choice={"type": "tool", "name": "open"}
    )
    (call,) = first.content
    jsonschema.validate(call.input, PARAMETERS)
    assert (first.stop_reason, call.name) == ("tool_use", "open")
    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": words(30)}]}
    history += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = create(server, streamed, **request(), max_tokens=5)
    assert (second.stop_reason, second.content[0].type, second.usage.output_tokens) == (
        "max_tokens",
        "text",
        5,
    )
    assert (
        second.usage.cache_read_input_tokens
        >= first.usage.input_tokens + first.usage.cache_read_input_tokens - 1
    )
    counted = server.anthropic.messages.count_tokens(model="any", **request())
    assert counted.input_tokens == second.usage.input_tokens + second.usage.cache_read_input_tokens


@pytest.mark.parametrize("streamed", [False, True])
def test_thinking_and_stop_sequences(server, streamed):
    messages = [{"role": "user", "content": words(10)}]
    (thought,) = create(
        server, streamed, messages=messages, max_tokens=6, thinking={"type": "enabled", "budget_tokens": 1024}
    ).content
    assert (thought.type, len(thought.thinking.split()), bool(thought.signature)) == ("thinking", 6, True)
    text = create(server, streamed, messages=messages, max_tokens=6).content[0].text
    stop = text.split()[3]
    stopped = create(server, streamed, messages=messages, max_tokens=6, stop_sequences=[stop])
    assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[0].text) == (
        "stop_sequence",
        stop,
        text[: text.index(stop)],
    )


def test_a_last_assistant_message_is_continued(server):
    messages = [{"role": "user", "content": words(10)}]
    said = create(server, False, messages=messages, max_tokens=6).content[0].text
    start = " " + " ".join(said.split()[:2])
    rest = create(server, False, messages=[*messages, {"role": "assistant", "content": start}], max_tokens=4)
    assert start + rest.content[0].text == said


def test_errors_have_anthropics_shape(server):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match="image") as caught:
        create(server, False, messages=[{"role": "user", "content": [image]}], max_tokens=5)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
        "error",
        "invalid_request_error",
    )
