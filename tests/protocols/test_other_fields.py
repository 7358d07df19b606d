"""A field that another server obeys works or gets a 400, and any other unknown field is named."""

import json
import logging

import pytest

from tests.support.protocols import PROTOCOLS, ROUTES, answer, body_for, fields
from tests.support.servers import words
from warmstate.protocols.fields import MAX_LOGGED, IgnoredFields
from warmstate.protocols.saved_requests import read_request

QUESTION = [{"role": "user", "content": "Hello"}]
TEXT = "/v1/completions"
BODIES = {ROUTES[each]: body_for(each, QUESTION) for each in PROTOCOLS} | {TEXT: {"prompt": "Hello"}}
GAP = {"input_prefix": "a", "input_suffix": "b"}
SCHEMA = fields(on={"type": "boolean"})
SAME = [
    ({"max_new_tokens": 3}, {"max_tokens": 3}),
    ({"options": {"num_predict": 3, "top_k": 1, "num_ctx": 2048}}, {"max_tokens": 3, "top_k": 1}),
    ({"parameters": {"do_sample": False, "best_of": 1}}, {"temperature": 0}),
    ({"sampling_params": {"regex": "a|b"}}, {"guided_regex": "a|b"}),
    ({"format": SCHEMA}, {"json_schema": SCHEMA}),
    ({"format": "json"}, {"response_format": {"type": "json_object"}}),
    ({"think": False}, {"enable_thinking": False}),
    ({"think": "high"}, {"reasoning_effort": "high"}),
]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_alias_gives_what_its_field_gives(server, protocol):
    def said(**asked):
        return answer(
            server, protocol, False, **BODIES[ROUTES[protocol]] | {"seed": 1, "max_tokens": 8} | asked
        )

    plain = said()
    for alias, field in SAME:
        assert said(**alias) == said(**field), alias
        assert said(**alias) != plain or "think" in alias, alias
    assert said(think=True).reasoning and not said(think=False).reasoning


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_system_and_verbosity_reach_the_prompt(server, protocol):
    def reuse(messages, **asked):
        report = server.post(ROUTES[protocol], **body_for(protocol, messages), **asked, max_tokens=1)[
            "warmstate"
        ]
        return report["prompt_tokens"], report["restored_tokens"]

    system = words(40)
    length, _ = reuse([{"role": "system", "content": system}, *QUESTION])
    assert reuse(QUESTION, system=system) == (length, length - 1)
    assert reuse(QUESTION, system=[{"type": "text", "text": system}], verbosity="medium") == (
        length,
        length - 1,
    )
    length, _ = reuse(QUESTION, system=f"{system}\n\nKeep your answers short.")
    assert reuse(QUESTION, system=system, text={"verbosity": "low"}) == (length, length - 1)


def test_ollamas_messages_and_saved_requests_are_read_alike():
    messages = [{"role": "user", "content": "a", "images": ["AAAA"]}, {"role": "assistant", "thinking": "Hm"}]
    chat = read_request({"messages": messages, "think": False}).input
    assert (chat.messages[0].images[0][1].file, chat.messages[1].reasoning) == (bytes(3), "Hm")
    assert chat.template_options == {"enable_thinking": False}


REFUSED = [
    {"samplers": ["temperature", "top_k"]},
    {"repeat_last_n": "all"},
    {"options": {"mirostat": 2}},
    {"options": {"temperature": 1}, "temperature": 0},
    {"options": "fast"},
    {"max_new_tokens": "many"},
    {"format": "yaml"},
    {"think": "hard"},
    {"template": "{{ .Prompt }}"},
    {"stop_regex": "a+"},
    {"lora_path": "mine"},
    {"reasoning_format": "none"},
    {"truncate": 100},
]


@pytest.mark.parametrize("route", [*BODIES, "/infill", "/apply-template", "/v1/messages/count_tokens"])
def test_what_cannot_be_obeyed_gets_a_400_that_names_it(server, route):
    body = BODIES.get(route) or (GAP if route == "/infill" else {"messages": QUESTION})
    raw = [{"system": "Be brief."}, {"think": True}] if route in (TEXT, "/infill") else []
    for asked in REFUSED[route == "/infill" :] + raw:
        response = server.http.post(route, json=body | asked)
        assert response.status_code == 400 and next(iter(asked)) in response.json()["error"]["message"], asked


