"""Every request logs one line when it ends, however it ends. A long prompt also logs its progress."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, Literal

from starlette.types import ASGIApp, Message, Receive, Scope, Send

if TYPE_CHECKING:  # The port answers before the engine has been imported.
    from warmstate.api.results import Timings
    from warmstate.frontend.reply import Reply

log = logging.getLogger("warmstate")

Outcome = Literal["finished", "refused", "cancelled", "failed"]
LEVELS = {"refused": logging.WARNING, "failed": logging.ERROR}
HEALTH_PATHS = ("/health", "/v1/health")
CLIENT_LEFT = "its client closed the connection"
MAX_PATH_CHARS = 100
MAX_USER_CHARS = 80
PROGRESS_SECONDS = (2.0, 30.0)  # The pause between lines grows from the first to the second.


class RequestRecord:
    """Collects what is known of an HTTP request. The routes find it in `scope["record"]`."""

    def __init__(self, scope: Scope, on_end: Callable[["RequestRecord"], None]) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.time = time.time()
        self.namespace: str | None = None  # This stays None without a valid API key.
        self.id: str | None = None
        self.model = ""  # Only a server with several models fills this in.
        self.user = ""
        self.held = ExitStack()  # What is added here is released when the request ends.
        self.replies: list[Reply] = []
        self.first_token_seconds: dict[int, float] = {}  # The key is the reply's index.
        self.outcome: Outcome | None = None
        self.problem = ""
        self._on_end = on_end
        self._arrived = time.monotonic()
        self._next_progress_seconds = PROGRESS_SECONDS[0]
        self._last_logged: dict[int, Timings] = {}

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._arrived

    @property
    def is_poll(self) -> bool:
        """Returns whether this is routine, like a monitor's or the page's poll, or a CORS preflight."""
        is_answered = self.outcome in ("finished", "cancelled")
        return self.path in HEALTH_PATHS or (is_answered and self.method in ("GET", "HEAD", "OPTIONS"))

    @property
    def name(self) -> str:
        return self.id or f"{self.method} {self.path[:MAX_PATH_CHARS]}"

    def note_user(self, body: Mapping[str, object]) -> None:
        """Takes the `user` field from a body that may yet be refused."""
        if isinstance(user := body.get("user"), str):
            self.user = user[:MAX_USER_CHARS]

    def note_progress(self, index: int) -> None:
        reply = self.replies[index]
        now = reply.timings
        if self.seconds < self._next_progress_seconds or not now.prompt_n:
            return
        shortest, longest = PROGRESS_SECONDS
        self._next_progress_seconds = self.seconds + min(max(shortest, self.seconds / 4), longest)
        # The estimate uses the latest speed, since attention slows a prompt down as it grows.
        speed = now.prompt_per_second
        if (before := self._last_logged.get(index)) and now.prompt_ms > before.prompt_ms:
            speed = 1000 * (now.prompt_n - before.prompt_n) / (now.prompt_ms - before.prompt_ms)
        self._last_logged[index] = now
        done, total = now.cache_n + now.prompt_n, len(reply.request.prompt)
        if speed > 0:
            place = f"prefill at {done} of {total} tokens ({100 * done // total}%)"
            left = _duration((total - done) / speed)
            log.info("%s: %s, %.0f tokens/s, about %s left", self._label, place, speed, left)

    def end(self, outcome: Outcome, problem: str = "") -> None:
        """Logs the request once. This precedes the answer, so that a client with one finds it logged."""
        if self.outcome is None:
            self.outcome = outcome
            self.problem = problem
            level = logging.DEBUG if self.is_poll else LEVELS.get(outcome, logging.INFO)
            log.log(level, "%s", _one_line(f"{self._label}: {self._describe()}"))
            with self.held:
                self._on_end(self)

    def end_with_error(self, status: int, problem: str) -> None:
        self.end("failed" if status >= 500 else "refused", f"{status}, {problem}")

    @property
    def _label(self) -> str:
        return f"{self.name} on {self.model}" if self.model else self.name

    def _describe(self) -> str:
        ending = f"{self.outcome} after {self.seconds:.2f} s"
        if self.problem:
            ending += f": {self.problem}"
        kind = "inputs" if self.replies and self.replies[0].request.pooling else "choices"
        parts = [f"{len(self.replies)} {kind}"] if len(self.replies) > 1 else []
        parts += _describe_work(self.replies)
        if self.first_token_seconds:
            parts.append(f"first token after {min(self.first_token_seconds.values()):.2f} s")
        return "; ".join([*parts, ending])


class RequestLog:
    def __init__(self, app: ASGIApp, on_end: Callable[[RequestRecord], None] = lambda record: None) -> None:
        self._app = app
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = scope["record"] = RequestRecord(scope, self._on_end)

        async def watch(message: Message) -> None:
            """Ends the records that nothing else does. Replies and most errors end their own."""
            if message["type"] == "http.response.start" and not record.replies:
                if message["status"] < 400:
                    record.end("finished")
                elif record.method == "OPTIONS":
                    record.end_with_error(message["status"], "a web page that --cors-origins does not allow")
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except Exception:
            record.end("failed", "its traceback follows")
            raise
        finally:
            record.end("cancelled", CLIENT_LEFT)


def _describe_work(replies: "list[Reply]") -> Iterator[str]:
    """Yields what the replies reused, computed and generated, and leaves out whatever did not happen."""
    reports = [reply.report for reply in replies if reply.report]
    if not reports:
        return
    timings = [reply.timings for reply in replies]
    prompt = f"{sum(each.prompt_tokens for each in reports)} prompt tokens"
    if reused := sum(each.cache_n for each in timings):
        prompt = f"reused {reused} of {prompt} from {reports[0].tier or 'memory'}"
    matched = sum(each.matched_tokens for each in reports)
    why = reports[0].explanation
    yield f"{prompt} ({matched} matched, {why})" if matched > reused else f"{prompt} ({why})"
    for verb, counts_and_speeds in (
        ("computed", [(each.prompt_n, each.prompt_per_second) for each in timings]),
        ("generated", [(each.predicted_n, each.predicted_per_second) for each in timings]),
    ):
        if tokens := sum(count for count, _ in counts_and_speeds):
            _, speed = max(counts_and_speeds)  # The choice with the most tokens gives the speed.
            yield f"{verb} {tokens} at {speed:.1f} tokens/s" if speed else f"{verb} {tokens}"
    if drafts := sum(each.draft_n for each in timings):
        yield f"accepted {sum(each.draft_n_accepted for each in timings)} of {drafts} draft tokens"


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


def _one_line(text: str) -> str:
    """Escapes the text. An error may quote a request, which must not forge a line or steer a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
