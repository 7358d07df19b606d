"""The routes that run no model: between messages, text and tokens."""

from functools import cache
from typing import Any

from pydantic import BaseModel

from warmstate.chat.messages import Json
from warmstate.chat.plain_text import text_escaper
from warmstate.chat.tokenizer import PLAIN_MARK
from warmstate.engine.frontend import Frontend
from warmstate.engine.generation import Generation
from warmstate.errors import ContextLengthError, RequestError
from warmstate.server.adapter import Context
from warmstate.server.anthropic import Messages
from warmstate.server.completions import ChatCompletions
from warmstate.server.fields import STRICT, validate

MIN_TOKEN_LIMIT = 1 << 18  # people tokenise a text to learn how to cut it, so it need not fit the context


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


class TextRoutes:
    """Each method takes a request's body, and gives the response's."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._tokenizer = frontend.assets.tokenizer
        self._escape = text_escaper(self._tokenizer)
        self._limit = max(MIN_TOKEN_LIMIT, frontend.limits.max_model_len)

    def count_tokens(self, body: Json, context: Context) -> Json:
        return {"input_tokens": self._frontend.count_tokens(Messages(body, context).generations[0])}

    def apply_template(self, body: Json, context: Context) -> Json:
        return {"prompt": self._frontend.text(*_read_chat(body, context)).replace(PLAIN_MARK, "")}

    def tokenize(self, body: Json, context: Context) -> Json:
        fields = validate(TokenizeFields, body)
        try:
            tokens = self._tokens(fields, body, context)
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
        }

    def detokenize(self, body: Json, context: Context) -> Json:
        tokens = validate(DetokenizeFields, body).tokens
        if len(tokens) > self._limit:
            raise self._too_long()
        self._frontend.check_tokens(tokens, "tokens")
        return dict.fromkeys(("content", "prompt"), self._tokenizer.decode(tokens))

    def _tokens(self, fields: TokenizeFields, body: Json, context: Context) -> list[int]:
        if fields.messages is not None:
            return self._frontend.tokens(*_read_chat(body, context), self._limit)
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


def _read_chat(body: Json, context: Context) -> tuple[Generation, bool]:
    """Also whether the reply's header follows. Unlike a request for a reply, these may do without."""
    is_bare = body.get("add_generation_prompt") is False and not body.get("continue_final_message")
    if is_bare:
        body = body | {"add_generation_prompt": None}
    return ChatCompletions(body, context).generations[0], not is_bare
