"""What goes into the step loop and what comes out.

It is plain data, so the loop may be on another machine.
"""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from warmstate.cache import Match, PromptLayout
from warmstate.cache.tokens import Ids
from warmstate.chat.calls import CallOptions, Parsed
from warmstate.chat.messages import Json
from warmstate.errors import OverloadedError, RequestError
from warmstate.plan import Sample
from warmstate.sampling import Sampling


@dataclass(frozen=True)
class ChatReply:
    """How to read the reply to a chat."""

    in_reasoning: bool
    thinking_budget: int | None
    tools: list[Json]
    calls: CallOptions


@dataclass(frozen=True)
class Job:
    tokens: Ids
    salt: str
    layout: PromptLayout
    max_tokens: int = 0
    sampling: Sampling = field(default_factory=Sampling)
    min_tokens: int = 0
    stop: tuple[str, ...] = ()
    keeps_stop: bool = False  # the text includes the string that stopped it
    stop_tokens: tuple[int, ...] = ()  # beside the model's own
    ignore_eos: bool = False
    hides_special_tokens: bool = True
    chat: ChatReply | None = None
    grammar: str | None = None  # for the whole reply
    grammar_start: str = ""  # the part of that which the prompt has already written
    call_grammar: str | None = None  # for each call that the reply opens
    id: str = field(default_factory=lambda: secrets.token_hex(8))  # a prewarm has that of the job it follows


@dataclass(frozen=True)
class Update:
    """One token, or the end, or both. With neither, it tells a long prompt's reuse early."""

    parsed: Parsed = field(default_factory=Parsed)
    sample: Sample | None = None
    match: Match = field(default_factory=Match)
    from_disk: bool = False
    finish_reason: str | None = None
    stopped_by: str | None = None
    error: str | None = None
    in_text: bool = False  # the token belongs to the answer's text

    @property
    def is_early(self) -> bool:
        return self.sample is None and self.finish_reason is None


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    vocab_size: int


def check_room(count: int, unfinished: int, capacity: int) -> None:
    if count > capacity:  # trying again would never help
        raise RequestError(f"n (times the number of prompts) is {count}, but the queue holds {capacity}", "n")
    if unfinished + count > capacity:
        raise OverloadedError(f"the queue is full ({capacity} requests): try again shortly")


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
