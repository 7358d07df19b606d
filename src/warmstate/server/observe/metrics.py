"""This module keeps the Prometheus metrics that `/metrics` serves."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from warmstate.frontend.messages import Json
from warmstate.server.observe.request_log import Outcome, RequestRecord

FIRST_TOKEN_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
BYTE_KINDS = ("budget", "kv", "checkpoint", "live_state", "kept", "disk")
EVICTIONS = {"checkpoint": "evicted_checkpoints", "kv_token": "evicted_tokens"}
SKIPPED_SAVES = {why: f"skipped_saves_{why}" for why in ("duplicate", "cached", "no_slot")}
PREWARMS = {what: f"prewarm_{what}_tokens" for what in ("computed", "used", "wasted")}
CONTEXT_COPIES = {way: f"context_{way}_tokens" for way in ("loaded", "saved")}
EVENTS = ["promotions", "state_copies", "preemptions", "failed_restores", "worker_restarts"]
EVENTS += ["disk_errors", "encoded_images"]
# Each row has a name, a description, a label, and the engine's count behind each of the label's values.
ENGINE_COUNTERS = (
    ("evictions", "Checkpoints and KV tokens evicted", "kind", EVICTIONS),
    ("skipped_saves", "Checkpoints that were not saved", "reason", SKIPPED_SAVES),
    ("prewarm_tokens", "Tokens computed ahead of time while idle", "outcome", PREWARMS),
    ("context_tokens", "Tokens copied into and out of llama.cpp's context", "direction", CONTEXT_COPIES),
    ("events", "Other events of the engine", "event", {name: name for name in EVENTS}),
)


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
        written = self.status["counts"].get("disk_written_bytes", 0)
        yield from (
            queue,
            held,
            CounterMetricFamily("warmstate_disk_written_bytes", "Bytes written", written),
        )
        for name, description, label, sources in ENGINE_COUNTERS:
            counter = CounterMetricFamily(f"warmstate_{name}", description, labels=[label])
            for value, source in sources.items():
                counter.add_metric([value], self.status["counts"].get(source, 0))
            yield counter


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        self._first_token = Histogram(
            "warmstate_time_to_first_token_seconds",
            "From arrival to the first token",
            buckets=FIRST_TOKEN_BUCKETS,
            registry=self._registry,
        )
        self._generated = Counter("warmstate_generated_tokens", "Tokens generated", registry=self._registry)
        tiers, verdicts = ("memory", "disk", "computed"), ("accepted", "rejected")
        self._prompt_tokens = self._counter("prompt_tokens", "Prompt tokens by source", "tier", tiers)
        self._drafts = self._counter("draft_tokens", "Draft tokens that were verified", "outcome", verdicts)
        self._requests = self._counter("requests", "Requests other than polls", "outcome", get_args(Outcome))
        phases = ("prompt", "generation")
        self._seconds = self._counter("request_seconds", "Time that requests have run", "phase", phases)

    def _counter(self, name: str, description: str, label: str, values: Iterable[str]) -> Counter:
        """Returns a counter that shows a zero for each of its label's values from the start."""
        counter = Counter(f"warmstate_{name}", description, [label], registry=self._registry)
        for value in values:
            counter.labels(value)
        return counter

    def count(self, record: RequestRecord) -> None:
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

    def render(self, status: Json) -> bytes:
        return generate_latest(self._registry) + generate_latest(_EngineMetrics(status))
