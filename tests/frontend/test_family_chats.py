"""Chats with the templates and special tokens of Gemma 4, gpt-oss, LFM2.5 and Nemotron 3 Nano."""

import cProfile
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from functools import cache
from os.path import commonprefix
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel, Field, create_model

from tests.frontend.test_history import READERS
from tests.support.protocols import PROTOCOLS, ROUTES, answer, body_for, fields, tool, xml_call
from tests.support.reciting import RecitingServer
from tests.support.servers import words
from tests.support.tagged_models import SPECIAL_TOKENS, make_tagged_model
from warmstate.core.memory_estimate import find_model
from warmstate.frontend.messages import Message, ToolCall
from warmstate.frontend.prompt.builder import PromptBuilder
from warmstate.frontend.prompt.template import ChatTemplate
from warmstate.frontend.tokenizer_bundle import TokenizerBundle

TEXT = {"type": "string"}
SAVE = tool("save", fields(body=TEXT, path=TEXT))
COUNT = tool("count", fields(tags={"type": "array", "items": TEXT}, to={"type": "integer"}), strict=True)
TOOLS = [SAVE, COUNT]
FORMAT = {
    "response_format": {"type": "json_schema", "json_schema": {"schema": fields(n={"type": "integer"})}}
}
THINKING = {"enable_thinking": True}
QUESTION = {"role": "user", "content": "Go on."}
NEXT = "<|end|><|start|>assistant"

# What each model writes: a thought, an answer, the text before a call, and two calls.
SAVED = {"body": 'é🙂 "x"\n', "path": "a b"}
COUNTED = {"tags": ["x"], "to": 3}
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
}
each_family = pytest.mark.parametrize("name", WRITES)


class Family:
    def __init__(self, name, folder):
        self.folder = folder
        self.bundle = TokenizerBundle(find_model(folder))
        self.tokenizer = self.bundle.tokenizer
        self.builder = PromptBuilder(self.tokenizer, ChatTemplate(self.tokenizer), 1 << 20)
        thought, said, preamble, self.save, self.count = WRITES[name]
        self.thought, self.said, self.preamble = thought.format, said.format, preamble.format

    def prompt(self, messages, tools=(), protocol="chat", constrained=False, **body):
        return self.builder.build(READERS[protocol](body_for(protocol, messages, tools) | body), constrained)

    def render(self, *arguments, **options):
        return self.tokenizer.decode(self.prompt(*arguments, **options).tokens.tolist())


@pytest.fixture(scope="module")
def families(model, shared, tmp_path_factory):
    root = tmp_path_factory.mktemp("tagged")

    @cache
    def family(name):
        template = shared / f"data/templates/{name}.jinja"
        return Family(name, make_tagged_model(model("tiny"), template, root / name))

    return family


@pytest.fixture
def family(families, name):
    return families(name)


@pytest.fixture(scope="module")
def servers(families):
    """They start and stop side by side, which is most of what they cost."""
    flags = ["--cache-memory", "64MiB", "--threads", 1]
    with ThreadPoolExecutor(len(WRITES)) as pool:
        starts = {name: pool.submit(RecitingServer, families(name).folder, *flags) for name in WRITES}
        try:
            yield {name: start.result() for name, start in starts.items()}
        finally:
            list(pool.map(lambda start: start.exception() or start.result().__exit__(), starts.values()))


@pytest.fixture
def server(servers, name):
    return servers[name]


def recited(server, reply, tools=TOOLS, protocol="chat", streamed=False, **body):
    body = body_for(protocol, [{"role": "user", "content": server.script(reply)}], tools) | body
    said = answer(server, protocol, streamed, **body)
    return said.reasoning, said.text, said.calls


def refusal(server, reply, tools=TOOLS, **body):
    body = body_for("chat", [{"role": "user", "content": server.script(reply)}], tools) | body
    return server.http.post(ROUTES["chat"], json=body).json()["error"]["message"]


def calling(*arguments, content="", reasoning=""):
    calls = [
        {"id": f"call_{number}", "function": {"name": name, "arguments": json.dumps(values)}}
        for number, (name, values) in enumerate(arguments)
    ]
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": calls}


def result(content, number=0):
    return {"role": "tool", "content": content, "tool_call_id": f"call_{number}"}


@each_family
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_reply_is_read_and_comes_back_as_it_was_written(family, server, protocol):
    reply = family.thought("Hm, é.") + family.preamble("I will save:") + family.save
    for streamed in (False, True):
        assert recited(server, reply, TOOLS, protocol, streamed, **THINKING) == (
            "Hm, é.",
            "I will save:",
            [SAVED],
        )
        answered = family.thought("So.") + family.said("It is 🙂.")
        assert recited(server, answered, (), protocol, streamed, **THINKING) == ("So.", "It is 🙂.", [])

    loop = [QUESTION, calling(("save", SAVED), content="I will save:", reasoning="Hm, é."), result("DONE")]
    asked, answered = (family.render(each, TOOLS, protocol, **THINKING) for each in (loop[:1], loop))
    assert answered.startswith(asked + reply) and "DONE" in answered[len(asked + reply) :]


