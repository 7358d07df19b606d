"""What finished requests leave behind: a log line, metrics, and a short history for the page."""

import logging
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from warmstate.chat.messages import Json
from warmstate.engine.results import Completion

log = logging.getLogger("warmstate")

RECENT_REQUESTS = 200
FIRST_TOKEN_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
BYTE_KINDS = ("budget", "kv", "checkpoint", "live_state", "kept", "disk")
COUNTERS = {  # name: description, label, and the engine's count for each of the label's values
    "evictions": (
        "Checkpoints and KV tokens evicted",
        "kind",
        {"checkpoint": "evicted_checkpoints", "kv_token": "evicted_tokens"},
    ),
    "skipped_saves": (
        "Saves not made",
        "reason",
        {why: f"skipped_saves_{why}" for why in ("duplicate", "cached", "no_slot")},
    ),
    "prewarm_tokens": (
        "Idle-time work",
        "outcome",
        {what: f"prewarm_{what}_tokens" for what in ("computed", "used", "wasted")},
    ),
    "events": (
        "Other events of the engine",
        "event",
        {
            name: name
            for name in (
                "promotions",
                "state_copies",
                "preemptions",
                "failed_restores",
                "worker_restarts",
                "disk_errors",
                "encoded_images",
            )
        },
    ),
}


@dataclass(eq=False)
class _EngineMetrics:
    status: Json

    def collect(self) -> Iterator[Metric]:
        queue = GaugeMetricFamily("warmstate_queue_requests", "Requests in the engine", labels=["state"])
        for state in ("running", "waiting"):
            queue.add_metric([state], self.status[state])
        held = GaugeMetricFamily("warmstate_cache_bytes", "Bytes by kind", labels=["kind"])
        for kind in BYTE_KINDS:
            held.add_metric([kind], self.status.get(f"{kind}_bytes", 0))
        yield from (queue, held)
        for name, (description, label, sources) in COUNTERS.items():
            counter = CounterMetricFamily(f"warmstate_{name}", description, labels=[label])
            for value, source in sources.items():
                counter.add_metric([value], self.status["counts"].get(source, 0))
            yield counter


@dataclass
class _History:
    prompt_tokens: int = 0
    restored_tokens: int = 0
    recent: deque[Json] = field(default_factory=lambda: deque(maxlen=RECENT_REQUESTS))


class Observer:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._first_token = Histogram(
            "warmstate_time_to_first_token_seconds",
            "From arrival to the first token",
            buckets=FIRST_TOKEN_BUCKETS,
            registry=registry,
        )
        self._prompt_tokens = Counter(
            "warmstate_prompt_tokens", "Prompt tokens by where they came from", ["tier"], registry=registry
        )
        self._generated = Counter("warmstate_generated_tokens", "Tokens generated", registry=registry)
        self._drafts = Counter("warmstate_draft_tokens", "Drafts that ran", ["outcome"], registry=registry)
        for outcome in ("accepted", "rejected"):
            self._drafts.labels(outcome)
        for tier in ("memory", "disk", "computed"):
            self._prompt_tokens.labels(tier)
        self._by_namespace: defaultdict[str, _History] = defaultdict(_History)

    def record(
        self,
        request_id: str,
        namespace: str,
        user: str | None,
        completion: Completion,
        first_token_seconds: float,
    ) -> None:
        report = completion.cache
        log.info(
            "%s: prompt %d, matched %d, restored %d from %s (%s); generated %d, first token after %.2f s; "
            "drafts: %d accepted, %d rejected",
            request_id, report.prompt_tokens, report.matched_tokens, report.restored_tokens,
            report.tier or "nowhere", report.explanation, len(completion.tokens), first_token_seconds,
            completion.accepted_drafts, completion.rejected_drafts,
        )  # fmt: skip
        self._first_token.observe(first_token_seconds)
        self._prompt_tokens.labels(report.tier or "memory").inc(report.restored_tokens)
        self._prompt_tokens.labels("computed").inc(report.prompt_tokens - report.restored_tokens)
        self._generated.inc(len(completion.tokens))
        self._drafts.labels("accepted").inc(completion.accepted_drafts)
        self._drafts.labels("rejected").inc(completion.rejected_drafts)
        history = self._by_namespace[namespace]
        history.prompt_tokens += report.prompt_tokens
        history.restored_tokens += report.restored_tokens
        entry = {"id": request_id, "user": (user or "")[:80], "first_token_seconds": first_token_seconds}
        history.recent.appendleft(entry | asdict(report))

    def summary(self, namespace: str) -> dict[str, Any]:
        history = self._by_namespace[namespace]
        return {
            "hit_rate": history.restored_tokens / max(1, history.prompt_tokens),
            "recent": list(history.recent),
        }

    def metrics(self, status: Json) -> bytes:
        return generate_latest(self._registry) + generate_latest(_EngineMetrics(status))
