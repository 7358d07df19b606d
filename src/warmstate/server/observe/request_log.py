"""One log line for each request, however it ends, and lines on the way for a long prompt."""

import logging
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from starlette.types import ASGIApp, Message, Receive, Scope, Send

if TYPE_CHECKING:  # the port answers before the engine has been imported
    from warmstate.api.results import Timings
    from warmstate.frontend.reply import Reply

log = logging.getLogger("warmstate")

Outcome = Literal["finished", "refused", "cancelled", "failed"]
LEVELS = {"refused": logging.WARNING, "failed": logging.ERROR}
MAX_PATH_CHARS = 100
PROGRESS_SECONDS = (2.0, 30.0)  # between lines: they grow rarer as a prompt takes longer


class RequestRecord:
    """What is known of a request so far. The routes find it in `scope["record"]`."""

    def __init__(self, scope: Scope, on_end: Callable[["RequestRecord"], None]) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"]
        self.time = time.time()
        self.namespace: str | None = None  # None without a valid key
        self.id: str | None = None
        self.user = ""
        self.replies: list[Reply] = []
        self.first_token_seconds: dict[int, float] = {}  # by reply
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
        """Monitors and the page ask all the time, and browsers ask before they post."""
        is_answered = self.outcome in ("finished", "cancelled")
        return self.path == "/health" or (is_answered and self.method in ("GET", "HEAD", "OPTIONS"))

    @property
    def name(self) -> str:
        return self.id or f"{self.method} {self.path[:MAX_PATH_CHARS]}"

    def note_progress(self, index: int) -> None:
        reply = self.replies[index]
        now = reply.timings
        if self.seconds < self._next_progress_seconds or not now.prompt_n:
            return
        shortest, longest = PROGRESS_SECONDS
        self._next_progress_seconds = self.seconds + min(max(shortest, self.seconds / 4), longest)
        # The latest speed, since attention slows a prompt down as it grows.
        speed = now.prompt_per_second
        if (before := self._last_logged.get(index)) and now.prompt_ms > before.prompt_ms:
            speed = 1000 * (now.prompt_n - before.prompt_n) / (now.prompt_ms - before.prompt_ms)
        self._last_logged[index] = now
        done = now.cache_n + now.prompt_n
        total = len(reply.request.prompt)
        if speed > 0:
            log.info(
                "%s: prefill at %d of %d tokens (%d%%), %.0f tokens/s, about %s left",
                self.name, done, total, 100 * done // total, speed, _duration((total - done) / speed),
            )  # fmt: skip

    def end(self, outcome: Outcome, problem: str = "") -> None:
        """Before the client is told, so that whoever has an answer finds it logged. The first call counts."""
        if self.outcome is None:
            self.outcome = outcome
            self.problem = problem
            level = logging.DEBUG if self.is_poll else LEVELS.get(outcome, logging.INFO)
            log.log(level, "%s", _one_line(f"{self.name}: {self._describe()}"))
            self._on_end(self)

    def end_with_error(self, status: int, problem: str) -> None:
        self.end("failed" if status >= 500 else "refused", f"{status}, {problem}")

    def _describe(self) -> str:
        ending = f"{self.outcome} after {self.seconds:.2f} s"
        if self.problem:
            ending += f": {self.problem}"
        begun = [reply for reply in self.replies if reply.report]
        if not begun:
            return ending
        report = begun[0].report
        assert report is not None
        timings = [reply.timings for reply in begun]
        prompt_tokens = sum(len(reply.request.prompt) for reply in begun)
        matched = sum(reply.report.matched_tokens for reply in begun if reply.report)
        accepted = sum(each.draft_n_accepted for each in timings)
        parts = [
            f"prompt {prompt_tokens}, matched {matched}, restored {sum(each.cache_n for each in timings)} "
            f"from {report.tier or 'nowhere'} ({report.explanation})",
            _work("computed", [(each.prompt_n, each.prompt_per_second) for each in timings]),
            _work("generated", [(each.predicted_n, each.predicted_per_second) for each in timings]),
        ]
        if len(self.replies) > 1:
            parts.insert(0, f"{len(self.replies)} choices")
        if self.first_token_seconds:
            parts.append(f"first token after {min(self.first_token_seconds.values()):.2f} s")
        parts.append(
            f"drafts: {accepted} accepted, {sum(each.draft_n for each in timings) - accepted} rejected"
        )
        return "; ".join([*parts, ending])


class RequestLog:
    def __init__(self, app: ASGIApp, on_end: Callable[[RequestRecord], None] = lambda record: None) -> None:
        self._app = app
        self._on_end = on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record = scope["record"] = RequestRecord(scope, self._on_end)

        async def watch(message: Message) -> None:
            """Most errors and all replies end their record themselves, and know more."""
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
            record.end("cancelled")


def _work(verb: str, counts_and_speeds: list[tuple[int, float]]) -> str:
    """Of several choices, the speed is that of the one with the most tokens."""
    _, speed = max(counts_and_speeds)
    text = f"{verb} {sum(count for count, _ in counts_and_speeds)}"
    return f"{text} at {speed:.1f} tokens/s" if speed else text


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


def _one_line(text: str) -> str:
    """An error may quote the request, which must not forge a line or steer a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
