"""A history lists one API key's running and recent requests, without their text, for `/v1/cache`."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import chain

from warmstate.cache.outline import TokenPath
from warmstate.frontend.messages import Json
from warmstate.server.observe.request_log import RequestRecord

RECENT_REQUESTS = 200
MAX_PATH_TOKENS = 1 << 21  # Each list keeps this many token ids, to find its requests in the prefix tree.


@dataclass
class _Entry:
    fields: Json
    path: TokenPath | None = None


class History:
    def __init__(self) -> None:
        self._prompt_tokens = 0
        self._restored_tokens = 0
        self._running: dict[RequestRecord, None] = {}
        self._finished: deque[_Entry] = deque(maxlen=RECENT_REQUESTS)  # The newest comes first.
        self._unfinished: deque[_Entry] = deque(maxlen=RECENT_REQUESTS)

    def begin(self, record: RequestRecord) -> None:
        self._running[record] = None

    def end(self, record: RequestRecord) -> None:
        self._running.pop(record, None)
        outcome = {"outcome": record.outcome, "error": record.problem or None}
        if not record.replies and record.outcome != "finished":
            self._unfinished.appendleft(_Entry(_head(record, 0) | outcome))
        for index, reply in enumerate(record.replies):
            fields = _describe(record, index)
            if reply.completion:
                self._prompt_tokens += len(reply.request.prompt)
                self._restored_tokens += reply.timings.cache_n
                fields |= {"outcome": "finished", "finish_reason": reply.completion.finish_reason}
                self._finished.appendleft(_Entry(fields, reply.path()))
            else:
                self._unfinished.appendleft(_Entry(fields | outcome, reply.path()))
        _forget_old_paths(self._finished)
        _forget_old_paths(self._unfinished)

    def path(self, request_id: str, choice: int) -> TokenPath | None:
        for record in self._running:
            if record.id == request_id and 0 <= choice < len(record.replies):
                return record.replies[choice].path()
        for entry in chain(self._finished, self._unfinished):
            if (entry.fields["id"], entry.fields["choice"]) == (request_id, choice):
                return entry.path
        return None

    def summary(self) -> Json:
        return {
            "hit_rate": self._restored_tokens / max(1, self._prompt_tokens),
            "active": [
                _describe(record, index)
                for record in self._running
                for index, reply in enumerate(record.replies)
                if not reply.completion
            ],
            "recent": [entry.fields for entry in self._finished],
            "unfinished": [entry.fields for entry in self._unfinished],
        }


class Histories:
    """Each API key has a history for each model. A request that reached no model is listed in all of them."""

    def __init__(self, model_names: Sequence[str]) -> None:
        self._model_names = model_names
        self._histories: defaultdict[tuple[str | None, str], History] = defaultdict(History)

    def of(self, namespace: str | None, model_name: str) -> History:
        return self._histories[namespace, model_name]

    def begin(self, record: RequestRecord) -> None:
        self.of(record.namespace, record.model or self._model_names[0]).begin(record)

    def end(self, record: RequestRecord) -> None:
        for name in [record.model] if record.model else self._model_names:
            self.of(record.namespace, name).end(record)


def _head(record: RequestRecord, choice: int) -> Json:
    model = {"model": record.model} if record.model else {}
    return {"id": record.name, "choice": choice, "time": record.time, "user": record.user, **model}


def _describe(record: RequestRecord, index: int) -> Json:
    reply = record.replies[index]
    return _head(record, index) | {
        "prompt_tokens": len(reply.request.prompt),
        **(asdict(reply.report) if reply.report else {}),
        "first_token_seconds": record.first_token_seconds.get(index),
        "timings": reply.timings.as_json(),
    }


def _forget_old_paths(entries: deque[_Entry]) -> None:
    tokens = 0
    for entry in entries:
        if entry.path:
            tokens += len(entry.path.tokens)
            if tokens > MAX_PATH_TOKENS:
                entry.path = None
