"""Turns texts to embed or to rerank into requests for the core, and their pooled states into results."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from warmstate.api.options import EngineOptions
from warmstate.backends.matrix import Floats
from warmstate.cache import PromptLayout
from warmstate.cache.layout import Storage
from warmstate.cache.tokens import as_ids
from warmstate.core.request import Request
from warmstate.errors import ContextLengthError, EngineError, RequestError
from warmstate.frontend.cancellation import check_cancelled
from warmstate.frontend.frontend import Frontend, check_salt
from warmstate.frontend.generation import Generation, Settings
from warmstate.frontend.prompt.builder import Prompt
from warmstate.frontend.prompt.plain_text import text_escaper
from warmstate.frontend.reply import Reply
from warmstate.models.model import Encoder, Model
from warmstate.models.pooling import DEFAULT_INSTRUCTION, Classifier

MAX_INPUTS = 2048
MAX_TOTAL_TOKENS = 1 << 20
PLACEHOLDERS = re.compile(rf"\{{query}}|\{{document}}|{DEFAULT_INSTRUCTION}")


@dataclass(frozen=True)
class PoolingTask:
    """This is what a client asked to embed or, with a query, to rerank."""

    inputs: Sequence[str | list[int]]
    field: str  # Errors call the inputs by this name.
    namespace: str
    cache_salt: str | None = None
    query: str | None = None
    instruction: str | None = None
    truncates: bool = False
    max_tokens: int | None = None  # Inputs are truncated to this length, if the context is not shorter.
    dimensions: int | None = None


class PoolingFrontend:
    def __init__(self, frontend: Frontend, model: Model | Encoder, options: EngineOptions) -> None:
        assert model.pooling is not None
        self._frontend = frontend
        self._tokenizer = tokenizer = frontend.bundle.tokenizer
        self._pooling = model.pooling
        self._width = model.config.hidden_size
        # A document's KV is seldom used twice, and is not worth a write to disk.
        self._storage = Storage.NONE if isinstance(model, Encoder) else Storage.MEMORY
        self._escape = str if options.trust_special_tokens else text_escaper(tokenizer)
        answers = [tokenizer.single_token(word) for word in ("yes", "no")]
        self._classifier = Classifier(model.pooling, answers) if model.pooling.ranks else None

    def prepare(self, task: PoolingTask) -> list[Reply]:
        self._check(task)
        settings = Settings(max_tokens=0, cache_salt=task.cache_salt, storage=self._storage)
        replies, total = [], 0
        for number, given in enumerate(task.inputs):
            check_cancelled()
            try:
                ids, pair_start = self._tokens(given, task)
            except RequestError as error:
                raise type(error)(f"{task.field}[{number}]: {error}", task.field) from error
            if (total := total + len(ids)) > MAX_TOTAL_TOKENS:
                raise RequestError(
                    f"a request may have at most {MAX_TOTAL_TOKENS:,} tokens in all", task.field
                )
            generation, tokens = Generation((), settings, task.namespace), as_ids(ids)
            request = Request(
                tokens,
                salt=generation.salt,
                storage=self._storage,
                pooling=self._pooling.kind,
                pair_start=pair_start,
            )
            replies.append(Reply(generation, Prompt(tokens, PromptLayout()), request))
        return replies

    def logit(self, reply: Reply) -> float:
        assert self._classifier is not None
        return self._classifier.logit(pooled_state(reply))

    def _check(self, task: PoolingTask) -> None:
        if self._pooling.ranks != (task.query is not None):
            does = "reranks, and gives no embeddings" if self._pooling.ranks else "embeds, and cannot rerank"
            raise RequestError(f"this model {does}", "model")
        if len(task.inputs) > MAX_INPUTS:
            raise RequestError(f"{task.field} must have at most {MAX_INPUTS:,} entries", task.field)
        if (task.dimensions or 0) > self._width:
            raise RequestError(f"dimensions must be at most {self._width} for this model", "dimensions")
        if task.instruction and DEFAULT_INSTRUCTION not in (self._pooling.prompt or ""):
            raise RequestError("this reranker takes no instruction", "instruction")
        check_salt(task.cache_salt)
        limit = self._frontend.limits.max_model_len
        for name, text in (("query", task.query), ("instruction", task.instruction)):
            if text and len(self._tokenizer.encode(text, limit=limit)) > limit:
                raise ContextLengthError(f"the {name} is too long: the context holds {limit} tokens", name)

    def _tokens(self, given: str | list[int], task: PoolingTask) -> tuple[list[int], int | None]:
        """Returns an input's tokens, and where the second text of a pair begins."""
        limit = self._frontend.limits.max_model_len
        limit = min(limit, task.max_tokens or limit)
        pair_start = None
        if isinstance(given, str):
            encode = partial(self._encode, task)
            encoding = self._truncated(given, encode, limit) if task.truncates else encode(given, limit)
            ids = encoding.ids
            if task.query is not None and 1 in (types := encoding.type_ids):
                pair_start = types.index(1)
        else:
            ids = given[:limit] if task.truncates else given
            self._frontend.check_tokens(ids, "token")
        if len(ids) > limit:
            raise ContextLengthError(f"it is too long: {len(ids)} tokens > {limit} maximum")
        if not ids:
            raise RequestError("it is empty")
        return ids, pair_start

    def _encode(self, task: PoolingTask, text: str, limit: int | None) -> Any:
        """A text to embed is a raw prompt. In a query or a document, special tokens stay text."""
        if task.query is None:
            return self._tokenizer.encode(text, True, limit)
        query, document = self._escape(task.query), self._escape(text)
        if self._pooling.prompt is None:
            return self._tokenizer.encode(document, True, limit, after=query)
        values = {"{query}": query, "{document}": document}
        values[DEFAULT_INSTRUCTION] = self._escape(task.instruction or DEFAULT_INSTRUCTION)
        prompt = PLACEHOLDERS.sub(lambda found: values[found[0]], self._pooling.prompt)
        return self._tokenizer.encode(prompt, False, limit)

    def _truncated(self, text: str, encode: Callable[[str, None], Any], limit: int) -> Any:
        """Cuts the text itself, so that the tokens around it stay. The result may still be too long."""
        text = self._tokenizer.first_tokens(text, limit)
        while (excess := len(encoding := encode(text, None)) - limit) > 0:
            kept = self._tokenizer.encode(text).offsets[:-excess]
            if not kept:
                break
            text = text[: min(kept[-1][1], len(text) - 1)]
        return encoding


def pooled_state(reply: Reply) -> Floats:
    if reply.pooled is None or not np.isfinite(reply.pooled).all():
        raise EngineError("the model gives NaN or infinity for this input")
    return reply.pooled


def embedding(reply: Reply, dimensions: int | None) -> Floats:
    """Returns the first dimensions of the pooled state, scaled to a length of 1."""
    values = pooled_state(reply)[:dimensions].astype(np.float64)
    return np.asarray(values / (np.sqrt((values * values).sum()) or 1), np.float32)
