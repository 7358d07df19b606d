"""A GGUF file's tokens end a reply with its turn, and not with one of its messages."""

import pytest
from gguf import GGUFWriter, TokenType

from tests.support.tagged_models import SPECIAL_TOKENS
from warmstate.models.formats.gguf import read_gguf
from warmstate.models.formats.gguf_tokenizer import GgufTokenizer

LLAMA_4 = ["<|begin_of_text|>", "<|end_of_text|>", "<|eom|>", "<|eot|>"]


@pytest.mark.parametrize(
    ("special", "split", "ends"),
    [
        (SPECIAL_TOKENS["inkling_2"], "inkling2", {"<|endoftext|>", "<|content_model_end_sampling|>"}),
        (SPECIAL_TOKENS["muse_glimmer"], "llama4", {"<|end_of_text|>", "<|eot|>"}),
        (LLAMA_4, "llama4", {"<|end_of_text|>", "<|eom|>", "<|eot|>"}),
    ],
)
def test_a_messages_end_stops_only_a_model_whose_reply_is_one_message(tmp_path, special, split, ends):
    tokens = [*special, "a", "aa"]
    writer = GGUFWriter(tmp_path / "file", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(split)
    writer.add_token_list(tokens)
    writer.add_token_types([TokenType.CONTROL if each in special else TokenType.NORMAL for each in tokens])
    writer.add_token_merges(["a a"])
    writer.add_eos_token_id(1)
    if "<|eom|>" in tokens:
        writer.add_eom_token_id(tokens.index("<|eom|>"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    source = GgufTokenizer(read_gguf(tmp_path / "file")[0])
    assert {tokens[token] for token in source.end_tokens(source.build())} == ends
