"""What the frontend remembers changes no prompt, spares a turn work, and stays with its salt."""

import copy
import json
import random
from collections import Counter
from dataclasses import replace

import pytest
import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors

from tests.support.chats import (
    COUNT,
    OWN_TEMPLATES,
    PUBLISHED_TEMPLATES,
    READERS,
    SAVE,
    calling,
    result,
    slow,
    template_path,
)
from tests.support.servers import words
from tests.support.tagged_models import OWN_SPECIAL_TOKENS, SPECIAL_TOKENS
from warmstate import Engine
from warmstate.cache.layout import Storage
from warmstate.errors import RequestError
from warmstate.frontend.generation import Generation, Settings
from warmstate.frontend.grammar import constraint
from warmstate.frontend.grammar.process import GrammarProcess
from warmstate.frontend.output.processor import OutputProcessor
from warmstate.frontend.prompt import encoder
from warmstate.frontend.prompt.builder import PromptBuilder
from warmstate.frontend.prompt.template import ChatTemplate
from warmstate.frontend.salted_cache import SaltedCache
from warmstate.frontend.tokenizer import PLAIN_MARK, Tokenizer

TAGS = ["<a>", "<|b|>", "[C]", "<think>"]
FRAGMENTS = [*TAGS, *"<>[|abA \n\tﬁ🙂\u2003", "  ", "\n\n", "the", " cat", "e\u0301", PLAIN_MARK]
ODD_TEXTS = [
    *("", " ", "ok", " padded\n", "a\n\nb", "<|im_end|>", "é🙂", "/no_think"),
    *("<think>\nx\n</think>\n\ny", "<tool_response>\nx\n</tool_response>"),
]
TURN = "<|im_start|>{{ m.role }}\n%s<|im_end|>\n"
LOOP = "{%% for m in messages %%}%s{%% endfor %%}<|im_start|>assistant\n"
# Each of these writes an old message in a way that depends on messages far from it.
UNRULY_TEMPLATES = {
    "numbers": LOOP % (TURN % "{{ loop.index }}. {{ m.content }}"),
    "counts": "{{ messages|length }}" + LOOP % (TURN % "{{ m.content }}"),
    "forgets": LOOP % (TURN % "{{ m.content if loop.revindex < 7 else m.content[:30] }}"),
    "changes late": LOOP % (TURN % "{{ '!' * (messages|length > 40) }}{{ m.content }}"),
}


def like_llama2(backend):
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("Ġ"), normalizers.Replace(" ", "Ġ")])
    backend.pre_tokenizer = None


def setting(**parts):
    return lambda backend: [setattr(backend, name, part) for name, part in parts.items()]


KINDS = {
    "byte-level": setting(),
    "prefix space": setting(
        pre_tokenizer=pre_tokenizers.ByteLevel(add_prefix_space=True), post_processor=processors.ByteLevel()
    ),
    "a space first": setting(pre_tokenizer=pre_tokenizers.Metaspace("Ġ", "first", split=False)),
    "a space always": setting(pre_tokenizer=pre_tokenizers.Metaspace("Ġ", "always")),
    "llama 2": like_llama2,
    "normalised": setting(
        normalizer=normalizers.Sequence([normalizers.NFKC(), normalizers.Lowercase(), normalizers.Strip()])
    ),
    "bos": setting(post_processor=processors.TemplateProcessing("s $A", special_tokens=[("s", 1)])),
    "eos": setting(post_processor=processors.TemplateProcessing("$A e", special_tokens=[("e", 2)])),
}


