"""The model's tokenizer."""

import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from warmstate.errors import ContextLengthError, ModelError, RequestError, first_line
from warmstate.frontend.tags import CALL_CLOSE, CALL_OPEN, CONTROL_TAGS, THINK_CLOSE, THINK_OPEN
from warmstate.models.formats.gguf_tokenizer import GgufTokenizer

REPLACEMENT = "\ufffd"
# For plain_text.py, of characters that Unicode keeps for internal use.
PLAIN_MARK = "\ufdd2\ufdef\ufdd3\ufdee"
# Gemma writes nonsense without this token at the start, though some of its tokenizers do not add it.
GEMMA_BOS = "<bos>"
# Gemma has tokens for HTML tags, and thousands of spare ones. Neither kind controls a conversation.
GEMMA_TEXT = re.compile(r"<unused\d+>|<(?!/?think>)/?[a-z]+[1-6]?>")
# Tokenising cannot be stopped, and takes about 100 bytes of memory a byte of text, and 300 a token.
MAX_BYTES_PER_TOKEN = 12  # of the context
MIN_TEXT_BYTES = 2 << 20  # that any context takes
SPARE_TOKENS = 1 << 18  # by which a text that is tokenised whole may turn out to be over the limit
PIECE_CHARS = 1 << 15
CUT_TOKENS = 32  # that a cut between two pieces may add


def _from_folder(folder: Path) -> tuple[Any, Any]:
    import transformers  # each of its classes is slow to import, and is imported when it is named

    # AutoTokenizer puts its class's usual word split in place of the file's own. SentencePiece needs that.
    as_written = (folder / "tokenizer.json").exists() and not (folder / "tokenizer.model").exists()
    loader = transformers.PreTrainedTokenizerFast if as_written else transformers.AutoTokenizer
    hf = loader.from_pretrained(folder)
    return hf, hf.backend_tokenizer


def _from_gguf(source: GgufTokenizer) -> tuple[Any, Any]:
    from tokenizers import Tokenizer as Backend
    from tokenizers.models import BPE
    from transformers import PreTrainedTokenizerFast

    backend, ids = source.build(), {f"{name}_token": source.token_id(name) for name in ("bos", "eos")}
    names = {name: backend.id_to_token(number) for name, number in ids.items() if number is not None}
    # It only renders templates, so it is spared the vocabulary, which it would take a second to copy.
    hf = PreTrainedTokenizerFast(tokenizer_object=Backend(BPE()), **names)
    hf.chat_template = source.chat_template
    return hf, backend


def _byte_length(text: str) -> int:
    return len(text.encode(errors="replace"))


