"""Says why no more of a prompt was reused, and claims no more than the cache can know."""

from typing import Literal, NamedTuple

from warmstate.api.results import CacheReport, Reason
from warmstate.cache import Match
from warmstate.frontend.prompt.builder import Prompt

MIN_EVICTED_TOKENS = 8  # Unrelated texts often begin with fewer tokens in common, so these are no loss.
MIN_RELATED_TOKENS = 32  # Texts that begin with so many tokens in common are surely related.


class _Cause(NamedTuple):
    reason: Reason | None
    explanation: str
    message: int | None = None


def explain(prompt: Prompt, match: Match, from_disk: bool, is_scored: bool = False) -> CacheReport:
    tier: Literal["memory", "disk"] | None = "disk" if from_disk else "memory" if match.restored else None
    reason, explanation, message = _cause(prompt, match, is_scored)
    return CacheReport(len(prompt.tokens), match.matched, match.restored, tier, reason, message, explanation)


def _cause(prompt: Prompt, match: Match, is_scored: bool) -> _Cause:
    seen = max(match.seen, match.forgotten)
    if match.is_bypassed:
        return _Cause("cache_off", "the cache is off for this request")
    # A scored prompt also runs the token whose logits score its last one.
    if match.restored and match.restored >= (len(prompt.tokens) - 2 if is_scored else match.limit):
        return _Cause(None, "everything was reused")
    if is_scored and not match.checkpoint_evicted:
        return _Cause("not_scored", "no scores were cached" + " for the rest" * bool(match.restored))
    is_whole = seen == match.limit
    if seen > max(match.matched, prompt.boilerplate) and (
        is_whole or seen - match.matched >= MIN_EVICTED_TOKENS
    ):
        at_least = "at least " if seen > match.seen else ""
        return _Cause("kv_evicted", f"KV evicted: {at_least}{seen} tokens had been seen")
    if match.checkpoint_evicted and match.matched > prompt.boilerplate:
        return _Cause("checkpoint_evicted", "checkpoint evicted")
    if match.is_unsure:
        return _Cause(
            "unknown", "no record says whether " + ("the rest" if match.restored else "it") + " was seen"
        )
    if is_whole:
        return _Cause("no_checkpoint", "no checkpoint lies at its end" if seen else "too short to be cached")
    if match.diverged and _is_related(prompt, match.seen):
        return _divergence(prompt, match)
    return _Cause("never_seen", "the rest was never seen" if match.restored else "never seen")


def _is_related(prompt: Prompt, shared: int) -> bool:
    """Tells whether the prompt is a version of the one with which it shares so many tokens."""
    if prompt.is_familiar or shared in prompt.tools:  # Any two tool lists begin alike.
        return prompt.is_familiar
    return bool(prompt.message_at(shared)[1]) or shared - prompt.boilerplate >= MIN_RELATED_TOKENS


def _divergence(prompt: Prompt, match: Match) -> _Cause:
    role, number = prompt.message_at(match.seen)
    if match.at_turn and role == "assistant":
        return _Cause(
            "history_rerendered", f"history re-rendered by the template, from message {number}", number
        )
    if match.seen in prompt.tools:
        return _Cause("diverged", "diverged in the tools: one of them or their order changed")
    where = f"at token {match.seen}" if number is None else f"in message {number}"
    return _Cause("diverged", f"diverged {where}", number)