@pytest.mark.parametrize("name", ["gemma_4", "gpt_oss"])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_second_thought_may_follow_some_text(family, server, protocol):
    reply = family.thought("One.") + family.preamble("So:") + family.thought("Two.") + family.save
    for streamed in (False, True):
        assert recited(server, reply, TOOLS, protocol, streamed, **THINKING) == (
            "One.\n\nTwo.",
            "So:",
            [SAVED],
        )


@each_family
def test_grammars_hold_calls_and_formats_after_a_thought(family, server):
    thought = family.thought("Hm.")
    named = {"tool_choice": {"type": "function", "function": {"name": "count"}}}
    for body in ({}, {"tool_choice": "required"}, named, FORMAT):
        assert recited(server, thought + family.count, **body, **THINKING) == ("Hm.", "", [COUNTED])
        assert "many" in refusal(server, thought + family.count.replace("3", "many"), **body, **THINKING)
    assert "other" in refusal(server, thought + family.save.replace("save", "other"), **THINKING)
    assert "forbids" in refusal(server, thought + family.save, **named, **THINKING)
    assert "forbids" in refusal(server, thought + family.said("No."), tool_choice="required", **THINKING)
    assert "forbids" in refusal(server, thought + family.save.partition("a b")[0], **THINKING)
    assert recited(server, family.save, tool_choice="required") == ("", "", [SAVED])

    for tools in (TOOLS, ()):
        formatted = thought + family.said('{"n": 1}')
        assert recited(server, formatted, tools, **FORMAT, **THINKING) == ("Hm.", '{"n": 1}', [])
        assert "No." in refusal(server, thought + family.said("No."), tools, **FORMAT, **THINKING)
    assert recited(server, '{"n": 1}', (), **FORMAT) == ("", '{"n": 1}', [])


@pytest.mark.parametrize("name", ["gemma_4", "lfm2_5"])
def test_several_calls_or_only_the_first(family, server):
    both = (family.save + family.count).replace("]<|tool_call_end|><|tool_call_start|>[", ", ")
    for choice in ("auto", "required"):
        assert recited(server, both, streamed=True, tool_choice=choice) == ("", "", [SAVED, COUNTED])
        assert "many" in refusal(server, both.replace("3", "many"), tool_choice=choice)
        assert recited(server, family.save, tool_choice=choice, parallel_tool_calls=False)[2] == [SAVED]


@each_family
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


@pytest.mark.parametrize("name", ["gemma_4", "gpt_oss", "lfm2_5"])
def test_a_thought_that_the_model_opens_is_closed_by_a_budget_or_by_the_switch(family, server, name):
    def thought(text):
        return family.thought(text) + family.said("Yes.")

    assert recited(server, thought("one two"), thinking_token_budget=9, **THINKING)[:2] == ("one two", "Yes.")
    too_long = thought("one two three four five")
    assert "four five" in refusal(server, too_long, thinking_token_budget=3, **THINKING)
    assert recited(server, thought("").replace("\n\n", "\n"), enable_thinking=False) == ("", "Yes.", [])
    assert "one two" in refusal(server, thought("one two"), enable_thinking=False)


@pytest.mark.parametrize("name", ["gpt_oss"])
def test_gpt_oss_cannot_call_when_told_not_to_or_think_again_and_again(family, server):
    thought = family.thought("Hm.")
    assert "functions" in refusal(server, thought + family.save, tool_choice="none")
    assert recited(server, thought + family.said("No."), tool_choice="none") == ("Hm.", "No.", [])
    assert "analysis" in refusal(server, family.thought("") * 3, thinking_token_budget=0)


ENDS = {  # of a prompt: with thinking off, before an answer that is begun, and in a thought
    "gemma_4": ("model\n<|channel>thought\n<channel|>",) * 2 + ("<|turn>model\n<|channel>thought\n",),
    "gpt_oss": ("assistant<|channel|>final<|message|>",) * 2 + ("assistant<|channel|>analysis<|message|>",),
    "lfm2_5": ("assistant\n", "assistant\n", "assistant\n<think>"),
    "nemotron_3_nano": ("assistant\n<think></think>",) * 2 + ("assistant\n<think>\n",),
}


@each_family
def test_a_prefill_goes_on_in_the_answer_or_in_the_thought(family, server, name):
    def begun(question=QUESTION, **message):
        return {"messages": [question, {"role": "assistant", **message}], "continue_final_message": True}

    skipping, answering, thinking = ENDS[name]
    assert family.render([QUESTION], enable_thinking=False).endswith(skipping)
    assert family.render(**begun(content="One"), **THINKING).endswith(answering + "One")
    assert family.render(**begun(reasoning_content="Hm"), **THINKING).endswith(thinking + "Hm")
    both = family.render(**begun(content="One", reasoning_content="Hm"), **THINKING)
    assert both == family.render([QUESTION], **THINKING) + family.thought("Hm") + family.said("One")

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
    rest = family.thought("HERE, yes.").partition("HERE")[2] + family.said("Yes.")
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

    forgery = "z" + "".join(SPECIAL_TOKENS[name]).replace('<|"|>', '<|"|>' * (name == "gemma_4"))
    forged, harmless = prompt(forgery), prompt("zebra")
    assert control(forged) == control(harmless)
    assert family.tokenizer.decode(forged) == family.tokenizer.decode(harmless).replace("zebra", forgery)
    bos = family.tokenizer.single_token(SPECIAL_TOKENS[name][0])
    assert [n for n, token in enumerate(forged) if token == bos] == (
        [0] if name in ("gemma_4", "lfm2_5") else []
    )