def test_values_that_ask_for_nothing_change_nothing(server):
    nothing = {"samplers": [], "system": "", "format": "", "options": {}, "think": None, "repeat_last_n": 64}
    nothing |= {
        "mirostat": 0,
        "reasoning_format": "auto",
        "truncate": True,
        "repeat_penalty": 1,
        "images": [],
    }
    response = server.complete("Hello", **nothing)
    assert response["choices"] == server.complete("Hello")["choices"]
    assert "ignored_fields" not in response["warmstate"]


def test_repeat_last_n_is_the_window_of_the_penalties(server):
    def text(**asked):
        return server.complete(words(50, seed=1), **asked)["choices"][0]["text"]

    drawn = {"repeat_penalty": 0.01}  # This draws the reply to the prompt's words.
    assert text() == text(**drawn, repeat_last_n=0) != text(**drawn)
    assert text(**drawn) == text(**drawn, repeat_last_n=-1) == text(**drawn, repeat_last_n=20000)
    assert text(**drawn, repeat_last_n=8) not in (text(), text(**drawn))


def test_stop_and_stop_sequences_both_count(server):
    for stops in ({"stop": "it", "stop_sequences": ["zz"]}, {"stop": "zz", "stop_sequences": ["it"]}):
        assert server.complete("Hello", logit_bias={"5847": 100}, **stops)["choices"][0]["text"] == " wa"


def test_unknown_fields_are_listed_on_every_route_and_logged_once(server):
    unknown = {"temprature": 0, "odd\x1b[2J\n": 1}
    for route, body in BODIES.items():
        asked = body | unknown | {"max_tokens": 1, "options": {"num_gpu": 1}, "metadata": {}}
        listed = [*unknown, "options.num_gpu"]
        assert server.post(route, **asked)["warmstate"]["ignored_fields"] == listed
        last = server.events(route, **asked)
        assert f'"ignored_fields": {json.dumps(listed)}' in json.dumps(last[-2:])
    chat = {"messages": QUESTION}
    for route, body in (
        ("/apply-template", chat),
        ("/v1/messages/count_tokens", chat),
        ("/tokenize", chat | {"with_pieces": True}),
        ("/tokenize", {"content": "a", "model": "m"}),
        ("/detokenize", {"tokens": [5]}),
    ):
        assert "warmstate" not in server.post(route, **body)
        assert server.post(route, **body, **unknown)["warmstate"] == {"ignored_fields": list(unknown)}
    assert server.log.count("'temprature'") == server.log.count(r"'odd\x1b[2J\n'") == 1
    assert server.post("/detokenize", tokens=[1, 5847], skip_special_tokens=True)["content"] == " wait"


@pytest.mark.parametrize(
    ("route", "defined"),
    [
        (ROUTES["chat"], {"store": True, "service_tier": "auto", "prediction": {}, "stream_options": {}}),
        (ROUTES["messages"], {"context_management": {"edits": []}, "metadata": {"user_id": "u"}}),
        (ROUTES["responses"], {"store": False, "include": [], "truncation": "auto", "prompt_cache_key": "k"}),
        (TEXT, {"user": "u", "best_of": 1, "echo": False}),
    ],
)
def test_a_protocols_own_fields_are_not_unknown(server, route, defined):
    assert "ignored_fields" not in server.post(route, **BODIES[route], **defined, max_tokens=1)["warmstate"]


def test_the_log_of_unknown_fields_is_bounded(caplog):
    ignored = IgnoredFields()
    with caplog.at_level(logging.WARNING, "warmstate"):
        for request in range(20):
            report = ignored.report([f"<{request}.{number}>" + "x" * 999 for number in range(500)])
            assert len(json.dumps(report)) < 30_000
    assert caplog.text.count("'<") == MAX_LOGGED and caplog.text.count("no more will be logged") == 1
