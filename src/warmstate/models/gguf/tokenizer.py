"""Rebuilds a byte-level BPE tokenizer from a GGUF file's metadata."""

import json
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from warmstate.errors import ModelError


class Metadata(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise ModelError(f"the GGUF file has no {key}")


def _word_pattern(letter: str, digits: str) -> str:
    """The word split of the published Qwen and Llama 3 tokenizers, which differ in these two classes."""
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letter}]+|{digits}"
        rf"| ?[^\s{letter}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


# A file names its word split rather than holding it. None is GPT-2's, which transformers also gives SmolLM2.
WORD_PATTERNS = {
    "gpt-2": None,
    "smollm": None,
    "qwen2": _word_pattern(r"\p{L}", r"\p{N}"),
    "qwen35": _word_pattern(r"\p{L}\p{M}", r"\p{N}"),
    "llama-bpe": _word_pattern(r"\p{L}", r"\p{N}{1,3}"),
}


def write_tokenizer(metadata: Metadata, folder: Path) -> None:
    kind, split = metadata["tokenizer.ggml.model"], metadata.get("tokenizer.ggml.pre", "gpt-2")
    if kind != "gpt2" or split not in WORD_PATTERNS:
        known = ", ".join(WORD_PATTERNS)
        raise ModelError(
            f"the GGUF tokenizer {kind}/{split} is not supported; byte-level BPE with {known} is"
        )
    tokens, kinds = list(metadata["tokenizer.ggml.tokens"]), metadata["tokenizer.ggml.token_type"]
    while tokens and kinds[len(tokens) - 1] == TokenType.UNUSED:  # padding up to the embedding's rows
        tokens.pop()
    vocabulary = {token: number for number, token in enumerate(tokens)}
    merges = [tuple(merge.split(" ")) for merge in metadata["tokenizer.ggml.merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=split == "llama-bpe"))
    pattern = WORD_PATTERNS[split]
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pattern is None)
    tokenizer.pre_tokenizer, tokenizer.decoder = (
        pre_tokenizers.Sequence([*steps, to_bytes]),
        decoders.ByteLevel(),
    )
    if split.startswith("qwen"):
        tokenizer.normalizer = normalizers.NFC()
    for token, token_kind in zip(tokens, kinds, strict=False):
        if token_kind in (TokenType.CONTROL, TokenType.USER_DEFINED):
            tokenizer.add_tokens(
                [AddedToken(token, normalized=False, special=token_kind == TokenType.CONTROL)]
            )

    config: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    for name in ("bos", "eos"):
        if (number := metadata.get(f"tokenizer.ggml.{name}_token_id", len(tokens))) < len(tokens):
            config[f"{name}_token"] = tokens[number]
    if metadata.get("tokenizer.ggml.add_bos_token", split == "llama-bpe") and (
        bos := config.get("bos_token")
    ):
        tokenizer.post_processor = processors.TemplateProcessing(
            f"{bos} $A", special_tokens=[(bos, vocabulary[bos])]
        )
    if template := metadata.get("tokenizer.chat_template"):
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
