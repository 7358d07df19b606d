"""These are replies as models really write them, with helpers that parse a reply in any chunks."""

import json

import pytest

from tests.support import FIXTURES
from tests.support.protocols import tool
from warmstate.frontend.output.calls import CallOptions
from warmstate.frontend.output.parser import make_parser
from warmstate.frontend.tool_formats.atem import Atem
from warmstate.frontend.tool_formats.gemma4 import Gemma4
from warmstate.frontend.tool_formats.harmony import Harmony
from warmstate.frontend.tool_formats.inkling import Inkling
from warmstate.frontend.tool_formats.json_list import Granite3, JsonList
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
GRANITE = [
    (f"So:\n<|tool_call|>[{ITEM_A}, {ITEM_B}]", ("", "So:", [A, B])),
    (f"<|tool_call|>\n[\n  {ITEM_A},\n  {ITEM_B}\n]\n", calls(A, B)),
    (f"[{ITEM_A}, {ITEM_B}]", calls(A, B)),
    (f"[{ITEM_A}] is an example.", NO_CALL),
    ("<|tool_call|>[]", NO_CALL),
]


def block(kind, text, name=""):
    return f"<|message_model|>{name}<|content_{kind}|>{text}<|end_message|>"


def invoked(arguments, name="save"):
    return block("invoke_tool_json", f'{{"name":"save","args":{arguments}}}', name)


THOUGHT, INVOKED_A, INVOKED_B = block("thinking", "Hm."), invoked('{"path":"a"}'), invoked('{"path":"b"}')
INKLING = [
    (THOUGHT + block("text", " Hello\n"), ("Hm.", " Hello\n", [])),
    (THOUGHT + block("text", "A.") + THOUGHT + block("text", "B."), ("Hm.\n\nHm.", "A.\n\nB.", [])),
    (THOUGHT.removesuffix("<|end_message|>") + block("text", "Hello"), ("Hm.", "Hello", [])),
    (THOUGHT + "\n<|content_text|>Hello", ("Hm.", "Hello", [])),
    (THOUGHT + "<|message_model|>Hello there<|end_message|>", ("Hm.", "Hello there", [])),
    (THOUGHT, ("Hm.", "Hm.", [])),
    ("Hello<|end_message|>" + INVOKED_A, ("", "Hello", [A])),
    (
        block("thinking", "Is <|end_message|> or <|message_model|> a tag?")
        + block("text", f"```\n{INVOKED_A}\n```"),
        ("Is <|end_message|> or <|message_model|> a tag?", f"```\n{INVOKED_A}\n```", []),
    ),
    (THOUGHT + block("text", "I will save:") + INVOKED_A + INVOKED_B, ("Hm.", "I will save:", [A, B])),
    (INVOKED_A + THOUGHT + INVOKED_B + block("text", "Done."), ("Hm.", "Done.", [A, B])),
    (invoked('{"path":"a"}', name="") + invoked('{"path":"b"}', name="other"), calls(A, B)),
    (block("invoke_tool_json", ITEM_A) + invoked("{'path': 'b'}"), calls(A, B)),
    (invoked('{"path":"a"') + invoked('{"path":"b"}}'), calls(A, B)),
    (INVOKED_A.removesuffix("<|end_message|>") + INVOKED_B.removesuffix("<|end_message|>"), calls(A, B)),
    (invoked(json.dumps({"path": THOUGHT, "count": "3"})), calls({"path": THOUGHT, "count": 3})),
    (block("invoke_tool_json", '{"name":"other"}'), ("", '<|content_invoke_tool_json|>{"name":"other"}', [])),
]


def sent(recipient, text):
    return f" to={recipient}<|message|>{text}"


def parameter(key, value):
    return f'<atem:parameter name="{key}">{value}</atem:parameter>\n'


def atem(*bodies, name="save"):
    invokes = "".join(f'<atem:invoke name="{name}">\n{body}</atem:invoke>\n' for body in bodies)
    return f"<atem:function_calls>\n{invokes}</atem:function_calls>"


THEN = "<|eom|><|start|>assistant"
TO_SELF, PATH_A, PATH_B = sent("self", "Hm.") + THEN, parameter("path", "a"), parameter("path", "b")
ATEM_A, ATEM_B = sent("save", atem(PATH_A)), sent("save", atem(PATH_B))
UNCLOSED = PATH_A.replace("</atem:parameter>", "")
ATEM = [
    (TO_SELF + sent("user", " Hello\n"), ("Hm.", " Hello\n", [])),
    (TO_SELF + TO_SELF + "<|message|>Hello<|eom|>", ("Hm.\n\nHm.", "Hello", [])),
    (TO_SELF.replace("<|eom|>", "") + " to=user Hello there", ("Hm.", "Hello there", [])),
    (sent("self", "Hello"), ("Hello", "Hello", [])),
    (sent("self", f"Or {atem(PATH_B)}?") + THEN + ATEM_A, (f"Or {atem(PATH_B)}?", "", [A])),
    (sent("user", f"Write:\n{atem(PATH_A)}"), ("", f"Write:\n{atem(PATH_A)}", [])),
    (TO_SELF + sent("user", "I will save:") + THEN + ATEM_A + THEN + ATEM_B, ("Hm.", "I will save:", [A, B])),
    (sent("save", atem(PATH_A, "", PATH_B)), calls(A, {}, B)),
    (sent("save.save", atem(PATH_A, name="save.save")), calls(A)),
    (atem(PATH_A).replace("\n", "").replace('"', "'"), calls(A)),
    (ATEM_A.replace("<atem:function_calls>", "") + THEN + ATEM_B, calls(A, B)),
    (
        ATEM_A.removesuffix("</atem:function_calls>") + THEN + ATEM_B.replace("</atem:invoke>", ""),
        calls(A, B),
    ),
    (sent("save", atem(PATH_A + "</atem:invoke>")) + "</atem:function_calls>", calls(A)),
    (sent("save", atem(UNCLOSED)), calls(A)),
    (
        sent(
            "save", atem(parameter("path", f" {ATEM_B}{THEN}</atem:parameter>.\n") + parameter("count", "3"))
        ),
        calls({"path": f" {ATEM_B}{THEN}</atem:parameter>.\n", "count": 3}),
    ),
    *(
        (sent("save", text), ("", text, []))
        for text in (
            atem(PATH_A, name="other"),
            atem(PATH_A + PATH_B),
            atem(UNCLOSED + parameter("count", 3)),
        )
    ),
]
UNTIDY = {Gemma4(): GEMMA, Pythonic(): PYTHONIC, Harmony(): HARMONY, JsonList(): JSON_LIST}
UNTIDY |= {Granite3(): GRANITE, Inkling(): INKLING, Atem(): ATEM}
