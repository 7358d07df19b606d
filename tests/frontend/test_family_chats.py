"""Chats work in each tool format, with our own templates and with the published ones."""

import asyncio
import contextlib
import cProfile
import json
import re
from datetime import date
from functools import cache
from itertools import pairwise
from os.path import commonprefix
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, create_model

from tests.support.chats import (
    COUNT,
    COUNTED,
    OWN_TEMPLATES,
    QUESTION,
    READERS,
    SAVE,
    SAVED,
    TEXT,
    calling,
    result,
    slow,
    template_path,
)
from tests.support.protocols import PROTOCOLS, ROUTES, answer, body_for, fields, tool, xml_call
from tests.support.reciting import RecitingServer, pydantic_ai_model
from tests.support.replies import THEN, atem, block, parameter, sent
from tests.support.servers import words
from tests.support.tagged_models import make_tagged_model, special_tokens
from warmstate.core.backend_choice import find_model
from warmstate.frontend.messages import Message, ToolCall
from warmstate.frontend.prompt.builder import PromptBuilder
from warmstate.frontend.prompt.template import NO_PARAMETERS, ChatTemplate
from warmstate.frontend.tokenizer_bundle import TokenizerBundle
from warmstate.frontend.tool_formats.json_list import JsonList

TOOLS = [SAVE, COUNT]
FORMAT = {
    "response_format": {"type": "json_schema", "json_schema": {"schema": fields(n={"type": "integer"})}}
}
THINKING = {"enable_thinking": True}
NEXT = "<|end|><|start|>assistant"

# This is how each model writes reasoning, an answer, the text before a call, and two calls.
WRITES = {
    "gemma_4": (
        "<|channel>thought\n{}\n<channel|>",
        "{}",
        "{}",
        '<|tool_call>call:save{body:<|"|>é🙂 "x"\n<|"|>,path:<|"|>a b<|"|>}<tool_call|>',
        '<|tool_call>call:count{tags:[<|"|>x<|"|>],to:3}<tool_call|>',
    ),
    "gpt_oss": (
        "<|channel|>analysis<|message|>{}" + NEXT,
        "<|channel|>final<|message|>{}",
        "<|channel|>commentary<|message|>{}" + NEXT,
        ' to=functions.save<|channel|>commentary json<|message|>{"body": "é🙂 \\"x\\"\\n", "path": "a b"}',
        '<|channel|>commentary to=functions.count <|constrain|>json<|message|>{"tags": ["x"], "to": 3}',
    ),
    "lfm2_5": (
        "<think>{}</think>",
        "{}",
        "{}",
        "<|tool_call_start|>[save(body='é🙂 \"x\"\n', path='a b')]<|tool_call_end|>",
        '<|tool_call_start|>[count(tags=["x"], to=3)]<|tool_call_end|>',
    ),
    "nemotron_3_nano": (
        "{}\n</think>\n",
        "{}",
        "{}\n",
        xml_call("save", **SAVED) + "\n",
        xml_call("count", **COUNTED) + "\n",
    ),
    "glm_4_7": (
        "{}</think>",
        "{}",
        "{}",
        '<tool_call>save<arg_key>body</arg_key><arg_value>é🙂 "x"\n</arg_value>'
        "<arg_key>path</arg_key><arg_value>a b</arg_value></tool_call>",
        '<tool_call>count<arg_key>tags</arg_key><arg_value>["x"]</arg_value>'
        "<arg_key>to</arg_key><arg_value>3</arg_value></tool_call>",
    ),
    "inkling_2": (
        block("thinking", "{}"),
        block("text", "{}"),
        block("text", "{}"),
        block("invoke_tool_json", '{"name":"save","args":{"body":"é🙂 \\"x\\"\\n","path":"a b"}}', "save"),
        block("invoke_tool_json", '{"name":"count","args":{"tags":["x"],"to":3}}', "count"),
    ),
    "muse_glimmer": (
        sent("self", "{}") + THEN,
        sent("user", "{}"),
        sent("user", "{}") + THEN,
        sent("save", atem(parameter("body", SAVED["body"]) + parameter("path", "a b"))),
        sent("count", atem(parameter("tags", '["x"]') + parameter("to", 3), name="count")),
    ),
    "lfm3": ("{}</think>", "{}", "{}", xml_call("save", **SAVED), xml_call("count", **COUNTED)),
}
OWN = {
    "gemma_4": "gemma_calls",
    "gpt_oss": "harmony_calls",
    "lfm2_5": "pythonic_calls",
    "glm_4_7": "glm_calls",
    "inkling_2": "inkling_calls",
    "muse_glimmer": "atem_calls",
}
WRITES |= {own: WRITES[published] for published, own in OWN.items()}
WRITES["mistral_calls"] = (
    "[THINK]{}[/THINK]",
    "{}",
    "{}",
    '[TOOL_CALLS]save[ARGS]{"body": "é🙂 \\"x\\"\\n", "path": "a b"}',
    '[TOOL_CALLS]count[ARGS]{"tags": ["x"], "to": 3}',
)
WRITES["xml_calls"] = (
    "{}\n</think>\n\n",
    "{}",
    "{}\n\n",
    xml_call("save", **SAVED),
    xml_call("count", **COUNTED),
)
WRITES["json_list_calls"] = (
    "{}\n</think>\n\n",
    "{}",
    "{}\n",
    JsonList().write("save", SAVED) + "\n",
    JsonList().write("count", COUNTED) + "\n",
)


