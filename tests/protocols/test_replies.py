"""Scripted replies pass through a real server, on each protocol."""

import json

import openai.types.responses
import pytest

from tests.support.chats import slow
from tests.support.protocols import PROTOCOLS, ROUTES, answer, body_for, events, fields, tool, xml_call
from tests.support.replies import SAMPLES
from tests.support.servers import NO_THINKING, words

TEXT = {"type": "string"}
SAVE = tool("save", fields(path=TEXT, body=TEXT))
STRICT = tool(
    "count", fields(to={"type": "integer"}, tags={"type": "array", "uniqueItems": True}), strict=True
)
THINKING = {"enable_thinking": True}


def request(reciter, protocol, reply, tools=(SAVE, STRICT), unruly=False):
    question = {"role": "user", "content": reciter.script(reply, unruly=unruly)}
    return body_for(protocol, [question], tools) | {"enable_thinking": False}


@pytest.mark.parametrize("protocol", ["chat", *slow("messages", "responses")])
def test_the_reported_replies_whole_and_streamed(reciter, protocol):
    for case in SAMPLES:
        body = request(reciter, protocol, case["text"], case["tools"], unruly=True)
        body["enable_thinking"] = case["in_reasoning"]
        whole = answer(reciter, protocol, False, **body)
        assert whole == answer(reciter, protocol, True, **body)
        assert (whole.calls, whole.text) == (
            case["expected"]["calls"],
            case["expected"].get("content", whole.text),
        )


def test_the_grammar_lets_a_model_write_every_sound_reply(reciter):
    for case in SAMPLES:
        closes_its_reasoning = "</think>" in case["text"] or not case["in_reasoning"]
        if closes_its_reasoning and "dropped" not in case["name"]:
            body = request(reciter, "chat", case["text"], case["tools"], unruly=False)
            body["enable_thinking"] = case["in_reasoning"]
            assert answer(reciter, "chat", False, **body).calls == case["expected"]["calls"], case["name"]


@pytest.mark.parametrize(
    ("reply", "forbidden"),
    [
        (xml_call("other"), "other"),
        ("<tool_call>\nsave(1)", "save"),
        ("So.<tool_call> now", " now"),
        (xml_call("save", path="a")[:-30], ""),
        (xml_call("count", to="many", tags=[]), "many"),
        (xml_call("count", to=1), "/function"),
        (xml_call("save", path="a") + "\n" + xml_call("other"), "other"),
    ],
)
def test_an_opened_call_is_held_to_its_form_and_name_and_if_strict_its_schema(reciter, reply, forbidden):
    error = reciter.http.post(ROUTES["chat"], json=request(reciter, "chat", reply)).json()["error"]
    assert "the grammar forbids" in error["message"] and forbidden in error["message"]


def test_a_strict_call_that_no_grammar_held_is_right_or_absent(reciter):
    def calls(reply):
        return answer(reciter, "chat", False, **request(reciter, "chat", f"Hm.\n{reply}") | THINKING).calls

    assert calls(xml_call("count", tags=[1, 2, 1], to=3)) == [{"tags": [1, 2], "to": 3}]
    assert calls(xml_call("count", tags=[], to="many")) == []
    assert calls(xml_call("save", other="1")) == [{"other": 1}]


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("step", [70, *slow(14)])
def test_arguments_stream_and_a_cut_call_is_absent(reciter, protocol, step):
    first, second = {"path": "a", "body": words(40)}, {"path": "b", "body": xml_call("save", path="c")}
    body = request(reciter, protocol, f"Two.\n\n{xml_call('save', **first)}\n{xml_call('save', **second)}")
    streamed = answer(reciter, protocol, True, **body)
    assert (streamed.text, streamed.calls) == ("Two.", [first, second]) and streamed.pieces > 40
    for limit in range(5, 160, step):
        whole, cut = (answer(reciter, protocol, each, **body, max_tokens=limit) for each in (False, True))
        count = len(whole.calls)
        assert whole.text == cut.text == "Two." and whole.arguments == cut.arguments[:count]
        assert whole.calls == [first, second][:count]
        for unfinished in cut.arguments[count:]:
            with pytest.raises(json.JSONDecodeError):
                json.loads(unfinished)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_stop_strings_apply_to_the_answer_alone(reciter, protocol):
    call = xml_call("save", path="END", body="")
    body = request(reciter, protocol, f"The END?\n</think>\n\n{call}\nOne END two") | THINKING
    said = answer(reciter, protocol, True, **body, stop=["END"])
    assert (said.reasoning, said.calls, said.text) == ("The END?", [{"path": "END", "body": ""}], "\nOne ")


def test_one_call_and_allowed_tools(reciter):
    body = request(reciter, "chat", xml_call("save", path="a") + "\n" + xml_call("save", path="b"))
    assert answer(reciter, "chat", False, **body, parallel_tool_calls=False).calls == [{"path": "a"}]
    for protocol in ("chat", "responses"):
        body = request(reciter, protocol, xml_call("save", path="a", body=""))
        for mode in ("auto", "required"):
            statuses = []
            for name in ("save", "count"):
                allowed = {"mode": mode, "tools": body_for(protocol, [], [tool(name, {})])["tools"]}
                choice = {"type": "allowed_tools"} | (
                    {"allowed_tools": allowed} if protocol == "chat" else allowed
                )
                statuses.append(
                    reciter.http.post(ROUTES[protocol], json=body | {"tool_choice": choice}).status_code
                )
            assert statuses == [200, 503]  # The grammar forbade the second script.


