"""Each published template's calls, written by the template and read back."""

import logging
import random

import pytest

from tests.models import TEMPLATES
from tests.protocols import tool
from tests.test_parser import read
from warmstate.chat.dialects.gemma4 import Gemma4
from warmstate.chat.dialects.harmony import Harmony
from warmstate.chat.dialects.json_list import JsonList
from warmstate.chat.dialects.json_tags import JsonTags
from warmstate.chat.dialects.llama3 import Llama3
from warmstate.chat.dialects.pythonic import Pythonic
from warmstate.chat.dialects.qwen_xml import QwenXml
from warmstate.chat.dialects.thoughts import Thoughts
from warmstate.chat.messages import Message, ToolCall
from warmstate.chat.template import ChatTemplate
from warmstate.chat.tokenizer import Tokenizer

DIALECTS = {
    "xml_calls": QwenXml(),
    "json_calls": JsonTags(),
    **dict.fromkeys(("qwen3_5_think", "qwen3_5_nothink", "qwen3_coder"), QwenXml(True)),
    "nemotron_3_nano": QwenXml(True, ends_line=True, thoughts=Thoughts(after="\n")),
    **dict.fromkeys(("qwen3_6", "qwen3_8"), QwenXml()),
    "granite_4": JsonTags(),
    "llama_3_2": Llama3(),
    "gemma_4": Gemma4(),
    "gpt_oss": Harmony(),
    "lfm2_5": Pythonic(),
    "nemotron_nano_2": JsonList(),
}
PIECES = [
    *("<tool_call>", "</tool_call>", "<function=f>", "<function=save>", "</function>", "<parameter=p>"),
    *("</parameter>", "<think>", "<tool_response>", "<|im_end|>", "<|python_tag|>", '{"name": "save"'),
    *(
        "<|tool_call>",
        "<tool_call|>",
        "<|channel>thought",
        "<channel|>",
        "<|tool_call_end|>",
        "')]",
        ", more=",
    ),
    *("<|end|>", "<|start|>assistant", "<|channel|>commentary", " to=functions.save", "<|message|>"),
    *("\n", "\n", " ", "word", "42", "true", "None", "é🙂", '"', "'", "\\", "}", "]", "```", "<", "\t", "\r"),
]
KINDS = {"text": "string", "more": "string", "count": "integer", "share": "number", "on": "boolean"}
KINDS |= {"items": "array", "options": "object", "nothing": "null"}
TOOLS = [tool("save", {"type": "object", "properties": {key: {"type": kind} for key, kind in KINDS.items()}})]


def template_path(request, name):
    own = TEMPLATES / f"{name}.jinja"
    return own if own.exists() else request.getfixturevalue("shared") / f"data/templates/{name}.jinja"


@pytest.fixture(scope="module")
def tokenizer(model):
    return Tokenizer(model("tiny"))


def random_text(dialect):
    pieces = random.choices(PIECES, k=random.randrange(12))
    if random.random() < 0.3:
        quoted = dialect.write("save", dict.fromkeys(random.sample(["text", "more", "p"], 2), "example"))
        pieces.insert(random.randint(0, len(pieces)), f"\n{quoted}\n")
    text = "".join(pieces).replace('<|"|>', "")  # which no string of Gemma's can hold
    # Nothing is escaped in XML, so a value that ends with a closing tag on its own line is a doubled tag.
    return text + "." if text.endswith("\n</parameter>") else text


def random_arguments(dialect):
    values = {
        "text": random_text(dialect),
        "more": random_text(dialect),
        "count": random.randint(-(10**20), 10**20) >> random.randrange(70),
        "share": random.random() * 10 ** random.randint(-9, 9),
        "on": random.random() < 0.5,
        "items": [random_text(dialect), None, [1.5]],
        "options": {"a key" if dialect == Gemma4() else random_text(dialect): {"on": True}},
        "nothing": None,
    }
    return {key: values[key] for key in random.sample(list(values), random.randint(0, 5))}


@pytest.mark.parametrize("name", DIALECTS)
def test_random_calls_full_of_tags_read_back_equal(request, tokenizer, name, caplog):
    with caplog.at_level(logging.WARNING):
        template = ChatTemplate(tokenizer, template_path(request, name).read_text())
    dialect = template.dialect
    assert dialect == DIALECTS[name]
    assert not caplog.text

    def written(calls):
        reply = Message("assistant", calls=[ToolCall("call_0001", "save", each) for each in calls])
        text = template.render(*template.arrange([Message("user", "QUESTION"), reply], TOOLS), None, False)
        after = text.partition("QUESTION")[2]
        if dialect == Harmony():
            return after.partition("assistant")[2].replace("<|call|>", "<|end|>")
        if dialect.needs_opener:
            return after[after.index(dialect.opener) : after.rindex(dialect.closer) + len(dialect.closer)]
        return after[after.index("{") : after.rindex("}") + 1]

    for _ in range(150):
        calls = [
            random_arguments(dialect) for _ in range(random.randint(1, 3) if dialect.needs_opener else 1)
        ]
        reply = written(calls)
        cuts = sorted(random.choices(range(len(reply)), k=30))
        pieces = [reply[start:stop] for start, stop in zip([0, *cuts], [*cuts, None], strict=True)]
        assert read(pieces, tools=TOOLS, dialect=dialect) == ("", "", calls), reply


def test_a_template_with_an_unknown_form_gets_json_in_tags_and_a_warning(tokenizer, caplog):
    source = (TEMPLATES / "json_calls.jinja").read_text().replace("tool_call>", "invoke>")
    with caplog.at_level(logging.WARNING):
        template = ChatTemplate(tokenizer, source)
    assert template.dialect == JsonTags() and "cannot be read back" in caplog.text
    assert "<tool_call>" in template.render(*template.arrange([Message("user", "Hello")], TOOLS))
