"""This module rebuilds a BPE, SentencePiece, Unigram or WordPiece tokenizer from a GGUF file's metadata."""

import re
from collections.abc import Sequence

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from warmstate.errors import ModelError
from warmstate.models.formats import encoder_tokenizers
from warmstate.models.formats.gguf import Metadata, Strings
from warmstate.models.formats.pre_tokenizers import PRE_TOKENIZERS, SENTENCEPIECE, PreTokenizer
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
    # These separate documents in fill-in-the-middle training.
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<|file_sep|>"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
)
# The first token ends no reply if the second exists: it separates a reply's messages, or is HTML to Gemma.
FALSE_ENDS = (
    *(("<|end|>", "<|return|>"), ("<|eom|>", "<|message|>")),
    *(("</s>", "<|tool_response>"), ("</s>", "<start_of_turn>")),
)
SPACE = "\u2581"  # SentencePiece writes a space so.
SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # The file may override these.
NORMALISERS = ("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents")


class GgufTokenizer:
    """The constructor only checks the metadata, and `build` does the slow work."""

    def __init__(self, metadata: Metadata, usual_pre_tokenizer: str | None = None) -> None:
        self._metadata = metadata
        kind = self._kind = metadata[f"{PREFIX}model"]
        name = metadata.typed(f"{PREFIX}pre", str, usual_pre_tokenizer or "gpt-2")
        if name == "default":  # Ollama's converter writes this for one that it does not recognise.
            name = usual_pre_tokenizer or name
        if kind == "gemma4":
            name = kind
        self._is_scored = kind == "llama"
        self._tokens = metadata.typed(f"{PREFIX}tokens", Strings)
        self._kinds = metadata.typed(f"{PREFIX}token_type", list)
        self.size = len(self._kinds)  # This counts the tokens that only pad the embedding too.
        if kind in encoder_tokenizers.KINDS and metadata["general.architecture"].endswith("bert"):
            return
        if not self._is_scored and (kind not in ("gpt2", "gemma4") or name not in PRE_TOKENIZERS):
            raise ModelError(
                f"the GGUF tokenizer {kind}/{name} is not supported; "
                "SentencePiece is, and BPE with the pre-tokenizers in docs/reference/model-files.md"
            )
        self._pre = SENTENCEPIECE if self._is_scored else PRE_TOKENIZERS[name]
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
        if self._kind in encoder_tokenizers.KINDS:
            return encoder_tokenizers.build(self._metadata.under(PREFIX))
        kinds, pre = self._kinds, self._pre
        tokens = list(self._tokens)[: len(kinds)]
        # Converters pad the vocabulary up to the embedding's rows.
        while tokens and (kinds[len(tokens) - 1] == TokenType.UNUSED or PADDING.fullmatch(tokens[-1])):
            tokens.pop()
        vocabulary = {token: number for number, token in enumerate(tokens)}
        if self._is_scored:
            merges = _sentencepiece_merges(tokens, self._scores, kinds)
        else:
            merges = [merge.partition(" ")[::2] for merge in self._merges]
        if pre.like_sentencepiece:
            unknown = self._text("unknown", tokens)
            tokenizer = _character_bpe(vocabulary, merges, unknown, self._space_prefix)
        else:
            tokenizer = _byte_level_bpe(vocabulary, merges, pre)
        if pre.composes or self._metadata.get(f"{PREFIX}normalizer.nfc"):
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
        tokenizer.post_processor = self._post_processor(tokens, vocabulary)
        return tokenizer

    def _post_processor(self, tokens: list[str], ids: dict[str, int]) -> processors.PostProcessor:
        """Returns the step that puts BOS before a raw prompt and EOS after it, where the file asks."""
        ends = {
            name: {"id": name, "ids": [ids[text]], "tokens": [text]}
            for name, usually in (("bos", self._pre.adds_bos), ("eos", False))
            if self._metadata.get(f"{PREFIX}add_{name}_token", usually) and (text := self._text(name, tokens))
        }
        bos, eos = (f" {name} " * (name in ends) for name in ("bos", "eos"))
        single, pair = f"{bos}$A{eos}".split(), f"{bos}$A{eos}{eos} $B{eos}".split()  # RoBERTa reads pairs.
        return processors.TemplateProcessing(single, pair, special_tokens=list(ends.values()))

    def _text(self, name: str, tokens: list[str]) -> str | None:
        number = self.token_id(name)
        return tokens[number] if number is not None and number < len(tokens) else None

    @property
    def _space_prefix(self) -> str:
        """Says where a space is put: before each stretch between control tokens, the first, or none."""
        if not (self._is_scored and self._metadata.get(f"{PREFIX}add_space_prefix", True)):
            return "never"
        return self._metadata.typed(f"{PREFIX}metaspace.prepend_scheme", str, "always")


def _byte_level_bpe(
    vocabulary: dict[str, int], merges: list[tuple[str, str]], pre: PreTokenizer
) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=pre.whole_words))
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _character_bpe(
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


def _sentencepiece_merges(
    tokens: Sequence[str], scores: Sequence[float], kinds: Sequence[int]
) -> list[tuple[str, str]]:
    """Returns every way to join two pieces into a third, in the order in which SentencePiece prefers them.

    SentencePiece joins the neighbours whose result scores highest, and of equals the leftmost. A merge with a
    longer left part therefore comes first: in a run of spaces, the leftmost piece then keeps growing.
    """
    # Control tokens and tags are found whole before any merging, so that escaped text never becomes one.
    pieces = {
        token: score
        for token, score, kind in zip(tokens, scores, kinds, strict=False)
        if kind == TokenType.NORMAL or (kind == TokenType.USER_DEFINED and not token.startswith("<"))
    }
    ranked = sorted(
        (-score, -cut, piece[:cut], piece[cut:])
        for piece, score in pieces.items()
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    )
    return [(left, right) for _, _, left, right in ranked]
