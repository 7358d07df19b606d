"""The causes of cache misses are ranked by the tokens that they cost, each with what to do about it."""

from collections import Counter

from warmstate.api.results import Reason
from warmstate.cache.tokens import TOKEN_BYTES
from warmstate.frontend.messages import Json
from warmstate.frontend.reply import Reply

MIN_LOST_TOKENS = 16  # A template alone may repeat a shorter run, so that is no loss.
MORE_ROOM = "Raise --cache-memory or --cache-disk, or send a cache hint."
# Text that was never seen is no miss, so it is not here.
CAUSES: dict[Reason | None, tuple[str, str]] = {
    "diverged": (
        "The prompt changed",
        "Move what changes, such as a timestamp, to the end. If tools change their order, use --sort-tools.",
    ),
    "history_rerendered": ("The chat template rewrote an earlier reply", "Try --preserve-thinking."),
    "kv_evicted": ("The tokens were evicted", MORE_ROOM),
    "checkpoint_evicted": ("The checkpoint was evicted", MORE_ROOM),
    "no_checkpoint": (
        "No checkpoint lay at the prompt's end",
        "Nothing: a repeat of a long prompt will hit.",
    ),
    "not_scored": ("The prompt's scores were not cached", "Ask for them only where they are needed."),
    "cache_off": ("The cache was off", "Remove cache_prompt: false, or --no-prefix-cache."),
    "unknown": ("No record says why", "This is usual after a restart. If it goes on, raise --cache-memory."),
}


def evicted_tokens(reply: Reply) -> int:
    """Returns how many tokens of the prompt had been seen, but had lost their KV."""
    match = reply.match
    is_evicted = reply.report and reply.report.reason == "kv_evicted"
    return max(match.seen, match.forgotten) - match.matched if is_evicted else 0


def _is_new_question(reply: Reply) -> bool:
    """Tells whether a prompt diverged in its last message, and has none of the earlier text after that."""
    prompt, match, size = reply.prompt, reply.match, MIN_LOST_TOKENS * TOKEN_BYTES
    if not (reply.report and reply.report.reason == "diverged"):
        return False
    rest = prompt.tokens[match.seen :].tobytes()
    runs = (match.earlier[end - size : end] for end in range(size, len(match.earlier) + 1, size))
    is_in_last = not prompt.messages or match.seen >= prompt.messages[-1][0]
    return is_in_last and not any(run in rest for run in runs)


class Causes:
    def __init__(self) -> None:
        self._tokens: Counter[Reason | None] = Counter()
        self._requests: Counter[Reason | None] = Counter()

    def count(self, reply: Reply) -> None:
        """Adds a miss's cost: the computed tokens that had been seen, or all if nothing says which had."""
        report, tokens = reply.report, reply.timings.prompt_n
        if not report or report.reason not in CAUSES:
            return
        if report.reason in ("kv_evicted", "checkpoint_evicted") or _is_new_question(reply):
            tokens = min(tokens, report.matched_tokens + evicted_tokens(reply) - report.restored_tokens)
        if tokens >= MIN_LOST_TOKENS:
            self._tokens[report.reason] += tokens
            self._requests[report.reason] += 1

    def ranked(self) -> list[Json]:
        return [
            {"reason": reason, "tokens": tokens, "requests": self._requests[reason]}
            | dict(zip(("cause", "advice"), CAUSES[reason], strict=True))
            for reason, tokens in self._tokens.most_common()
        ]
