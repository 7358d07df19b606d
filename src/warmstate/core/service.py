"""The server and the frontend see one core, or several behind a router, through this interface."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from warmstate.cache.outline import TokenPath
from warmstate.core.messages import Status, Update
from warmstate.core.request import Request
from warmstate.errors import OverloadedError, RequestError
from warmstate.models.image_size import VisionConfig

# A listener is called on the thread that serves all requests, and must not block.
Listener = Callable[[Update], None]


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    vocab_size: int
    vision: VisionConfig | None = None  # A model without a vision tower has none.


class Submission(NamedTuple):
    """These functions control requests that were submitted together. None waits, so updates may follow."""

    cancel: Callable[[], None]
    pause: Callable[[], None]  # Paused requests give up their places to others.
    resume: Callable[[], None]


class Service(Protocol):
    """Any thread may call a service."""

    @property
    def limits(self) -> Limits: ...

    @property
    def ready(self) -> bool: ...

    @property
    def failure(self) -> str | None:
        """Returns why the service has stopped for good, if it has."""

    def submit(self, requests: Sequence[tuple[Request, Listener]], past_limit: bool = False) -> Submission:
        """Takes all the requests or none. Each listener gets a last update, unless it is cancelled.

        The call waits while grammars are compiled. With `past_limit`, a full queue refuses none.
        """

    def prewarm(self, request: Request, conversation_length: int) -> None: ...

    def snapshot(self) -> Status:
        """Returns the status as of the last step, without waiting for the one that is running."""

    def status(
        self, salt_prefix: str | None = None, own_only: bool = False, path: TokenPath | None = None
    ) -> Status:
        """Returns the current status. With a prefix, it has the tree under those salts, with `path` marked.

        With `own_only`, nothing under other salts is counted.
        """

    def erase(self, salt_prefix: str, with_unlabelled: bool) -> None:
        """Drops one API key's entries from memory and from disk, and waits until they are gone.

        `with_unlabelled` includes the entries on disk whose owner was never recorded.
        """

    def close(self, flush_seconds: float | None = None) -> None:
        """Ends every request. A core's queued disk writes may be given longer than usual."""


class QueueLimit:
    """Counts unfinished requests against a limit. Any thread may use it."""

    def __init__(self, capacity: int) -> None:
        self.taken = 0
        self._capacity = capacity
        self._lock = threading.Lock()

    def take(self, count: int, past_limit: bool = False) -> None:
        if count > self._capacity:  # Trying again would never help.
            raise RequestError(
                f"n (times the number of prompts) is {count}, but the queue holds {self._capacity}", "n"
            )
        with self._lock:
            if self.taken + count > self._capacity and not past_limit:
                raise OverloadedError(f"the queue is full ({self._capacity} requests): try again shortly")
            self.taken += count

    def give_back(self, count: int) -> None:
        with self._lock:
            self.taken -= count
