"""These messages pass between a core and its client. They are plain data, so they can cross a pipe."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warmstate.api.results import Timings
from warmstate.cache import Ending, Match
from warmstate.core.plan import Sample
from warmstate.core.request import Request
from warmstate.core.scores import Scores
from warmstate.errors import WarmstateError
from warmstate.frontend.output.calls import Parsed

Status = dict[str, Any]


@dataclass(frozen=True)
class Update:
    """An update brings a request's next token, its end, or both. An early one reports on the prompt."""

    parsed: Parsed = field(default_factory=Parsed)
    sample: Sample | None = None
    match: Match = field(default_factory=Match)
    from_disk: bool = False
    finish_reason: str | None = None
    ending: Ending | None = None
    stopped_by: str | None = None
    error: str | None = None
    is_grammar_error: bool = False
    in_text: bool = False  # The token belongs to the answer's text.
    scores: Scores | None = None  # The prompt's scores come with the first update that is not early.
    pooled: NDArray[np.float32] | None = None  # This comes with the last update.
    timings: Timings = field(default_factory=Timings)

    @property
    def is_early(self) -> bool:
        return self.sample is None and self.finish_reason is None

    @property
    def knows_reuse(self) -> bool:
        """Tells whether the match is final. Until the first chunk has run, a restore may still fail."""
        return not self.is_early or self.timings.prompt_n > 0


class NewRequest(NamedTuple):
    """A request goes to the core under a number. After a crash, it also brings how far it had come."""

    number: int
    request: Request
    generated: Sequence[int] = ()
    last_update: Update | None = None


class Add(NamedTuple):
    """The core takes all of these requests or none, and answers which."""

    number: int
    requests: list[NewRequest]
    in_background: bool  # Grammars can be slow to compile, and later messages need not wait for that.


class Call(NamedTuple):
    """The core calls `function(core, *arguments)` between two steps. A call with a number is answered."""

    number: int | None
    function: Callable[..., Any]
    arguments: tuple[Any, ...]


class Answer(NamedTuple):
    number: int
    value: Any = None
    error: WarmstateError | None = None


class Outputs(NamedTuple):
    """The status comes with the updates, so that whoever has an answer also finds it counted."""

    updates: list[tuple[int, Update]]  # Each has the number of its request.
    status: Status
