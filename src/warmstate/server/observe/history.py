"""A history lists one API key's running and recent requests for `/v1/cache`.

It keeps no text, except with `--explain-text` the few words at which a prompt diverged.
"""

import hmac
import secrets
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import chain

from warmstate.cache.outline import TokenPath
from warmstate.frontend.difference import Decode, Difference, find_difference
from warmstate.frontend.messages import Json
from warmstate.server.observe.causes import Causes, evicted_tokens
from warmstate.server.observe.request_log import RequestRecord

RECENT_REQUESTS = 200
MAX_PATH_TOKENS = 1 << 21  # Each list keeps this many token ids, to find its requests in the prefix tree.


@dataclass
class Entry:
    fields: Json
    path: TokenPath | None = None
    difference: Difference | str | None = None  # A string says why there is none to show.
    salt: str = ""

    def shown_to(self, salt: str) -> Json:
        """Returns the entry's fields. The words that changed go only to a caller with the same salt."""
        difference = self.difference
        if isinstance(difference, Difference):
            if hmac.compare_digest(ascii(salt), ascii(self.salt)):
                return self.fields | {"difference": asdict(difference)}
            difference = "To see the words that changed, give the request's cache_salt to `warmstate why`."
        return self.fields | ({"no_difference": difference} if difference else {})


class History:
    def __init__(self) -> None:
        self._prompt_tokens = 0
        self._restored_tokens = 0
        self._causes = Causes()
        self._running: dict[RequestRecord, Decode | None] = {}
        self._finished: deque[Entry] = deque(maxlen=RECENT_REQUESTS)  # The last to end comes first.
        self._unfinished: deque[Entry] = deque(maxlen=RECENT_REQUESTS)

    def begin(self, record: RequestRecord, decode: Decode | None) -> None:
        """Lists a request as running. Its words are shown only if `decode` is given."""
        self._running[record] = decode

    def end(self, record: RequestRecord) -> None:
        outcome = {"outcome": record.outcome, "error": record.problem or None, "end_time": time.time()}
        if not record.replies and record.outcome != "finished":
            unread = {"id": f"req-{secrets.token_hex(12)}", "route": record.name}
            self._unfinished.appendleft(Entry(_head(record, 0) | unread | outcome))
        for index, reply in enumerate(record.replies):
            entry = self._entry(record, index)
            entry.fields |= outcome
            self._causes.count(reply)
            if reply.completion:
                self._prompt_tokens += len(reply.request.prompt)
                self._restored_tokens += reply.timings.cache_n
                entry.fields |= {"outcome": "finished", "finish_reason": reply.completion.finish_reason}
                del entry.fields["error"]
            (self._finished if reply.completion else self._unfinished).appendleft(entry)
        self._running.pop(record, None)
        _forget_old_paths(self._finished)
        _forget_old_paths(self._unfinished)

    def find(self, request_id: str, choice: int) -> Entry | None:
        for record in self._running:
            if record.id == request_id and 0 <= choice < len(record.replies):
                return self._entry(record, choice)
        ended, key = chain(self._finished, self._unfinished), (request_id, choice)
        return next((entry for entry in ended if (entry.fields["id"], entry.fields["choice"]) == key), None)

    def forget_tokens(self) -> None:
        for entry in chain(self._finished, self._unfinished):
            entry.path = None
            entry.difference = entry.difference and "Its words were deleted with the cache."

    def summary(self) -> Json:
        return {
            "hit_rate": self._restored_tokens / max(1, self._prompt_tokens),
            "causes": self._causes.ranked(),
            "active": [
                _describe(record, index)
                for record in self._running
                for index, reply in enumerate(record.replies)
                if not reply.completion
            ],
            "recent": [entry.fields for entry in self._finished],
            "unfinished": [entry.fields for entry in self._unfinished],
        }

    def _entry(self, record: RequestRecord, index: int) -> Entry:
        reply, decode = record.replies[index], self._running.get(record)
        entry = Entry(_describe(record, index), reply.path(), salt=reply.request.salt)
        if reply.report and reply.report.reason in ("diverged", "history_rerendered"):
            entry.difference = (
                find_difference(reply.request.prompt, reply.match, decode)
                if decode
                else "To see the words that changed, start the server with --explain-text."
            )
        return entry


class Histories:
    """Each API key has a history for each model. A request that reached no model is listed in all of them."""

    def __init__(self, model_names: Sequence[str], explains_text: bool) -> None:
        self._model_names = model_names
        self._explains_text = explains_text
        self._histories: defaultdict[tuple[str | None, str], History] = defaultdict(History)

    def of(self, namespace: str | None, model_name: str) -> History:
        return self._histories[namespace, model_name]

    def begin(self, record: RequestRecord, decode: Decode) -> None:
        history = self.of(record.namespace, record.model or self._model_names[0])
        history.begin(record, decode if self._explains_text else None)

    def end(self, record: RequestRecord) -> None:
        for name in [record.model] if record.model else self._model_names:
            self.of(record.namespace, name).end(record)

    def forget_tokens(self, namespace: str | None) -> None:
        for name in self._model_names:
            self.of(namespace, name).forget_tokens()


def _head(record: RequestRecord, choice: int) -> Json:
    model = {"model": record.model} if record.model else {}
    return {"id": record.id, "choice": choice, "time": record.time, "user": record.user, **model}


def _describe(record: RequestRecord, index: int) -> Json:
    reply = record.replies[index]
    return _head(record, index) | {
        "prompt_tokens": len(reply.request.prompt),
        **(asdict(reply.report) | {"evicted_tokens": evicted_tokens(reply)} if reply.report else {}),
        "first_token_seconds": record.first_token_seconds.get(index),
        "timings": reply.timings.as_json(),
    }


def _forget_old_paths(entries: deque[Entry]) -> None:
    tokens = 0
    for entry in entries:
        if entry.path:
            tokens += len(entry.path.tokens)
            if tokens > MAX_PATH_TOKENS:
                entry.path = None
