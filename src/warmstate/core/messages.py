"""What goes into the engine and what comes out. Jobs and updates are plain data, so they can travel."""

import secrets
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from warmstate.api.results import Timings
from warmstate.cache import Ending, Kind, Match, PromptLayout
from warmstate.cache.outline import TokenPath
from warmstate.cache.scores import Scores
from warmstate.cache.tokens import Ids
from warmstate.core.images import NO_IMAGES, PromptImages
from warmstate.core.plan import Sample
from warmstate.core.sampling import Sampling
from warmstate.errors import OverloadedError, RequestError
from warmstate.frontend.messages import Json
from warmstate.frontend.output.calls import CallOptions, Parsed
from warmstate.frontend.output.text_stream import LineLimits
from warmstate.models.image_size import VisionConfig


@dataclass(frozen=True)
class ChatReply:
    """How to read the reply to a chat."""

    in_reasoning: bool
    thinking_budget: int | None
    tools: list[Json]
    calls: CallOptions
    follows_result: bool = False


@dataclass(frozen=True)
class Job:
    tokens: Ids
    salt: str
    layout: PromptLayout
    max_tokens: int = 0
    sampling: Sampling = field(default_factory=Sampling)
    scores_prompt: bool = False
    min_tokens: int = 0
    stop: tuple[str, ...] = ()
    keeps_stop: bool = False  # the text includes the string that stopped it
    stop_tokens: tuple[int, ...] = ()  # beside the model's own
    line_limits: LineLimits | None = None
    ignore_eos: bool = False
    hides_special_tokens: bool = True
    chat: ChatReply | None = None
    grammar: str | None = None  # for the whole reply
    grammar_start: str = ""  # the part of that which the prompt has already written
    limits_numbers: bool = True  # unless the client wrote that grammar, and so says how long they are
    call_grammar: str | None = None  # for each call that the reply opens
    images: PromptImages = NO_IMAGES
    branches: tuple[int, ...] = ()  # where prompts that are known to follow will part from this one
    prewarm_kind: Kind = Kind.PREWARM
    id: str = field(default_factory=lambda: secrets.token_hex(8))  # a prewarm has that of the job it follows


@dataclass(frozen=True)
class Update:
    """One token, or the end, or both. With neither, it tells how far the prompt has come."""

    parsed: Parsed = field(default_factory=Parsed)
    sample: Sample | None = None
    match: Match = field(default_factory=Match)
    from_disk: bool = False
    finish_reason: str | None = None
    ending: Ending | None = None
    stopped_by: str | None = None
    error: str | None = None
    is_grammar_error: bool = False
    in_text: bool = False  # the token belongs to the answer's text
    scores: Scores | None = None  # the prompt's, with the first update that is not early
    timings: Timings = field(default_factory=Timings)  # so far

    @property
    def is_early(self) -> bool:
        return self.sample is None and self.finish_reason is None

    @property
    def knows_reuse(self) -> bool:
        """Until the first chunk has run, a restore may still fail."""
        return not self.is_early or self.timings.prompt_n > 0


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    vocab_size: int
    vision: VisionConfig | None = None  # None without a vision tower


class Room:
    """Counts unfinished jobs against a limit. Any thread may use it."""

    def __init__(self, capacity: int) -> None:
        self.taken = 0
        self._capacity = capacity
        self._lock = threading.Lock()

    def take(self, count: int, past_limit: bool = False) -> None:
        if count > self._capacity:  # trying again would never help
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


Listener = Callable[[Update], None]  # called on the engine's thread, so it must not block


class Submission(NamedTuple):
    """Controls the jobs that were submitted together. None of these waits, so a few updates may follow."""

    cancel: Callable[[], None]
    pause: Callable[[], None]  # they give up their places to others
    resume: Callable[[], None]


class Service(Protocol):
    """One engine, or several behind a router. Any thread may call it."""

    @property
    def limits(self) -> Limits: ...

    @property
    def ready(self) -> bool: ...

    @property
    def failure(self) -> str | None:
        """Why it has stopped for good, if it has."""

    def submit(self, jobs: list[tuple[Job, Listener]]) -> Submission:
        """All of them, or none and OverloadedError. Each listener gets a last update, unless cancelled."""

    def prewarm(self, job: Job, conversation_length: int) -> None: ...

    def snapshot(self) -> dict[str, Any]:
        """The status as of the last step. It never waits for the one that is running."""

    def status(
        self, salt_prefix: str | None = None, own_only: bool = False, path: TokenPath | None = None
    ) -> dict[str, Any]:
        """With a prefix, also the tree under the salts that have it, and `path` marked in it.

        `own_only` counts nothing else.
        """

    def clear(self, salt_prefix: str = "") -> None: ...

    def close(self) -> None: ...