def templates(*names, also=()):
    """Runs a test on each template and on our own of its format. Published ones are slow, as is `also`."""
    own = [OWN.get(name, name) for name in names if name in OWN or name in OWN_TEMPLATES]
    published = [name for name in names if name not in OWN_TEMPLATES]
    return pytest.mark.parametrize("name", [*own, *slow(*published, *also)])


INKLING_AND_ATEM = ["inkling_calls", "inkling_2", "atem_calls", "muse_glimmer"]
each_family = templates(
    *(
        "gemma_4",
        "gpt_oss",
        "lfm2_5",
        "glm_4_7",
        "nemotron_3_nano",
        "xml_calls",
        "json_list_calls",
        "mistral_calls",
    ),
    also=["lfm3", *INKLING_AND_ATEM],
)
# A server takes seconds to start, so those for the rarer formats are in the slow suite.
each_server = templates(
    *("gemma_4", "gpt_oss", "lfm2_5", "nemotron_3_nano", "xml_calls"),
    also=["json_list_calls", "glm_calls", "glm_4_7", "mistral_calls", "lfm3", *INKLING_AND_ATEM],
)
each_protocol = pytest.mark.parametrize("protocol", ["chat", *slow("messages", "responses")])


class Family:
    def __init__(self, name, folder):
        self.folder = folder
        self.bundle = TokenizerBundle(find_model(folder))
        self.tokenizer = self.bundle.tokenizer
        self.builder = PromptBuilder(self.tokenizer, ChatTemplate(self.tokenizer), 1 << 20)
        if name in WRITES:
            reasoning, said, preamble, self.save, self.count = WRITES[name]
            self.reasoning, self.said, self.preamble = reasoning.format, said.format, preamble.format

    def prompt(self, messages, tools=(), protocol="chat", constrained=False, **body):
        return self.builder.build(READERS[protocol](body_for(protocol, messages, tools) | body), constrained)

    def render(self, *arguments, **options):
        return self.tokenizer.decode(self.prompt(*arguments, **options).tokens.tolist())


@pytest.fixture(scope="module")
def families(model, tmp_path_factory):
    root = tmp_path_factory.mktemp("tagged")
    return cache(lambda path: Family(path.stem, make_tagged_model(model("tiny"), path, root / path.stem)))


@pytest.fixture
def family(request, families, name):
    return families(template_path(request, name))


@pytest.fixture(scope="module")
def servers():
    flags = ["--cache-memory", "64MiB", "--threads", 1]
    with contextlib.ExitStack() as running:
        yield cache(lambda folder: running.enter_context(RecitingServer(folder, *flags)))


@pytest.fixture
def server(request, servers, family, name):
    return request.getfixturevalue("reciter") if name == "xml_calls" else servers(family.folder)


def recited(server, reply, tools=TOOLS, protocol="chat", streamed=False, **body):
    body = body_for(protocol, [{"role": "user", "content": server.script(reply)}], tools) | body
    said = answer(server, protocol, streamed, **body)
    return said.reasoning, said.text, said.calls


