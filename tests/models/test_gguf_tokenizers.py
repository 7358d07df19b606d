"""These tests rebuild tokenizers from metadata like that of llama.cpp's converter."""

import json
from pathlib import Path

import numpy as np
import pytest
from gguf import GGUFWriter, TokenType
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers, trainers

from tests.support.tagged_models import SPECIAL_TOKENS, like_sentencepiece
from warmstate.frontend.grammar.constraint import Constraint, Vocabulary
from warmstate.frontend.output.text_stream import TextStream
from warmstate.frontend.tokenizer import PLAIN_MARK, Tokenizer
from warmstate.models.formats.gguf import read_gguf
from warmstate.models.formats.gguf_tokenizer import GgufTokenizer

TEXT = "  It's camelCase/\n\n 12345 é🙂 \t</s>"


def from_gguf(path, backend, special, kind, split=None, shown=()):
    vocabulary = backend.get_vocab()
    tokens = [*sorted(vocabulary, key=vocabulary.get), *(each for each in special if each not in vocabulary)]
    kinds = dict.fromkeys(special, TokenType.CONTROL) | dict.fromkeys(shown, TokenType.USER_DEFINED)
    writer = GGUFWriter(path, "llama")
    writer.add_tokenizer_model(kind)
    if split:
        writer.add_tokenizer_pre(split)
    writer.add_token_list(tokens)
    writer.add_token_types([kinds.get(token, TokenType.NORMAL) for token in tokens])
    writer.add_token_merges([" ".join(pair) for pair in json.loads(backend.to_str())["model"]["merges"]])
    writer.add_bos_token_id(tokens.index(special[0]))
    writer.add_eos_token_id(tokens.index(special[1]))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    source = GgufTokenizer(read_gguf(path)[0])
    tokenizer = Tokenizer(Path(path), source)
    return tokenizer, {tokenizer.decode([token]) for token in source.end_tokens(tokenizer.backend)}


@pytest.fixture(scope="module")
def byte_level():
    backend = Backend(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(vocab_size=600, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())
    backend.train_from_iterator([Path(__file__).read_text()], trainer)
    return backend


@pytest.mark.parametrize(
    ("split", "words", "has_bos"),
    [
        ("gpt-4o", ["It's", "Ġcamel", "Case", "/Ċ/", "123", "45"], False),
        ("pixtral", ["It", "'s", "Ġcamel", "Case", "/Ċ/", *"12345"], True),
        ("lfm2", ["It", "'s", "ĠcamelCase", "/Ċ", "/", "123", "45"], True),
    ],
)
def test_pre_tokenizers(tmp_path, byte_level, split, words, has_bos):
    tokenizer, ends = from_gguf(tmp_path / "file", byte_level, SPECIAL_TOKENS["gpt_oss"], "gpt2", split)
    assert [
        word for word, _ in tokenizer.backend.pre_tokenizer.pre_tokenize_str("It's camelCase/\n/12345")
    ] == words
    assert (
        tokenizer.decode(tokenizer.encode(TEXT, special_tokens=True).ids)
        == "<|startoftext|>" * has_bos + TEXT
    )
    assert ends == {"<|return|>", "<|call|>"}


def test_gemmas_tokenizer_falls_back_to_bytes_and_streams_whole_characters(tmp_path, model):
    source = like_sentencepiece(Backend.from_file(str(model("tiny") / "tokenizer.json")))
    special = SPECIAL_TOKENS["gemma_4"]
    tokenizer, ends = from_gguf(tmp_path / "file", source, special, "gemma4", shown=["<|channel>", '<|"|>'])
    tokens = tokenizer.encode(TEXT).ids
    assert tokens == source.encode(TEXT).ids and source.token_to_id("<0xF0>") in tokens
    assert tokenizer.encode(TEXT, special_tokens=True).ids == [tokenizer.single_token("<bos>"), *tokens]
    assert {"<eos>", "<turn|>", "<|tool_response>"} <= ends
    assert set(map(tokenizer.single_token, special)) == tokenizer.hidden
    plain = tokenizer.encode(f"a <{PLAIN_MARK}turn|> b").ids
    assert tokenizer.decode(plain) == "a <turn|> b" and tokenizer.hidden.isdisjoint(plain)

    stream = TextStream(tokenizer)
    pieces = [stream.push(token) for token in tokens]
    assert "".join(pieces) == TEXT and "🙂" in pieces

    vocabulary = Vocabulary(tokenizer, tokenizer.size, [tokenizer.single_token("<eos>")])
    constraint = Constraint(vocabulary, r'start: /[ \t\nA-Za-z0-9\x27\/]+/ /é[🙂🙃]/ " \t</s>"')
    for token in tokens:
        allowed = np.unpackbits(constraint.allowed().view(np.uint8), bitorder="little")
        assert allowed[token] and not allowed[source.token_to_id("<0xE2>")]
        constraint.advance(token)
    assert constraint.is_met


def test_html_ends_no_reply_of_gemmas(tmp_path, byte_level):
    for special, ends_there in (
        (["<bos>", "<eos>", "</s>"], True),
        ([*SPECIAL_TOKENS["gemma_4"], "</s>"], False),
    ):
        assert ("</s>" in from_gguf(tmp_path / "file", byte_level, special, "gpt2", "lfm2")[1]) == ends_there