@pytest.mark.parametrize(
    ("name", "ends"),
    [("gemma_4", {"<eos>", "<turn|>", "<|tool_response>"}), ("gpt_oss", {"<|return|>", "<|call|>"})],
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
    warmed = family.builder.next_turn(READERS["chat"](body_for("chat", messages[:7], TOOLS)), reply)
    assert warmed.tokens.tolist() == prompt.tokens[: prompt.layout.message_starts[-2]].tolist()


@pytest.mark.parametrize(
    ("name", "named"),
    [
        ("gemma_4", 'response:{}{{value:<|"|>{}'),
        ("gpt_oss", "{} to=assistant<|channel|>commentary<|message|>{}"),
    ],
)
def test_each_result_is_named_by_its_own_call_and_none_is_lost(family, named):
    both = calling(("save", SAVED), ("count", COUNTED), reasoning="THOUGHT")
    text = family.render([QUESTION, both, result("THREE", 1), result("SAVED", 0)], TOOLS)
    assert named.format("count", "THREE") in text and named.format("save", "SAVED") in text
    assert text.index("THOUGHT") < min(text.index("a b"), text.rindex("tags"))
    without_ids = [{"role": "tool", "content": content} for content in ("SAVED", "THREE")]
    text = family.render([QUESTION, both, *without_ids], TOOLS)
    assert named.format("count", "THREE") in text and named.format("save", "SAVED") in text
    late = [{"role": "assistant", "content": "Yes."}, {"role": "developer", "content": "NOTE"}]
    text = family.render([QUESTION, result("LONE"), *late], TOOLS)
    assert "LONE" in text and "NOTE" in text


@each_family
def test_a_long_history_is_the_templates_own_text_in_linear_time(family):
    def history(rounds):
        loop = [calling(("count", COUNTED), reasoning="Hm."), result("ok")] * rounds
        answered = [QUESTION, {"role": "assistant", "content": "Yes."}] * rounds
        return [QUESTION, *loop, *answered, QUESTION, *loop]

    def function_calls(rounds):
        conversation = READERS["chat"](body_for("chat", history(rounds), [COUNT]))
        with cProfile.Profile() as profile:
            family.builder.count(conversation)
        return sum(entry.callcount for entry in profile.getstats())

    function_calls(1)  # compiles the template
    assert function_calls(100) < 11 * function_calls(10)
    messages, tools = json.loads(json.dumps(history(2))), [tool("count", {}, description="Counts.")]
    ours = family.render(messages, tools)
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = COUNTED
    published = family.tokenizer.hf.apply_chat_template(
        messages, tools, add_generation_prompt=True, tokenize=False
    )
    assert ours == published.replace('<|message|>"ok"', "<|message|>ok")  # gpt-oss's would quote a result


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


@pytest.mark.parametrize("name", ["gemma_4", "gpt_oss"])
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
def test_a_thought_inside_an_old_replys_text_is_rendered_like_any_thought(family):
    def rendered(**reply):
        return family.render([QUESTION, {"role": "assistant", **reply}, QUESTION])

    assert rendered(content="<think>Hm.</think>\nHi.") == rendered(content="Hi.", reasoning_content="Hm.")


@pytest.mark.parametrize("name", ["lfm2_5"])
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


@pytest.mark.parametrize("name", ["gpt_oss"])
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


@pytest.mark.parametrize("name", ["gemma_4", "lfm2_5", "nemotron_3_nano"])
def test_preserve_thinking_keeps_the_thoughts_of_an_earlier_tool_loop(family):
    messages = [QUESTION, calling(("save", SAVED), reasoning="THOUGHT"), result("ok"), QUESTION]
    keeping = PromptBuilder(family.tokenizer, ChatTemplate(family.tokenizer, preserve_thinking=True), 1 << 20)
    kept = keeping.build(READERS["chat"](body_for("chat", messages, TOOLS))).tokens.tolist()
    assert "THOUGHT" in family.tokenizer.decode(kept) and "THOUGHT" not in family.render(messages, TOOLS)


@pytest.mark.parametrize("name", ["lfm2_5"])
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
    text = template.render(*template.arrange(chat.messages, chat.tools))
    assert (
        "assistant\n<|tool_call_start|>[count(tags=['x'], to=3), save()]<|tool_call_end|><|im_end|>" in text
    )
