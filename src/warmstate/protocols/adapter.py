"""An adapter translates between one wire protocol and the engine's `Generation`, `Delta` and `Completion`."""

import io
import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

from warmstate.api.results import Completion, Delta, TokenLogprob
from warmstate.errors import NotFoundError, OverloadedError, RequestError, SlowBodyError, TooLargeError
from warmstate.frontend.generation import Defaults, Generation, Settings
from warmstate.frontend.grammar.output_format import read_output_format
from warmstate.frontend.messages import Conversation, Json
from warmstate.frontend.output.calls import CallDelta
from warmstate.frontend.prompt.infill import Infill
from warmstate.frontend.reply import Reply
from warmstate.frontend.tokenizer import Tokenizer
from warmstate.protocols import fields
from warmstate.protocols.stored_responses import StoredResponses

ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


@dataclass(frozen=True)
class Context:
    """This is what an adapter needs to know of the server and of the caller."""

    model_name: str
    tokenizer: Tokenizer
    namespace: str  # Each API key has its own, with its own stored responses.
    image_placeholders: bool
    max_model_len: int
    defaults: Defaults
    ignored_fields: fields.IgnoredFields = field(default_factory=fields.IgnoredFields)
    stored: StoredResponses = field(default_factory=StoredResponses)
    arrival_time: float = field(default_factory=time.time)
    load_seconds: float = 0.0  # The request has waited so long for its model.


class Adapter(ABC):
    """The constructor reads a request's body into `generations`, and the methods write the response.

    A plain response is `whole`. A stream is `opening`, then `frames` for each delta, then `closing`.
    """

    id_prefix: ClassVar[str]
    stream_type: ClassVar[str] = "text/event-stream; charset=utf-8"
    # The protocol defines these fields beside the shared ones. Each is obeyed, refused or harmless.
    own_fields: ClassVar[tuple[str, ...]]

    def __init__(self, given: Json, context: Context) -> None:
        self.context = context
        self.id = f"{self.id_prefix}{secrets.token_hex(12)}"
        self.created = int(time.time())
        self.choices = 1  # Each generation is sampled this many times.
        self.is_long = False  # A long response is written on a thread, or it would hold up the event loop.
        self.notices: Json = {}  # These go into the response's `warmstate` field.
        body, origins = fields.resolve_aliases(given)
        unsupported = {name: each for name, each in fields.UNSUPPORTED.items() if name not in self.own_fields}
        try:
            self.shared = fields.validate(fields.SharedFields, body)
            self._settings = self.shared.settings(body) | {"max_tokens": self.token_limit()}
            fields.refuse(body, **unsupported)
            self._format = read_output_format(body)
            self.generations = self.read(body)
        except RequestError as error:
            if origin := origins.get(str(error.param).removeprefix("request.")):
                raise type(error)(f"{origin}: {error}", origin) from error
            raise
        known = fields.KNOWN_EVERYWHERE.union(self.own_fields)
        self.notices |= context.ignored_fields.report([origins.get(n, n) for n in body if n not in known])

    @abstractmethod
    def read(self, body: Json) -> list[Generation]: ...

    def token_limit(self, protocol_default: int | None = None) -> int | None:
        default = self.context.defaults.max_tokens or protocol_default
        return self.shared.token_limit(default and max(default, self.shared.min_tokens or 0))

    def generation(self, given: Conversation | Infill | str | list[int], **own_settings: Any) -> Generation:
        settings = Settings.of(**self._settings | own_settings)
        return Generation(given, settings, self.context.namespace, self._format)

    def note_prompt(self, reply: Reply) -> None:
        """Learns each generation's prompt once it is tokenized, and may still refuse the request."""
        sent, shown = self.generations[0].input, reply.generation.input
        if isinstance(sent, Conversation) and isinstance(shown, Conversation):
            kept = set(shown.images())
            if unread := [part.where for part in sent.images() if part not in kept]:
                self.notices["unread_images"] = unread

    @abstractmethod
    def whole(self, completions: list[Completion]) -> Json | list[Json]: ...

    def opening(self) -> Iterator[str]:
        yield from ()

    @abstractmethod
    def frames(self, index: int, delta: Delta) -> Iterator[str]: ...

    @abstractmethod
    def progress(self, index: int, fields: Json) -> str:
        """Returns an event that carries these fields and adds nothing to the reply."""

    def keep_alive(self) -> str:
        """Returns what a silent stream sends. A chat gets an event, since agents' timers ignore comments."""
        is_chat = isinstance(self.generations[0].input, Conversation)
        return self.progress(0, {}) if is_chat else ": keep-alive\n\n"

    def closing(self, completions: list[Completion]) -> Iterator[str]:
        yield from ()

    def failure(self, error: Exception) -> str:
        return frame(self.error_body(status_of(error), error))

    @staticmethod
    def error_body(status: int, error: Exception) -> Json:
        kind = "server_error" if status >= 500 else ERROR_TYPES.get(status, "invalid_request_error")
        details = {name: getattr(error, name, None) for name in ("param", "code")}
        return {"error": {"message": str(error), "type": kind, **details}}

    def extension(self, completion: Completion) -> Json:
        """Returns the fields that warmstate adds to every protocol's response."""
        report = asdict(completion.cache) | self.notices
        if completion.dropped_keywords:
            report["dropped_keywords"] = [asdict(each) for each in completion.dropped_keywords]
        return {"warmstate": report, "timings": completion.timings.as_json()}

    def token_logprob(self, entry: TokenLogprob) -> Json:
        def describe(token: int, logprob: float) -> Json:
            data = self.context.tokenizer.token_bytes(token)
            return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

        top = [describe(*each) for each in entry.top]
        return describe(entry.token, entry.logprob) | {"top_logprobs": top}


def split_calls(delta: Delta) -> tuple[list[CallDelta], list[CallDelta]]:
    """Returns the pieces of calls begun earlier, which precede the delta's text, and those of new calls."""
    pieces = delta.call_deltas
    return [piece for piece in pieces if not piece.first], [piece for piece in pieces if piece.first]


def status_of(error: Exception) -> int:
    kinds = (
        (SlowBodyError, 408),
        (TooLargeError, 413),
        (NotFoundError, 404),
        (RequestError, 400),
        (OverloadedError, 429),
    )
    return next((status for kind, status in kinds if isinstance(error, kind)), 503)


def prompt_progress(delta: Delta) -> Json:
    timings = delta.timings
    return {
        "total": delta.cache.prompt_tokens,
        "cache": timings.cache_n,
        "processed": timings.cache_n + timings.prompt_n,
        "time_ms": round(timings.prompt_ms),
    }


def to_json(data: Json | list[Json], is_long: bool = False) -> str:
    if not is_long:
        return json.dumps(data, separators=(",", ":"))
    # This way is slower, but it releases the GIL as it goes.
    text = io.StringIO()
    json.dump(data, text, separators=(",", ":"))
    return text.getvalue()


def frame(data: Json, is_long: bool = False) -> str:
    """Returns a server-sent event. It is ASCII, since some clients split lines at any Unicode separator."""
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {to_json(data, is_long)}\n\n"
