"""This module lays out fill-in-the-middle prompts as llama-server does."""

from collections.abc import Sequence
from dataclasses import dataclass

from warmstate.cache import PromptLayout
from warmstate.errors import RequestError
from warmstate.frontend.literals import whole_characters
from warmstate.frontend.output.text_stream import LineLimits
from warmstate.frontend.prompt.builder import Prompt
from warmstate.frontend.prompt.encoder import Encoded
from warmstate.frontend.prompt.plain_text import text_escaper
from warmstate.frontend.tokenizer import Tokenizer

MARKS = (  # A model has one of these sets of tokens, which precede the prefix, the suffix and the middle.
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<|fim_pre|>", "<|fim_suf|>", "<|fim_mid|>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
)
REPOSITORY_MARKS = ("<|repo_name|>", "<|fim_repo|>", "<fim-repo>", "<repo_name>", "<reponame>")
FILE_MARKS = ("<|file_sep|>", "<file_sep>")
# A model that was tuned to chat still ends a gap as it ends a document.
DOCUMENT_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>")
SNIPPET_MARK = "\n\n--- snippet ---\n\n"


@dataclass(frozen=True)
class Infill:
    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] | None = None  # Each is (name, text). None omits the repository.
    line_limits: LineLimits | None = None


class InfillPrompts:
    def __init__(self, tokenizer: Tokenizer, max_tokens: int, trust_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        self._escape = whole_characters if trust_special_tokens else text_escaper(tokenizer)
        added = {token.content: number for number, token in tokenizer.added_tokens.items()}
        self._marks = next((marks for marks in MARKS if all(mark in added for mark in marks)), None)
        self._repository_mark = next((mark for mark in REPOSITORY_MARKS if mark in added), None)
        self._file_mark = next((mark for mark in FILE_MARKS if mark in added), None)
        ends = (*(self._marks or ()), *REPOSITORY_MARKS, *FILE_MARKS, *DOCUMENT_ENDS)
        self.stop_tokens = tuple(added[text] for text in ends if text in added)

    def build(self, infill: Infill, special_tokens: bool) -> Prompt:
        if self._marks is None:
            message = f"this model cannot fill in before a suffix: it has no tokens such as {MARKS[0][0]}"
            raise RequestError(message, "suffix")
        prefix_mark, suffix_mark, middle_mark = self._marks
        text = "" if infill.files is None else self._context(infill.files)
        text += prefix_mark
        context_end = len(text)
        prefix = self._escape(infill.prefix)
        # Typing changes the cursor's line, and a state cannot be rewound, so a checkpoint goes here.
        line_start = context_end + prefix.rfind("\n") + 1
        text += prefix + suffix_mark + self._escape(infill.suffix) + middle_mark
        encoded = Encoded.of(self._tokenizer.encode(text, special_tokens, self._max_tokens))
        layout = PromptLayout(
            system_end=encoded.tokens_before(context_end) if infill.files else None,
            next_turn=encoded.tokens_before(line_start),
        )
        return Prompt(encoded.ids, layout)

    def _context(self, files: Sequence[tuple[str, str]]) -> str:
        parts = [f"{self._repository_mark}myproject\n"] if self._repository_mark else []
        for name, text in files:
            parts.append(f"{self._file_mark}{self._escape(name)}\n" if self._file_mark else SNIPPET_MARK)
            parts.append(self._escape(text))
        if self._file_mark:
            parts.append(f"{self._file_mark}filename\n")
        return "".join(parts)