def refusal(server, reply, tools=TOOLS, **body):
    body = body_for("chat", [{"role": "user", "content": server.script(reply)}], tools) | body
    return server.http.post(ROUTES["chat"], json=body).json()["error"]["message"]


@each_server
@each_protocol
def test_a_reply_is_read_and_comes_back_as_it_was_written(family, server, protocol):
    reply = family.reasoning("Hm, é.") + family.preamble("I will save:") + family.save
    for streamed in (False, True):
        assert recited(server, reply, TOOLS, protocol, streamed, **THINKING) == (
            "Hm, é.",
            "I will save:",
            [SAVED],
        )
        answered = family.reasoning("So.") + family.said("It is 🙂.")
        assert recited(server, answered, (), protocol, streamed, **THINKING) == ("So.", "It is 🙂.", [])

    loop = [QUESTION, calling(("save", SAVED), content="I will save:", reasoning="Hm, é."), result("DONE")]
    asked, answered = (family.render(each, TOOLS, protocol, **THINKING) for each in (loop[:1], loop))
    assert answered.startswith(asked + reply) and "DONE" in answered[len(asked + reply) :]


@pytest.mark.parametrize("name", slow("inkling_2", "muse_glimmer", "lfm3", "gpt_oss"))
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_real_agent_reuses_every_token_that_the_model_wrote(family, protocol):
    from pydantic_ai import Agent

    def save(body: str, path: str) -> str:
        return f"Saved {path}."

    step = family.reasoning("Hm.") + family.preamble("I will save:") + family.save
    with RecitingServer(family.folder, "--no-prewarm", "--cache-memory", "64MiB", "--threads", 1) as server:
        agent = Agent(
            pydantic_ai_model(server, protocol), tools=[save], model_settings={"extra_body": THINKING}
        )
        run = asyncio.run(
            agent.run(server.script(step, step, family.reasoning("So.") + family.said("Done.")))
        )
    usages = [message.usage for message in run.all_messages() if message.kind == "response"]
    assert run.output == "Done." and len(usages) == 3
    for earlier, later in pairwise(usages):  # The stop token has not run.
        assert later.cache_read_tokens >= earlier.input_tokens + earlier.output_tokens - 1


@templates("json_calls", also=["llama3_calls", "devstral"])
def test_a_call_without_reasoning_is_read_constrained_and_comes_back_as_it_was_written(family, server):
    write = family.builder.template.tool_format.write
    for protocol in PROTOCOLS:
        for streamed in (False, True):
            assert recited(server, write("save", SAVED), TOOLS, protocol, streamed) == ("", "", [SAVED])
    for choice in ("auto", "required"):
        assert recited(server, write("count", COUNTED), tool_choice=choice) == ("", "", [COUNTED])
        assert "many" in refusal(server, write("count", COUNTED | {"to": "many"}), tool_choice=choice)
    assert "forbids" in refusal(server, "No.", tool_choice="required")
    answered = family.render([QUESTION, calling(("save", SAVED)), result("DONE")], TOOLS)
    assert answered.startswith(family.render([QUESTION], TOOLS) + write("save", SAVED)) and "DONE" in answered


@templates("gemma_4", "gpt_oss", also=INKLING_AND_ATEM)
@each_protocol
def test_more_reasoning_may_follow_some_text(family, server, protocol):
    reply = family.reasoning("One.") + family.preamble("So:") + family.reasoning("Two.") + family.save
    for streamed in (False, True):
        assert recited(server, reply, TOOLS, protocol, streamed, **THINKING) == (
            "One.\n\nTwo.",
            "So:",
            [SAVED],
        )


