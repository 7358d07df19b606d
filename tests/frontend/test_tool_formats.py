"""Each template's tool format is detected, and the calls that the template writes are read back."""

import logging
import random

import pytest

from tests.support.chats import OWN_TEMPLATES, PUBLISHED_TEMPLATES, TEMPLATE_FORMATS, slow, template_path
from tests.support.models import TEMPLATES
from tests.support.protocols import tool
from tests.support.replies import read
from warmstate.frontend.messages import Message, ToolCall
from warmstate.frontend.prompt.template import ChatTemplate
from warmstate.frontend.tool_formats.gemma4 import Gemma4
from warmstate.frontend.tool_formats.harmony import Harmony
from warmstate.frontend.tool_formats.inkling import Inkling
from warmstate.frontend.tool_formats.json_tags import JsonTags
from warmstate.frontend.tool_formats.mistral import Mistral

PIECES = [
    *("<tool_call>", "</tool_call>", "<function=f>", "<function=save>", "</function>", "<parameter=p>"),
    *("</parameter>", "<think>", "<tool_response>", "<|im_end|>", "<|python_tag|>", '{"name": "save"'),
    *("<|tool_call>", "<tool_call|>", "<|channel>thought", "<channel|>", "<|tool_call_end|>"),
    *("')]", ", more=", "[TOOL_CALLS]", "[ARGS]", "<arg_key>", "<arg_value>"),
    *("<|end|>", "<|start|>assistant", "<|channel|>commentary", " to=functions.save", "<|message|>"),
    *(
        "<|end_message|>",
        "<|message_model|>",
        "<|content_text|>",
        "<|eom|>",
        "</atem:invoke>",
        "<atem:invoke",
    ),
    *("\n", "\n", " ", "word", "42", "true", "None", "é🙂", '"', "'", "\\", "}", "]", "```", "<", "\t", "\r"),
]
KINDS = {"text": "string", "more": "string", "count": "integer", "share": "number", "on": "boolean"}
KINDS |= {"items": "array", "options": "object", "nothing": "null"}
TOOLS = [tool("save", {"type": "object", "properties": {key: {"type": kind} for key, kind in KINDS.items()}})]


def random_text(tool_format):
    pieces = random.choices(PIECES, k=random.randrange(12))
    if random.random() < 0.3:
        quoted = tool_format.write("save", dict.fromkeys(random.sample(["text", "more", "p"], 2), "example"))
        pieces.insert(random.randint(0, len(pieces)), f"\n{quoted}\n")
    text = "".join(pieces).replace('<|"|>', "")  # No string of Gemma's can hold this.
    # Nothing is escaped in XML, so a value that ends with a closing tag on its own line is a doubled tag.
    return text + "." if text.endswith("\n</parameter>") else text


def random_arguments(tool_format):
    values = {
        "text": random_text(tool_format),
        "more": random_text(tool_format),
        "count": random.randint(-(10**20), 10**20) >> random.randrange(70),
        "share": random.random() * 10 ** random.randint(-9, 9),
        "on": random.random() < 0.5,
        "items": [random_text(tool_format), None, [1.5]],
        "options": {"a key" if tool_format == Gemma4() else random_text(tool_format): {"on": True}},
        "nothing": None,
    }
    return {key: values[key] for key in random.sample(list(values), random.randint(0, 5))}


@pytest.mark.parametrize("name", [*OWN_TEMPLATES, *slow(*PUBLISHED_TEMPLATES)])
def test_random_calls_full_of_tags_read_back_equal(request, tokenizer, name, caplog):
    with caplog.at_level(logging.WARNING):
        template = ChatTemplate(tokenizer, template_path(request, name).read_text())
    tool_format = template.tool_format
    assert tool_format == TEMPLATE_FORMATS[name]
    assert not caplog.text

    def written(calls):
        reply = Message("assistant", calls=[ToolCall("call_0001", "save", each) for each in calls])
        text = template.render(*template.normalise([Message("user", "QUESTION"), reply], TOOLS), None, False)
        after = text.partition("QUESTION")[2]
        if tool_format == Harmony():
            return after.partition("assistant")[2].replace("<|call|>", "<|end|>")
        if tool_format in (Mistral(), Inkling()):
            return after[after.index(tool_format.opener) : after.rindex("}") + 1]
        if tool_format.needs_opener:
            return after[
                after.index(tool_format.opener) : after.rindex(tool_format.closer) + len(tool_format.closer)
            ]
        return after[after.index("{") : after.rindex("}") + 1]

    for _ in range(150):
        calls = [
            random_arguments(tool_format)
            for _ in range(random.randint(1, 3) if tool_format.needs_opener else 1)
        ]
        reply = written(calls)
        cuts = sorted(random.choices(range(len(reply)), k=30))
        pieces = [reply[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
        assert read(pieces, tools=TOOLS, tool_format=tool_format) == ("", "", calls), reply


def test_a_template_with_an_unknown_form_gets_json_in_tags_and_a_warning(tokenizer, caplog):
    source = (TEMPLATES / "json_calls.jinja").read_text().replace("tool_call>", "invoke>")
    with caplog.at_level(logging.WARNING):
        template = ChatTemplate(tokenizer, source)
    assert template.tool_format == JsonTags() and "cannot be read back" in caplog.text
    assert "<tool_call>" in template.render(*template.normalise([Message("user", "Hello")], TOOLS))
