"""Whatever a grammar lets through is valid, and what it cannot enforce is named."""

import datetime
import decimal
import enum
import ipaddress
import json
import uuid
from itertools import combinations
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import pytest
from jsonschema import Draft202012Validator as Validator
from pydantic import AnyUrl, BaseModel, Field, TypeAdapter, create_model

from tests.support.protocols import fields, tool, xml_call
from tests.support.random_schemas import (
    EOS,
    TOOL_FORMATS,
    format_grammars,
    grammars,
    tool_formats,
    walk,
    written,
)
from warmstate import RequestError
from warmstate.frontend.grammar.constraint import Constraint, Vocabulary
from warmstate.frontend.grammar.output_format import read_output_format
from warmstate.frontend.grammar.writer import GrammarSource
from warmstate.frontend.output.calls import CallOptions
from warmstate.frontend.output.parser import make_parser
from warmstate.frontend.tool_formats.qwen_xml import QwenXml
from warmstate.protocols.chat_completions import read_conversation


class Colour(enum.Enum):
    RED, ONE = "red", "1"


class Tree(BaseModel):
    on: bool
    children: list["Tree"] = []


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=0, le=9)


class Dog(BaseModel):
    kind: Literal["dog"]


# Each type comes with a value that the grammar must allow.
TYPES = [
    (Path, "a/b.txt"),
    (set[int], [1, 2]),
    (frozenset[Colour], ["red"]),
    (datetime.date, "2024-02-29"),
    (datetime.datetime, "2026-01-31T23:59:00Z"),
    (datetime.time, "10:00:00+01:00"),
    (uuid.UUID, str(uuid.UUID(int=5))),
    (ipaddress.IPv4Address, "10.0.0.255"),
    (ipaddress.IPv6Address, "fe80::1"),
    (Colour, "1"),
    (Tree, {"on": True, "children": [{"on": False}]}),
    (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "cat", "lives": 9}),
    (tuple[int, str], [1, "a"]),
    (dict[str, bool], {"any": True}),
    (int | None, None),
    (str | None, "text"),
    (list[str] | str, ["a"]),
    (Literal[1, "two", True], "two"),
    (Annotated[float, Field(gt=0, le=1)], 0.5),
    (Annotated[str, Field(min_length=2, max_length=4)], "abc"),
    (Annotated[str, Field(pattern=r"^a\d$|^b/c")], "b/cd"),
    (Any, "text"),
]
# pydantic asks more of these than their schemas say, or their schemas say more than can be enforced.
LOOSE_TYPES = [
    (AnyUrl, "http://a.example/?b=c"),
    (decimal.Decimal, 1.5),
    (bytes, "ab"),
    (dict[Colour, int], {}),
]
LOOSE_TYPES += [(datetime.timedelta, "P1DT2H")]
FLAG = {"type": "boolean"}
SCHEMAS = [
    Tree.model_json_schema(),
    {
        "allOf": [fields(a=FLAG), {"$ref": "#/definitions/a~1b"}],
        "definitions": {"a/b": fields(b={"const": "7"})},
    },
    {"type": "object", "oneOf": [fields(kind={"const": "a"}, on=FLAG), fields(kind={"const": "b"})]},
    {"properties": {"a": FLAG, "b": FLAG}, "anyOf": [{"required": ["a"]}, {"required": ["b"]}]},
    {"properties": {"on": FLAG, "next": {"$ref": "#"}}, "required": ["on"]},
    fields(a={"$ref": "#/properties/b"}, b={"allOf": [{"type": "number", "minimum": 3}, {"enum": [1, 4]}]}),
    fields(a={"enum": ["x", "long", "y1"], "maxLength": 2, "pattern": "[0-9]"}),
    fields(**{f"p{number}": FLAG for number in range(70)}),
    {"properties": {"on": FLAG, "never": False}, "additionalProperties": {"enum": [5]}},
    fields(m={"type": "object", "patternProperties": {"^x[0-9]$": FLAG}, "additionalProperties": False}),
]


@pytest.fixture(scope="module")
def vocabulary(tokenizer):
    return Vocabulary(tokenizer, tokenizer.size, [EOS])


def random_calls(tokenizer, vocabulary, schema, tool_format, count):
    made = grammars(schema, tool_format, strict=True)
    for _ in range(count):
        reply = walk(tokenizer, vocabulary, made.reply)
        options, admits = (
            CallOptions(tool_format, frozenset(["run"])),
            Constraint(vocabulary, made.call).admits,
        )
        calls = make_parser(False, [tool("run", schema)], options, admits).push(reply, final=True).calls
        assert len(calls) == 1, reply
        jsonschema.validate(calls[0].arguments, schema)
        yield calls[0].arguments


