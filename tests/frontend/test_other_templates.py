"""Templates with quirks still work. Each one written here has just one quirk of a published template."""

import json
import logging
from pathlib import Path

import pytest

from tests.support.chats import COUNT, COUNTED, QUESTION, SAVE, SAVED, calling, result
from tests.support.models import TEMPLATES
from warmstate.frontend.prompt.builder import PromptBuilder
from warmstate.frontend.prompt.template import ChatTemplate
from warmstate.frontend.prompt.template_file import read_template_file
from warmstate.frontend.tool_formats.json_list import JsonList
from warmstate.frontend.tool_formats.json_tags import JsonTags
from warmstate.protocols.chat_completions import read_conversation

TOOLS = [SAVE, COUNT]
JSON_CALLS = (TEMPLATES / "json_calls.jinja").read_text()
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
    "it lists tools and writes no calls, as Granite 3.3's": "{{ tools | tojson if tools }}" + TURNS + HEADER,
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


def test_a_template_sees_only_plain_copies_of_a_python_callers_objects(render):
    source = "{{ (home or '').exists is defined }} {{ home }} " + TURNS + HEADER
    text = render(source, [QUESTION], chat_template_kwargs={"home": Path("here")})
    assert text.startswith("False here ")
