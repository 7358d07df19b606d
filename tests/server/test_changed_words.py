"""`--explain-text` shows callers the words that broke their cache, and nobody else's."""

import json

import httpx
import pytest

from tests.support.servers import Server, run_cli, words

KEYS = ("first-key", "second-key")


@pytest.fixture(scope="module")
def explaining(model):
    flags = ["--explain-text", "--cache-memory", "64MiB", "--api-key", KEYS[0], "--api-key", KEYS[1]]
    with Server(model("tiny"), *flags, key=KEYS[0]) as server:
        yield server


def miss(server, earlier, new, **fields):
    """Sends two prompts that differ only in these words, and returns the second's id."""
    before, after = words(80), words(80)
    for changing in (earlier, new):
        answer = server.chat([{"role": "user", "content": f"{before} ({changing}) {after}"}], **fields)
    return answer["id"]


def described(server, request_id, **query):
    return server.http.get("/v1/cache", params={"request": request_id, **query}).json()["request"]


def why(server, *arguments):
    return run_cli("why", *arguments, "--url", server.url, "--api-key", KEYS[0])


@pytest.mark.parametrize(
    ("earlier", "new", "marked"),
    [
        ("at 09:14 today", "at 09:15 today", ("14", "15")),
        ("a b", "a  b", ("", " ")),
        ("so very cold", "so cold", ("very ", "")),
        ("今天是周一 🙂", "今天是周二 🙃", ("今天是周一 🙂", "今天是周二 🙃")),
    ],
)
def test_only_the_words_that_changed_are_marked(explaining, earlier, new, marked):
    found = described(explaining, miss(explaining, earlier, new))["difference"]
    assert (found["earlier"], found["new"]) == marked
    assert f"({earlier})" in found["before"] + found["earlier"] + found["after"]
    assert f"({new})" in found["before"] + found["new"] + found["after"]


def test_reordered_tools_are_shown(explaining):
    tools = [
        {"type": "function", "function": {"name": name, "description": words(20)}} for name in ("ls", "cat")
    ]
    messages = [{"role": "user", "content": words(20)}]
    explaining.chat(messages, tools=tools)
    found = described(explaining, explaining.chat(messages, tools=tools[::-1])["id"])["difference"]
    assert "ls" in found["earlier"] + found["after"] and found["new"].startswith("cat")


def test_the_same_text_in_other_tokens_is_called_the_same(explaining):
    start, end = (explaining.post("/tokenize", content=" " + words(length))["tokens"] for length in (60, 200))
    for pieces in ([" world"], [" wor", "ld"]):
        middle = [
            token for piece in pieces for token in explaining.post("/tokenize", content=piece)["tokens"]
        ]
        answer = explaining.complete([*start, *middle, *end])
    assert "The text is the same" in why(explaining, answer["id"]).stdout


def test_words_reach_only_the_caller_with_their_key_and_salt_until_they_are_deleted(explaining):
    request_id = miss(explaining, "apple", "pear", cache_salt="mine")
    assert described(explaining, request_id, cache_salt="mine")["difference"]["earlier"] == "apple"
    assert "earlier: " in why(explaining, request_id, "--cache-salt", "mine").stdout
    for salt in ("", "yours"):
        assert "cache_salt" in described(explaining, request_id, cache_salt=salt)["no_difference"]
    query = {"request": request_id, "cache_salt": "mine"}
    other = httpx.get(f"{explaining.url}/v1/cache", params=query, headers={"x-api-key": KEYS[1]})
    assert other.json()["request"] is None and other.json()["causes"] == []
    assert "apple" not in json.dumps(explaining.cache()) + explaining.log
    explaining.http.delete("/v1/cache")
    assert "deleted" in described(explaining, request_id, cache_salt="mine")["no_difference"]


def test_without_the_flag_no_word_is_shown(server):
    request_id = miss(server, "apple", "pear")
    answer = server.http.get("/v1/cache", params={"request": request_id})
    assert "apple" not in answer.text and "pear" not in answer.text
    assert "--explain-text" in answer.json()["request"]["no_difference"]


def test_why_prints_the_last_miss_as_text_and_the_costliest_causes(explaining):
    request_id = miss(explaining, "red", "\x1b[2J\nblue")
    explaining.complete(words(3), cache_salt="new text")
    first, earlier, new, _, _, cause, *_ = why(explaining).stdout.splitlines()
    assert first.startswith(f"{request_id}: reused") and first.endswith("(diverged in message 0)")
    assert "([-red-])" in earlier and "({+\\x1b[2J↵blue+})" in new
    costliest = explaining.cache()["causes"][0]
    assert costliest["reason"] == "diverged" and f"{costliest['tokens']:,} tokens" in cause
    unknown = why(explaining, "chatcmpl-none")
    assert unknown.returncode == 1 and "not among the recent requests" in unknown.stderr


def test_new_questions_on_one_system_message_are_no_loss(explaining):
    def costs():
        return {each["reason"]: each["tokens"] for each in explaining.cache()["causes"]}.get("diverged", 0)

    def ask(question):
        messages = [
            {"role": "system", "content": rules},
            {"role": "user", "content": f"{question} {words(100)}"},
        ]
        return explaining.chat(messages)["warmstate"]["reason"]

    rules = words(300)
    ask("Why")
    before = costs()
    assert ask("How") == ask("When") == "diverged" and costs() == before
    miss(explaining, "one", "two")
    assert costs() > before + 80
