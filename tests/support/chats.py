"""The frontend's tests build their conversations from these templates, tools and messages."""

import json

import pytest

from tests.support import FIXTURES
from tests.support.protocols import fields, tool
from warmstate.frontend.tool_formats.atem import Atem
from warmstate.frontend.tool_formats.base import ReasoningTags
from warmstate.frontend.tool_formats.gemma4 import Gemma4
from warmstate.frontend.tool_formats.glm import Glm
from warmstate.frontend.tool_formats.harmony import Harmony
from warmstate.frontend.tool_formats.inkling import Inkling
from warmstate.frontend.tool_formats.json_list import JsonList
from warmstate.frontend.tool_formats.json_tags import JsonTags
from warmstate.frontend.tool_formats.llama3 import Llama3
from warmstate.frontend.tool_formats.mistral import Mistral
from warmstate.frontend.tool_formats.pythonic import Pythonic
from warmstate.frontend.tool_formats.qwen_xml import QwenXml
from warmstate.protocols import anthropic, chat_completions
from warmstate.protocols.responses import InputReader

# Each template maps to its tool format. Ours are in tests/fixtures, and the published ones in ../shared.
OWN_TEMPLATES = {
    "xml_calls": QwenXml(),
    "json_calls": JsonTags(),
    "json_list_calls": JsonList(),
    "llama3_calls": Llama3(),
    "gemma_calls": Gemma4(),
    "harmony_calls": Harmony(),
    "pythonic_calls": Pythonic(),
    "glm_calls": Glm(),
    "mistral_calls": Mistral(),
    "inkling_calls": Inkling(),
    "atem_calls": Atem(),
}
PUBLISHED_TEMPLATES = {
    **dict.fromkeys(("qwen3_5_think", "qwen3_5_nothink", "qwen3_coder"), QwenXml(True)),
    "nemotron_3_nano": QwenXml(True, ends_line=True, reasoning_tags=ReasoningTags(after="\n")),
    **dict.fromkeys(("qwen3_6", "qwen3_8"), QwenXml()),
    "granite_4": JsonTags(),
    "llama_3_2": Llama3(),
    "gemma_4": Gemma4(),
    "gpt_oss": Harmony(),
    "lfm2_5": Pythonic(),
    "nemotron_nano_2": JsonList(),
    "glm_4_7": Glm(),
    "devstral": Mistral(),
    "inkling_2": Inkling(),
    "muse_glimmer": Atem(),
    "lfm3": QwenXml(skips_line=True, reasoning_tags=ReasoningTags(padding="", after="")),
}
TEMPLATE_FORMATS = OWN_TEMPLATES | PUBLISHED_TEMPLATES

READERS = {
    "chat": chat_completions.read_conversation,
    "messages": anthropic.read_conversation,
    "responses": lambda body: InputReader(body, False).conversation,
}
QUESTION = {"role": "user", "content": "Go on."}

PARAMETERS = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "maxLength": 12},
        "mode": {"$ref": "#/$defs/mode"},
        "force": {"type": "boolean"},
        "lines": {
            "type": "array",
            "items": {"type": "integer", "minimum": 0, "maximum": 9},
            "minItems": 2,
            "maxItems": 2,
        },
        "code": {"type": "string", "pattern": "^[a-c]{2}/$"},
    },
    "required": ["path", "mode", "force", "lines", "code"],
    "additionalProperties": False,
    "$defs": {"mode": {"enum": ["read", "write"]}},
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "open", "description": "Opens a file", "parameters": PARAMETERS},
    }
]
FORCED = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "open"}}}

TEXT = {"type": "string"}
SAVE = tool("save", fields(body=TEXT, path=TEXT))
COUNT = tool("count", fields(tags={"type": "array", "items": TEXT}, to={"type": "integer"}), strict=True)
SAVED = {"body": 'é🙂 "x"\n', "path": "a b"}
COUNTED = {"tags": ["x"], "to": 3}


def slow(*cases):
    """Returns cases for `parametrize` that only the slow suite runs."""
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def template_path(request, name):
    """Returns a template's file. A test skips if it asks for a published one and ../shared is absent."""
    folder = FIXTURES if name in OWN_TEMPLATES else request.getfixturevalue("shared") / "data"
    return folder / f"templates/{name}.jinja"


def calling(*arguments, content="", reasoning=""):
    calls = [
        {"id": f"call_{number}", "function": {"name": name, "arguments": json.dumps(values)}}
        for number, (name, values) in enumerate(arguments)
    ]
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, "tool_calls": calls}


def result(content, number=0):
    return {"role": "tool", "content": content, "tool_call_id": f"call_{number}"}
