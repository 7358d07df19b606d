"""These helpers make JSON Schemas with random mixes of keywords, and random texts that a grammar allows."""

import random

import numpy as np
import pytest

from tests.support.protocols import tool
from warmstate.frontend.grammar.constraint import Constraint
from warmstate.frontend.grammar.output_format import read_output_format
from warmstate.frontend.grammar.writer import GrammarSource
from warmstate.frontend.tool_formats.atem import Atem
from warmstate.frontend.tool_formats.channel_format import NamedHeaders
from warmstate.frontend.tool_formats.gemma4 import Gemma4
from warmstate.frontend.tool_formats.glm import Glm
from warmstate.frontend.tool_formats.harmony import Harmony
from warmstate.frontend.tool_formats.inkling import Inkling
from warmstate.frontend.tool_formats.json_list import Granite3, JsonList
from warmstate.frontend.tool_formats.json_tags import JsonTags
from warmstate.frontend.tool_formats.llama3 import Llama3
from warmstate.frontend.tool_formats.mistral import Mistral
from warmstate.frontend.tool_formats.pythonic import Pythonic
from warmstate.frontend.tool_formats.qwen_xml import QwenXml
from warmstate.protocols.chat_completions import read_conversation

EOS = 2
TOOL_FORMATS = {
    "xml": QwenXml(python_literals=True),
    "json": JsonTags(),
    "llama": Llama3(),
    "gemma": Gemma4(),
    "python": Pythonic(),
    "harmony": Harmony(),
    "list": JsonList(),
    "glm": Glm(),
    "glm-lines": Glm(line_end="\n", after_value="\n"),
    "mistral": Mistral(),
    "inkling": Inkling(),
    "atem": Atem(),
    "granite": Granite3(),
}
KEYS = ("a", "b", "x1")
VALUES = [None, True, False, 0, 1, 1.0, 2.5, -3, "", "a", "abc", "1", [], [1], [1, 1], [True, 1], ["a"]]
VALUES += [{}, {"a": 1}, {"a": True}, {"b": 1}, {"a": "a", "b": 0}, {"a": {"b": 1}}, {"x1": None}]
TYPES = ("object", "array", "string", "integer", "number", "boolean", "null")


def random_schema(depth):
    def inner():
        return random_schema(depth - 1) if depth else random.choice([{"type": "boolean"}, {"const": 1}, {}])

    def some(count):
        return [inner() for _ in range(random.randint(1, count))]

    def count():
        return random.randrange(4)

    of_objects = {
        "properties": lambda: {key: inner() for key in random.sample(KEYS, random.randint(1, 2))},
        "required": lambda: random.sample(KEYS, random.randint(1, 2)),
        "additionalProperties": lambda: random.choice([False, False, True, inner()]),
        "unevaluatedProperties": lambda: random.choice([False, inner()]),
        "patternProperties": lambda: {"^x[0-9]$": inner()},
        "minProperties": count,
        "maxProperties": count,
    }
    of_arrays = {"items": inner, "prefixItems": lambda: some(2), "minItems": count, "maxItems": count}
    of_arrays["uniqueItems"] = lambda: True
    of_scalars = dict.fromkeys(("minLength", "maxLength", "minimum", "maximum", "exclusiveMaximum"), count)
    of_scalars |= {"pattern": lambda: random.choice(["^a", "c$"]), "multipleOf": lambda: 2}
    of_any = {
        "type": lambda: random.choice([random.choice(TYPES), random.sample(TYPES, 2)]),
        "enum": lambda: random.sample(VALUES, 8),
        "const": lambda: random.choice(VALUES),
        **dict.fromkeys(("allOf", "anyOf", "oneOf"), lambda: some(3)),
    }
    keywords = random.choice([of_objects, of_objects, of_arrays, of_scalars]) | of_any
    return {name: keywords[name]() for name in random.sample(list(keywords), random.randint(1, 3))}


def tool_formats(quick, slow=""):
    """Parametrises a test by tool formats, named in two strings. The name `format` gives None."""
    marks = dict.fromkeys(quick.split(), ()) | dict.fromkeys(slow.split(), pytest.mark.slow)
    known = TOOL_FORMATS | {"format": None}
    return pytest.mark.parametrize(
        "tool_format", [pytest.param(known[name], id=name, marks=marks[name]) for name in marks]
    )


def format_grammars(body):
    return GrammarSource(read_output_format(body)).write()


def grammars(schema, tool_format, strict=False, choice="required"):
    body = {
        "tools": [tool("run", schema, strict=strict)],
        "tool_choice": choice,
        "parallel_tool_calls": False,
    }
    return GrammarSource(None, read_conversation(body), tool_format).write()


def written(tool_format, name, arguments):
    """Returns a call as a reply. In harmony, that continues the header `assistant` after a space."""
    if isinstance(tool_format, NamedHeaders):
        return tool_format.call_header(name) + tool_format.write(name, arguments)
    return (" " if tool_format == Harmony() else "") + tool_format.write(name, arguments)


def walk(tokenizer, vocabulary, rules):
    """Returns a random text that the grammar allows, leaning towards whatever closes something."""
    closers = [tokenizer.encode(text).ids[0] for text in ('"', "'", "]", "}", ")", ",", ":", "=")]
    line_end = "</atem:parameter>\n" if "<atem:" in rules else "\n</parameter>\n"
    value_end = tokenizer.encode('<|"|>' if '"call:' in rules else line_end).ids
    constraint, tokens = Constraint(vocabulary, rules), []
    while len(tokens) < 3000:
        allowed = np.flatnonzero(np.unpackbits(constraint.allowed().view(np.uint8), bitorder="little"))
        if EOS in allowed:
            return tokenizer.decode(tokens)
        chosen = [int(random.choice(allowed))]
        if random.random() < 0.5 and constraint._matcher.validate_tokens(value_end) == len(value_end):
            chosen = value_end
        elif random.random() < 0.5 and (closing := [token for token in closers if token in allowed]):
            chosen = [random.choice(closing)]
        for token in chosen:
            constraint.advance(token)
        tokens += chosen
        assert not constraint.error
    raise AssertionError(f"it never ends: {tokenizer.decode(tokens)}")