@each_server
def test_grammars_hold_calls_and_formats_after_reasoning(family, server):
    reasoned = family.reasoning("Hm.")
    named = {"tool_choice": {"type": "function", "function": {"name": "count"}}}
    for body in ({}, {"tool_choice": "required"}, named, FORMAT):
        assert recited(server, reasoned + family.count, **body, **THINKING) == ("Hm.", "", [COUNTED])
        assert "many" in refusal(server, reasoned + family.count.replace("3", "many"), **body, **THINKING)
    assert "other" in refusal(server, reasoned + family.save.replace("save", "other"), **THINKING)
    assert "forbids" in refusal(server, reasoned + family.save, **named, **THINKING)
    assert "forbids" in refusal(server, reasoned + family.said("No."), tool_choice="required", **THINKING)
    assert "forbids" in refusal(server, reasoned + family.save.partition("a b")[0], **THINKING)
    assert recited(server, family.save, tool_choice="required") == ("", "", [SAVED])

    for tools in (TOOLS, ()):
        formatted = reasoned + family.said('{"n": 1}')
        assert recited(server, formatted, tools, **FORMAT, **THINKING) == ("Hm.", '{"n": 1}', [])
        assert "No." in refusal(server, reasoned + family.said("No."), tools, **FORMAT, **THINKING)
    assert recited(server, '{"n": 1}', (), **FORMAT) == ("", '{"n": 1}', [])


@templates(
    "gemma_4",
    "lfm2_5",
    also=["json_list_calls", "glm_calls", "glm_4_7", "mistral_calls", "lfm3", *INKLING_AND_ATEM],
)
def test_several_calls_or_only_the_first(family, server, name):
    between = {"lfm3": "\n\n", "atem_calls": THEN, "muse_glimmer": THEN}.get(name, "")
    both = (family.save + between + family.count).replace("]<|tool_call_end|><|tool_call_start|>[", ", ")
    both = both.replace("]</TOOLCALL>\n<TOOLCALL>[", ", ")
    for choice in ("auto", "required"):
        body = {"tool_choice": choice, "enable_thinking": False}
        assert recited(server, both, streamed=True, **body) == ("", "", [SAVED, COUNTED])
        assert "many" in refusal(server, both.replace("3", "many"), **body)
        assert recited(server, family.save, **body, parallel_tool_calls=False)[2] == [SAVED]
    history = [QUESTION, calling(("save", SAVED), ("count", COUNTED)), result("ok"), result("ok", 1)]
    # LFM2.5's template writes a list as Python does, though its grammar takes JSON's quotes too.
    assert (both.replace('["x"]', "['x']") if name == "lfm2_5" else both) in family.render(history, TOOLS)


@each_server
def test_random_weights_keep_to_a_grammar_after_a_spent_budget(server):
    short = fields(mode={"enum": ["a", "b"]}, note={"type": "string", "maxLength": 4}, on={"type": "boolean"})
    begun = [QUESTION, {"role": "assistant", "reasoning_content": "Hm"}]
    body = {"continue_final_message": True, "thinking_token_budget": 5, "max_tokens": 300, "temperature": 0}
    forced = {"tools": [tool("set", short)], "tool_choice": "required", "parallel_tool_calls": False}
    called = answer(server, "chat", False, messages=begun, **body, **forced)
    formatted = answer(server, "chat", False, messages=begun, **body, json_schema=short)
    for said, value in ((called, called.calls[0]), (formatted, json.loads(formatted.text))):
        assert 3 <= len(said.reasoning.split()) <= 5
        jsonschema.validate(value, short)


@templates("gemma_4", "gpt_oss", "lfm2_5", also=INKLING_AND_ATEM)
def test_reasoning_that_the_model_opens_is_closed_by_a_budget_or_by_the_switch(family, server, name):
    def reasoned(text):
        return family.reasoning(text) + family.said("Yes.")

    assert recited(server, reasoned("one two"), thinking_token_budget=9, **THINKING)[:2] == (
        "one two",
        "Yes.",
    )
    too_long = reasoned("one two three four five")
    assert "four five" in refusal(server, too_long, thinking_token_budget=3, **THINKING)
    assert recited(server, reasoned("").replace("\n\n", "\n"), enable_thinking=False) == ("", "Yes.", [])
    assert "one two" in refusal(server, reasoned("one two"), enable_thinking=False)


@templates("gpt_oss", also=INKLING_AND_ATEM)
def test_a_later_header_cannot_call_when_told_not_to_or_think_again_and_again(family, server):
    reasoned = family.reasoning("Hm.")
    assert "save" in refusal(server, reasoned + family.save, tool_choice="none")
    assert recited(server, reasoned + family.said("No."), tool_choice="none") == ("Hm.", "No.", [])
    assert re.search(
        "analysis|thinking|self", refusal(server, family.reasoning("") * 3, thinking_token_budget=0)
    )


