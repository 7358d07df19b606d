"""Rebuilds a BPE or SentencePiece tokenizer from a GGUF file's metadata."""

import re
from dataclasses import dataclass

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from warmstate.errors import ModelError
from warmstate.models.formats.gguf import Metadata, Strings
from warmstate.models.formats.sentencepiece import merges_of
from warmstate.models.unapplied import refuse_unapplied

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
# Beside the second token, the first ends no reply: it parts gpt-oss's messages, and is HTML to Gemma.
FALSE_ENDS = (("<|end|>", "<|return|>"), ("</s>", "<|tool_response>"), ("</s>", "<start_of_turn>"))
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
class PreTokenizer:
    pattern: str | None = None  # None is GPT-2's
    digits_first: bool = False
    composes: bool = False  # text is first brought to NFC
    whole_words: bool = False  # a word in the vocabulary skips the merges
    adds_bos: bool = False  # unless the file says otherwise
    like_sentencepiece: bool = False  # no words: characters are merged, and unknown ones fall back to bytes


SENTENCEPIECE = PreTokenizer(adds_bos=True, like_sentencepiece=True)
# A file names its word split rather than holding it.
PRE_TOKENIZERS = {
    "gpt-2": PreTokenizer(),
    **dict.fromkeys(("smollm", "refact", "starcoder"), PreTokenizer(digits_first=True)),
    **dict.fromkeys(
        ("qwen2", "deepseek-r1-qwen"), PreTokenizer(_word_pattern(r"\p{L}", r"\p{N}"), composes=True)
    ),
    "qwen35": PreTokenizer(_word_pattern(r"\p{L}\p{M}", r"\p{N}"), composes=True),
    **dict.fromkeys(("dbrx", "smaug-bpe"), PreTokenizer(_word_pattern(r"\p{L}", r"\p{N}{1,3}"))),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "lfm2"),
        PreTokenizer(_word_pattern(r"\p{L}", r"\p{N}{1,3}"), whole_words=True, adds_bos=True),
    ),
    "gpt-4o": PreTokenizer(_cased_pattern(f"{CONTRACTION}?", r"\p{N}{1,3}"), whole_words=True),
    **dict.fromkeys(
        ("tekken", "pixtral"), PreTokenizer(_cased_pattern("", r"\p{N}"), whole_words=True, adds_bos=True)
    ),
    "gemma4": SENTENCEPIECE,
}
SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # unless the file says otherwise
NORMALISERS = ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents")


