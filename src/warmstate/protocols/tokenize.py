"""The routes that run no model: between messages, text and tokens."""

from functools import cache
from typing import Any

from pydantic import BaseModel

from warmstate.errors import ContextLengthError, RequestError
from warmstate.frontend.frontend import Frontend
from warmstate.frontend.messages import Json
from warmstate.frontend.prompt.plain_text import text_escaper
from warmstate.frontend.tokenizer import PLAIN_MARK
from warmstate.protocols.adapter import Context
from warmstate.protocols.anthropic import Messages
from warmstate.protocols.chat_completions import ChatCompletions
from warmstate.protocols.fields import STRICT, validate

MIN_TOKEN_LIMIT = 1 << 18  # people tokenise a text to learn how to cut it, so it need not fit the context
TOKEN_FORM_FIELDS = ("with_pieces", "return_token_strs")  # /tokenize takes these beside those of a chat


class TokenizeFields(BaseModel):
    model_config = STRICT

    # llama-server's
    content: str | list[Any] | None = None
    add_special: bool | None = None
    parse_special: bool | None = None
    with_pieces: bool | None = None
    # vLLM's
    prompt: str | None = None
    messages: list[Any] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeFields(BaseModel):
    model_config = STRICT

    tokens: list[Any]
    skip_special_tokens: bool | None = None  # SGLang's


class TextRoutes:
    """Each method takes a request's body, and gives the response's."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._tokenizer = frontend.bundle.tokenizer
        self._escape = text_escaper(self._tokenizer)
        self._limit = max(MIN_TOKEN_LIMIT, frontend.limits.max_model_len)

    def count_tokens(self, body: Json, context: Context) -> Json:
        request = Messages(body, context)
        count = self._frontend.count_tokens(request.generations[0])
        return {"input_tokens": count} | _extension(request.notices)

    def apply_template(self, body: Json, context: Context) -> Json:
        request, has_header = _read_chat(body, context)
        text = self._frontend.text(request.generations[0], has_header)
        return {"prompt": text.replace(PLAIN_MARK, "")} | _extension(request.notices)

    def tokenize(self, body: Json, context: Context) -> Json:
        fields = validate(TokenizeFields, body)
        try:
            if fields.messages is None:
                tokens, notices = self._tokens(fields), _unread(body, TokenizeFields, context)
            else:
                chat = {name: value for name, value in body.items() if name not in TOKEN_FORM_FIELDS}
                request, has_header = _read_chat(chat, context)
                tokens = self._frontend.tokens(request.generations[0], has_header, self._limit)
                notices = request.notices
        except ContextLengthError as error:
            raise self._too_long() from error
        if len(tokens) > self._limit:
            raise self._too_long()
        names = (
            [self._tokenizer.backend.id_to_token(each) for each in tokens]
            if fields.return_token_strs
            else None
        )
        return {
            "tokens": self._with_pieces(tokens) if fields.with_pieces else tokens,
            "count": len(tokens),
            "max_model_len": context.max_model_len,
            "token_strs": names,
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
        return text | _extension(_unread(body, DetokenizeFields, context))

    def _tokens(self, fields: TokenizeFields) -> list[int]:
        given = fields.prompt if fields.content is None else fields.content
        if given is None:
            raise RequestError("the request needs content, a prompt or messages", "content")
        if isinstance(given, list) and len(given) > self._limit:
            raise self._too_long()
        asked = (fields.add_special, fields.add_special_tokens, fields.content is None)
        adds_special = next(each for each in asked if each is not None)
        tokens: list[int] = []
        for number, part in enumerate([given] if isinstance(given, str) else given):  # text and ids may mix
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


def _unread(body: Json, read: type[BaseModel], context: Context) -> Json:
    return context.ignored_fields.report([name for name in body if name not in ("model", *read.model_fields)])


def _read_chat(body: Json, context: Context) -> tuple[ChatCompletions, bool]:
    """Also whether the reply's header follows. Unlike a request for a reply, these may do without."""
    is_bare = body.get("add_generation_prompt") is False and not body.get("continue_final_message")
    if is_bare:
        body = body | {"add_generation_prompt": None}
    return ChatCompletions(body, context), not is_bare
