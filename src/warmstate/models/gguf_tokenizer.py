"""Rebuilds a BPE tokenizer from a GGUF file's metadata."""

import re
from dataclasses import dataclass

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from warmstate.errors import ModelError
from warmstate.models.files.gguf import Metadata, Strings

PREFIX = "tokenizer.ggml."
PADDING = re.compile(r"\[PAD\d+\]")

# llama.cpp ends a reply at the tokens that a file names, and at any with one of these texts.
END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
END_TEXTS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>"),
    *("<end_of_turn>", "<end_of_utterance>", "</s>", "<eos>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]", "[e~["),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<turn|>", "<|tool_response>", "<|ifm|im_end|>"),
    "<｜end▁of▁sentence｜>",
    # What separates documents in fill-in-the-middle training.
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
)
# Beside the second token, the first ends no reply: it parts gpt-oss's messages, and is HTML to Gemma 4.
FALSE_ENDS = {"<|end|>": "<|return|>", "</s>": "<|tool_response>"}
SPACE = "\u2581"  # as SentencePiece writes one
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"


def _word_pattern(letter: str, digits: str) -> str:
    """The word split of the published Qwen and Llama 3 tokenizers, which differ in these two classes."""
    return (
        rf"{CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?[{letter}]+|{digits}"
        rf"| ?[^\s{letter}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


def _cased_pattern(word_end: str, digits: str) -> str:
    """The word split of o200k and Tekken, in which a capital after a small letter begins a word."""
    lead, upper, lower = (
        r"[^\r\n\p{L}\p{N}]?",
        r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
        r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
    )
    return (
        rf"{lead}{upper}*{lower}+{word_end}|{lead}{upper}+{lower}*{word_end}|{digits}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


@dataclass(frozen=True)
class WordSplit:
    pattern: str | None = None  # None is GPT-2's
    digits_first: bool = False
    composes: bool = False  # text is first brought to NFC
    whole_words: bool = False  # a word in the vocabulary skips the merges
    adds_bos: bool = False  # unless the file says otherwise
    like_sentencepiece: bool = False  # no words: characters are merged, and unknown ones fall back to bytes


# A file names its word split rather than holding it.
WORD_SPLITS = {
    "gpt-2": WordSplit(),
    **dict.fromkeys(("smollm", "refact", "starcoder"), WordSplit(digits_first=True)),
    **dict.fromkeys(
        ("qwen2", "deepseek-r1-qwen"), WordSplit(_word_pattern(r"\p{L}", r"\p{N}"), composes=True)
    ),
    "qwen35": WordSplit(_word_pattern(r"\p{L}\p{M}", r"\p{N}"), composes=True),
    **dict.fromkeys(("dbrx", "smaug-bpe"), WordSplit(_word_pattern(r"\p{L}", r"\p{N}{1,3}"))),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "lfm2"),
        WordSplit(_word_pattern(r"\p{L}", r"\p{N}{1,3}"), whole_words=True, adds_bos=True),
    ),
    "gpt-4o": WordSplit(_cased_pattern(f"{CONTRACTION}?", r"\p{N}{1,3}"), whole_words=True),
    **dict.fromkeys(
        ("tekken", "pixtral"), WordSplit(_cased_pattern("", r"\p{N}"), whole_words=True, adds_bos=True)
    ),
    "gemma4": WordSplit(like_sentencepiece=True),
}


class GgufTokenizer:
    """Making one only checks the metadata. `build` does the work."""

    def __init__(self, metadata: Metadata, usual_split: str | None = None) -> None:
        self._metadata = metadata
        kind, split = metadata[f"{PREFIX}model"], metadata.typed(f"{PREFIX}pre", str, "gpt-2")
        if split == "default":  # Ollama's converter did not recognise it
            split = usual_split or split
        if kind == "gemma4":
            split = kind
        if kind not in ("gpt2", "gemma4") or split not in WORD_SPLITS:
            known = ", ".join(WORD_SPLITS)
            raise ModelError(f"the GGUF tokenizer {kind}/{split} is not supported; BPE with {known} is")
        self._split = WORD_SPLITS[split]
        self._tokens = metadata.typed(f"{PREFIX}tokens", Strings)
        self._merges = metadata.typed(f"{PREFIX}merges", Strings)
        self._kinds = metadata.typed(f"{PREFIX}token_type", list)
        self.chat_template = metadata.typed("tokenizer.chat_template", str, "")

    def token_id(self, name: str) -> int | None:
        number = self._metadata.typed(f"{PREFIX}{name}_token_id", int, -1)
        return number if number >= 0 else None

    def end_tokens(self, built: Tokenizer) -> list[int]:
        named = [*map(self.token_id, END_KEYS), *self._metadata.typed(f"{PREFIX}eos_token_ids", list, [])]
        false_ends = [
            built.token_to_id(text)
            for text, sign in FALSE_ENDS.items()
            if built.token_to_id(sign) is not None
        ]
        ends = (*named, *map(built.token_to_id, END_TEXTS))
        return [token for token in ends if token is not None and token not in false_ends]

    def build(self) -> Tokenizer:
        tokens, kinds, split = list(self._tokens), self._kinds, self._split
        # Converters pad the vocabulary up to the embedding's rows.
        while tokens and (kinds[len(tokens) - 1] == TokenType.UNUSED or PADDING.fullmatch(tokens[-1])):
            tokens.pop()
        vocabulary = {token: number for number, token in enumerate(tokens)}
        merges = [merge.partition(" ")[::2] for merge in self._merges]
        if split.like_sentencepiece:
            tokenizer = _over_characters(vocabulary, merges)
        else:
            tokenizer = _over_bytes(vocabulary, merges, split)

        bos, eos, added = self.token_id("bos"), self.token_id("eos"), []
        for number, (token, kind) in enumerate(zip(tokens, kinds, strict=False)):
            special = kind == TokenType.CONTROL or number in (bos, eos)
            # The converter marks Gemma's control tokens for calls this way, for llama.cpp to print them.
            special |= split.like_sentencepiece and kind == TokenType.USER_DEFINED and "|" in token
            if special or kind == TokenType.USER_DEFINED:
                added.append(AddedToken(token, normalized=False, special=special))
        tokenizer.add_tokens(added)
        # Early files of Gemma 4 say that it needs none, and it writes nonsense without.
        adds_bos = self._metadata.get(f"{PREFIX}add_bos_token", split.adds_bos) or split.like_sentencepiece
        if adds_bos and bos is not None and bos < len(tokens):
            first = {"id": "bos", "ids": [bos], "tokens": [tokens[bos]]}
            tokenizer.post_processor = processors.TemplateProcessing("bos $A", special_tokens=[first])
        return tokenizer


def _over_bytes(vocabulary: dict[str, int], merges: list[tuple[str, str]], split: WordSplit) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=split.whole_words))
    steps: list[pre_tokenizers.PreTokenizer] = [
        pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split.pattern is None)
    ]
    if split.pattern:
        steps.insert(0, pre_tokenizers.Split(Regex(split.pattern), "isolated"))
    if split.digits_first:
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    if split.composes:
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _over_characters(vocabulary: dict[str, int], merges: list[tuple[str, str]]) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    return tokenizer
