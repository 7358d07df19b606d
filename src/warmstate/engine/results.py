"""What a request returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from warmstate.cache import Match
from warmstate.cache.tokens import Ids
from warmstate.chat.calls import CallDelta
from warmstate.chat.messages import ToolCall
from warmstate.chat.prompts import Prompt
from warmstate.chat.schema_rules import DroppedKeyword
from warmstate.engine.timings import Timings
from warmstate.scores import NO_TOKEN, Scores

Reason = Literal["never_seen", "diverged", "history_rerendered", "checkpoint_evicted", "kv_evicted"]


@dataclass(frozen=True)
class CacheReport:
    """How much of a prompt was reused, and why not more."""

    prompt_tokens: int
    matched_tokens: int  # whose KV was cached
    restored_tokens: int  # that were not computed: those up to the deepest checkpoint
    tier: Literal["memory", "disk"] | None
    reason: Reason | None  # None if nothing more could have been reused
    message: int | None  # where the prompt left the one it matched, counted from 0
    explanation: str


@dataclass(frozen=True)
class TokenLogprob:
    token: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # the likeliest tokens, best first
    in_text: bool = True  # not in the reasoning or a call
    rank: int | None = None  # of a prompt's token; 1 for the likeliest


class PromptLogprobs(Sequence[TokenLogprob]):
    """For each token of a prompt but the first. There can be many, so each is made as it is read."""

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
class Completion:
    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    tokens: tuple[int, ...]
    logprobs: tuple[TokenLogprob, ...]  # empty unless asked for
    finish_reason: str  # stop, length or tool_calls
    stop_string: str | None
    reasoning_tokens: int
    cache: CacheReport
    dropped_keywords: tuple[DroppedKeyword, ...] = ()  # of schemas, which were not enforced
    prompt_logprobs: Sequence[TokenLogprob] = ()  # empty unless asked for
    # They depend on the machine's timing, and the answer does not depend on them.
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
    """What one step added to a reply. The last one carries the whole completion."""

    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    logprob: TokenLogprob | None
    cache: CacheReport
    completion: Completion | None
    call_deltas: tuple[CallDelta, ...] = ()
    prompt_logprobs: Sequence[TokenLogprob] = ()  # in the first one, if asked for
    timings: Timings = field(default=Timings(), compare=False)  # so far


def explain(prompt: Prompt, match: Match, from_disk: bool, is_scored: bool = False) -> CacheReport:
    role, number = prompt.message_at(match.seen)
    reason: Reason | None = "never_seen"
    explanation = "the rest was never seen" if match.restored else "never seen"
    # The last token always runs, and so does the one whose logits score it.
    if match.restored >= len(prompt.tokens) - 1 - is_scored and match.restored:
        reason, explanation = None, "everything was reused"
    elif is_scored and not match.checkpoint_evicted:
        explanation = "no scores were cached for the rest" if match.restored else "no scores were cached"
    elif match.seen <= prompt.boilerplate or (from_disk and match.seen == match.restored):
        pass
    elif match.seen > match.matched:
        reason, explanation = "kv_evicted", f"KV evicted: {match.seen} tokens had been seen"
    elif match.checkpoint_evicted:
        reason, explanation = "checkpoint_evicted", "checkpoint evicted"
    elif match.at_turn and role == "assistant":
        reason, explanation = (
            "history_rerendered",
            f"history re-rendered by the template, from message {number}",
        )
    elif match.diverged and match.seen in prompt.tools:
        reason, number = "diverged", None
        explanation = "diverged in the tools: one of them or their order changed"
    elif match.diverged:
        reason = "diverged"
        explanation = f"diverged at token {match.seen}" if number is None else f"diverged in message {number}"
    tier: Literal["memory", "disk"] | None = "disk" if from_disk else "memory" if match.restored else None
    message = number if reason in ("diverged", "history_rerendered") else None
    return CacheReport(len(prompt.tokens), match.matched, match.restored, tier, reason, message, explanation)