def test_an_n_that_can_never_fit_the_queue_is_a_400(reciter):
    responses = [reciter.http.post("/v1/completions", json={"prompt": "a", "n": n}) for n in (8, 9)]
    assert [each.status_code for each in responses] == [200, 400]


def test_min_tokens_holds_back_the_end(reciter):
    messages = [{"role": "user", "content": reciter.script("one two")}]
    assert reciter.chat(messages, min_tokens=2)["choices"][0]["message"]["content"] == "one two"
    body = {"messages": messages, "min_tokens": 3, **NO_THINKING}
    assert "forbids" in reciter.http.post(ROUTES["chat"], json=body).text


def test_anthropics_client_tools(reciter):
    tools = [
        {"type": "bash_20250124", "name": "bash"},
        {"type": "text_editor_20250728", "name": "str_replace_based_edit_tool"},
        {"type": "memory_20250818", "name": "memory"},
        {"type": "computer_20250124", "name": "computer", "display_width_px": 9, "display_height_px": 9},
    ]
    calls = [
        {"command": "42"},
        {"command": "view", "path": "a", "view_range": [1, 2]},
        {"command": "rename", "old_path": "a", "new_path": "b"},
        {"action": "scroll", "coordinate": [1, 2], "scroll_amount": 3},
    ]
    reply = "\n".join(xml_call(each["name"], **call) for each, call in zip(tools, calls, strict=True))
    body = request(reciter, "messages", reply) | {"tools": tools, "tool_choice": {"type": "any"}}
    assert answer(reciter, "messages", False, **body).calls == calls


def test_hidden_reasoning_comes_back_in_its_signature(reciter):
    question = {"role": "user", "content": reciter.script(f"{words(30)}\n</think>\n\n{xml_call('save')}")}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "t", "content": "ok"}]}
    lengths = []
    for display in ("summarized", "omitted"):
        body = body_for("messages", [question], [SAVE]) | {"model": "any"}
        body["thinking"] = {"type": "adaptive", "display": display}
        with reciter.anthropic.messages.stream(**body, max_tokens=99) as stream:
            content = stream.get_final_message().content
        assert bool(content[0].thinking) == (display == "summarized")
        body["messages"] += [{"role": "assistant", "content": content}, result]
        lengths.append(reciter.anthropic.messages.count_tokens(**body).input_tokens)
    assert lengths[0] == lengths[1]


def test_codexs_tool_search_finds_a_tool_without_changing_the_prefix(reciter):
    search = {"type": "tool_search", "execution": "client", "parameters": fields(query=TEXT)}
    script = reciter.script(xml_call("tool_search", query="files"), xml_call("disk.save", path="a"))
    body = {"input": [{"role": "user", "content": script}], "tools": [search], "enable_thinking": False}
    first = reciter.post(ROUTES["responses"], **body)
    (call,) = first["output"]
    assert (call["type"], call["execution"], call["arguments"]) == (
        "tool_search_call",
        "client",
        {"query": "files"},
    )
    found = {"type": "namespace", "name": "disk", "tools": body_for("responses", [], [SAVE])["tools"]}
    body["input"] += [call, {"type": "tool_search_output", "call_id": call["call_id"], "tools": [found]}]
    second = reciter.post(ROUTES["responses"], **body)
    assert [(each["namespace"], each["name"]) for each in second["output"]] == [("disk", "save")]
    assert second["usage"]["input_tokens_details"]["cached_tokens"] >= first["usage"]["input_tokens"]


# Open Responses requires these fields, which include all that OpenAI's OpenAPI document requires.
REQUIRED = [
    *("id", "object", "created_at", "completed_at", "status", "incomplete_details", "model", "instructions"),
    *("previous_response_id", "output", "error", "tools", "tool_choice", "truncation", "parallel_tool_calls"),
    *("text", "top_p", "presence_penalty", "frequency_penalty", "top_logprobs", "temperature", "reasoning"),
    *("usage", "max_output_tokens", "max_tool_calls", "store", "background", "service_tier", "metadata"),
    *("safety_identifier", "prompt_cache_key"),
]


def test_responses_have_every_required_field_and_log_probabilities(reciter):
    reply = f"Hm.\n</think>\n\nIt is é🙂.\n\n{xml_call('save', path='a')}"
    body = request(reciter, "responses", reply) | THINKING | {"top_logprobs": 2}
    stream = events(reciter, "responses", **body)
    bodies = [event["response"] for event in stream if "response" in event]
    for response in [*bodies, reciter.post(ROUTES["responses"], **body)]:
        openai.types.responses.Response.model_validate(response)
        assert set(REQUIRED) <= set(response)
        assert None not in [response[name] for name in ("temperature", "top_p", "text", "metadata")]
        assert {"description", "parameters", "strict"} <= set(response["tools"][0])
        if response["status"] == "completed":
            (part,) = response["output"][1]["content"]
            assert (
                bytes(byte for each in part["logprobs"] for byte in each["bytes"]).decode().strip()
                == part["text"]
            )
            assert {len(each["top_logprobs"]) for each in part["logprobs"]} == {2}
