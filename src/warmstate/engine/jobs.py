"""What goes into the step loop and what comes out.

It is plain data, so the loop may be on another machine.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from warmstate.cache import Match, PromptLayout
from warmstate.cache.tokens import Ids
from warmstate.plan import Sample
from warmstate.sampling import Sampling


@dataclass(frozen=True)
class Job:
    tokens: Ids
    salt: str
    layout: PromptLayout
    max_tokens: int = 0
    sampling: Sampling = field(default_factory=Sampling)
    stop: tuple[str, ...] = ()
    last_text: str | None = None
    ignore_eos: bool = False
    grammar: str | None = None
    id: str = field(default_factory=lambda: secrets.token_hex(8))  # a prewarm has that of the job it follows


@dataclass(frozen=True)
class Update:
    """One token, or the end, or both."""

    text: str = ""
    sample: Sample | None = None
    match: Match = field(default_factory=Match)
    from_disk: bool = False
    finish_reason: str | None = None
    stopped_by: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    vocab_size: int


Listener = Callable[[Update], None]  # called on the loop's thread, so it must not block
Cancel = Callable[[], None]


class Service(Protocol):
    """One step loop, or several behind a router. Any thread may call it."""

    @property
    def limits(self) -> Limits: ...

    @property
    def ready(self) -> bool: ...

    def submit(self, jobs: list[tuple[Job, Listener]]) -> Cancel:
        """All of them, or none and OverloadedError. Each listener gets a last update, unless cancelled."""

    def prewarm(self, job: Job, conversation_length: int) -> None: ...

    def status(self, salt_prefix: str | None = None) -> dict[str, Any]:
        """Accounts and counts. With a prefix, also the tree under the salts that start with it."""

    def clear(self, salt_prefix: str = "") -> None: ...

    def close(self) -> None: ...
