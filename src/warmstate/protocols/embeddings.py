"""The protocols for embeddings and for reranking are read and written here."""

import base64
import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from warmstate.errors import RequestError
from warmstate.frontend.messages import Json
from warmstate.frontend.pooling import PoolingFrontend, PoolingTask, embedding, pooled_state
from warmstate.frontend.reply import Reply
from warmstate.protocols.adapter import Context
from warmstate.protocols.fields import UNSET, StrictFields, refuse, validate
from warmstate.protocols.ollama import durations

Count = Annotated[int, Field(ge=1)]


class SharedFields(StrictFields):
    model: str | None = None
    user: str | None = None
    cache_salt: str | None = None
    truncate: bool | None = None  # This is Ollama's and TEI's.
    truncate_prompt_tokens: Count | Literal[-1] | None = None  # This is vLLM's.


class EmbeddingFields(SharedFields):
    input: str | list[Any] | None = None
    content: str | list[Any] | None = None  # This is llama-server's.
    dimensions: Count | None = None
    encoding_format: Literal["float", "base64"] | None = None
    embd_normalize: Literal[2] | None = None  # llama-server's default asks for a length of 1.


class OllamaFields(SharedFields):
    input: str | list[Any] | None = None
    prompt: str | None = None
    dimensions: Annotated[int, Field(ge=0)] | None = None
    keep_alive: Any = None
    options: Json | None = None  # None of them changes an embedding.


class RerankFields(SharedFields):
    query: str
    documents: list[Any] | None = None
    texts: list[Any] | None = None  # This is TEI's, like the next two.
    return_text: bool | None = None
    raw_scores: bool | None = None
    return_documents: bool | None = None
    top_n: Annotated[int, Field(ge=0)] | None = None
    instruction: str | None = None
    max_tokens_per_doc: Count | None = None  # This is Cohere's.


class PoolingAdapter(ABC):
    """The constructor reads a request's body into `task`, and `whole` writes the response."""

    id_prefix: ClassVar[str] = "embd-"
    schema: ClassVar[type[SharedFields]]

    def __init__(self, body: Json, context: Context) -> None:
        self.context = context
        self.id = f"{self.id_prefix}{secrets.token_hex(12)}"
        self.fields: Any = validate(self.schema, body)
        refuse(body, truncation_direction=("Right", "right"), truncation_side=("right",))
        self.task = self.read()
        self._notices = context.ignored_fields.report(
            [name for name in body if name not in vars(self.fields)]
        )

    @abstractmethod
    def read(self) -> PoolingTask: ...

    @abstractmethod
    def whole(self, replies: list[Reply], frontend: PoolingFrontend) -> Any: ...

    def make_task(
        self, inputs: Sequence[Any], field: str, by_default: bool = False, **more: Any
    ) -> PoolingTask:
        """`by_default` says whether the protocol truncates when the request does not say."""
        fields = self.fields
        length = fields.truncate_prompt_tokens
        more.setdefault("max_tokens", None if length == UNSET else length)
        truncates = bool(length) or (by_default if fields.truncate is None else fields.truncate)
        return PoolingTask(
            inputs, field, self.context.namespace, fields.cache_salt, truncates=truncates, **more
        )

    def totals(self, replies: list[Reply]) -> Json:
        tokens = sum(len(reply.request.prompt) for reply in replies)
        details = {"cached_tokens": sum(reply.timings.cache_n for reply in replies)}
        usage = {"prompt_tokens": tokens, "total_tokens": tokens, "prompt_tokens_details": details}
        extension = {"warmstate": self._notices} if self._notices else {}
        return {
            "id": self.id,
            "object": "list",
            "model": self.context.model_name,
            "usage": usage,
            **extension,
        }


