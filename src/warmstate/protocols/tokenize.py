"""These routes convert between messages, text and tokens, and run no model."""

from functools import cache
from typing import Any

from warmstate.errors import ContextLengthError, RequestError
from warmstate.frontend.frontend import Frontend
from warmstate.frontend.messages import Json
from warmstate.frontend.prompt.plain_text import text_escaper
from warmstate.frontend.tokenizer import PLAIN_MARK
from warmstate.protocols.adapter import Context
from warmstate.protocols.anthropic import Messages
from warmstate.protocols.chat_completions import ChatCompletions
from warmstate.protocols.fields import StrictFields, validate

MIN_TOKEN_LIMIT = 1 << 18  # People tokenize a text to learn how to cut it, so it may exceed the context.
TOKEN_FORM_FIELDS = ("with_pieces", "return_token_strs")  # /tokenize takes these beside a chat's fields.


class TokenizeFields(StrictFields):
    # These are llama-server's.
    content: str | list[Any] | None = None
    add_special: bool | None = None
    parse_special: bool | None = None
    with_pieces: bool | None = None
    # These are vLLM's.
    prompt: str | None = None
    messages: list[Any] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeFields(StrictFields):
    tokens: list[Any]
    skip_special_tokens: bool | None = None  # This is SGLang's.


class TextRoutes:
    """Each method takes a request's body, and returns the response's."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._tokenizer = frontend.bundle.tokenizer
        self._escape = text_escaper(self._tokenizer)
        self._limit = max(MIN_TOKEN_LIMIT, frontend.limits.max_model_len)

    def count_tokens(self, body: Json, context: Context) -> Json:
        adapter = Messages(body, context)
        count = self._frontend.count_tokens(adapter.generations[0])
        return {"input_tokens": count} | _extension(adapter.notices)

    def apply_template(self, body: Json, context: Context) -> Json:
        adapter, has_header = _read_chat(body, context)
        text = self._frontend.text(adapter.generations[0], has_header)
        return {"prompt": text.replace(PLAIN_MARK, "")} | _extension(adapter.notices)

    def tokenize(self, body: Json, context: Context) -> Json:
        fields = validate(TokenizeFields, body)
        try:
            if fields.messages is None:
                tokens, notices = self._tokens(fields), _ignored(body, TokenizeFields, context)
            else:
                chat = {name: value for name, value in body.items() if name not in TOKEN_FORM_FIELDS}
                adapter, has_header = _read_chat(chat, context)
                tokens = self._frontend.tokens(adapter.generations[0], has_header, self._limit)
                notices = adapter.notices
        except ContextLengthError as error:
            raise self._too_long() from error
        if len(tokens) > self._limit:
            raise self._too_long()
        name_of = self._tokenizer.backend.id_to_token
        return {
            "tokens": self._with_pieces(tokens) if fields.with_pieces else tokens,
            "count": len(tokens),
            "max_model_len": context.max_model_len,
            "token_strs": list(map(name_of, tokens)) if fields.return_token_strs else None,
        } | _extension(notices)

    def detokenize(self, body: Json, context: Context) -> Json:
        fields = validate(DetokenizeFields, body)
        tokens = fields.tokens
        if len(tokens) > self._limit:
            raise self._too_long()
        self._frontend.check_tokens(tokens, "tokens")
        if fields.skip_special_tokens:
            tokens = [token for token in tokens if token not in self._tokenizer.hidden]
        text = dict.fromkeys(("content", "prompt"), self._tokenizer.decode(tokens))
        return text | _extension(_ignored(body, DetokenizeFields, context))

    def _tokens(self, fields: TokenizeFields) -> list[int]:
        given = fields.prompt if fields.content is None else fields.content
        if given is None:
            raise RequestError("the request needs content, a prompt or messages", "content")
        if isinstance(given, list) and len(given) > self._limit:
            raise self._too_long()
        asked = (fields.add_special, fields.add_special_tokens, fields.content is None)
        adds_special = next(each for each in asked if each is not None)
        tokens: list[int] = []
        for number, part in enumerate([given] if isinstance(given, str) else given):  # Text and ids may mix.
            if isinstance(part, str):
                text = self._escape(part) if fields.parse_special is False else part
                tokens += self._tokenizer.encode(text, adds_special and number == 0, self._limit).ids
            else:
                self._frontend.check_tokens([part], "content")
                tokens.append(part)
            if len(tokens) > self._limit:
                break
        return tokens

    def _with_pieces(self, tokens: list[int]) -> list[Json]:
        @cache
        def describe(token: int) -> Json:
            data = self._tokenizer.token_bytes(token, is_first=False)
            try:
                return {"id": token, "piece": data.decode()}
            except UnicodeDecodeError:
                return {"id": token, "piece": list(data)}

        return list(map(describe, tokens))

    def _too_long(self) -> RequestError:
        return ContextLengthError(f"the input is too long: this route takes at most {self._limit:,} tokens")


def _extension(notices: Json) -> Json:
    return {"warmstate": notices} if notices else {}


def _ignored(body: Json, read: type[StrictFields], context: Context) -> Json:
    return context.ignored_fields.report([name for name in body if name not in ("model", *read.model_fields)])


def _read_chat(body: Json, context: Context) -> tuple[ChatCompletions, bool]:
    """Reads a chat, and also returns whether to add the generation prompt, which these routes may omit."""
    is_bare = body.get("add_generation_prompt") is False and not body.get("continue_final_message")
    if is_bare:
        body = body | {"add_generation_prompt": None}
    return ChatCompletions(body, context), not is_bare