# A prompt ends like this with reasoning off, before a prefilled answer, and before prefilled reasoning.
ENDS = {
    "gemma_4": ("model\n<|channel>thought\n<channel|>",) * 2 + ("<|turn>model\n<|channel>thought\n",),
    "gpt_oss": ("assistant<|channel|>final<|message|>",) * 2 + ("assistant<|channel|>analysis<|message|>",),
    "lfm2_5": ("assistant\n", "assistant\n", "assistant\n<think>"),
    "nemotron_3_nano": ("assistant\n<think></think>",) * 2 + ("assistant\n<think>\n",),
    "glm_4_7": ("<|assistant|></think>",) * 2 + ("<|assistant|><think>",),
    "inkling_2": ("on.<|end_message|><|message_model|><|content_text|>",) * 2
    + ("on.<|end_message|><|message_model|><|content_thinking|>",),
    "muse_glimmer": ("assistant to=user<|message|>",) * 2 + ("assistant to=self<|message|>",),
    "lfm3": ("assistant\n<think></think>",) * 2 + ("assistant\n<think>",),
    "mistral_calls": ("[/INST]", "[/INST]", "[/INST][THINK]"),
    "xml_calls": ("assistant\n<think>\n\n</think>\n\n",) * 2 + ("assistant\n<think>\n",),
}
ENDS |= {own: ENDS[published] for published, own in OWN.items()}
ENDS["json_list_calls"] = ENDS["nemotron_3_nano"]


@each_server
def test_a_prefill_goes_on_in_the_answer_or_in_the_reasoning(family, server, name):
    def begun(question=QUESTION, **message):
        return {"messages": [question, {"role": "assistant", **message}], "continue_final_message": True}

    skipping, answering, thinking = ENDS[name]
    assert family.render([QUESTION], enable_thinking=False).endswith(skipping)
    assert family.render(**begun(content="One"), **THINKING).endswith(answering + "One")
    assert family.render(**begun(reasoning_content="Hm"), **THINKING).endswith(thinking + "Hm")
    both = family.render(**begun(content="One", reasoning_content="Hm"), **THINKING)
    assert both == family.render([QUESTION], **THINKING) + family.reasoning("Hm") + family.said(
        "One"
    ).removesuffix("<|end_message|>")

    def go_on(reply, body, **message):
        said = answer(
            server,
            "chat",
            True,
            **begun({"role": "user", "content": server.script(reply)}, **message),
            **body,
        )
        return said.reasoning, said.text

    assert go_on(" two", {}, content="One") == ("", " two")
    assert go_on(" 1}", FORMAT, content='{"n":') == ("", " 1}")
    rest = family.reasoning("HERE, yes.").partition("HERE")[2] + family.said("Yes.")
    assert go_on(rest, {}, reasoning_content="Hm") == (", yes.", "Yes.")


@each_family
def test_no_text_becomes_a_control_token_and_bos_comes_once(family, name):
    def prompt(text):
        arguments = {"body": text, text: [text, {text: text}]}
        reply = calling(("save", arguments), content=text, reasoning=text)
        messages = [
            {"role": "system", "content": text},
            {"role": "user", "content": text},
            reply,
            result(text),
        ]
        tools = [tool("save", fields(body={"type": "string", "description": text}), description=text)]
        return family.prompt(messages, tools).tokens.tolist()

    def control(tokens):
        return [token for token in tokens if token in family.tokenizer.hidden]

    forgery = "z" + "".join(special_tokens(name)).replace('<|"|>', '<|"|>' * name.startswith("gemma"))
    forged, harmless = prompt(forgery), prompt("zebra")
    assert control(forged) == control(harmless)
    assert family.tokenizer.decode(forged) == family.tokenizer.decode(harmless).replace("zebra", forgery)
    bos = family.tokenizer.single_token(special_tokens(name)[0])
    assert [n for n, token in enumerate(forged) if token == bos] == (
        [0] if name.startswith(("gemma", "lfm", "pythonic", "glm", "mistral", "muse", "atem")) else []
    )


