"""The parser reads untidy XML and JSON replies alike, wherever the stream is cut."""

import json
import random

import pytest

from tests.support.chats import slow
from tests.support.protocols import xml_call
from tests.support.replies import SAMPLES, WRITE_TOOLS, read, read_every_way
from warmstate.frontend.output.calls import CallOptions
from warmstate.frontend.output.parser import make_parser
from warmstate.frontend.output.text_stream import StopStrings, TextStream
from warmstate.frontend.tool_formats.json_tags import JsonTags
from warmstate.frontend.tool_formats.llama3 import Llama3
from warmstate.frontend.tool_formats.qwen_xml import QwenXml

CODE = "    if a < b:\n\n        return '</tool_call> </parameter> x'\n"


def xml(**values):
    return xml_call("write", **values)


def tagged(body):
    return f"<tool_call>\n{body}\n</tool_call>"


@pytest.mark.parametrize("case", SAMPLES, ids=lambda case: case["name"])
def test_the_reported_replies(case):
    _, text, calls = read_every_way(case["text"], in_reasoning=case["in_reasoning"], tools=case["tools"])
    assert calls == case["expected"]["calls"]
    assert text == case["expected"]["content"] if "content" in case["expected"] else "<" not in text


A, B = xml(path="a"), xml(path="b")
UNCLOSED = A.replace("</parameter>\n", "")
REASONING = [
    ("Hm.\n\nYes.\n</think>\n\n  Hello", ("Hm.\n\nYes.", "  Hello", [])),
    ("never ends </thi", ("never ends </thi", "never ends </thi", [])),
    (f"Try\n{A}\nNo.\n{B}\n", (f"Try\n{A}\nNo.", "", [{"path": "b"}])),
    (f"Try\n{A}\nNo.", (f"Try\n{A}\nNo.", f"Try\n{A}\nNo.", [])),
    (f"Half {A[:40]}\n</think>\n\nOK", (f"Half {A[:40]}", "OK", [])),
    (f"Both.\n{A}\n{B}\n</think>\n\n", ("Both.", "", [{"path": "a"}, {"path": "b"}])),
    (f"Or\n{A}\n</think>\n\nNo.", (f"Or\n{A}", "No.", [])),
    (f"Or\n{A}\nNo.\n</think>\n\n", (f"Or\n{A}\nNo.", "", [])),
    (f"Both.\n{A}\n{B}", ("Both.", "", [{"path": "a"}, {"path": "b"}])),
]


@pytest.mark.parametrize(("reply", "expected"), REASONING)
def test_reasoning_is_split_from_text_and_calls(reply, expected):
    assert read_every_way(reply, in_reasoning=True) == expected
    assert read_every_way(f"<think>\n{reply}") == expected


CALLS = [
    ("Writing.\n\n" + xml(path="42", code=CODE), "Writing.", [{"path": "42", "code": CODE}]),
    (
        xml(lines=3, force="True") + "\n" + xml(tags='["a", 1]', note="null", force="false") + "\n",
        "",
        [{"lines": 3, "force": True}, {"tags": ["a", 1], "note": None, "force": False}],
    ),
    (xml(note="7", path="", lines="NaN"), "", [{"note": "7", "path": "", "lines": "NaN"}]),
    (xml(level="1") + xml(level="2", note="None"), "", [{"level": "1"}, {"level": 2, "note": None}]),
    (xml(tags="('a', null, {'b': False},)"), "", [{"tags": ["a", None, {"b": False}]}]),
    (xml(), "", [{}]),
    (xml(unknown="1", path="a"), "", [{"unknown": 1, "path": "a"}]),
    ("See: " + UNCLOSED, "See:", [{"path": "a"}]),
    (f"{UNCLOSED}\n{B}", "", [{"path": "a"}, {"path": "b"}]),
    (A.removesuffix("\n</function>\n</tool_call>") + "\n" + B, "", [{"path": "a"}, {"path": "b"}]),
    (A.replace("</function>\n", ""), "", [{"path": "a"}]),
    (f"<tool_call>\n{A}\n</tool_call>", "", [{"path": "a"}]),
    (f"{A}\nThen:\n{B}\nDone.", "\nThen:\nDone.", [{"path": "a"}, {"path": "b"}]),
    (f"{A}\nIt ends with </function>.", "\nIt ends with </function>.", [{"path": "a"}]),
    (xml(path="a", lines=2).replace("\n", ""), "", [{"path": "a", "lines": 2}]),
    (xml(path="a", lines=2).replace("\n<p", "\n\n  <p"), "", [{"path": "a", "lines": 2}]),
    (xml(path="a", lines=2).replace("\n</p", "\n  </p"), "", [{"path": "a", "lines": 2}]),
    (xml(path="a", code="a").replace("=code", "=path"), "", [{"path": "a"}]),
    (
        xml(path="a", lines=2).replace("</parameter>", "</parameter>\n</invoke>"),
        "",
        [{"path": "a", "lines": 2}],
    ),
    (A.replace("</function>", "</invoke>") + "\n" + B, "", [{"path": "a"}, {"path": "b"}]),
    (A.replace("</function>", "</function>\n</function_calls>"), "", [{"path": "a"}]),
    (A.replace("</function>\n</tool_call>", "</write>\n</tool>"), "", [{"path": "a"}]),
    (A.replace("</parameter>", "</path>"), "", [{"path": "a"}]),
    (xml(path="a", code="b").replace("</parameter>", "</param>"), "", [{"path": "a", "code": "b"}]),
    (xml().replace("</function>", "</parameters>\n</function>"), "", [{}]),
    (xml(code="<p>\n</p>").replace("</parameter>\n", ""), "", [{"code": "<p>\n</p>"}]),
    (xml(code="a\n</code>"), "", [{"code": "a\n</code>"}]),
    (tagged('{"name": "write", "arguments": {"path": "a"}}\n</invoke>'), "", [{"path": "a"}]),
    (tagged('{"name": "write", "arguments": {"lines": "3", "path": 7}}'), "", [{"lines": 3, "path": "7"}]),
    (f"`<tool_call>` opens one:\n{A}", "`<tool_call>` opens one:", [{"path": "a"}]),
    (f"```\n{A}\n```\nSo:\n{B}", f"```\n{A}\n```\nSo:", [{"path": "b"}]),
    (tagged('{"name": "write", "arguments": {"code": "</tool_call>"}}'), "", [{"code": "</tool_call>"}]),
]


