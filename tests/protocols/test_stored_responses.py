"""On Responses, a client may refer to earlier responses, and to their items, by their ids."""

import json
from itertools import pairwise

import openai
import pytest

from tests.support.protocols import ROUTES, fields, xml_call
from tests.support.servers import Server, words
from warmstate.errors import ContextLengthError, RequestError
from warmstate.protocols.stored_responses import StoredResponses

ROUTE = ROUTES["responses"]
QUESTION = {"role": "user", "content": "Go on."}
TOOLS = [
    {"type": "function", "name": "run", "parameters": fields(cmd={"type": "string"})},
    {"type": "custom", "name": "patch"},
]


def reference(item):
    return {"type": "item_reference", "id": item["id"]}


@pytest.mark.parametrize("streamed", [False, True])
def test_references_give_the_prompt_that_the_items_give(reciter, streamed):
    calls = f"{xml_call('run', cmd='ls')}\n{xml_call('patch', input='a b')}"
    asked = {"role": "user", "content": reciter.script(f"I will look.\n</think>\n\nOne moment.\n\n{calls}")}
    body = {"input": [asked], "tools": TOOLS}
    output = (reciter.events(ROUTE, **body)[-1]["response"] if streamed else reciter.post(ROUTE, **body))[
        "output"
    ]
    assert [item["type"] for item in output] == ["reasoning", "message", "function_call", "custom_tool_call"]
    results = [
        {"type": f"{each['type']}_output", "call_id": each["call_id"], "output": "ok"} for each in output[2:]
    ]

    def report(items):
        return reciter.post(ROUTE, input=[asked, *items, *results], tools=TOOLS, max_tokens=0)["warmstate"]

    length = report(output)["prompt_tokens"]
    for items in (map(reference, output), ({"id": item["id"]} for item in output)):
        again = report(items)
        assert (again["prompt_tokens"], again["restored_tokens"]) == (length, length - 1)


def test_a_reply_that_its_client_stopped_can_be_referred_to(server):
    body = {"input": words(5), "stream": True, "enable_thinking": False, "logit_bias": {"5847": 100}}
    with server.http.stream("POST", ROUTE, json=body) as response:
        delta = next(json.loads(line[6:]) for line in response.iter_lines() if '"delta":' in line)
    server.post(ROUTE, input=[QUESTION, {"id": delta["item_id"]}, QUESTION], max_tokens=0)


def test_an_item_is_kept_for_its_key_and_salt_alone_and_nothing_is_dropped_in_silence(model):
    keys = ["--api-key", "one", "--api-key", "two"]
    with Server(model("tiny"), *keys, "--cache-memory", "32MiB", key="one") as server:

        def items(**more):
            asked = {"input": "Hi", "max_tokens": 8, "thinking_token_budget": 2, "cache_salt": "a", "seed": 1}
            return server.post(ROUTE, **asked, **more)["output"]

        def refer(item, key="one", salt="a"):
            body = {"input": [QUESTION, reference(item), QUESTION], "max_tokens": 0, "cache_salt": salt}
            return server.http.post(ROUTE, json=body, headers={"x-api-key": key}).json()

        thought, message = items()
        assert all("missing_reasoning" not in refer(each)["warmstate"] for each in (thought, message))
        for stranger in ({"key": "two"}, {"salt": "b"}, {"salt": None}):
            assert refer(thought, **stranger)["warmstate"]["missing_reasoning"] == [thought["id"]]
            assert message["id"] in refer(message, **stranger)["error"]["message"]
        assert "store: false" in refer(items(store=False)[1])["error"]["message"]


def test_the_store_keeps_what_is_in_use_and_bounds_what_a_request_can_grow_to():
    store = StoredResponses(3 << 20)
    items = [{"type": "message", "id": f"msg_{number}"} for number in range(3)]
    for item in items:
        for length in (1, 1 << 20):  # The item grows as it streams.
            store.keep_item("", item, length)
        store.resolve("", [reference(items[0])])
    assert store.resolve("", list(map(reference, items))) == [items[0], reference(items[1]), items[2]]
    with pytest.raises(ContextLengthError):
        store.resolve("", [reference(items[0])] * 100)


def test_a_previous_response_stands_for_its_whole_conversation_but_not_its_instructions(server):
    def create(**body):
        extra = {"enable_thinking": False}
        return server.openai.responses.create(
            model="any", max_output_tokens=6, temperature=0, extra_body=extra, **body
        )

    questions = [{"role": "user", "content": words(30)} for _ in range(3)]
    first = create(input=questions[0]["content"], instructions="Be brief.")
    *_, done = create(input=questions[1:2], previous_response_id=first.id, stream=True)
    second = done.response
    assert server.openai.responses.retrieve(second.id).output == second.output
    assert second.previous_response_id == first.id
    whole = create(
        input=[questions[0], *first.output, questions[1], *second.output, questions[2]], store=False
    )
    server.openai.responses.delete(first.id)
    third = create(input=questions[2:], previous_response_id=second.id)
    assert (third.output_text, third.usage.input_tokens) == (whole.output_text, whole.usage.input_tokens)
    assert third.usage.input_tokens_details.cached_tokens == third.usage.input_tokens - 1
    for gone in (first.id, whole.id):
        with pytest.raises(openai.NotFoundError, match=f"Response with id '{gone}' not found"):
            server.openai.responses.retrieve(gone)
        with pytest.raises(openai.BadRequestError) as refusal:
            create(input="Go on.", previous_response_id=gone)
        assert (refusal.value.code, refusal.value.param) == (
            "previous_response_not_found",
            "previous_response_id",
        )


def test_the_store_forgets_the_conversation_that_was_used_longest_ago():
    store = StoredResponses(10_000)

    def keep(name, previous=None):
        text = json.dumps([name * 9000])
        store.keep_response("", text, {"id": name, "previous_response_id": previous, "output": []})

    keep("a")
    keep("b")
    for previous, name in pairwise("acde"):
        store.conversation("", previous)
        keep(name, previous)
    assert [text[0] for text in store.conversation("", "e")] == list("acde")
    with pytest.raises(RequestError, match="not found"):
        store.conversation("", "b")
