"""`warm` and `replay` read a saved body as the server would."""

import json

import pytest

from tests.support.servers import Server, run_cli, words
from warmstate.errors import RequestError
from warmstate.protocols.saved_requests import read_request, read_saved

SCHEMA = {"type": "object", "properties": {"q": {"type": "string"}}}


def bodies():
    """Returns bodies for every route, each with text of its own."""
    question = {"role": "user", "content": "When?"}
    call = {"type": "tool_use", "id": "1", "name": "find", "input": {"q": "x"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": words(50)}
    loop = [question, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    loop += [{"role": "assistant", "content": "At six."}, question]
    return [
        ("/v1/messages", {"system": words(300), "messages": [question], "max_tokens": 1}),
        (
            "/v1/messages",
            {"tools": [{"name": "find", "input_schema": SCHEMA}], "messages": loop, "max_tokens": 1},
        ),
        ("/v1/responses", {"instructions": words(300), "input": "When?", "max_output_tokens": 1}),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": words(300)}], "max_tokens": 1}),
        ("/v1/completions", {"prompt": words(300), "max_tokens": 1}),
    ]


@pytest.mark.slow
def test_bodies_of_every_protocol_are_warmed_and_counted_as_they_are_served(model, tmp_path):
    bare, batched = bodies(), [each for each in bodies() if "tools" not in each[1]]
    records = [body for _, body in bare]
    records += [{"custom_id": "1", "params": batched[0][1]}]
    records += [{"custom_id": "1", "method": "POST", "url": url, "body": body} for url, body in batched[1:]]
    file, disk = tmp_path / "requests.jsonl", tmp_path / "disk"
    file.write_text("\n".join(map(json.dumps, records)))
    warmed = run_cli("warm", model("tiny"), file, "--cache-dir", disk)
    assert warmed.returncode == 0, warmed.stderr
    with Server(model("tiny"), "--cache-dir", disk) as server:
        reports = [server.post(url, **body)["warmstate"] for url, body in bare + batched]
    for report in reports:
        assert report["tier"] == "disk" and report["restored_tokens"] > report["prompt_tokens"] - 16
    replayed = run_cli("replay", file, "--model", model("tiny"), "--cache-memory", "1GiB", "--json")
    assert json.loads(replayed.stdout)["prompt_tokens"] == sum(report["prompt_tokens"] for report in reports)


def test_a_body_reads_the_same_bare_and_in_a_batch_file():
    for url, body in bodies():
        assert read_request(body) == read_request({"url": url, "body": body})
    roles = [message.role for message in read_request(bodies()[1][1]).input.messages]
    assert roles == ["user", "assistant", "tool", "assistant", "user"]


def test_a_system_field_is_never_dropped():
    messages = [{"role": "user", "content": "a"}, {"role": "tool", "content": "b"}]
    conversation = read_request({"system": "rules", "messages": messages}).input
    assert [message.content for message in conversation.messages] == ["rules", "a", "b"]


def test_a_text_file_holds_prompts_unless_it_holds_requests(tmp_path):
    path = tmp_path / "file.txt"
    for text, expected in {
        '{"a": 1}\nplain': ['{"a": 1}', "plain"],
        '{"prompt": "x"}': [{"prompt": "x"}],
    }.items():
        path.write_text(text)
        assert [record for _, record in read_saved(path)] == expected


@pytest.mark.parametrize(
    "record",
    [
        7,
        {},
        {"messages": 7, "system": "x"},
        {"messages": [], "thinking": 7},
        {"input": 7},
        {"system": 7, "messages": []},
    ],
)
def test_a_bad_record_is_a_request_error(record):
    with pytest.raises(RequestError):
        read_request(record)
