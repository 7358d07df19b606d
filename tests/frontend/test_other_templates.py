"""Templates with quirks still work. Each one written here has just one quirk of a published template."""

import json
import logging
from pathlib import Path

import pytest

from tests.support.chats import COUNT, COUNTED, QUESTION, SAVE, SAVED, calling, result
from tests.support.models import TEMPLATES
from tests.support.replies import read_every_way
from warmstate.frontend.prompt.builder import PromptBuilder
from warmstate.frontend.prompt.template import ChatTemplate
from warmstate.frontend.prompt.template_file import read_template_file
from warmstate.frontend.tool_formats.glm import Glm
from warmstate.frontend.tool_formats.json_list import Granite3, JsonList
from warmstate.frontend.tool_formats.json_tags import JsonTags
from warmstate.frontend.tool_formats.mistral import Mistral
from warmstate.protocols.chat_completions import read_conversation

TOOLS = [SAVE, COUNT]
JSON_CALLS = (TEMPLATES / "json_calls.jinja").read_text()
MISTRAL_CALLS = (TEMPLATES / "mistral_calls.jinja").read_text()
TURNS = "{% for each in messages %}<{{ each.role }}>{{ each.content }}\n{% endfor %}"
HEADER = "{% if add_generation_prompt %}<assistant>{% endif %}"
LOOP = [{"role": "system", "content": "RULES"}, QUESTION, calling(("count", COUNTED)), result("DONE")]


@pytest.fixture(scope="module")
def render(tokenizer):
    def rendered(source, messages, tools=(), **body):
        builder = PromptBuilder(tokenizer, ChatTemplate(tokenizer, source), 1 << 20)
        prompt = builder.build(read_conversation({"messages": messages, "tools": list(tools), **body}))
        return tokenizer.decode(prompt.tokens.tolist())

    return rendered


UNREADABLE = {
    "it lists tools and writes no calls": "{{ tools | tojson if tools }}" + TURNS + HEADER,
    "it writes calls and lists no tools": JSON_CALLS.replace("{%- if tools %}", "{%- if false %}"),
    "it writes only calls with no text, as R1-Distill's": TURNS.replace(
        "{{ each.content }}", "{{ each.tool_calls if each.content is none else each.content }}"
    ),
    "it knows no tools and no system message, as Gemma 2's": TURNS.replace(
        "<{{", "{{ raise_exception('no') if each.role == 'system' }}<{{"
    ),
}


@pytest.mark.parametrize("quirk", UNREADABLE)
def test_tools_get_our_form_where_a_template_has_none_that_we_read(render, quirk, caplog):
    with caplog.at_level(logging.INFO, "warmstate"):
        text = render(UNREADABLE[quirk], LOOP, TOOLS)
    assert "JSON in <tool_call> tags" in caplog.text
    for part in (json.dumps(COUNT["function"]), JsonTags().write("count", COUNTED), "RULES", "DONE"):
        assert part in text


def test_granite_3s_template_writes_no_calls_and_gets_them_in_its_own_form(tokenizer, render):
    source = "{{ 'Call with <|tool_call|>: ' ~ tools | tojson if tools }}" + TURNS + HEADER
    assert ChatTemplate(tokenizer, source).tool_format == Granite3()
    call = json.dumps({"name": "count", "arguments": COUNTED})
    assert render(source, LOOP, TOOLS).endswith(f"<assistant><|tool_call|>[{call}]\n<tool>DONE\n<assistant>")


