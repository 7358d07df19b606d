"""What the protocols have in common: the fields that they share, and the shape of an adapter."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from warmstate.chat.messages import Conversation, Json, keep_seconds
from warmstate.chat.tokenizer import Tokenizer
from warmstate.engine.frontend import Ask, Settings
from warmstate.engine.results import Completion, Delta
from warmstate.errors import OverloadedError, RequestError
from warmstate.server.guards import TooLargeError

Model = TypeVar("Model", bound=BaseModel)
OPENAI_ERROR_TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}


class SharedFields(BaseModel):
    """Sampling options are accepted on every protocol, whether or not it defines them."""

    model_config = ConfigDict(strict=True, extra="ignore")

    model: str | None = None
    stream: bool | None = None
    user: str | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^-?[0-9]{1,9}$")], float] | None = None
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    cache_control: Json | None = None


@dataclass(frozen=True)
class Context:
    model_name: str
    tokenizer: Tokenizer
    namespace: str
    image_placeholders: bool


class Adapter(ABC):
    """One request in one protocol. Making one reads the body; its methods write the response."""

    id_prefix: ClassVar[str]
    keep_alive = ": keep-alive\n\n"

    def __init__(self, body: Json, context: Context) -> None:
        self.context = context
        self.id, self.created = f"{self.id_prefix}{secrets.token_hex(12)}", int(time.time())
        self.shared = validate(SharedFields, body)
        self.choices = 1  # for each ask
        self.asks = self.read(body)

    @abstractmethod
    def read(self, body: Json) -> list[Ask]: ...

    @abstractmethod
    def whole(self, completions: list[Completion]) -> Json: ...

    @abstractmethod
    def frames(self, index: int, delta: Delta) -> Iterator[str]: ...

    def opening(self) -> Iterator[str]:
        yield from ()

    def closing(self, completions: list[Completion]) -> Iterator[str]:
        yield from ()

    def failure(self, error: Exception) -> str:
        return frame(self.error_body(status_of(error), error))

    @staticmethod
    def error_body(status: int, error: Exception) -> Json:
        details = {name: getattr(error, name, None) for name in ("param", "code")}
        return {
            "error": {
                "message": str(error),
                "type": OPENAI_ERROR_TYPES.get(status, "invalid_request_error"),
                **details,
            }
        }

    def ask(self, given: Conversation | str | list[int], **settings: Any) -> Ask:
        shared = self.shared.model_dump(
            exclude={"model", "stream", "user", "cache_control"}, exclude_none=True
        )
        shared["logit_bias"] = {int(token): bias for token, bias in shared.get("logit_bias", {}).items()}
        if (control := self.shared.cache_control) is not None:
            shared |= {
                "keep_seconds": keep_seconds(control, "cache_control"),
                "keep_tokens": control.get("tokens"),
            }
        return Ask(given, Settings(**shared, **settings), self.context.namespace)


def validate(model: type[Model], body: Json) -> Model:
    try:
        return model.model_validate(body)
    except ValidationError as error:
        problem = error.errors()[0]
        raise RequestError(f"{problem['loc'][0]}: {problem['msg']}", str(problem["loc"][0])) from None


def refuse(body: Json, **harmless: tuple[Any, ...]) -> None:
    """For known fields that cannot be honoured, unless they are null or have a value that asks for
    nothing.
    """
    for name, values in harmless.items():
        if body.get(name) is not None and body[name] not in values:
            raise RequestError(f"{name} is not supported", name)


def status_of(error: Exception) -> int:
    kinds = ((TooLargeError, 413), (RequestError, 400), (OverloadedError, 429))
    return next((status for kind, status in kinds if isinstance(error, kind)), 503)


def extension(completion: Completion) -> Json:
    return {"warmstate": asdict(completion.cache)}


def frame(data: Json, named: bool = False) -> str:
    # ASCII, since some clients split lines at any Unicode line separator.
    return (
        f"event: {data['type']}\n" if named else ""
    ) + f"data: {json.dumps(data, separators=(',', ':'))}\n\n"


def arguments_text(arguments: Json) -> str:
    return json.dumps(arguments, ensure_ascii=False)