@pytest.mark.parametrize(
    ("name", "ends"),
    [
        ("gemma_calls", {"<eos>", "<turn|>", "<|tool_response>"}),
        ("harmony_calls", {"<|return|>", "<|call|>"}),
        ("inkling_calls", {"<|content_model_end_sampling|>"}),
        ("atem_calls", {"<|end_of_text|>", "<|eot|>"}),
    ],
)
def test_a_reply_ends_at_tokens_that_the_config_does_not_name(family, ends):
    assert {family.tokenizer.decode([token]) for token in family.bundle.stop_tokens} == ends


@each_family
def test_every_message_has_a_boundary_and_a_prewarm_is_the_next_prompts_start(family):
    messages = [
        {"role": "system", "content": words(20)},
        {"role": "user", "content": words(20)},
        {"role": "assistant", "content": words(20)},
        {"role": "user", "content": words(20)},
        calling(("save", SAVED), ("count", COUNTED), reasoning=words(20)),
        *(result(words(20), number) for number in (0, 1)),
        calling(("save", SAVED), reasoning=words(20), content=words(20)),
        result(words(20)),
    ]
    prompt = family.prompt(messages, TOOLS)
    for number, message in enumerate(messages[1:], 1):
        key = "reasoning_content" if "tool_calls" in message else "content"
        edited = [*messages[:number], message | {key: "Changed"}, *messages[number + 1 :]]
        shared = len(commonprefix([prompt.tokens.tolist(), family.prompt(edited, TOOLS).tokens.tolist()]))
        assert 0 <= shared - max(start for start in prompt.layout.message_starts if start <= shared) <= 8
        assert prompt.message_at(shared) == (message["role"], number)

    reply = Message("assistant", messages[7]["content"], messages[7]["reasoning_content"])
    reply.calls.append(ToolCall("call_0", "save", SAVED))
    chat = READERS["chat"](body_for("chat", messages[:7], TOOLS))
    warmed = family.builder.next_turn(chat, family.builder.build(chat), reply)
    assert warmed.tokens.tolist() == prompt.tokens[: prompt.layout.message_starts[-2]].tolist()


NAMED_RESULTS = {
    "gemma_4": 'response:{}{{value:<|"|>{}',
    "gpt_oss": "{} to=assistant<|channel|>commentary<|message|>{}",
    "inkling_2": "<|message_tool|>{}<|content_text|>{}",
    "muse_glimmer": '<tool_output name="{}">\n{}',
}


@templates(*NAMED_RESULTS)
def test_each_result_is_named_by_its_own_call_and_none_is_lost(family, name):
    named = next(form for each, form in NAMED_RESULTS.items() if name in (each, OWN[each]))
    both = calling(("save", SAVED), ("count", COUNTED), reasoning="REASONING")
    text = family.render([QUESTION, both, result("THREE", 1), result("SAVED", 0)], TOOLS)
    assert named.format("count", "THREE") in text and named.format("save", "SAVED") in text
    assert text.index("REASONING") < min(text.index("a b"), text.rindex("tags"))
    without_ids = [{"role": "tool", "content": content} for content in ("SAVED", "THREE")]
    text = family.render([QUESTION, both, *without_ids], TOOLS)
    assert named.format("count", "THREE") in text and named.format("save", "SAVED") in text
    late = [{"role": "assistant", "content": "Yes."}, {"role": "developer", "content": "NOTE"}]
    text = family.render([QUESTION, result("LONE"), *late], TOOLS)
    assert "LONE" in text and "NOTE" in text


@each_family
def test_a_long_history_is_the_templates_own_text_in_linear_time(family, name):
    def history(rounds):
        loop = [calling(("count", COUNTED), reasoning="Hm."), result("ok")] * rounds
        answered = [QUESTION, {"role": "assistant", "content": "Yes."}] * rounds
        return [QUESTION, *loop, *answered, QUESTION, *loop]

    def function_calls(rounds):
        conversation = READERS["chat"](body_for("chat", history(rounds), [COUNT]))
        with cProfile.Profile() as profile:
            family.builder.count(conversation)
        return sum(entry.callcount for entry in profile.getstats())

    function_calls(1)  # This compiles the template.
    assert function_calls(100) < 11 * function_calls(10)
    no_parameters = NO_PARAMETERS if name == "muse_glimmer" else {}  # That template is given this default.
    messages, tools = (
        json.loads(json.dumps(history(2))),
        [tool("count", no_parameters, description="Counts.")],
    )
    # Inkling's template would repeat a result's name for each call that shares its id.
    messages = [each | {"name": "count"} if each["role"] == "tool" else each for each in messages]
    # Mistral's template does not read `reasoning_content` by itself.
    ours = family.render(messages, tools).replace("[THINK]Hm.[/THINK]", "")
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = COUNTED
    published = family.tokenizer.hf.apply_chat_template(
        messages, tools, add_generation_prompt=True, tokenize=False
    )
    assert ours == published.replace('<|message|>"ok"', "<|message|>ok")  # gpt-oss's quotes a result.