@pytest.mark.parametrize(("reply", "text", "calls"), CALLS)
def test_xml_calls_are_read_tolerantly(reply, text, calls):
    assert read_every_way(reply) == ("", text, calls)


VALUES = [
    f"{A}",
    f"Two:\n{A}\n{B}\n",
    xml(code=xml(path="deep")),
    "<function=f>\n<parameter=p>\n",
    "a\r\n</function>\r",
    A[-40:] + "\nmore",
    "<parameter=path>\n1\n</parameter>",
    "Like\n<parameter=note>\n1\n</parameter>\nthat",
    "<parameter=x>\n1\n</parameter>\n<parameter=y>\n2\n</parameter>\n",
    "</parameter>",
    "x\n</function>\n</tool_call>",
    "\n\n</think>\n",
]


@pytest.mark.parametrize("value", [*VALUES[::3], *slow(*VALUES[1::3], *VALUES[2::3])])
def test_a_value_that_quotes_markup_stays_a_value(value):
    calls = [{"code": value, "path": "p"}, {"lines": 1, "code": value}]
    for chosen in (calls[:1], calls[1:], calls):
        assert read_every_way("\n".join(xml(**each) for each in chosen)) == ("", "", chosen)


PROSE = [
    " plain <b>text</b> <tool \n",
    "The tag <tool_call> opens a call, and <function=write> names it.",
    f"Write `{xml().replace(chr(10), '')}` to call it.",
    f"For example:\n```xml\n{A}\n```",
    "<function=write>\n</function>\nis the shortest.",
    "<function=wri<parameter=path>\na",
    "Hm.\n<function=\n\nwrite>",
    xml_call("other", code=A),
    xml(path="a", code="b").replace("=code", "=path"),
    tagged('{"name": 1}'),
    tagged('{"name": "wr\n<tool_call>\n<function=write>\n<parameter=ite", "arguments": {}}'),
    tagged('{"name": "write", "args": {"path": "a"}}'),
    tagged('{"name": "write", "arguments": {"path": "a", "path": "b"}}'),
    "Stopped\n" + A[:-40],
    A.replace("</function>", "stray\n</function>"),
    xml(path="a", code="b").replace("<parameter=code>", "stray\n<parameter=code>"),
    xml(code=B).removesuffix("\n</parameter>\n</function>\n</tool_call>"),
    '{"name": "write"}',
    '{"name": "Alice", "arguments": {}}',
]


@pytest.mark.parametrize("tool_format", [QwenXml(), JsonTags()])
@pytest.mark.parametrize("reply", PROSE)
def test_what_is_no_call_comes_back_as_it_was_written(reply, tool_format):
    assert read_every_way(reply, tool_format=tool_format) == ("", reply, [])


JSON_BODIES = [
    r'{"name": "write", "arguments": {"code": "é\u00e9\ud83d\ude42\n\"}", "lines": 2, "tags": [{}]}}',
    r'{"arguments":{"code":"éé🙂\n\"}","lines":2,"tags":[{}]},"name":"write"}',
    "{'name': 'write', 'parameters': {'code': 'éé🙂\\n\"}', 'lines': 2, 'tags': [{},],}}",
    '{"name": "write", "arguments": {"code": "éé🙂\n\\"}", "lines": 2, "tags": [{}]}',
    json.dumps({"name": "write", "arguments": json.dumps({"code": 'éé🙂\n"}', "lines": 2, "tags": [{}]})}),
]


