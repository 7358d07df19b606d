"""The parsers read untidy replies in each tool format, wherever they are cut."""

import pytest

from tests.support.random_schemas import written
from tests.support.replies import SAMPLES, UNTIDY, read, read_every_way
from warmstate.frontend.output.calls import CallOptions
from warmstate.frontend.output.parser import make_parser

TOOLS = SAMPLES[0]["tools"]
each_tool_format = pytest.mark.parametrize("tool_format", UNTIDY, ids=lambda each: type(each).__name__)


@each_tool_format
def test_replies_tidy_and_untidy(tool_format):
    for reply, expected in UNTIDY[tool_format]:
        assert read_every_way(reply, tools=TOOLS, tool_format=tool_format) == (expected or ("", reply, [])), (
            reply
        )


@each_tool_format
def test_a_cut_reply_shows_no_markup_and_no_half_call(tool_format):
    arguments = {"count": 12, "labels": ["x"], "path": "a"}
    opening = f"{tool_format.reasoning_tags.start}Hm.{tool_format.reasoning_tags.end}"
    said = f"{tool_format.text_start}So.{tool_format.text_end}"
    reply = opening + said + written(tool_format, "save", arguments)
    for end in range(len(opening) + 2, len(reply) + 1):
        reasoning, text, found = read([reply[:end]], tools=TOOLS, cut=True, tool_format=tool_format)
        assert reasoning == "Hm." and "So.<".startswith(text) and found in ([], [arguments]), reply[:end]
    assert found == [arguments]


@each_tool_format
def test_a_string_streams_as_it_is_written(tool_format):
    before, after = tool_format.write("save", {"count": 1, "path": "HERE"}).split("HERE")
    parser = make_parser(False, TOOLS, CallOptions(tool_format))
    pieces = [
        "".join(delta.arguments for delta in parser.push(text).call_deltas)
        for text in (before + "one", " two", " é", after)
    ]
    assert pieces == ['{"count": 1, "path": "one', " two", " é", '"}']


@each_tool_format
def test_an_answer_with_a_format_may_hold_any_tags(tool_format):
    answer = (
        f'"{tool_format.reasoning_tags.end}{tool_format.reasoning_tags.start}{tool_format.write("save", {})}"'
    )
    reply = tool_format.text_start + answer
    for each in (reply, reply + tool_format.answer_end):
        assert read_every_way(each, tools=TOOLS, tool_format=tool_format, first_only=True) == ("", answer, [])
