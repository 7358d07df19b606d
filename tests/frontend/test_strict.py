"""A strict schema gives a valid value or an error, on any schema and on a vocabulary of real size."""

import json
import random
from types import SimpleNamespace

import pytest
import tokenizers
from jsonschema import Draft202012Validator as Validator

from tests.support.protocols import ROUTES, fields, tool
from tests.support.random_schemas import (
    EOS,
    TOOL_FORMATS,
    format_grammars,
    grammars,
    random_schema,
    tool_formats,
    walk,
    written,
)
from warmstate import Engine, RequestError
from warmstate.frontend.grammar import constraint
from warmstate.frontend.grammar.constraint import Constraint, Vocabulary
from warmstate.frontend.output.calls import CallOptions
from warmstate.frontend.output.parser import make_parser
from warmstate.frontend.tokenizer import Tokenizer
from warmstate.frontend.tool_formats.qwen_xml import QwenXml

TEXT, DIGIT = {"type": "string"}, {"type": "integer", "minimum": 0, "maximum": 3}
HELLO = [{"role": "user", "content": "Hello"}]
LARGE_VOCABULARY = 262_144  # Gemma's is this large.


@pytest.fixture(scope="module")
def tiny(tokenizer):
    return SimpleNamespace(tokenizer=tokenizer, vocabulary=Vocabulary(tokenizer, tokenizer.size, [EOS]))


@pytest.fixture(scope="module")
def large(model, tmp_path_factory):
    """SmolLM2's vocabulary is filled up with pairs of its own tokens."""
    stored = json.loads((model("tiny") / "tokenizer.json").read_text())
    tokens = stored["model"]["vocab"]
    added = {each["content"]: each["id"] for each in stored["added_tokens"]}
    plain, draw = [each for each in tokens if each not in added], random.Random(0)
    tokens |= added
    while len(tokens) < LARGE_VOCABULARY:
        tokens.setdefault("".join(draw.choices(plain, k=2)), len(tokens))
    folder = tmp_path_factory.mktemp("large")
    tokenizers.Tokenizer.from_str(json.dumps(stored)).save(str(folder / "tokenizer.json"))
    tokenizer = Tokenizer(folder)
    return SimpleNamespace(tokenizer=tokenizer, vocabulary=Vocabulary(tokenizer, tokenizer.size, [EOS]))


def strict_format(schema):
    return {"type": "json_schema", "json_schema": {"schema": schema, "strict": True}}


def format_rules(schema, **body):
    return format_grammars({"response_format": strict_format(schema), **body}).reply


def random_values(tiny, schema, tool_format, count):
    """Yields values that the grammar allows. With no tool format, the schema is an answer's format."""
    rules = grammars(schema, tool_format, strict=True).reply if tool_format else format_rules(schema)
    for _ in range(count):
        reply = walk(tiny.tokenizer, tiny.vocabulary, rules)
        if tool_format is None:
            yield json.loads(reply)
        else:
            parser = make_parser(False, [tool("run", schema)], CallOptions(tool_format, frozenset(["run"])))
            yield from (call.arguments for call in parser.push(reply, final=True).calls or [None])


MEETING_KEYWORDS = [
    {"allOf": [fields(a=DIGIT) | {"additionalProperties": False}, {"properties": {"b": DIGIT}}]},
    {"allOf": [fields(a=DIGIT) | {"unevaluatedProperties": False}, {"properties": {"b": DIGIT}}]},
    {"allOf": [fields(a=DIGIT), fields(b=DIGIT)], "unevaluatedProperties": False},
    {"enum": [{"a": 1}, {"b": 1}], "required": ["a"]},
    {"enum": [[1, 1], [1, 9], [1, 2]], "items": DIGIT, "uniqueItems": True},
    {"allOf": [{"enum": [True, 0]}, {"enum": [1, 0]}]},
    {"const": 1, "enum": [1.0, 2]},
]


@tool_formats("format", slow=" ".join(TOOL_FORMATS))
def test_keywords_that_meet_all_hold(tiny, tool_format):
    for schema in (fields(v=each) for each in MEETING_KEYWORDS):
        assert all(map(Validator(schema).is_valid, random_values(tiny, schema, tool_format, 6))), schema


@tool_formats("xml", slow="format gemma inkling atem")
def test_a_random_schema_holds_or_is_refused(tiny, tool_format):
    held = 0
    for _ in range(60):
        schema = fields(v=random_schema(random.randint(0, 2)))
        try:
            values = list(random_values(tiny, schema, tool_format, 2))
        except RequestError:
            continue
        assert all(map(Validator(schema).is_valid, values)), (schema, values)
        held += 1
    assert held > 25


SENTENCE = "The fox, who had <b>never</b> seen a dog, ran é🙂 away."
LIMITED_STRINGS = [
    ({"maxLength": 500}, SENTENCE),
    ({"minLength": 1, "maxLength": 100}, SENTENCE),
    ({"minLength": 40}, SENTENCE),
    ({"pattern": r"\.(py|js)$", "minLength": 1, "maxLength": 4096}, "src/a b.py"),
    ({"format": "email", "maxLength": 254}, "someone@example.com"),
]