@each_family
def test_the_model_is_shown_every_parameter(family):
    inner = {"type": "array", "items": fields(type=TEXT | {"description": "INNER"})}
    level = {"type": "integer", "enum": [1, 2], "default": 2, "description": "LEVEL"}
    text = family.render(
        [QUESTION],
        [tool("run", fields(description=TEXT | {"description": "OUTER"}, level=level, steps=inner))],
    )
    assert "OUTER" in text and "LEVEL" in text and ("INNER" in text or "type: " in text.partition("steps")[2])


class Leaf(BaseModel):
    surname: str = Field(description="FAMILY NAME")
    meal: Literal["vegan", "kosher"] | None = None


class Branch(BaseModel):
    twigs: list["Branch"]


SHAPES = [
    (Leaf, ["surname", "FAMILY NAME", "vegan", "kosher"]),
    (list[Leaf] | None, ["surname", "FAMILY NAME", "vegan"]),
    (list[Literal["red", "green"]], ["red", "green"]),
    (Literal["only"], ["only"]),
    (Literal[17, 42], ["17", "42"]),
    (Leaf | Branch, ["surname", "twigs"]),
    (dict[str, Leaf], ["surname"]),
    (tuple[Leaf, Branch], ["surname", "twigs"]),
    (Branch, ["twigs", "Branch"]),
    (int | None, ["null"]),
]


@each_family
@pytest.mark.parametrize(("kind", "shown"), SHAPES, ids=range(len(SHAPES)))
def test_the_model_is_shown_every_parameters_shape(family, kind, shown):
    text = family.render(
        [QUESTION], [tool("run", create_model("Run", value=(kind, ...)).model_json_schema())]
    )
    assert [word for word in shown if word not in text] == []


@templates("gpt_oss", also=["gemma_4"])
def test_a_reference_is_shown_as_if_its_target_stood_there_and_cannot_multiply(family):
    def shown(schema):
        return family.render([QUESTION], [tool("run", schema)])

    guest, listed = fields(surname=TEXT), {"type": "array", "items": fields(old=TEXT, new=TEXT)}
    referring = fields(a={"$ref": "#/$defs/a"}, b={"allOf": [listed]}) | {"$defs": {"a": guest}}
    assert shown(referring) == shown(fields(a=guest, b=listed)) and "JSON Schema" not in shown(referring)
    doubling = {str(n): fields(**{key: {"$ref": f"#/$defs/{n + 1}"} for key in "ab"}) for n in range(40)}
    schema = {"$ref": "#/$defs/0", "$defs": doubling | {"40": guest}}
    assert "surname" in shown(schema) and len(shown(schema)) < 50 * len(json.dumps(schema))


@each_family
def test_reasoning_inside_an_old_replys_text_is_rendered_like_any_reasoning(family):
    def rendered(**reply):
        return family.render([QUESTION, {"role": "assistant", **reply}, QUESTION])

    assert rendered(content="<think>Hm.</think>\nHi.") == rendered(content="Hi.", reasoning_content="Hm.")


