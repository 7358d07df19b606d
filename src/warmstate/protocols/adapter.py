"""The shape of a protocol's adapter, and what the adapters share."""

import io
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

from warmstate.api.results import Completion, Delta, TokenLogprob
from warmstate.errors import OverloadedError, RequestError, SlowBodyError, TooLargeError
from warmstate.frontend.generation import Defaults, Generation, Settings
from warmstate.frontend.grammar.output_format import read_output_format
from warmstate.frontend.messages import Conversation, Json
from warmstate.frontend.output.calls import CallDelta
from warmstate.frontend.prompt.infill import Infill
from warmstate.frontend.reply import Reply
from warmstate.frontend.tokenizer import Tokenizer
from warmstate.protocols.field_aliases import resolve_aliases
from warmstate.protocols.fields import KNOWN_EVERYWHERE, UNSUPPORTED, SharedFields, refuse, validate
from warmstate.protocols.ignored_fields import IgnoredFields
from warmstate.protocols.stored_items import StoredItems

OPENAI_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}


@dataclass(frozen=True)
class Context:
    model_name: str
    tokenizer: Tokenizer
    namespace: str
    image_placeholders: bool
    max_model_len: int
    defaults: Defaults
    ignored_fields: IgnoredFields = field(default_factory=IgnoredFields)
    stored_items: StoredItems = field(default_factory=StoredItems)  # those of the namespace


class Adapter(ABC):
    """One request in one protocol. Making one reads the body; its methods write the response."""

    id_prefix: ClassVar[str]
    # The protocol's own fields, beyond those that all take. Each is obeyed or refused, or changes no answer.
    own_fields: ClassVar[tuple[str, ...]]

    def __init__(self, given: Json, context: Context) -> None:
        self.context = context
        self.id, self.created = f"{self.id_prefix}{secrets.token_hex(12)}", int(time.time())
        self.choices = 1  # for each generation
        self.is_long = False  # writing the response would hold up the event loop
        self.notices: Json = {}  # for the response's `warmstate` field
        body, origins = resolve_aliases(given)
        try:
            self._read_shared(body)
            self.generations = self.read(body)
        except RequestError as error:
            origin = origins.get(str(error.param).removeprefix("request."))
            if origin is None:
                raise
            raise type(error)(f"{origin}: {error}", origin) from error
        known = KNOWN_EVERYWHERE.union(self.own_fields)
        self.notices |= context.ignored_fields.report([origins.get(n, n) for n in body if n not in known])

    def _read_shared(self, body: Json) -> None:
        self.shared = validate(SharedFields, body)
        self._settings = self.shared.settings(body) | {"max_tokens": self.token_limit()}
        refuse(body, **{name: values for name, values in UNSUPPORTED.items() if name not in self.own_fields})
        self._format = read_output_format(body)

    @abstractmethod
    def read(self, body: Json) -> list[Generation]: ...

    @abstractmethod
    def whole(self, completions: list[Completion]) -> Json: ...

    @abstractmethod
    def frames(self, index: int, delta: Delta) -> Iterator[str]: ...

    def note_prompt(self, reply: Reply) -> None:
        """For each generation in turn, once its tokens are known. It may still refuse the request."""
        sent, shown = self.generations[0].input, reply.generation.input
        if isinstance(sent, Conversation) and isinstance(shown, Conversation):
            kept = set(shown.images())
            if unread := [part.where for part in sent.images() if part not in kept]:
                self.notices["unread_images"] = unread

    def opening(self) -> Iterator[str]:
        yield from ()

    def keep_alive(self) -> str:
        """For when there is nothing to send. Agents need an event: their timers ignore comments."""
        return ": keep-alive\n\n"

    @abstractmethod
    def progress(self, index: int, fields: Json) -> str:
        """An event that adds nothing to the reply, and carries these fields."""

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

    def token_limit(self, protocol_default: int | None = None) -> int | None:
        default = self.context.defaults.max_tokens or protocol_default
        return self.shared.token_limit(default and max(default, self.shared.min_tokens or 0))

    def generation(self, given: Conversation | Infill | str | list[int], **settings: Any) -> Generation:
        return Generation(
            given, Settings.of(**self._settings | settings), self.context.namespace, self._format
        )

    def extension(self, completion: Completion) -> Json:
        report = asdict(completion.cache) | self.notices
        if completion.dropped_keywords:
            report["dropped_keywords"] = [asdict(each) for each in completion.dropped_keywords]
        return {"warmstate": report, "timings": completion.timings.as_json()}

    def token_logprob(self, entry: TokenLogprob) -> Json:
        def describe(token: int, logprob: float) -> Json:
            data = self.context.tokenizer.token_bytes(token)
            return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

        return describe(entry.token, entry.logprob) | {
            "top_logprobs": [describe(*each) for each in entry.top]
        }


def split_calls(delta: Delta) -> tuple[list[CallDelta], list[CallDelta]]:
    """What comes before the step's text, which is the end of a call already begun, and what comes after."""
    pieces = delta.call_deltas
    return [piece for piece in pieces if not piece.first], [piece for piece in pieces if piece.first]


def status_of(error: Exception) -> int:
    kinds = ((SlowBodyError, 408), (TooLargeError, 413), (RequestError, 400), (OverloadedError, 429))
    return next((status for kind, status in kinds if isinstance(error, kind)), 503)


def prompt_progress(delta: Delta) -> Json:
    timings = delta.timings
    return {
        "total": delta.cache.prompt_tokens,
        "cache": timings.cache_n,
        "processed": timings.cache_n + timings.prompt_n,
        "time_ms": round(timings.prompt_ms),
    }


def to_json(data: Json, is_long: bool = False) -> str:
    if not is_long:
        return json.dumps(data, separators=(",", ":"))
    # Slower, but it lets go of the interpreter's lock on the way.
    text = io.StringIO()
    json.dump(data, text, separators=(",", ":"))
    return text.getvalue()


def frame(data: Json, named: bool = False, is_long: bool = False) -> str:
    # ASCII, since some clients split lines at any Unicode line separator.
    return (f"event: {data['type']}\n" if named else "") + f"data: {to_json(data, is_long)}\n\n"
