"""A request returns these results."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from warmstate.cache.tokens import Ids
from warmstate.core.scores import NO_TOKEN, Scores
from warmstate.frontend.grammar.schema_rules import DroppedKeyword
from warmstate.frontend.messages import ToolCall
from warmstate.frontend.output.calls import CallDelta

Reason = Literal[
    "never_seen",
    "diverged",
    "history_rerendered",
    "checkpoint_evicted",
    "kv_evicted",
    "no_checkpoint",
    "not_scored",
    "cache_off",
    "unknown",
]


@dataclass(frozen=True)
class CacheReport:
    """Says how much of a prompt was reused, and why not more."""

    prompt_tokens: int
    matched_tokens: int  # The KV of so many tokens was cached.
    restored_tokens: int  # So many tokens, up to the deepest checkpoint, were not computed.
    tier: Literal["memory", "disk"] | None
    reason: Reason | None  # There is no reason if nothing more could have been reused.
    message: int | None  # The prompt left the one it matched in this message, counted from 0.
    explanation: str


@dataclass(frozen=True)
class TokenLogprob:
    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # These are the likeliest tokens, best first.
    in_text: bool = True  # The token is in neither the reasoning nor a tool call.
    rank: int | None = None  # Only a prompt's tokens have a rank, and the likeliest has rank 1.


class PromptLogprobs(Sequence[TokenLogprob]):
    """Scores each token of a prompt but the first. There can be many, so each is made as it is read."""

    def __init__(self, tokens: Ids, scores: Scores, alternatives: int) -> None:
        self._tokens = tokens[1:]
        self._scores = scores[1:]
        self._alternatives = alternatives

    def __len__(self) -> int:
        return len(self._tokens)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return tuple(self[number] for number in range(len(self))[index])
        normaliser, logit, rank, top_tokens, top_logits = self._scores[index].item()
        best = zip(top_tokens[: self._alternatives].tolist(), top_logits.tolist(), strict=False)
        top = tuple((token, value - normaliser) for token, value in best if token != NO_TOKEN)
        return TokenLogprob(int(self._tokens[index]), logit - normaliser, top, rank=rank)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and tuple(self) == tuple(other)

    def __hash__(self) -> int:
        return hash(tuple(self))

    def __repr__(self) -> str:
        return repr(tuple(self))


@dataclass(frozen=True)
class Timings:
    cache_n: int = 0  # So many prompt tokens were restored.
    prompt_n: int = 0  # So many prompt tokens were computed.
    prompt_ms: float = 0.0  # This runs from leaving the queue to the first token.
    predicted_n: int = 0
    predicted_ms: float = 0.0  # This runs from the first token to the last.
    draft_n: int = 0
    draft_n_accepted: int = 0

    @property
    def prompt_per_second(self) -> float:
        return _ratio(1000 * self.prompt_n, self.prompt_ms)

    @property
    def predicted_per_second(self) -> float:
        """The first token comes with the prompt, and does not count."""
        return _ratio(1000 * max(0, self.predicted_n - 1), self.predicted_ms)

    def as_json(self) -> dict[str, float]:
        figures = {
            **vars(self),
            "prompt_per_token_ms": _ratio(1000, self.prompt_per_second),
            "prompt_per_second": self.prompt_per_second,
            "predicted_per_token_ms": _ratio(1000, self.predicted_per_second),
            "predicted_per_second": self.predicted_per_second,
        }
        return {name: round(value, 3) for name, value in figures.items()}


@dataclass(frozen=True)
class Completion:
    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    tokens: tuple[int, ...]
    logprobs: tuple[TokenLogprob, ...]
    finish_reason: str  # This is stop, length or tool_calls.
    stop_string: str | None
    reasoning_tokens: int
    cache: CacheReport
    dropped_keywords: tuple[DroppedKeyword, ...] = ()  # These schema keywords were not enforced.
    prompt_logprobs: Sequence[TokenLogprob] = ()
    # The last three fields depend on the machine's timing, and the answer does not depend on them.
    accepted_drafts: int = field(default=0, compare=False)
    rejected_drafts: int = field(default=0, compare=False)
    timings: Timings = field(default=Timings(), compare=False)

    @property
    def prompt_tokens(self) -> int:
        return self.cache.prompt_tokens

    @property
    def cached_tokens(self) -> int:
        return self.cache.restored_tokens


@dataclass(frozen=True)
class Delta:
    """A delta is what one token added to a reply. The last one carries the whole completion."""

    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    logprob: TokenLogprob | None
    cache: CacheReport
    completion: Completion | None
    call_deltas: tuple[CallDelta, ...] = ()
    prompt_logprobs: Sequence[TokenLogprob] = ()  # Only the first delta has these.
    timings: Timings = field(default=Timings(), compare=False)


def _ratio(above: float, below: float) -> float:
    return above / below if below else 0.0