@tool_formats("xml", slow="json gemma python inkling atem")
@pytest.mark.parametrize(("kind", "example"), TYPES + LOOSE_TYPES, ids=lambda each: str(each)[:24])
def test_pydantic_types(tokenizer, vocabulary, tool_format, kind, example):
    model = create_model("Arguments", value=(kind, ...))
    schema = model.model_json_schema()
    reply = written(tool_format, "run", {"value": example})
    assert Constraint(vocabulary, grammars(schema, tool_format).reply).admits(reply)
    (call,) = (
        make_parser(False, [tool("run", schema)], CallOptions(tool_format)).push(reply, final=True).calls
    )
    assert call.arguments == {"value": example}
    if (kind, example) in TYPES:
        for arguments in random_calls(tokenizer, vocabulary, schema, tool_format, 2):
            TypeAdapter(model).validate_json(json.dumps(arguments))


@tool_formats("xml json gemma python", slow="llama harmony list inkling atem granite")
@pytest.mark.parametrize("schema", SCHEMAS, ids=range(len(SCHEMAS)))
def test_references_unions_and_cycles(tokenizer, vocabulary, tool_format, schema):
    assert list(random_calls(tokenizer, vocabulary, schema, tool_format, 2))


def test_a_schema_that_includes_itself(vocabulary):
    schema = fields(a={"$ref": "#/$defs/a"}) | {"$defs": {"a": {"allOf": [{"$ref": "#/$defs/a"}, FLAG]}}}
    constraint = Constraint(vocabulary, grammars(schema, QwenXml(), strict=True).reply)
    assert constraint.admits(xml_call("run", a=True)) and not constraint.admits(xml_call("run", a=1))


@tool_formats(" ".join(TOOL_FORMATS))
def test_no_key_is_invented(vocabulary, tool_format):
    def admits(schema, **arguments):
        return Constraint(vocabulary, grammars(schema, tool_format).reply).admits(
            written(tool_format, "run", arguments)
        )

    assert admits(fields(a=fields(b=FLAG)), a={"b": True})
    assert not admits(fields(a=fields(b=FLAG)), a={"b": True}, c=1)
    assert not admits(fields(a=fields(b=FLAG)), a={"b": True, "c": 1})
    assert admits(fields(a=FLAG) | {"additionalProperties": True}, a=True, c="x")
    assert admits(fields(a={"type": "object"}), a={"c": 1})
    assert admits({}) and not admits({}, c=1)


@tool_formats(" ".join(TOOL_FORMATS))
def test_a_reply_with_a_format_may_call_a_tool_instead(vocabulary, tool_format):
    chat = read_conversation({"tools": [tool("run", fields(a=FLAG)), tool("rest", {})]})
    wanted = read_output_format({"json_schema": fields(note=FLAG)})
    constraint = Constraint(vocabulary, GrammarSource(wanted, chat, tool_format).write().reply)
    replies = [
        tool_format.text_start + '{"note": true}',
        written(tool_format, "run", {"a": True}),
        written(tool_format, "rest", {}),
        "Hello",
    ]
    assert [constraint.admits(each) for each in replies] == [True, True, True, False]


def test_a_huge_schema_is_refused():
    union = {"allOf": [{"anyOf": [{"minimum": n} for n in range(9)]} for _ in range(3)]}
    schema = fields(**{f"p{number}": {"$ref": "#/$defs/union"} for number in range(9999)})
    with pytest.raises(RequestError, match="too large"):
        grammars(schema | {"$defs": {"union": union}}, QwenXml())


@tool_formats("gemma python")
def test_arrays_keep_their_counts_and_objects_their_required_keys(vocabulary, tool_format):
    def admitted(schema, values):
        constraint = Constraint(vocabulary, grammars(fields(a=schema), tool_format, strict=True).reply)
        return [value for value in values if constraint.admits(tool_format.write("run", {"a": value}))]

    arrays = [[True] * length for length in range(6)] + [[1], [True, 1], [True, 1, True], [True, 1, 1]]
    for counts in ({}, {"minItems": 2}, {"maxItems": 0}, {"maxItems": 1}, {"minItems": 3, "maxItems": 4}):
        for items in ({"items": FLAG}, {"prefixItems": [FLAG, {"type": "integer"}], "items": FLAG}):
            schema = {"type": "array", **counts, **items}
            assert admitted(schema, arrays) == list(filter(Validator(schema).is_valid, arrays)), schema
    objects = [dict.fromkeys(keys, True) for count in range(5) for keys in combinations("abcd", count)]
    for required in ([], ["a"], ["c"], ["b", "d"]):
        schema = fields(**dict.fromkeys("abcd", FLAG)) | {"required": required}
        assert admitted(schema, objects) == list(filter(Validator(schema).is_valid, objects)), required
    with pytest.raises(RequestError, match="too large"):
        grammars(fields(a={"type": "array", "prefixItems": [FLAG] * 3000}), tool_format)