@pytest.mark.parametrize("body", JSON_BODIES)
def test_json_calls_are_read_tolerantly(body):
    expected = ("", "", [{"code": 'éé🙂\n"}', "lines": 2, "tags": [{}]}])
    for reply in (tagged(body), f"<tool_call>{body}", tagged(tagged(body))):
        assert read_every_way(reply, tool_format=JsonTags()) == expected
    assert read_every_way(f"<|python_tag|>{body}", tool_format=Llama3()) == expected


def test_json_calls_without_an_opener():
    call = Llama3().body("write", {"path": "a"})
    assert read_every_way(f"{call}; {call}", tool_format=Llama3()) == ("", "", [{"path": "a"}] * 2)
    assert read_every_way(f"So:\n{call}\n</tool_call>", tool_format=JsonTags()) == (
        "",
        "So:",
        [{"path": "a"}],
    )
    for prose in (f"Send {call}", f"Send\n{call}\nnext.", '{"name": "Alice", "age": 3}'):
        assert read_every_way(prose, tool_format=Llama3()) == ("", prose, [])


@pytest.mark.parametrize("tool_format", [QwenXml(), JsonTags(), Llama3()])
def test_a_call_cut_by_the_limit_is_absent_and_leaves_no_markup(tool_format):
    calls = [{"path": "a", "lines": 12}, {"code": f"Like:\n{tool_format.write('write', {'path': 'b'})}\nSo."}]
    reply = "\n".join(tool_format.write("write", each) for each in calls)
    counts = []
    for length in range(2, len(reply) + 1):
        _, text, found = read(reply[:length], cut=True, tool_format=tool_format)
        assert (text, found) == ("", calls[: len(found)]), reply[:length]
        counts.append(len(found))
    assert counts == sorted(counts) and counts[-1] == 2


@pytest.mark.parametrize("tool_format", [QwenXml(), JsonTags(), Llama3()])
def test_a_string_streams_before_its_call_ends(tool_format):
    reply = tool_format.write("write", {"lines": 1, "code": "one two three"}).partition(" three")[0]
    parser = make_parser(False, WRITE_TOOLS, CallOptions(tool_format))
    sent = "".join(piece.arguments for each in reply for piece in parser.push(each).call_deltas)
    assert sent == '{"lines": 1, "code": "one two'


@pytest.mark.parametrize("tool_format", [QwenXml(), JsonTags(), Llama3()])
def test_any_jumble_reads_the_same_however_it_is_cut(tool_format):
    call = tool_format.write("write", {"path": "a", "lines": 1, "tags": ["é"]})
    pieces = [call, *call.splitlines(keepends=True), call[:30], call[30:], tool_format.opener]
    pieces += ["<think>", "</think>", "\n", " ", "x", "`", "\n```\n", "\\", '"', "'", "}", ";", "<"]
    pieces += ["</function>", "<parameter=code>\n"]
    for _ in range(500):
        reply = "".join(random.choices(pieces, k=random.randrange(9)))
        options = {name: random.random() < 0.3 for name in ("in_reasoning", "cut", "single", "first_only")}
        options["tool_format"] = tool_format
        assert read(reply, **options) == read([reply], **options), (reply, options)


def test_a_cut_json_answer_is_not_taken_for_a_call():
    reply = '{"name": "Alice", "about": "She'
    assert read_every_way(reply, cut=True, tool_format=Llama3()) == ("", reply, [])


def test_options():
    assert read([A], tools=[]) == ("", A, [])
    assert read([f"{A}\n{B}"], single=True) == ("", "", [{"path": "a"}])
    formatted = json.dumps({"text": "a" + xml().replace("\n", "")})
    assert read_every_way(formatted, first_only=True) == ("", formatted, [])


@pytest.mark.parametrize("text", ["naïve 日本語 🙂", *("\ufffd" * count + "🙂\ufffd" for count in range(12))])
def test_no_character_is_lost_or_split(tokenizer, text):
    tokens, stream = tokenizer.encode(text).ids, TextStream(tokenizer)
    assert b"".join(map(tokenizer.token_bytes, tokens)) == text.encode()
    assert "".join(map(stream.push, tokens)) == text


def test_the_start_of_a_stop_string_is_held_back():
    stops, pieces, said = StopStrings(("to ST", "never")), list("stop sto STOP here"), ""
    while stops.stopped_by is None:
        said += stops.push(pieces.pop(0))
    assert said == "stop s"
