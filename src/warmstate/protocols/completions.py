"""OpenAI's Completions is read and written here, with the log-probabilities of prompts."""

import codecs
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Any, ClassVar

from warmstate.api.results import Completion, Delta, TokenLogprob
from warmstate.core.sampling import MAX_LOGPROBS, check_number
from warmstate.errors import RequestError
from warmstate.frontend.generation import Generation
from warmstate.frontend.messages import Json
from warmstate.frontend.prompt.infill import Infill
from warmstate.frontend.reply import Reply
from warmstate.protocols.chat_completions import ChoiceFields, OpenAIAdapter
from warmstate.protocols.fields import refuse, validate

DEFAULT_TOKENS = 16
MAX_PROMPTS = 256
MAX_SCORES = 1 << 20  # One response holds at most this many, alternatives included.
LONG_SCORES = 4096


class TextFields(ChoiceFields):
    prompt: str | list[Any]
    suffix: str | None = None
    logprobs: int | None = None
    echo: bool | None = None
    prompt_logprobs: int | None = None


class _Offsets:
    """Tracks the character at which each token begins in a choice's text."""

    def __init__(self) -> None:
        self.position = 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, data: bytes) -> int:
        start = self.position
        self.position += len(self._decoder.decode(data))
        return max(0, start)


class TextCompletions(OpenAIAdapter):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    no_content: ClassVar[Json] = {"text": ""}
    own_fields = (*TextFields.model_fields, "best_of", "tools", "raw")

    def read(self, body: Json) -> list[Generation]:
        fields = self._fields = validate(TextFields, body)
        refuse(body, best_of=(1, fields.n), tools=([],))
        prompt = fields.prompt
        several = isinstance(prompt, list) and prompt and all(isinstance(each, str | list) for each in prompt)
        prompts: list[Any] = list(prompt) if several else [prompt]
        if fields.suffix:
            if fields.echo or not all(isinstance(each, str) for each in prompts):
                raise RequestError("suffix needs a prompt that is text, and cannot go with echo", "suffix")
            prompts = [Infill(each, fields.suffix) for each in prompts]
        self.read_choices(fields)
        if len(prompts) * self.choices > MAX_PROMPTS:
            raise RequestError(f"prompts times n must be at most {MAX_PROMPTS}", "prompt")
        self._offsets: dict[int, _Offsets] = {}
        self._replies: list[Reply] = []
        self._bytes = cache(self.context.tokenizer.token_bytes)
        asked = (fields.prompt_logprobs, fields.logprobs if fields.echo else None)
        self._alternatives = [count for count in asked if count is not None]
        settings = {
            "logprobs": fields.logprobs,
            "prompt_logprobs": max(self._alternatives, default=None),
            "max_tokens": self.token_limit(DEFAULT_TOKENS),
        }
        if fields.prompt_logprobs is not None:
            check_number("prompt_logprobs", fields.prompt_logprobs, 0, MAX_LOGPROBS, whole=True)
        return [self.generation(each, **settings) for each in prompts]

    def note_prompt(self, reply: Reply) -> None:
        self._replies.append(reply)
        tokens = self.choices * sum(len(each.prompt.tokens) for each in self._replies)
        per_token = sum(count + 1 for count in self._alternatives)
        scores = tokens * max(per_token, bool(self._fields.echo))
        self.is_long = scores > LONG_SCORES
        if scores > MAX_SCORES:
            raise RequestError(
                f"a response holds at most {MAX_SCORES:,} tokens of prompts, their alternatives "
                "included: send fewer prompts at once, or ask for fewer alternatives",
                "prompt",
            )

    def choice_content(self, index: int, completion: Completion) -> Json:
        return self._content(index, completion.text, completion.logprobs, completion.prompt_logprobs)

    def frames(self, index: int, delta: Delta) -> Iterator[str]:
        if delta.text or delta.logprob or delta.completion or delta.prompt_logprobs:
            logprobs = [delta.logprob] if delta.logprob else []
            content = self._content(index, delta.text, logprobs, delta.prompt_logprobs)
            yield self.chunk(index, content, delta, may_finish=True)

    def _content(
        self, index: int, text: str, entries: Sequence[TokenLogprob], scores: Sequence[TokenLogprob]
    ) -> Json:
        """Returns a piece of a choice. The first piece also carries the prompt's echo and scores."""
        content: Json = {"text": text}
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if index not in self._offsets:
            self._offsets[index] = _Offsets()
            if self._fields.prompt_logprobs is not None:
                content["prompt_logprobs"] = [None, *map(self._ranked, scores)]
            if self._fields.echo:
                content["text"] = self._echo(index, scores, columns) + text
        for entry in entries:
            self._add_column(columns, self._offsets[index], entry.token, entry)
        return content | {"logprobs": columns if columns["tokens"] else None}

    def _echo(self, index: int, scores: Sequence[TokenLogprob], columns: Json) -> str:
        reply = self._replies[index // self.choices]
        tokens = reply.prompt.tokens.tolist()
        given = reply.generation.input
        spelled = self.context.tokenizer.decode(tokens)
        text = given if isinstance(given, str) else spelled
        if self._fields.logprobs is not None:
            offsets = self._offsets[index]
            offsets.position = -max(0, spelled.find(text))  # The tokenizer may have put a token before it.
            for token, entry in zip(tokens, chain([None], scores), strict=True):
                self._add_column(columns, offsets, token, entry)
            offsets.position = len(text)
        return text

    def _add_column(self, columns: Json, offsets: _Offsets, token: int, entry: TokenLogprob | None) -> None:
        top = None
        if entry:
            top = {self._name(other): value for other, value in entry.top[: self._fields.logprobs]}
            top[self._name(token)] = entry.logprob
        columns["tokens"].append(self._name(token))
        columns["token_logprobs"].append(entry and entry.logprob)
        columns["top_logprobs"].append(top)
        columns["text_offset"].append(offsets.advance(self._bytes(token, is_first=offsets.position <= 0)))

    def _ranked(self, entry: TokenLogprob) -> Json:
        """Returns a score in vLLM's form: the prompt's own token, and then the likeliest ones."""
        ranked = {entry.token: (entry.logprob, entry.rank)}
        for rank, (token, logprob) in enumerate(entry.top[: self._fields.prompt_logprobs], 1):
            ranked[token] = (logprob, rank)
        return {
            str(token): {"logprob": logprob, "rank": rank, "decoded_token": self._name(token)}
            for token, (logprob, rank) in ranked.items()
        }

    def _name(self, token: int) -> str:
        data = self._bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