class Embeddings(PoolingAdapter):
    """This is OpenAI's protocol. A request with `content` in place of `input` gets llama-server's form."""

    schema = EmbeddingFields

    def read(self) -> PoolingTask:
        self._is_llamas = self.fields.input is None and self.fields.content is not None
        field = "content" if self._is_llamas else "input"
        if not (inputs := _inputs(getattr(self.fields, field), field)):
            raise RequestError(f"{field} must not be empty", field)
        return self.make_task(inputs, field, dimensions=self.fields.dimensions)

    def whole(self, replies: list[Reply], frontend: PoolingFrontend) -> Any:
        vectors = enumerate(embedding(reply, self.task.dimensions) for reply in replies)
        if self._is_llamas:
            return [{"index": index, "embedding": [vector.tolist()]} for index, vector in vectors]
        is_base64 = self.fields.encoding_format == "base64"
        data = [
            {
                "object": "embedding",
                "index": index,
                "embedding": base64.b64encode(vector.tobytes()).decode() if is_base64 else vector.tolist(),
            }
            for index, vector in vectors
        ]
        return self.totals(replies) | {"data": data}


class OllamaEmbed(PoolingAdapter):
    schema = OllamaFields

    def read(self) -> PoolingTask:
        inputs = _inputs(self.fields.input or None, "input")
        return self.make_task(inputs, "input", by_default=True, dimensions=self.fields.dimensions or None)

    def whole(self, replies: list[Reply], frontend: PoolingFrontend) -> Any:
        return {
            "model": self.context.model_name,
            "embeddings": [embedding(reply, self.task.dimensions).tolist() for reply in replies],
            "prompt_eval_count": sum(len(reply.request.prompt) for reply in replies),
            **durations(self.context),
        }


class OllamaEmbeddings(PoolingAdapter):
    """Ollama's older route takes one text, and does not normalise its embedding."""

    schema = OllamaFields

    def read(self) -> PoolingTask:
        return self.make_task(_inputs(self.fields.prompt or None, "prompt"), "prompt", by_default=True)

    def whole(self, replies: list[Reply], frontend: PoolingFrontend) -> Any:
        return {"embedding": pooled_state(replies[0]).tolist() if replies else []}


class Rerank(PoolingAdapter):
    """This is Jina's and Cohere's protocol. With `texts` in place of `documents`, it takes TEI's form."""

    id_prefix = "rerank-"
    schema = RerankFields

    def read(self) -> PoolingTask:
        fields = self.fields
        field = "documents" if fields.texts is None else "texts"
        texts = [
            each.get("text") if isinstance(each, dict) else each for each in getattr(fields, field) or ()
        ]
        if not texts or not all(isinstance(each, str) for each in texts):
            raise RequestError(
                f"{field} must be a list of one or more strings, or objects with a text", field
            )
        if fields.max_tokens_per_doc:
            texts = [self._first_tokens(str(text), fields.max_tokens_per_doc) for text in texts]
        by_default = bool(fields.max_tokens_per_doc)
        return self.make_task(texts, field, by_default, query=fields.query, instruction=fields.instruction)

    def whole(self, replies: list[Reply], frontend: PoolingFrontend) -> Any:
        fields, is_teis = self.fields, self.fields.texts is not None
        logits = [frontend.logit(reply) for reply in replies]
        results = []
        for index in sorted(range(len(logits)), key=lambda index: -logits[index])[: fields.top_n or None]:
            score = logits[index] if fields.raw_scores else _sigmoid(logits[index])
            result: Json = {"index": index, "score" if is_teis else "relevance_score": score}
            if fields.return_documents or fields.return_text:
                text = {"text": self.task.inputs[index]}
                result |= text if is_teis else {"document": text}
            results.append(result)
        return results if is_teis else self.totals(replies) | {"results": results}

    def _first_tokens(self, text: str, count: int) -> str:
        return self.context.tokenizer.first_tokens(text, min(count, self.context.max_model_len))


def _inputs(given: str | list[Any] | None, field: str) -> list[Any]:
    """Returns a list of texts and of lists of token ids."""
    if given is None or isinstance(given, str):
        return [] if given is None else [given]
    if given and all(type(each) is int for each in given):
        return [given]
    if not all(isinstance(each, str | list) for each in given):
        raise RequestError(f"{field} must be a text or token ids, or a list of those", field)
    return given


def _sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(-max(logit, -700)))