class GgufTokenizer:
    """Making one only checks the metadata. `build` does the work."""

    def __init__(self, metadata: Metadata, usual_split: str | None = None) -> None:
        self._metadata = metadata
        kind = self._kind = metadata[f"{PREFIX}model"]
        split = metadata.typed(f"{PREFIX}pre", str, usual_split or "gpt-2")
        if split == "default":  # Ollama's converter did not recognise it
            split = usual_split or split
        if kind == "gemma4":
            split = kind
        self._is_scored = kind == "llama"
        if not self._is_scored and (kind not in ("gpt2", "gemma4") or split not in PRE_TOKENIZERS):
            raise ModelError(
                f"the GGUF tokenizer {kind}/{split} is not supported; "
                f"SentencePiece is, and BPE with {', '.join(PRE_TOKENIZERS)}"
            )
        self._split = SENTENCEPIECE if self._is_scored else PRE_TOKENIZERS[split]
        self._tokens = metadata.typed(f"{PREFIX}tokens", Strings)
        self._kinds = metadata.typed(f"{PREFIX}token_type", list)
        neutral: dict[str, tuple[object, ...]] = dict.fromkeys(NORMALISERS, (False,))
        neutral["precompiled_charsmap"] = ([],)
        if self._is_scored:
            self._scores = metadata.typed(f"{PREFIX}scores", list)
            neutral["metaspace.prepend_scheme"] = ("always", "first", "never")
        else:
            self._merges = metadata.typed(f"{PREFIX}merges", Strings)
            neutral["metaspace.prepend_scheme"] = ("never",)
        refuse_unapplied(metadata, {PREFIX + key: values for key, values in neutral.items()}, "the GGUF file")

    @property
    def chat_template(self) -> str | dict[str, str] | None:
        """Returns the template, or all of them by name if there are several, as transformers holds them."""
        default = self._metadata.get("tokenizer.chat_template") or None
        others = self._metadata.under("tokenizer.chat_template.")
        if not all(isinstance(each, str) for each in (default or "", *others.values())):
            raise ModelError("the GGUF file's tokenizer.chat_template has the wrong type")
        return {**others, "default": default} if default and others else default

    def token_id(self, name: str) -> int | None:
        usual = SENTENCEPIECE_IDS.get(name, -1) if self._is_scored else -1
        number = self._metadata.typed(f"{PREFIX}{name}_token_id", int, usual)
        return number if number >= 0 else None

    def end_tokens(self, built: Tokenizer) -> list[int]:
        named = [*map(self.token_id, END_KEYS), *self._metadata.typed(f"{PREFIX}eos_token_ids", list, [])]
        false_ends = [
            built.token_to_id(text) for text, sign in FALSE_ENDS if built.token_to_id(sign) is not None
        ]
        ends = (*named, *map(built.token_to_id, END_TEXTS))
        return [token for token in ends if token is not None and token not in false_ends]

    def build(self) -> Tokenizer:
        kinds, split = self._kinds, self._split
        tokens = list(self._tokens)[: len(kinds)]
        # Converters pad the vocabulary up to the embedding's rows.
        while tokens and (kinds[len(tokens) - 1] == TokenType.UNUSED or PADDING.fullmatch(tokens[-1])):
            tokens.pop()
        vocabulary = {token: number for number, token in enumerate(tokens)}
        if self._is_scored:
            merges = merges_of(tokens, self._scores, kinds)
        else:
            merges = [merge.partition(" ")[::2] for merge in self._merges]
        if split.like_sentencepiece:
            tokenizer = _over_characters(
                vocabulary, merges, self._text("unknown", tokens), self._space_prefix
            )
        else:
            tokenizer = _over_bytes(vocabulary, merges, split)
        if split.composes or self._metadata.get(f"{PREFIX}normalizer.nfc"):
            others = tokenizer.normalizer
            tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), *([others] if others else [])])

        named, added = (self.token_id("bos"), self.token_id("eos")), []
        for number, (token, kind) in enumerate(zip(tokens, kinds, strict=False)):
            special = kind == TokenType.CONTROL or number in named
            special |= self._is_scored and kind == TokenType.UNKNOWN
            # The converter marks Gemma's control tokens for calls this way, for llama.cpp to print them.
            special |= self._kind == "gemma4" and kind == TokenType.USER_DEFINED and "|" in token
            if special or kind == TokenType.USER_DEFINED:
                added.append(AddedToken(token, normalized=False, special=special))
        tokenizer.add_tokens(added)
        tokenizer.post_processor = self._around_raw_prompts(tokens, vocabulary)
        return tokenizer

    def _around_raw_prompts(self, tokens: list[str], ids: dict[str, int]) -> processors.PostProcessor:
        """Returns the step that puts BOS before a raw prompt and EOS after it, where the file asks."""
        ends = {
            name: {"id": name, "ids": [ids[text]], "tokens": [text]}
            for name, usually in (("bos", self._split.adds_bos), ("eos", False))
            if self._metadata.get(f"{PREFIX}add_{name}_token", usually) and (text := self._text(name, tokens))
        }
        template = "bos " * ("bos" in ends) + "$A" + " eos" * ("eos" in ends)
        return processors.TemplateProcessing(template, special_tokens=list(ends.values()))

    def _text(self, name: str, tokens: list[str]) -> str | None:
        number = self.token_id(name)
        return tokens[number] if number is not None and number < len(tokens) else None

    @property
    def _space_prefix(self) -> str:
        """Says where a space is put: before each stretch between control tokens, the first, or none."""
        if not (self._is_scored and self._metadata.get(f"{PREFIX}add_space_prefix", True)):
            return "never"
        return self._metadata.typed(f"{PREFIX}metaspace.prepend_scheme", str, "always")


def _over_bytes(vocabulary: dict[str, int], merges: list[tuple[str, str]], split: PreTokenizer) -> Tokenizer:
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
    return tokenizer


def _over_characters(
    vocabulary: dict[str, int], merges: list[tuple[str, str]], unknown: str | None, space_prefix: str
) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if space_prefix == "always":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), tokenizer.normalizer])
    elif space_prefix == "first":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if space_prefix != "never":
        steps.append(decoders.Strip(" ", left=1))
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer
