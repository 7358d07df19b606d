"""These tests cover SentencePiece vocabularies in GGUF files."""

import os
import random
from pathlib import Path

import numpy as np
import pytest
from gguf import TokenType

from tests.support.scripts.golden import FIXTURES
from tests.support.weights import gguf_files
from warmstate.core.backend_choice import find_model
from warmstate.frontend.grammar.constraint import Constraint
from warmstate.frontend.output.text_stream import TextStream
from warmstate.frontend.prompt.plain_text import text_escaper
from warmstate.frontend.tokenizer import Tokenizer
from warmstate.frontend.tokenizer_bundle import TokenizerBundle
from warmstate.models.formats.gguf import read_gguf
from warmstate.models.formats.gguf_tokenizer import GgufTokenizer

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
# Runs of spaces all score alike, as in Llama's vocabulary.
SCORES = {
    piece: -rank for rank, piece in enumerate(["ab", "▁a", "ba", "aba", "▁ab", "bb", "s>", "abab", "b▁"])
}
SCORES |= dict.fromkeys(["▁▁", "▁▁▁", "▁▁▁▁", "▁▁▁▁▁", *"▁abs<>"], -1e9)
LLAMA = {"<unk>": TokenType.UNKNOWN, "<s>": TokenType.CONTROL, "</s>": TokenType.CONTROL}
GEMMA = dict.fromkeys(
    ("<unk>", "<bos>", "<eos>", "<start_of_turn>", "<end_of_turn>", "<unused0>"), TokenType.CONTROL
)
GEMMA |= dict.fromkeys(("<b>", "</s>", "\n\n"), TokenType.USER_DEFINED)


def bundle_of(tmp_path, specials, **keys):
    kinds = specials | dict.fromkeys(BYTES, TokenType.BYTE) | dict.fromkeys(SCORES, TokenType.NORMAL)
    keys = dict.fromkeys(("merges", "eos_token_id", "bos_token_id", "add_bos_token")) | keys
    keys |= {
        "model": "llama",
        "pre": "default",
        "tokens": list(kinds),
        "token_type": list(map(int, kinds.values())),
    }
    keys["scores"] = [float(SCORES.get(token, 0)) for token in kinds]
    changes = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return TokenizerBundle(
        find_model(gguf_files.changed(FIXTURES / "gguf/llama3-BF16.gguf", tmp_path / "m", **changes))
    )


def by_definition(text):
    """Joins the best pair of neighbours, and of equals the leftmost, until no pair is a piece."""
    pieces = list(text.replace(" ", "▁"))
    while pairs := [n for n in range(len(pieces) - 1) if pieces[n] + pieces[n + 1] in SCORES]:
        best = max(pairs, key=lambda n: SCORES[pieces[n] + pieces[n + 1]])
        pieces[best : best + 2] = [pieces[best] + pieces[best + 1]]
    return [
        part for each in pieces for part in ([each] if each in SCORES else [BYTES[b] for b in each.encode()])
    ]


@pytest.mark.parametrize("prefix", [" ", ""])
def test_pieces_are_joined_by_score_and_decode_to_the_text(tmp_path, prefix):
    tokenizer = bundle_of(tmp_path, LLAMA, add_space_prefix=None if prefix else False).tokenizer
    for _ in range(300):
        text = "".join(random.choices(["a", "b", "a", "b", " ", " " * 7, "é", "\n"], k=random.randint(1, 20)))
        encoding = tokenizer.encode(text)
        assert encoding.tokens == by_definition(prefix + text) and tokenizer.decode(encoding.ids) == text
    after_a_tag = by_definition(prefix + "ab")
    assert tokenizer.encode("ab</s>ab", special_tokens=True).tokens == [
        "<s>",
        *after_a_tag,
        "</s>",
        *after_a_tag,
    ]
    assert tokenizer.encode(text_escaper(tokenizer)("a<s>")).tokens == by_definition(prefix + "a<s>")


def test_a_file_may_ask_for_a_space_only_at_the_start_and_for_an_end_token(tmp_path):
    tokenizer = bundle_of(
        tmp_path, LLAMA, add_eos_token=True, **{"metaspace.prepend_scheme": "first"}
    ).tokenizer
    assert tokenizer.encode("ab</s>ab", special_tokens=True).tokens == ["<s>", "▁ab", "</s>", "ab", "</s>"]


def test_a_reply_keeps_its_first_space_and_follows_a_grammar_byte_by_byte(tmp_path):
    bundle = bundle_of(tmp_path, LLAMA)
    tokens, stream = bundle.tokenizer.encode("ab 🙂").ids, TextStream(bundle.tokenizer)
    assert [stream.push(token) for token in tokens][-4:] == ["", "", "", "🙂"]
    assert TextStream(bundle.tokenizer).push(tokens[0]) == " ab"
    constraint = Constraint(bundle.vocabulary, r"start: /[ ab]+[🙂🙃]/")
    for token in tokens:
        allowed = np.unpackbits(constraint.allowed().view(np.uint8), bitorder="little")
        assert allowed[token] and not allowed[bundle.tokenizer.single_token("s")]
        constraint.advance(token)
    assert constraint.is_met


def test_gemmas_html_is_text_and_its_turns_are_not(tmp_path):
    bundle = bundle_of(tmp_path, GEMMA, add_space_prefix=False)
    tokenizer = bundle.tokenizer
    tokens = tokenizer.encode(text_escaper(tokenizer)("<b>ab</s>\n\n<end_of_turn>")).tokens
    assert tokens == ["<b>", "ab", "</s>", "\n\n", *by_definition("<end_of_turn>")]
    assert {tokenizer.decode([token]) for token in bundle.stop_tokens} == {"<eos>", "<end_of_turn>"}


@pytest.mark.parametrize("model", ["models/gemma4_moe", "gguf/gemma4_moe-BF16.gguf", None])
def test_a_raw_prompt_for_gemma_begins_with_one_bos(tmp_path, model):
    bundle = (
        TokenizerBundle(find_model(FIXTURES / model))
        if model
        else bundle_of(tmp_path, GEMMA, add_space_prefix=False)
    )
    encode = bundle.tokenizer.encode
    assert [encode(text, special_tokens=True).tokens for text in ("ab", "<bos>ab")] == [["<bos>", "ab"]] * 2
    assert encode("ab").tokens == ["ab"]


@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "gemma-4", "llama-bpe", "qwen2", "gpt-2"])
def test_llama_cpps_own_vocabularies_give_its_recorded_tokens(name):
    if "LLAMA_CPP_SOURCE" not in os.environ:
        pytest.skip("needs LLAMA_CPP_SOURCE to name a checkout of llama.cpp")
    file = Path(os.environ["LLAMA_CPP_SOURCE"], f"models/ggml-vocab-{name}.gguf")
    tokenizer = Tokenizer(file, GgufTokenizer(read_gguf(file)[0]))
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{file}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    recorded = [list(map(int, line.split())) for line in Path(f"{file}.out").read_text().splitlines()]
    assert [tokenizer.encode(text).ids for text in texts] == recorded
    assert list(map(tokenizer.decode, recorded)) == texts