def test_a_template_for_tools_alone_is_used_with_and_without_them(render, tmp_path):
    """Hermes' template needs a list of tools, each with a description and parameters."""
    listing = (
        "{% for each in tools %}{{ each.function.description + each.function.parameters.type }}{% endfor %}"
    )
    source = listing + JSON_CALLS
    assert render(source, [QUESTION]) == render(JSON_CALLS, [QUESTION])
    bare = {"type": "function", "function": {"name": "rest"}}
    assert "<|im_start|>tools" in render(source, LOOP, [SAVE, bare])

    named = [{"name": "default", "template": TURNS + HEADER + "\n"}, {"name": "tool_use", "template": source}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    both = read_template_file(tmp_path / "tokenizer_config.json")
    assert render(both, [QUESTION]) == render(TURNS + HEADER, [QUESTION])
    assert render(both, LOOP, TOOLS) == render(source, LOOP, TOOLS)


def test_a_template_with_no_default_for_thinking_thinks(render):
    """QwQ's template closes the reasoning unless the switch is set. Others state a default."""
    source = (
        TURNS
        + "{% if add_generation_prompt %}<think>\n{% if not enable_thinking %}</think>{% endif %}{% endif %}"
    )
    assert render(source, [QUESTION]).endswith("<think>\n")
    assert render(source, [QUESTION], enable_thinking=False).endswith("</think>")
    assert render(source.replace("thinking", "thinking | default(false)"), [QUESTION]).endswith("</think>")


@pytest.fixture(scope="module")
def nano_2(shared):
    return shared / "data/templates/nemotron_nano_2.jinja"


def test_nemotron_nano_2_obeys_its_switch_and_ours_and_keeps_other_text(render, nano_2):
    def thinks(content, **body):
        text = render(nano_2.read_text(), [{"role": "user", "content": content}], **body)
        assert content.removesuffix(" /no_think") in text and text.endswith(("<think>\n", "<think></think>"))
        return text.endswith("<think>\n")

    paths = "See src/thinker.py, /think/a, /no_thinking and </think>."
    assert thinks("Hi") and thinks(paths) and thinks("Hi /no_think", enable_thinking=True)
    assert not thinks("Hi", enable_thinking=False) and not thinks(f"{paths} /no_think")


def test_nemotron_nano_2_calls_in_its_own_form(render, nano_2):
    calls = JsonList.opener + JsonList().listing([("save", SAVED), ("count", COUNTED)]) + JsonList.closer
    history = [QUESTION, calling(("save", SAVED), ("count", COUNTED)), result("ok"), result("ok", 1)]
    assert f"Assistant\n{calls}\n" in render(nano_2.read_text(), history, TOOLS)


def test_a_template_that_wants_ids_of_nine_characters_gets_them_and_its_calls_are_read(render):
    """Mistral Small 3.2's template writes each call's id, and again before its result."""
    check = "{{ raise_exception('no') if id | length != 9 }}"
    source = "{% macro shown(id) %}" + check + "[CALL_ID]{{ id }}{% endmacro %}" + MISTRAL_CALLS
    source = source.replace("~ '[ARGS]'", "~ shown(call.id) ~ '[ARGS]'")
    result_id = "(shown(message.tool_call_id) if message.role == 'tool' else '')"
    text = render(source.replace("~ message.content ~", f"~ {result_id} ~ message.content ~"), LOOP, TOOLS)
    of_call, of_result = (part[:9] for part in text.split("[CALL_ID]")[1:])
    call = text[text.index("[TOOL_CALLS]") : text.rindex("}") + 1]
    assert of_call == of_result and of_call.isalnum()
    assert read_every_way(call, tools=TOOLS, tool_format=Mistral()) == ("", "", [COUNTED])


def test_a_question_may_interrupt_a_tool_loop_though_mistrals_template_refuses_that(render):
    check = "loop.previtem and loop.previtem.role == 'tool' and message.role == 'user'"
    loop = "{%- for message in messages %}"
    source = MISTRAL_CALLS.replace(loop, loop + "{{ raise_exception('no') if " + check + " }}")
    assert render(source, [*LOOP, QUESTION], TOOLS).endswith(
        "DONE[/TOOL_RESULTS]<|im_end|>[INST]Go on.[/INST]"
    )


@pytest.mark.parametrize("after_value", ["\n", ""], ids=["GLM-4.6", "Ling"])
def test_a_template_that_ends_lines_between_glms_tags_is_read_back(tokenizer, after_value):
    source = (TEMPLATES / "glm_calls.jinja").read_text().replace("function.name", "function.name ~ '\n'")
    source = source.replace("</arg_key>", "</arg_key>\n").replace(
        "</arg_value>", f"</arg_value>{after_value}"
    )
    template = ChatTemplate(tokenizer, source)
    chat = read_conversation({"messages": [QUESTION, calling(("save", SAVED))], "tools": TOOLS})
    call = template.tool_format.write("save", SAVED)
    assert template.tool_format == Glm("\n", after_value) and call in template.render(chat.messages, TOOLS)
    assert read_every_way(call, tools=TOOLS, tool_format=template.tool_format) == ("", "", [SAVED])


GLM_SAVE = "<tool_call>save<arg_key>body</arg_key><arg_value>{}</arg_value>"


@pytest.mark.parametrize(
    ("reply", "body"),
    [
        (GLM_SAVE.format("a </arg_value> b") + "</tool_call>", "a </arg_value> b"),
        (GLM_SAVE.format(" </tool_call> <") + " </tool_call>", " </tool_call> <"),
        (GLM_SAVE.format("no closing tag"), "no closing tag"),
        (GLM_SAVE.format("twice") + "<arg_key>body</arg_key><arg_value>b</arg_value></tool_call>", None),
        (GLM_SAVE.format("a").replace("save", "other") + "</tool_call>", None),
        (GLM_SAVE.format("a").removesuffix("</arg_value>"), None),
    ],
)
def test_an_untidy_call_of_glms_is_a_call_or_stays_text(reply, body):
    expected = ("", reply, []) if body is None else ("", "", [{"body": body}])
    assert read_every_way(reply, tools=TOOLS, tool_format=Glm()) == expected


def test_a_template_sees_only_plain_copies_of_a_python_callers_objects(render):
    source = "{{ (home or '').exists is defined }} {{ home }} " + TURNS + HEADER
    text = render(source, [QUESTION], chat_template_kwargs={"home": Path("here")})
    assert text.startswith("False here ")
