"""A client that shuffles or changes its tools is told so, and `--sort-tools` keeps its cache hits."""

import json

import pytest

from tests.support.chats import OWN_TEMPLATES, PUBLISHED_TEMPLATES, slow, template_path
from tests.support.protocols import PROTOCOLS, ROUTES, body_for, fields, tool
from tests.support.servers import Server, run_cli, words
from warmstate.cache import Match
from warmstate.cache.tokens import common_length
from warmstate.frontend.explanation import explain
from warmstate.frontend.prompt.builder import PromptBuilder
from warmstate.frontend.prompt.openings import Openings
from warmstate.frontend.prompt.template import ChatTemplate
from warmstate.protocols.chat_completions import read_conversation

TOOLS = [tool(name, fields(**{f"{name}_path": {"type": "string"}})) for name in ("read", "edit", "list")]
SYSTEM = {"role": "system", "content": f"{words(60, seed=1)}\n\n{words(30, seed=2)}"}
QUESTION = {"role": "user", "content": f"{words(60, seed=3)}\n\n{words(30, seed=4)}"}


@pytest.mark.parametrize("opening", [[], [SYSTEM]], ids=["bare", "system"])
@pytest.mark.parametrize("name", [*OWN_TEMPLATES, *slow(*PUBLISHED_TEMPLATES)])
def test_a_miss_is_blamed_on_the_tools_only_if_they_changed(request, tokenizer, name, opening):
    template = ChatTemplate(tokenizer, template_path(request, name).read_text())
    builder, messages = PromptBuilder(tokenizer, template, 10_000), [*opening, QUESTION]

    openings = Openings()

    def build(messages, tools):
        chat = read_conversation({"messages": messages, "tools": tools})
        return openings.observe(chat, builder.build(chat), "")

    def explained(messages, tools):
        prompt = build(messages, tools)
        seen = common_length(first.tokens, prompt.tokens)
        return explain(prompt, Match(seen, seen, seen, diverged=True, limit=len(prompt.tokens) - 1), False)

    first = build(messages, TOOLS)
    for tools in (TOOLS[::-1], TOOLS[1:], TOOLS[:-1], [*TOOLS, tool("more", fields())]):
        reuse = explained(messages, tools)
        assert (reuse.reason, reuse.message) == ("diverged", None) and "the tools" in reuse.explanation
    for tools in ([tool("search", fields())], TOOLS[1:]):  # A sub-agent may have some of its parent's tools.
        role, task = (words(40, seed=seed + len(tools)) for seed in (10, 20))
        agent = [{"role": "system", "content": role}, {"role": "user", "content": task}]
        assert explained(agent, tools).reason == "never_seen"
    for number, message in enumerate(messages):
        whole = message["content"]
        cuts = (*range(195, 205), whole.index("\n"))  # These fall inside words, and after words and lines.
        for text in (*(whole[:cut] for cut in cuts), "Other words."):
            edited = [*messages[:number], message | {"content": text}, *messages[number + 1 :]]
            assert explained(edited, TOOLS).explanation == f"diverged in message {number}"


def test_sorted_tools_hit_in_any_order_on_every_protocol(model):
    with Server(model("tiny"), "--sort-tools", "--threads", 1) as server:
        for protocol in PROTOCOLS:
            _, shuffled, more = (
                server.post(ROUTES[protocol], **body_for(protocol, [QUESTION], tools), max_tokens=1)[
                    "warmstate"
                ]
                for tools in (TOOLS, TOOLS[::-1], [*TOOLS, tool(protocol, fields())])
            )
            assert shuffled["restored_tokens"] == shuffled["prompt_tokens"] - 1
            assert "the tools" in more["explanation"]


@pytest.mark.slow
def test_a_replay_shows_what_sorting_would_gain(model, tmp_path):
    bodies = [{"messages": [SYSTEM, QUESTION], "tools": tools} for tools in (TOOLS, TOOLS[::-1])]
    (tmp_path / "requests").write_text(json.dumps(bodies))
    command = "replay", tmp_path / "requests", "--model", model("tiny"), "--cache-memory", "1GiB", "--json"
    given, in_order = (json.loads(run_cli(*command, *flags).stdout) for flags in ([], ["--sort-tools"]))
    assert given["reused_tokens"] < 50
    assert in_order["reused_tokens"] == in_order["prompt_tokens"] // 2 - 1