def _pieces(text: str) -> Iterator[str]:
    """Cut before a space where there is one, as tokenizers do."""
    start = 0
    while start < len(text):
        end = start + PIECE_CHARS
        space = text.rfind(" ", end - PIECE_CHARS // 2, end) if end < len(text) else -1
        end = space if space >= 0 else end
        yield text[start:end]
        start = end


def _is_gemmas_text(token: Any) -> bool:
    return bool(GEMMA_TEXT.fullmatch(token.content)) and (not token.special or "unused" in token.content)


class Tokenizer:
    def __init__(self, path: Path, gguf: GgufTokenizer | None = None) -> None:
        try:
            self.hf, self.backend = _from_gguf(gguf) if gguf else _from_folder(path)
        except Exception as error:  # transformers has no one class for a bad tokenizer
            raise ModelError(f"cannot load the tokenizer in {path}: {first_line(error)}") from error
        added = self.added_tokens = self.backend.get_added_tokens_decoder()
        if self.backend.get_vocab_size() <= len(added):
            raise ModelError(f"{path} has no tokenizer files")
        self.backend.no_truncation()
        self.backend.no_padding()
        self.size: int = max([self.backend.get_vocab_size() - 1, *added]) + 1
        self._is_gemma = self.hf.bos_token == GEMMA_BOS
        self._missing_bos = "" if GEMMA_BOS in self.backend.encode("").tokens else GEMMA_BOS
        markers = (THINK_OPEN, THINK_CLOSE, CALL_OPEN, CALL_CLOSE)
        self.hidden = frozenset(
            i for i, token in added.items() if token.special and token.content not in markers
        )
        self.control_tags = frozenset(i for i, token in added.items() if token.content in CONTROL_TAGS)
        self.tags: dict[int, str] = {
            i: token.content
            for i, token in added.items()
            if len(token.content) > 1
            and (token.special or token.content[0] + token.content[-1] == "<>")
            and not (self._is_gemma and _is_gemmas_text(token))
        }
        printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
        others = [byte for byte in range(256) if byte not in printable]
        self._byte_of = {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}

    def __getstate__(self) -> dict[str, Any]:
        """The core's process gets a copy that cannot render templates, and so never imports transformers."""
        return {name: value for name, value in vars(self).items() if name not in ("hf", "_mark_dropper")}

    def encode(self, text: str, special_tokens: bool = False, limit: int | None = None) -> Any:
        """A `tokenizers.Encoding`. A text far over the limit is refused without tokenising all of it."""
        if limit:
            self._check_length(text, limit)
        if special_tokens and self._is_gemma:
            text = self._missing_bos + text.removeprefix(GEMMA_BOS)
        try:
            backend = self._mark_dropper if PLAIN_MARK in text else self.backend
            return backend.encode_batch([text], add_special_tokens=special_tokens)[0]  # frees the GIL
        except (TypeError, UnicodeError) as error:
            raise RequestError("the prompt is not valid Unicode text", "prompt") from error

    def count(self, text: str, limit: int) -> int:
        """Exact up to the limit. Far beyond it, each cut between two pieces may add a token or so."""
        try:
            return len(self.encode(text, limit=limit))
        except ContextLengthError:
            return sum(len(self.encode(piece)) for piece in _pieces(text))

    def _check_length(self, text: str, limit: int) -> None:
        max_bytes = max(MIN_TEXT_BYTES, MAX_BYTES_PER_TOKEN * limit)
        if len(text) > max_bytes or (bytes_left := _byte_length(text)) > max_bytes:
            raise ContextLengthError(
                f"the prompt is too long: the context holds {limit} tokens, in at most {max_bytes:,} bytes",
                "prompt",
            )
        tokens = 0
        for piece in _pieces(text):
            if tokens + bytes_left <= limit + SPARE_TOKENS:  # even at a token a byte
                return
            tokens += len(self.encode(piece)) - CUT_TOKENS
            bytes_left -= _byte_length(piece)
            if tokens > limit:
                raise ContextLengthError(
                    f"the prompt is too long: the context holds {limit} tokens", "prompt"
                )

    def decode(self, tokens: list[int]) -> str:
        return str(self.backend.decode(tokens, skip_special_tokens=False))

    def single_token(self, text: str) -> int | None:
        token: int | None = self.backend.token_to_id(text)
        return token

    def token_bytes(self, token: int, is_first: bool = False) -> bytes:
        """SentencePiece drops the space that a text's first token begins with."""
        context, before = ([], "") if is_first else self._context
        text, piece = self.decode([*context, token])[len(before) :], self.backend.id_to_token(token) or ""
        if REPLACEMENT in text and set(piece) <= set(self._byte_of):  # part of a character, in byte-level BPE
            return bytes(
                [int(piece[3:5], 16)] if piece.startswith("<0x") else map(self._byte_of.__getitem__, piece)
            )
        return text.encode()

    @cached_property
    def _context(self) -> tuple[list[int], str]:
        tokens = self.encode("a").ids
        return tokens, self.decode(tokens)

    @cached_property
    def _mark_dropper(self) -> Any:
        """The same tokenizer, but it finds its tags first and then removes each PLAIN_MARK."""
        from tokenizers import AddedToken, normalizers
        from tokenizers import Tokenizer as Backend

        backend = Backend(self.backend.model)  # shared, not copied
        steps = [normalizers.Replace(PLAIN_MARK, ""), self.backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        backend.pre_tokenizer = self.backend.pre_tokenizer
        backend.post_processor = self.backend.post_processor
        tokens = []
        for number, token in sorted(self.backend.get_added_tokens_decoder().items()):
            options = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
            tokens.append(
                AddedToken(token.content, normalized=token.normalized and number not in self.tags, **options)
            )
        backend.add_tokens(tokens)
        return backend