@tool_formats("", slow="xml json gemma python inkling atem")
def test_limited_strings_are_followed_on_a_large_vocabulary(large, tool_format, monkeypatch):
    monkeypatch.setattr(constraint, "SPARE_SECONDS", 1e9)  # The limits of llguidance count work, not time.
    for limits, value in LIMITED_STRINGS:
        held = Constraint(large.vocabulary, grammars(fields(a=TEXT | limits), tool_format, strict=True).reply)
        for token in large.tokenizer.encode(written(tool_format, "run", {"a": value})).ids:
            assert held.allowed().any() and not held.error, (limits, held.error)
            held.advance(token)
        assert held.is_met


@pytest.mark.parametrize(
    ("tool_format", "end"), [(TOOL_FORMATS["xml"], "\n</parameter>\n"), (TOOL_FORMATS["gemma"], '<|"|>')]
)
def test_a_limited_string_cannot_run_over_its_own_end(tiny, tool_format, end):
    held = Constraint(tiny.vocabulary, grammars(fields(a=TEXT | {"minLength": 30}), tool_format).reply)
    assert held.admits(tool_format.write("run", {"a": f"{end[:-2]}{end[:2]}{SENTENCE}{end[:3]}"}))
    assert not held.admits(tool_format.write("run", {"a": f"a{end}{SENTENCE}"}))


def test_a_format_may_be_indented_but_not_without_end(tiny):
    schema, value = (
        fields(items={"type": "array", "items": fields(name=TEXT)}),
        {"items": [{"name": "a"}] * 2},
    )
    held = Constraint(tiny.vocabulary, format_rules(schema))
    styles = [{}, {"separators": (",", ":")}, {"indent": 2}, {"indent": 4}, {"indent": "\t"}]
    assert all(held.admits(json.dumps(value, **style)) for style in styles)
    assert not any(
        held.admits(f'{{{gap}"items": []}}') for gap in ("\n" * 3, " " * 40, "\n" + " " * 40, "\n \n \n")
    )
    one_line = Constraint(
        tiny.vocabulary, format_rules(schema, structured_outputs={"disable_any_whitespace": True})
    )
    assert one_line.admits(json.dumps(value)) and not one_line.admits(json.dumps(value, indent=2))


@pytest.fixture(scope="module")
def engine(model):
    with Engine(model("tiny"), cache_memory="64MiB", threads=1, prewarm=False) as running:
        yield running


def test_a_number_ends_though_the_model_is_stuck_on_a_digit(server, tiny):
    def answer(**body):
        stuck = {"logit_bias": {tiny.tokenizer.single_token("7"): 100}, "temperature": 0, "max_tokens": 200}
        body = {"messages": HELLO, "enable_thinking": False, **stuck, **body}
        return server.post(ROUTES["chat"], **body)["choices"][0]

    for kind in (
        {"type": "integer"},
        {"type": "number"},
        {"type": "number", "minimum": 0, "exclusiveMaximum": 1},
        {"type": ["number", "null"]},
    ):
        schema = fields(n=kind)
        assert Validator(schema).is_valid(
            json.loads(answer(response_format=strict_format(schema))["message"]["content"])
        )
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    assert answer(tools=[tool("f", fields(n={"type": "integer"}))], **forced)["finish_reason"] == "tool_calls"
    assert answer(guided_regex="[0-9]{1,60}")["message"]["content"] == "7" * 60
    digits = fields(n=TEXT | {"pattern": "^[0-9]{1,60}$"})
    assert json.loads(answer(response_format=strict_format(digits))["message"]["content"]) == {"n": "7" * 60}


def test_a_number_cannot_become_infinite(tiny):
    held = Constraint(tiny.vocabulary, format_rules({"type": "number"}))
    allowed = []
    for start in ("1e3", "1e30", "1e31", "1e-31"):
        held.restart(start)
        token = tiny.tokenizer.single_token("7")
        allowed.append(bool(held.allowed()[token // 32] >> token % 32 & 1))
    assert allowed == [True, True, False, True]


@pytest.mark.parametrize("is_strict", [True, False])
def test_a_strict_call_never_goes_on_without_its_grammar(engine, tiny, is_strict, monkeypatch):
    monkeypatch.setattr(constraint, "SPARE_SECONDS", -1.0)  # Every grammar is now too slow.
    tools = [tool("run", fields(a=DIGIT), strict=is_strict)]
    opens = {tiny.tokenizer.single_token(QwenXml.opener): 100}
    options = {"tools": tools, "logit_bias": opens, "max_tokens": 4, "enable_thinking": False}
    if is_strict:
        with pytest.raises(RequestError, match="cannot be enforced"):
            engine.chat(HELLO, **options)
    else:
        assert engine.chat(HELLO, **options).finish_reason == "length"


@pytest.mark.slow
def test_no_grammar_can_end_the_process_of_an_engines_caller(engine):
    links = {str(n): fields(a={"$ref": f"#/$defs/{n + 1}"}) for n in range(3000)}
    chain, nested = {"$ref": "#/$defs/0", "$defs": links | {"3000": DIGIT}}, DIGIT
    for _ in range(3000):
        nested = fields(a=nested)
    for schema in (chain, nested):
        for options in (
            {"response_format": strict_format(schema)},
            {"tools": [tool("f", schema, strict=True)]},
        ):
            with pytest.raises(RequestError, match="too deeply"):
                engine.chat(HELLO, max_tokens=1, **options)
    answer = engine.chat(HELLO, response_format=strict_format(fields(a=DIGIT)), temperature=0)
    assert json.loads(answer.text)["a"] in range(4)