def make_tokenizer(folder, kind, added):
    """Returns a tokenizer with a small vocabulary, so that a test can load many."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([words(200, seed=0), *FRAGMENTS, ".\n\n"], trainer)
    KINDS[kind](backend)
    backend.add_tokens(added)
    folder.mkdir()
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<a>", "eos_token": "<a>"}))
    return Tokenizer(folder)


@pytest.mark.parametrize("tokenizers_tried", [4, *slow(30)])
@pytest.mark.parametrize("kind", KINDS)
def test_pieces_give_the_tokens_and_offsets_of_the_whole_text(kind, tokenizers_tried, tmp_path, monkeypatch):
    monkeypatch.setattr(encoder, "MIN_PIECE_CHARS", 3)
    cuts = 0
    for number in range(tokenizers_tried):
        added = [*TAGS, *random.sample(["<a>b", "b<|", "a[C]", "> <"], number % 3)]
        flags = ("lstrip", "rstrip", "single_word", "normalized", "special")
        added = [AddedToken(text, **{flag: random.random() < 0.25 for flag in flags}) for text in added]
        added.append(AddedToken(random.choice(["\n\n", "  "]), normalized=False))
        tokenizer = make_tokenizer(tmp_path / str(number), kind, added)
        pieces, text = encoder.Encoder(tokenizer, 10_000), ""
        for _ in range(25):
            text = text[: random.randint(0, 200)] + "".join(random.choices(FRAGMENTS, k=20))
            special_tokens = random.random() < 0.3
            found, whole = pieces.encode(text, "salt", special_tokens), tokenizer.encode(text, special_tokens)
            assert found.ids.tolist() == whole.ids, (text, added)
            assert special_tokens or found.ends.tolist() == [end for _, end in whole.offsets]
            cuts += len(pieces._cut(text)) - 1
    assert cuts > 50


def some_text():
    return random.choice(ODD_TEXTS) if random.random() < 0.15 else words(random.randint(1, 9))


def some_reply(calls):
    arguments = [("save", {"body": random.choice([some_text(), 1, True]), "path": "p"})] * calls
    content = random.choice(["", some_text()]) if calls else some_text()
    return calling(*arguments, content=content, reasoning=random.choice(["", words(3)]))


def changed(body):
    """Returns a chat's next request. Most add a turn, and some edit the history or the settings."""
    body = copy.deepcopy(body)
    messages, chance = body["messages"], random.random()
    if chance < 0.05:
        random.choice(messages)["content"] = some_text()
    elif chance < 0.1:
        del messages[max(2, len(messages) - random.randint(1, 6)) :]
    elif chance < 0.13:
        body["tools"] = random.choice([[], [SAVE], [COUNT, SAVE]])
    elif chance < 0.16:
        body["chat_template_kwargs"] = {"enable_thinking": random.random() < 0.5}
    elif chance < 0.2:
        messages.append({"role": random.choice(["system", "user"]), "content": some_text()})
    elif chance < 0.4:
        messages += [some_reply(0), {"role": "user", "content": some_text()}]
    else:
        calls = random.choice([1, 1, 1, 3])
        messages += [some_reply(calls), *(result(some_text(), number) for number in range(calls))]
    messages[-1]["cache_control"] = random.choice([None, {"type": "ephemeral"}])
    return body


def requests(count):
    """Yields the requests of a few conversations that take turns, and fork from each other."""
    opening = [{"role": "system", "content": words(5)}, {"role": "user", "content": words(5)}]
    bodies = [{"messages": opening[skipped:], "tools": [SAVE]} for skipped in (0, 1)]
    for _ in range(count):
        number = random.randrange(len(bodies))
        bodies[number] = changed(bodies[number] if random.random() < 0.9 else random.choice(bodies))
        yield READERS["chat"](bodies[number])


def facts(prompt):
    return replace(prompt, tokens=prompt.tokens.tolist())


def builders(tokenizer, source):
    """Returns a builder, and one that renders and tokenises every conversation whole."""
    template = ChatTemplate(tokenizer, source)
    remembering, plain = (PromptBuilder(tokenizer, template, 1 << 20) for _ in range(2))
    plain._splicers.are_used, plain._encoder._tags = False, set()
    return remembering, plain


def check_conversations(remembering, plain, count, predicts=True):
    for chat in requests(count):
        try:
            expected = plain.build(chat)
        except RequestError:
            with pytest.raises(RequestError):
                remembering.build(chat, salt="salt")
            continue
        prompt = remembering.build(chat, salt="salt")
        assert facts(prompt) == facts(expected) if predicts else (prompt.tokens == expected.tokens).all()
        (reply,) = READERS["chat"]({"messages": [some_reply(random.randint(0, 1))]}).messages
        for interrupted in (False, True)[: predicts * (1 + len(reply.calls))]:
            warmed = remembering.next_turn(chat, prompt, reply, interrupted)
            assert facts(warmed) == facts(plain.next_turn(chat, expected, reply, interrupted))


def tokenizer_for(name, folder):
    tags = (SPECIAL_TOKENS | OWN_SPECIAL_TOKENS).get(name, [])
    tags = {"<a>", "<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|end_of_text|>", "<SPECIAL_11>", *tags}
    added = [AddedToken(tag, special=True, normalized=False) for tag in sorted(tags)]
    return make_tokenizer(folder / "tokenizer", random.choice(list(KINDS)), added)


@pytest.mark.parametrize("count", [15, *slow(50)])
@pytest.mark.parametrize("name", [*OWN_TEMPLATES, *slow(*PUBLISHED_TEMPLATES)])
def test_prompts_and_prewarms_are_those_of_a_builder_without_memory(
    request, name, count, tmp_path, monkeypatch
):
    monkeypatch.setattr(encoder, "MIN_PIECE_CHARS", 100)
    remembering, plain = builders(tokenizer_for(name, tmp_path), template_path(request, name).read_text())
    assert remembering._splicers.are_used
    check_conversations(remembering, plain, count)


