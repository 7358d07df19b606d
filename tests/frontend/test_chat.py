"""Message boundaries and prewarming work with our XML template, and with Qwen's published ones."""

import json
import time

import jsonschema
import pytest

from tests.support.chats import FORCED, PARAMETERS, TOOLS, slow, template_path
from tests.support.servers import NO_THINKING, wait_until, words
from warmstate import Engine
from warmstate.frontend.prompt.builder import PromptBuilder
from warmstate.frontend.prompt.template import ChatTemplate
from warmstate.frontend.tokenizer import Tokenizer
from warmstate.protocols.chat_completions import read_conversation

GREEDY = {"temperature": 0, "max_tokens": 20, **NO_THINKING}


@pytest.fixture(params=["xml_calls", *slow("qwen3_5_think", "qwen3_5_nothink", "qwen3_6")])
def template(request):
    return template_path(request, request.param)


def say(role, count, seed=None):
    return {"role": role, "content": words(count, seed)}


def call_and_result(number, results=1):
    calls = [
        {"id": f"c{n}", "function": {"name": "open", "arguments": json.dumps({"path": f"file{number}"})}}
        for n in range(results)
    ]
    reply = {"role": "assistant", "content": "", "reasoning_content": words(15), "tool_calls": calls}
    return [reply, *(say("tool", 60) for _ in calls)]


def idle(engine):
    time.sleep(0.1)
    wait_until(lambda: not engine.cache_info()["pending_prewarms"])


def test_every_message_has_a_boundary_just_before_its_content(tokenizer, template):
    builder = PromptBuilder(tokenizer, ChatTemplate(tokenizer, template.read_text()), 10_000)
    messages = [
        say("system", 50),
        say("user", 30),
        say("assistant", 9),
        say("user", 5),
        *call_and_result(0, 2),
        *call_and_result(1),
    ]
    prompt = builder.build(read_conversation({"messages": messages, "tools": TOOLS}))
    assert prompt.layout.system_end == prompt.layout.message_starts[0]
    for number, message in enumerate(messages[1:], 1):
        if message["content"]:
            edited = [*messages[:number], {**message, "content": "Changed"}, *messages[number + 1 :]]
            other = builder.build(read_conversation({"messages": edited, "tools": TOOLS})).tokens
            shared = next(i for i, (a, b) in enumerate(zip(prompt.tokens, other, strict=False)) if a != b)
            assert 0 <= shared - prompt.layout.message_starts[number - 1] <= 8
            assert prompt.message_at(shared) == (message["role"], number)


def test_a_late_system_message_stays_in_place_and_changes_nothing_before_it(tokenizer, template):
    chat = ChatTemplate(tokenizer, template.read_text())

    def render(messages):
        return chat.render(
            *chat.normalise(read_conversation({"messages": messages}).messages, TOOLS),
            generation_prompt=False,
        )

    loop = [say("system", 5), say("user", 5), *call_and_result(0)]
    note = {"role": "developer", "content": "Be brief."}
    for before, after in ((loop, []), (loop, call_and_result(1)), ([*loop, say("assistant", 4)], [])):
        text = render([*before, note, *after])
        earlier = render(before).removesuffix("<|im_end|>\n").removesuffix("\n</tool_response>")
        assert text.startswith(earlier) and "Be brief." in text[len(earlier) :]
    assert render([*loop[:2], note, say("user", 3)]).startswith(render([*loop[:2], note]))


@pytest.mark.parametrize("preserve", [False, True])
def test_a_question_after_a_ten_round_tool_loop(model, template, preserve):
    history = [say("system", 200), say("user", 30)]
    with Engine(
        model("tiny"),
        chat_template=template,
        preserve_thinking=preserve,
        prewarm=not preserve,
        cache_memory="64MiB",
    ) as engine:
        for number in range(10):
            engine.chat(history, tools=TOOLS, **GREEDY | {"max_tokens": 1})
            history += call_and_result(number)
        last = engine.chat(history, tools=TOOLS, **GREEDY | {"max_tokens": 1})
        idle(engine)
        answer = engine.chat(
            [*history, {"role": "assistant", "content": last.text}, say("user", 25)], tools=TOOLS, **GREEDY
        )
        counts = engine.cache_info()["counts"]
    assert answer.prompt_tokens - answer.cached_tokens <= 25 + 20
    assert (counts.get("prewarm_used_tokens", 0) > 800) != preserve


def test_without_prewarm_nothing_before_the_loop_is_redone(model, template):
    history = [say("system", 200), say("user", 30)]
    with Engine(model("tiny"), chat_template=template, prewarm=False, cache_memory="64MiB") as engine:
        first = engine.chat(history, tools=TOOLS, **GREEDY)
        for number in range(10):
            engine.chat(history := history + call_and_result(number), tools=TOOLS, **GREEDY)
        answer = engine.chat([*history, say("assistant", 5), say("user", 25)], tools=TOOLS, **GREEDY)
    assert first.prompt_tokens - 8 <= answer.cached_tokens < first.prompt_tokens
    assert (answer.cache.reason, answer.cache.message) == ("history_rerendered", 2)


def send_back(engine, tokenizer):
    """Checks that a forced call is valid, and renders as the text that was generated."""
    history = [say("user", 20, seed=1)]
    first = engine.chat(history, **FORCED, **GREEDY | {"max_tokens": 200})
    (call,) = first.tool_calls
    jsonschema.validate(call.arguments, PARAMETERS)
    reply = {
        "role": "assistant",
        "tool_calls": [
            {"id": call.id, "function": {"name": call.name, "arguments": json.dumps(call.arguments)}}
        ],
    }
    conversation = read_conversation(
        {"messages": [*history, reply, say("tool", 5)], "tools": TOOLS, **NO_THINKING}
    )
    assert tokenizer.decode(list(first.tokens)) in tokenizer.decode(
        engine._frontend.builder.build(conversation).tokens.tolist()
    )
    assert (
        engine.chat([*history, reply, say("tool", 5)], tools=TOOLS, **GREEDY).cached_tokens
        >= first.prompt_tokens - 2
    )


def test_forced_xml_calls_are_valid_and_canonical(model, tokenizer, template):
    with Engine(model("tiny"), chat_template=template, prewarm=False, cache_memory="64MiB") as engine:
        send_back(engine, tokenizer)


@pytest.mark.parametrize("name", ["granite", *slow("smollm2")])
def test_forced_json_calls_are_valid_and_canonical(model, name):
    with Engine(model(name), prewarm=False, cache_memory="64MiB") as engine:
        send_back(engine, Tokenizer(model(name)))


def test_a_forced_answer_can_follow_reasoning(model, tokenizer):
    closer = tokenizer.single_token("</think>")
    with Engine(model("tiny"), cache_memory="64MiB") as engine:
        options = {"reasoning_effort": "high", "logit_bias": {closer: 11.0}, "seed": 1, "max_tokens": 400}
        answer = engine.chat([say("user", 5, seed=1)], **FORCED, **options)
    assert answer.reasoning and answer.finish_reason == "tool_calls"
