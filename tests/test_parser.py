"""Recorded replies, cut at every possible point."""

import pytest

from warmstate.chat.parser import ReplyParser
from warmstate.chat.tokenizer import TextStream, Tokenizer

PROPERTIES = {
    "path": {"type": "string"},
    "code": {"type": "string"},
    "lines": {"type": "integer"},
    "force": {"type": "boolean"},
    "tags": {"type": "array"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "write", "parameters": {"type": "object", "properties": PROPERTIES}},
    }
]
CODE = "    if a < b:\n\n        return '</tool_call> </parameter> x'\n"


def xml(**values):
    parameters = "".join(f"<parameter={name}>\n{value}\n</parameter>\n" for name, value in values.items())
    return f"<tool_call>\n<function=write>\n{parameters}</function>\n</tool_call>"


BROKEN = "<tool_call>\n<function=write>\n<parameter=path>\na\n</function>\n</tool_call>"
CASES = [
    (False, " plain <b>text</b> <tool \n", ("", " plain <b>text</b> <tool \n", [])),
    (True, "Hm.\n\nYes.\n</think>\n\n  Hello", ("Hm.\n\nYes.", "  Hello", [])),
    (False, "<think>\nHm.\n</think>\n\nHello", ("Hm.", "Hello", [])),
    (True, "never ends </thi", ("never ends </thi", "", [])),
    (False, "Writing.\n\n" + xml(path="42", code=CODE), ("", "Writing.", [{"path": "42", "code": CODE}])),
    (
        True,
        "Two.\n</think>\n\n"
        + xml(lines=3, force=True)
        + "\n"
        + xml(tags='["a", 1]', note="null", force="false")
        + "\n",
        ("Two.", "", [{"lines": 3, "force": True}, {"tags": ["a", 1], "note": None, "force": False}]),
    ),
    (False, xml(note="7", path="", lines="NaN"), ("", "", [{"note": "7", "path": "", "lines": "NaN"}])),
    (
        False,
        '<tool_call>\n{"name": "write", "arguments": {"code": "</tool_call>"}}\n</tool_call>',
        ("", "", [{"code": "</tool_call>"}]),
    ),
    (False, "See: " + BROKEN, ("", "See: " + BROKEN, [])),
    (False, BROKEN + "\n" + xml(path="b"), ("", BROKEN, [{"path": "b"}])),
    (False, '<tool_call>\n{"name": 1}\n</tool_call>', ("", '<tool_call>\n{"name": 1}\n</tool_call>', [])),
    (False, "Cut\n" + xml(path="a")[:-20], ("", "Cut\n" + xml(path="a")[:-20], [])),
]


@pytest.mark.parametrize(("in_reasoning", "reply", "expected"), CASES)
def test_a_reply_parses_the_same_however_it_is_cut(in_reasoning, reply, expected):
    for pieces in [list(reply), *([reply[:cut], reply[cut:]] for cut in range(len(reply) + 1))]:
        parser = ReplyParser(in_reasoning, TOOLS)
        parsed = [*map(parser.push, pieces), parser.push("", final=True)]
        calls = [call.arguments for each in parsed for call in each.calls]
        assert (
            "".join(each.reasoning for each in parsed),
            "".join(each.text for each in parsed),
            calls,
        ) == expected


def test_without_tools_a_call_is_text():
    assert ReplyParser(False, []).push(xml(path="a"), final=True).text == xml(path="a")


def test_streamed_text_holds_back_half_characters_and_stop_strings(model):
    tokenizer, text = Tokenizer(model("tiny")), "naïve 日本語 🙂 stop sto STOP here"
    tokens = tokenizer.encode(text).ids
    assert b"".join(map(tokenizer.token_bytes, tokens)) == text.encode()
    stream = TextStream(tokenizer, ())
    assert "".join(map(stream.push, tokens)) == text
    stream, said = TextStream(tokenizer, ("to ST", "never")), ""
    while stream.stopped_by is None:
        said += stream.push(tokens.pop(0))
    assert said == "naïve 日本語 🙂 stop s"