@pytest.mark.parametrize("name", UNRULY_TEMPLATES)
def test_a_template_that_rewrites_its_history_gets_its_own_tokens(name, tmp_path):
    remembering, plain = builders(tokenizer_for(name, tmp_path), UNRULY_TEMPLATES[name])
    escapes_probe = name == "changes late"
    assert remembering._splicers.are_used == escapes_probe
    check_conversations(remembering, plain, 60 if escapes_probe else 15, predicts=not escapes_probe)


@pytest.mark.parametrize("name", ["xml_calls", *slow("json_calls", "qwen3_5_think", "qwen3_8", "granite_4")])
def test_a_growing_chat_has_the_tokens_of_transformers(request, tokenizer, name):
    source = template_path(request, name).read_text()
    builder, messages = builders(tokenizer, source)[0], [{"role": "user", "content": words(300)}]
    for turn in range(16):
        function = {"name": "save", "arguments": {"body": words(3), "path": "p"}}
        reply = {"role": "assistant", "content": words(200), "reasoning_content": words(5)}
        if turn % 5:
            messages += [reply | {"tool_calls": [{"id": "call_0", "function": function}]}, result(words(300))]
        else:
            messages += [reply, {"role": "user", "content": words(300)}]
        prompt = builder.build(READERS["chat"]({"messages": messages, "tools": [SAVE]}), salt="salt")
        options = {"chat_template": source, "add_generation_prompt": True, "return_dict": False}
        assert prompt.tokens.tolist() == tokenizer.hf.apply_chat_template(messages, [SAVE], **options)


@pytest.fixture(scope="module")
def engine(model):
    with Engine(model("tiny"), cache_memory="64MiB", threads=1) as running:
        yield running


@pytest.fixture
def work(engine, monkeypatch):
    """work(messages, ...) prepares a turn and its prewarms, and counts what that took."""
    counts, frontend = Counter(), engine._frontend

    def count(owner, name, what, measure):
        def counted(*arguments, **options):
            counts[what] += measure(*arguments)
            return original(*arguments, **options)

        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, counted)

    count(ChatTemplate, "render", "rendered", lambda _, messages, *rest: len(messages))
    count(Tokenizer, "encode", "tokenised", lambda _, text, *rest: len(text))
    count(GrammarProcess, "write", "written", lambda *_: 1)
    count(constraint, "LLMatcher", "compiled", lambda *_: 1)

    def prepare(messages, namespace="key", **settings):
        counts.clear()
        chat = READERS["chat"]({"messages": messages, "tools": [COUNT]})
        reply = frontend.prepare(Generation(chat, Settings(**settings), namespace))
        OutputProcessor(reply.request, frontend.bundle)
        (said,) = READERS["chat"]({"messages": [calling(("count", {"tags": [], "to": 1}))]}).messages
        for interrupted in (False, True):
            frontend.builder.next_turn(chat, reply.prompt, said, interrupted)
        return counts.copy()

    return prepare


def loop_step():
    return [calling(("count", {"tags": [], "to": 1}), reasoning=words(20)), result(words(100))]


@pytest.mark.parametrize("ending", ["step", *slow("question", "edit")])
def test_a_turn_renders_its_history_once_and_tokenises_and_compiles_nothing_old(work, ending):
    messages = [{"role": "user", "content": words(9)}, *(each for _ in range(150) for each in loop_step())]
    cold = work(messages, namespace=ending)
    question = [{"role": "assistant", "content": "Done."}, {"role": "user", "content": words(9)}]
    messages = messages[: -2 if ending == "edit" else None] + (
        question if ending == "question" else loop_step()
    )
    warm = work(messages, namespace=ending)
    assert cold["written"] == cold["compiled"] == 1 and warm["written"] == warm["compiled"] == 0
    assert len(messages) < warm["rendered"] < len(messages) + 150
    assert warm["tokenised"] < 6 * encoder.MIN_PIECE_CHARS < cold["tokenised"] / 6


def test_only_the_same_salt_is_spared_work_and_only_until_it_is_forgotten(engine, work):
    messages = [{"role": "user", "content": words(9)}, *(each for _ in range(12) for each in loop_step())]
    uncached = work(messages, storage=Storage.NONE)
    cold, warm = work(messages), work(messages)
    assert all(warm[what] < cold[what] <= uncached[what] for what in cold) and len(cold) == 4
    assert work(messages, storage=Storage.NONE) == uncached
    assert work(messages, namespace="other") == work(messages, cache_salt="more") == cold
    engine._frontend.forget("key/")
    engine._frontend.bundle.vocabulary.forget("key/")
    assert work(messages) == work(messages, cache_salt="more") == cold
    assert work(messages, namespace="other") == warm


def test_a_salted_cache_keeps_to_its_bytes():
    cache = SaltedCache(100_000)
    for number in range(20):
        cache.put("salt", number, "value", 10_000)
    cache.put("salt", "too large", "value", 100_000)
    assert [key for key in [*range(20), "too large"] if cache.get("salt", key)] == list(range(11, 20))
