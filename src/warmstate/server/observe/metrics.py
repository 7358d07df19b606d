"""What requests leave behind: metrics, and each key's history."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from warmstate.frontend.messages import Json
from warmstate.server.observe.history import History
from warmstate.server.observe.request_log import Outcome, RequestRecord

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
        self._requests = Counter(
            "warmstate_requests", "Requests, but for polls", ["outcome"], registry=registry
        )
        for outcome in get_args(Outcome):
            self._requests.labels(outcome)
        self._seconds = Counter(
            "warmstate_request_seconds", "Time that requests have run", ["phase"], registry=registry
        )
        for phase in ("prompt", "generation"):
            self._seconds.labels(phase)
        self.histories: defaultdict[str, History] = defaultdict(History)  # by namespace

    def end(self, record: RequestRecord) -> None:
        if record.is_poll:
            return
        self._requests.labels(record.outcome).inc()
        for seconds in record.first_token_seconds.values():
            self._first_token.observe(seconds)
        for reply in record.replies:
            timings = reply.timings
            self._prompt_tokens.labels((reply.report and reply.report.tier) or "memory").inc(timings.cache_n)
            self._prompt_tokens.labels("computed").inc(timings.prompt_n)
            self._generated.inc(timings.predicted_n)
            self._drafts.labels("accepted").inc(timings.draft_n_accepted)
            self._drafts.labels("rejected").inc(timings.draft_n - timings.draft_n_accepted)
            self._seconds.labels("prompt").inc(timings.prompt_ms / 1000)
            self._seconds.labels("generation").inc(timings.predicted_ms / 1000)
        if record.namespace is not None and record.method == "POST":
            self.histories[record.namespace].end(record)

    def metrics(self, status: Json) -> bytes:
        return generate_latest(self._registry) + generate_latest(_EngineMetrics(status))
