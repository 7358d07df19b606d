"""Prompts that share whole passages restore them, however a blank line is spelled."""

import json
import random

import pytest

from tests.support import FIXTURES
from tests.support.chats import READERS
from tests.support.servers import cached, words
from tests.support.tagged_models import make_tagged_model
from warmstate import Engine
from warmstate.cache import CacheSpec, Ending
from warmstate.cache.tokens import as_ids
from warmstate.frontend.generation import Generation
from warmstate.frontend.prompt import paragraphs
from warmstate.frontend.prompt.builder import PromptBuilder
from warmstate.frontend.prompt.template import ChatTemplate
from warmstate.frontend.tokenizer import Tokenizer
from warmstate.replay.run import replay
from warmstate.replay.traces import TraceReader
from warmstate.server.observe.recorder import Recorder

BREAKS = ["\n\n", "\r\n\r\n", ".\n\n", "\n \t\n", "\n\n\n", "\n\n  ", "\n\n---\n\n"]
SPEC = CacheSpec(100, 1000, 1 << 24)


def retrieval_prompts(gap="\n\n"):
    """Returns two prompts that share only their first passage, of 250 tokens."""
    shared = words(250)
    return [gap.join([shared, own + words(250), words(250), words(10)]) for own in ("One ", "Two ")]


def asking(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def builder(tokenizer):
    return PromptBuilder(tokenizer, ChatTemplate(tokenizer), 1 << 20)


@pytest.mark.parametrize("form", ["chat", "text", "ids"])
def test_a_shared_first_passage_is_restored(server, tokenizer, form):
    for gap in BREAKS:
        for text in retrieval_prompts(gap):
            if form == "chat":
                response = server.chat(asking(text), max_tokens=1)
            else:
                response = server.complete(
                    text if form == "text" else tokenizer.encode(text).ids, max_tokens=1
                )
        assert cached(response) >= 250, gap


@pytest.mark.slow
def test_breaks_are_found_in_a_tokenizer_that_falls_back_to_bytes(model, tmp_path):
    folder = make_tagged_model(model("tiny"), FIXTURES / "templates/gemma_calls.jinja", tmp_path / "gemma")
    tokenizer = Tokenizer(folder)
    for gap in BREAKS:
        tokens = tokenizer.encode(retrieval_prompts(gap)[0], special_tokens=True).ids
        positions = paragraphs.in_raw_prompt(tokenizer, as_ids(tokens))
        assert len(positions) == 3 and len(tokenizer.decode(tokens[: positions[0]]).split()) == 250


def test_a_break_that_is_merged_with_punctuation_is_found_and_a_single_newline_is_not():
    assert paragraphs.in_spelled_prompt(["a"] * 40 + [".\n\n"] + ["b"] * 40 + [".\n"] + ["c"] * 40) == (40,)


@pytest.mark.parametrize("longest", [2, 40, 400])
def test_a_long_document_gets_few_checkpoints_and_every_break_has_one_near_it(longest):
    spellings = []
    while len(spellings) < 50_000:
        spellings += [*["a"] * random.randint(1, longest), "\n\n"]
    positions = paragraphs.in_spelled_prompt(spellings)
    assert len(positions) < 40
    for at in (at for at, text in enumerate(spellings[: paragraphs.REACH]) if text == "\n\n"):
        assert at - max(each for each in (0, *positions) if each <= at) <= max(32, at / 8)


def test_only_a_few_messages_of_a_long_history_get_them(builder):
    roles = ["system", *["user", "assistant"] * 40, "user"]
    messages = [{"role": role, "content": f"{words(40)}\n\n{words(40)}"} for role in roles]
    prompt = builder.build(READERS["chat"]({"messages": messages}))
    assert [prompt.message_at(position)[1] for position in prompt.layout.paragraphs] == [0, 1, 81]


def test_replay_places_them_in_saved_requests(tokenizer, tmp_path):
    texts = retrieval_prompts()
    for records, options in (
        ([{"messages": asking(text)} for text in texts], {}),
        ([{"prompt": text} for text in texts], {}),
        ([{"prompt": tokenizer.encode(text).ids} for text in texts], {"load_tokenizer": lambda: tokenizer}),
    ):
        (tmp_path / "trace").write_text(json.dumps(records))
        assert replay(TraceReader(**options).read(tmp_path / "trace"), SPEC).reused_tokens >= 250


def test_replay_places_them_in_a_recording(model, tmp_path):
    record = Recorder(tmp_path / "trace")
    with Engine(model("tiny"), cache_memory="16MiB", threads=1) as engine:
        for text in retrieval_prompts():
            record(engine._frontend.prepare(Generation(text)).request, [1], Ending.ANSWER)
    assert replay(TraceReader().read(tmp_path / "trace"), SPEC).reused_tokens == 250 // 16 * 16