@templates("lfm2_5")
@pytest.mark.slow
def test_no_grammar_ends_a_string_at_an_unescaped_quote(server):
    def call(name, body, rest=""):
        return f"<|tool_call_start|>[{name}(body='{body}', path='a'){rest}]<|tool_call_end|>"

    limited = fields(body=TEXT | {"maxLength": 99}, path=TEXT)
    tools = [
        *TOOLS,
        tool("keep", limited, strict=True),
        tool("put", fields(body=TEXT, path=TEXT), strict=True),
    ]
    for body in ("print('ready')", "open('/tmp/a', 'w')", "x = ''", "it's l'été", "d['a']['b']"):
        for name in ("save", "keep", "put"):
            for choice in ("auto", "required"):
                said = recited(server, call(name, body), tools, tool_choice=choice)
                assert said == ("", "", [{"body": body, "path": "a"}]), (body, name, choice)
    unclear = call("save", "a.split(' ')")
    assert recited(server, unclear)[2] == [] and "a.split(' ')" in recited(server, unclear)[1]
    assert "many" in refusal(server, call("save", "f('a')", ", count(tags=[], to=many)"))


@templates("gpt_oss")
def test_gpt_oss_takes_three_efforts_and_a_fixed_date(family):
    shown = {
        effort: family.render([QUESTION], reasoning_effort=effort).partition("Reasoning: ")[2].split()[0]
        for effort in ("none", "low", "medium", "max")
    }
    assert shown == {"none": "low", "low": "low", "medium": "medium", "max": "high"}
    assert "Current date: 2025-03-04\n" in family.render(
        [QUESTION], chat_template_kwargs={"current_date": "2025-03-04"}
    )
    assert f"Current date: {date.today()}" in family.render([QUESTION])


@templates("inkling_2")
def test_inkling_takes_an_effort_and_its_switch_sets_that_to_zero(family):
    def level(protocol="chat", **body):
        return re.search(r"effort level: ([\d.]+)", family.render([QUESTION], (), protocol, **body))[1]

    assert [level(reasoning_effort=each) for each in ("none", "minimal", "low", "xhigh")] == [
        "0",
        "0.1",
        "0.2",
        "0.99",
    ]
    assert (level(), level(enable_thinking=False), level("messages")) == ("0.9", "0", "0")


@templates("muse_glimmer")
def test_muse_glimmer_takes_four_efforts_as_its_reasoning_strength(family):
    def strength(**body):
        return re.search(r"Reasoning strength: (\w+)", family.render([QUESTION], **body))[1]

    assert [strength(reasoning_effort=each) for each in (None, "none", "medium", "max")] == [
        "high",
        "low",
        "medium",
        "xhigh",
    ]
    assert strength(reasoning_effort="low", chat_template_kwargs={"reasoning_strength": "medium"}) == "medium"


@templates("inkling_2", "muse_glimmer")
def test_a_prompt_only_grows_with_a_reused_id_a_named_reply_or_a_late_system_message(family):
    first = [QUESTION, calling(("save", SAVED), content="So:", reasoning="Hm."), result("ok")]
    later = [
        calling(("count", COUNTED)) | {"name": "agent"},
        result("ok"),
        {"role": "system", "content": "NOTE"},
    ]
    text = family.render([*first, *later, QUESTION], TOOLS)
    assert text.startswith(family.render(first, TOOLS)) and "NOTE" in text and text.count('"array"') == 1


@templates("gemma_4", "lfm2_5", "nemotron_3_nano", "xml_calls", "glm_4_7", "lfm3")
def test_preserve_thinking_keeps_the_reasoning_of_an_earlier_tool_loop(family):
    messages = [QUESTION, calling(("save", SAVED), reasoning="REASONING"), result("ok"), QUESTION]
    keeping = PromptBuilder(family.tokenizer, ChatTemplate(family.tokenizer, preserve_thinking=True), 1 << 20)
    kept = keeping.build(READERS["chat"](body_for("chat", messages, TOOLS))).tokens.tolist()
    assert "REASONING" in family.tokenizer.decode(kept) and "REASONING" not in family.render(messages, TOOLS)


@templates("pythonic_calls")
def test_an_lfm2_template_that_writes_no_calls_gets_them_in_its_own_form(family):
    source = (
        "{{ tools | tojson }}{% for each in messages %}"
        "<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    template = ChatTemplate(family.tokenizer, source)
    chat = READERS["chat"](
        body_for("chat", [QUESTION, calling(("count", COUNTED), ("save", {})), result("ok")], TOOLS)
    )
    text = template.render(*template.normalise(chat.messages, chat.tools))
    assert (
        "assistant\n<|tool_call_start|>[count(tags=['x'], to=3), save()]<|tool_call_end|><|im_end|>" in text
    )