def test_xml_parameters_come_in_any_order_and_may_quote_calls(vocabulary):
    text = {"type": "string"}
    constraint = Constraint(vocabulary, grammars(fields(a=text, b=text), QwenXml(), strict=True).reply)
    quoted = xml_call("other", x="1", a="2")
    assert constraint.admits(xml_call("run", b=f"{quoted}\nand\n{quoted}", a="<function=f> </tool_call>"))
    assert not constraint.admits(xml_call("run", b="1"))


@tool_formats("inkling")
def test_inklings_keys_come_sorted_as_its_prompt_shows_them(vocabulary, tool_format):
    constraint = Constraint(vocabulary, grammars(fields(b=FLAG, a=fields(d=FLAG, c=FLAG)), tool_format).reply)
    reply = written(tool_format, "run", {"b": True, "a": {"d": True, "c": True}})
    assert '{"a":{"c":true,"d":true},"b":true}' in reply and constraint.admits(reply)
    assert not constraint.admits(reply.replace('"c":true,"d":true', '"d":true,"c":true'))


@tool_formats("inkling atem")
def test_a_forced_call_names_one_tool_in_its_header_and_its_body(vocabulary, tool_format):
    chat = read_conversation({"tools": [tool("run", {}), tool("rest", {})], "tool_choice": "required"})
    constraint = Constraint(vocabulary, GrammarSource(None, chat, tool_format).write().reply)
    reply = written(tool_format, "rest", {})
    assert constraint.admits(reply) and not constraint.admits(reply.replace("rest", "run", 1))


UNENFORCEABLE = [
    ("pattern", {"type": "string", "pattern": "^(?!-)[a-z-]+$"}),
    ("pattern", {"type": "string", "pattern": "("}),
    ("not", {"type": "string", "not": {"const": "a"}}),
    ("uniqueItems", {"type": "array", "uniqueItems": True, "minItems": 2}),
    ("propertyNames", {"type": "object", "propertyNames": {"maxLength": 3}}),
    ("oneOf", {"oneOf": [{"type": "string"}, {"type": "string", "minLength": 2}]}),
    ("maxLength", {"type": "string", "minLength": 5, "maxLength": 2}),
    ("maximum", {"type": "number", "maximum": 1.7e308}),
    ("$ref", {"$ref": "other.json#/a"}),
    ("anyOf", {"allOf": [{"anyOf": [{"minimum": n} for n in range(9)]} for _ in range(9)]}),
]


@pytest.mark.parametrize(("keyword", "schema"), UNENFORCEABLE)
def test_what_cannot_be_enforced_is_dropped_or_under_strict_refused(keyword, schema):
    parameters = fields(outer=fields(to=schema))
    for tool_format in TOOL_FORMATS.values():
        dropped = grammars(parameters, tool_format).dropped
        assert [(each.keyword, each.path) for each in dropped] == [(keyword, "run.outer.to")]
        with pytest.raises(RequestError, match=r"strict tool 'run'.* at run\.outer\.to"):
            grammars(parameters, tool_format, strict=True, choice="auto")
        assert not grammars(parameters, tool_format, choice="auto").dropped
    wanted = {"type": "json_schema", "json_schema": {"schema": parameters}}
    assert format_grammars({"response_format": wanted}).dropped[0].keyword == keyword
    wanted["json_schema"]["strict"] = True
    with pytest.raises(RequestError, match=r"response_format\.outer\.to"):
        format_grammars({"response_format": wanted})


GBNF = [
    ('root ::= name "s"\nname ::= [a-z]+', "cats", "cat"),
    ('root ::= "(" root* ")"  # nested', "(()())", "(()"),
    ('root ::= [^\\u0000-\\u001f\\u00e9]{2} "\\u00e9\\n"', "abé\n", "aéé\n"),
    ('root ::= item ("," ws item)*\nitem ::= "[" root "]" | [0-9]+\nws ::= | " "', "1, [2,3]", "1,,2"),
    ('start: "a" /[0-9]+/', "a12", "a"),
]


@pytest.mark.parametrize(("source", "good", "bad"), GBNF)
def test_grammars_in_gbnf_and_lark(vocabulary, source, good, bad):
    constraint = Constraint(vocabulary, format_grammars({"grammar": source}).reply)
    assert constraint.admits(good) and not constraint.admits(bad)


@pytest.mark.parametrize("pattern", [r"\d\d", r"[\d.]+"])
def test_a_digit_in_a_regular_expression_is_0_to_9(vocabulary, pattern):
    constraint = Constraint(vocabulary, format_grammars({"guided_regex": pattern}).reply)
    assert constraint.admits("42") and not constraint.admits("4\u0b69")
