"""These are replies as models really write them, with helpers that parse a reply in any chunks."""

import json

import pytest

from tests.support import FIXTURES
from tests.support.protocols import tool
from warmstate.frontend.output.calls import CallOptions
from warmstate.frontend.output.parser import make_parser
from warmstate.frontend.tool_formats.gemma4 import Gemma4
from warmstate.frontend.tool_formats.harmony import Harmony
from warmstate.frontend.tool_formats.json_list import JsonList
from warmstate.frontend.tool_formats.pythonic import Pythonic

SAMPLES = [json.loads(line) for line in (FIXTURES / "cases/replies.jsonl").read_text().splitlines()]
PROPERTIES = {
    "path": {"type": "string"},
    "code": {"type": "string"},
    "lines": {"type": "integer"},
    "force": {"type": "boolean"},
    "tags": {"type": "array"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "level": {"enum": ["1", 2]},
}
WRITE_TOOLS = [tool("write", {"type": "object", "properties": PROPERTIES})]


def read(pieces, in_reasoning=False, tools=WRITE_TOOLS, cut=False, **options):
    """Returns reasoning, text and calls. What a call streamed must be its arguments, or never close."""
    parser = make_parser(in_reasoning, tools, CallOptions(**options))
    parsed = [*map(parser.push, pieces), parser.push("", final=True, cut=cut)]
    calls, streamed = [call for each in parsed for call in each.calls], {}
    for piece in (piece for each in parsed for piece in each.call_deltas):
        streamed[piece.id] = streamed.get(piece.id, "") + piece.arguments
    for call in calls:
        assert json.loads(streamed.pop(call.id)) == call.arguments
    for unfinished in streamed.values():
        with pytest.raises(json.JSONDecodeError):
            json.loads(unfinished)
    reasoning, text = ("".join(getattr(each, name) for each in parsed) for name in ("reasoning", "text"))
    return reasoning, text, [call.arguments for call in calls]


def read_every_way(reply, **options):
    whole = read([reply], **options)
    for pieces in [list(reply), *([reply[:cut], reply[cut:]] for cut in range(len(reply)))]:
        assert read(pieces, **options) == whole, pieces
    return whole


A, B = {"path": "a"}, {"path": "b"}
NO_CALL = None  # The reply comes back as it is.


def calls(*arguments):
    return ("", "", list(arguments))


def gemma(body):
    return f"<|tool_call>{body}<tool_call|>".replace("~", '<|"|>')


def listed(body):
    return f"<|tool_call_start|>{body}<|tool_call_end|>"


def message(header, text):
    return f"<|channel|>{header}<|message|>{text}"


GEMMA_A, GEMMA_B = gemma("call:save{path:~a~}"), gemma("call:save{path:~b~}")
GEMMA = [
    ("<|channel>thought\nHm.\n\nYes.\n<channel|>Hello", ("Hm.\n\nYes.", "Hello", [])),
    ("<|channel><|channel>thought\n<channel|>Hello", ("", "Hello", [])),
    ("<|channel>thought<channel|>Hello<channel|>", ("", "Hello", [])),
    ("Hello<|channel>thought\n<channel|><channel|>", ("", "Hello", [])),
    ("<|channel>thought\nOne<channel|>A.<|channel>thought\nTwo<channel|> B.", ("One\n\nTwo", "A. B.", [])),
    ("<|channel>thought\nHello", ("Hello", "Hello", [])),
    ("thought\nHm.\n<channel|>Hello", ("Hm.", "Hello", [])),
    (f"thought\nHm.{GEMMA_A}", ("Hm.", "", [A])),
    ("thought\nbought\ncaught", NO_CALL),
    (
        gemma("call:save{count:~3~,labels:[1.10,true],path:007}"),
        calls({"count": 3, "labels": ["1.10", "true"], "path": "007"}),
    ),
    (
        gemma('call:save{count:~many~,labels:~["a"]~,path:None}'),
        calls({"count": "many", "labels": ["a"], "path": None}),
    ),
    ("<|tool_call>call:save{path:a</call></tool_call>", calls(A)),
    ("It opens with `<|channel>thought` and ends with `<channel|>`.", NO_CALL),
    ("<think>Not its own.</think> a <", NO_CALL),
    (f"<|channel>thought\nHm.{GEMMA_A}", ("Hm.", "", [A])),
    (f"<|channel>thought\nOr {GEMMA_B}?\n<channel|>{GEMMA_A}", (f"Or {GEMMA_B}?", "", [A])),
    (f"I will save it:{GEMMA_A}{GEMMA_B}", ("", "I will save it:", [A, B])),
    (f"{GEMMA_A}<|channel>thought\nAnd{GEMMA_B}", ("And", "", [A, B])),
    (f"Write `{GEMMA_A}` for that.", NO_CALL),
    (gemma("call:save{}"), calls({})),
    (
        gemma("call:save{path:~ a\\n'\"{,}<channel|><tool_call|>\n~}"),
        calls({"path": " a\\n'\"{,}<channel|><tool_call|>\n"}),
    ),
    (
        gemma("call:save{count:-7,options:{a:[1.5e3,true,None,null,{}],~b:c~:~~,'d-e':[]}}"),
        calls({"count": -7, "options": {"a": [1500.0, True, None, None, {}], "b:c": "", "d-e": []}}),
    ),
    (gemma("call:save{ \"path\": 'a, b: {c}', count: 1, }"), calls({"path": "a, b: {c}", "count": 1})),
    (gemma("call:save{path:my notes.txt}"), calls({"path": "my notes.txt"})),
    (gemma("call:save(path:~a~)") + gemma('call:save(path="b")'), calls(A, B)),
    (gemma(":save{path:~a~}") + gemma("call:google:mcp:save{path:~b~}"), calls(A, B)),
    (gemma("call:save{path:~a~") + gemma("call:save{path:~b~}}"), calls(A, B)),
    (GEMMA_A.removesuffix("<tool_call|>"), calls(A)),
    ("call:save{path:a}", NO_CALL),
    (gemma("call:other{path:~a~}"), NO_CALL),
    (gemma("call:save{path:~a~,path:~b~}"), NO_CALL),
    (gemma("call:save{path:~a~ count:1}"), NO_CALL),
    (gemma("call:save{path:~a}"), NO_CALL),
    (gemma("call:save{count:1e999}"), NO_CALL),
    (gemma("call:save{labels:" + "[" * 70 + "]" * 70 + "}"), NO_CALL),
]
LIST_A = listed("[save(path='a')]")
PYTHONIC = [
    ("<think>Hm.\nYes.</think>Hello", ("Hm.\nYes.", "Hello", [])),
    (f"<think>Or {LIST_A}?</think>Saving.{LIST_A}", (f"Or {LIST_A}?", "Saving.", [A])),
    (f"{LIST_A}Saving it now.", ("", "Saving it now.", [A])),
    (listed("[save(path='a'), save(), save(path=\"b\")]"), calls(A, {}, B)),
    (listed("[\n  save( path = 'a', ),\n  save(path='b'),\n]"), calls(A, B)),
    (listed("save(path='a')") + listed("[save(path='b')"), calls(A, B)),
    (LIST_A.removesuffix("<|tool_call_end|>"), calls(A)),
    (
        listed("[save(labels=['x', None, (1, .5)], options={\"a\": True, 'b': false, 'c': null})]"),
        calls({"labels": ["x", None, [1, 0.5]], "options": {"a": True, "b": False, "c": None}}),
    ),
    (
        listed(r"[save(path='a\n\'b\'\\ \d \u00e9\ud83d\ude42\x41 C:\users" + '\n"c")]\')]'),
        calls({"path": "a\n'b'\\ \\d é🙂A C:\\users\n\"c\")]"}),
    ),
    (listed("[save(path='''a 'b'\n''', count=2)]"), calls({"path": "a 'b'\n", "count": 2})),
    (listed("[save(path='it's print('hi')', count=2)]"), calls({"path": "it's print('hi')", "count": 2})),
    (listed("[save(path='open('/a', '')')]"), calls({"path": "open('/a', '')"})),
    (listed("[save(count='3', path=2031)]"), calls({"count": 3, "path": "2031"})),
    (listed("[save(path='a')</call>"), calls(A)),
    (listed("[save(path='')]"), calls({"path": ""})),
    (listed("[save(path='a'), other()]"), ("", "other()]<|tool_call_end|>", [A])),
    (f"```\n{LIST_A}\n```", NO_CALL),
    ("[save(path='a')]", NO_CALL),
    (listed("[save('a')]"), NO_CALL),
    (listed("[save(path=name)]"), NO_CALL),
    (listed("[save(path='a' + 'b')]"), NO_CALL),
    (listed("[save(path='split(' ') and more')]"), NO_CALL),
]
NEXT = "<|end|><|start|>assistant"
ANALYSIS = message("analysis", "Hm.") + NEXT
CALL_A = message("commentary to=functions.save <|constrain|>json", '{"path":"a"}')
EXAMPLE = f"```\n{ANALYSIS}{CALL_A}\n```"
HARMONY = [
    (ANALYSIS + message("final", " Hello\n"), ("Hm.", " Hello\n", [])),
    (ANALYSIS + ANALYSIS + message("final <|constrain|>json", "{}<|end|>"), ("Hm.\n\nHm.", "{}", [])),
    (
        message("commentary to=assistant<|channel|>analysis", "Hm.<|end|>\n") + message("final", "A"),
        ("Hm.", "A", []),
    ),
    (message("analysis", "Hm.") + message("final", "Hello"), ("Hm.", "Hello", [])),
    ("<|channel|>commentary??" + NEXT + ANALYSIS + message("final", "Hello"), ("Hm.", "Hello", [])),
    (ANALYSIS + "<|channel|>final Hello there", ("Hm.", "Hello there", [])),
    (ANALYSIS + "<|channel|>final" + " word" * 60, ("Hm.", "word" + " word" * 59, [])),
    (message("analysis", "Hello"), ("Hello", "Hello", [])),
    (" to be, or to=3 <", NO_CALL),
    (
        message("analysis", "Is <|end|> a tag?") + NEXT + message("final", EXAMPLE),
        ("Is <|end|> a tag?", EXAMPLE, []),
    ),
    (message("final", 'Use to=functions.save{"path": "a"}'), ("", 'Use to=functions.save{"path": "a"}', [])),
    (ANALYSIS + CALL_A, ("Hm.", "", [A])),
    (ANALYSIS + message("commentary", "I will save:") + NEXT + CALL_A, ("Hm.", "I will save:", [A])),
    (message("commentary", "One.") + NEXT + message("final", "Two."), ("", "One.\n\nTwo.", [])),
    (" to=functions.save" + message("commentary json", '{"path": "a"}'), calls(A)),
    (" to=functions.save" + message("analysis", '{\n  "path": "a"\n}'), calls(A)),
    (message("analysis to=functions.save code", '{"path": "a"}'), calls(A)),
    (message("commentary to=functions.save<|channel|>commentary<|constrain|>json", "{}"), calls({})),
    (message("commentary to=save", '{"path": "a"}'), calls(A)),
    (CALL_A + NEXT + CALL_A.replace('"a"', '"b"') + "<|end|>", calls(A, B)),
    (CALL_A.replace('"a"', f'"{NEXT}"') + "}", calls({"path": NEXT})),
    (ANALYSIS + message("analysis to=python code", "print(1)"), ("Hm.", "to=python print(1)", [])),
    (CALL_A.replace("save", "other"), ("", CALL_A.replace("save", "other").partition(" ")[2], [])),
    (CALL_A[:-2], ("", CALL_A[:-2].partition(" ")[2], [])),
]
ITEM_A, ITEM_B = (JsonList().item("save", each) for each in (A, B))
JSON_LIST = [
    (f"<think>Hm.</think>So:\n<TOOLCALL>[{ITEM_A}, {ITEM_B}]</TOOLCALL>\n", ("Hm.", "So:", [A, B])),
    (f"<TOOLCALL>\n[\n  {ITEM_A},\n  {ITEM_B},\n]\n</TOOLCALL>", calls(A, B)),
    (f"<TOOLCALL>{ITEM_A}</TOOLCALL><TOOLCALL>[{ITEM_B}]", calls(A, B)),
    (f"<TOOLCALL>[{ITEM_A}, {{1}}]", ("", "{1}]", [A])),
    (f"Write `<TOOLCALL>[{ITEM_A}]</TOOLCALL>` for that.", NO_CALL),
    ("<TOOLCALL>[]</TOOLCALL>", NO_CALL),
    (f"<TOOLCALL>[{ITEM_A.replace('save', 'other')}]</TOOLCALL>", NO_CALL),
]
UNTIDY = {Gemma4(): GEMMA, Pythonic(): PYTHONIC, Harmony(): HARMONY, JsonList(): JSON_LIST}
