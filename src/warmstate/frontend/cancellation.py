"""Long work calls `check_cancelled` as it goes, so that a server can stop preparing a request."""

import threading
from contextvars import ContextVar

# A server's worker thread stores its current job's event here. Work on other threads is never cancelled.
cancel_event: ContextVar[threading.Event | None] = ContextVar("cancel_event", default=None)


class Cancelled(BaseException):
    """This is not an `Exception`, so the code that it stops cannot catch it by accident."""


def check_cancelled() -> None:
    event = cancel_event.get()
    if event is not None and event.is_set():
        raise Cancelled
