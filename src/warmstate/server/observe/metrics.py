"""This module keeps the Prometheus metrics that `/metrics` serves."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from warmstate.frontend.messages import Json
from warmstate.frontend.reply import Reply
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
    statuses: Mapping[str, Json]
    model_label: list[str]

    def collect(self) -> Iterator[Metric]:
        def family(kind: Any, name: str, description: str, *labels: str) -> Any:
            return kind(f"warmstate_{name}", description, labels=[*labels, *self.model_label])

        loaded = family(GaugeMetricFamily, "model_loaded", "1 while the model is loaded")
        queue = family(GaugeMetricFamily, "queue_requests", "Requests in the engine", "state")
        held = family(GaugeMetricFamily, "cache_bytes", "Bytes by kind", "kind")
        written = family(CounterMetricFamily, "disk_written_bytes", "Bytes written")
        counters = [(family(CounterMetricFamily, *head), sources) for *head, sources in ENGINE_COUNTERS]
        for name, status in self.statuses.items():
            model, counts = [name] if self.model_label else [], status["counts"]
            loaded.add_metric(model, status["loaded"])
            written.add_metric(model, counts.get("disk_written_bytes", 0))
            for state in ("running", "waiting"):
                queue.add_metric([state, *model], status[state])
            for kind in BYTE_KINDS:
                held.add_metric([kind, *model], status.get(f"{kind}_bytes", 0))
            for counter, sources in counters:
                for value, source in sources.items():
                    counter.add_metric([value, *model], counts.get(source, 0))
        yield from (loaded, queue, held, written, *(counter for counter, _ in counters))


class Metrics:
    """This class counts the requests that end, and writes all metrics in Prometheus's format.

    A server with several models gives each metric the label `model`, which is empty for a request that
    reached none of them.
    """

    def __init__(self, model_names: Sequence[str]) -> None:
        self._registry = CollectorRegistry()
        self._model_label = ["model"] if len(model_names) > 1 else []
        self._models = [[name] for name in model_names] if self._model_label else [[]]
        self._first_token = Histogram(
            "warmstate_time_to_first_token_seconds",
            "From arrival to the first token",
            self._model_label,
            buckets=FIRST_TOKEN_BUCKETS,
            registry=self._registry,
        )
        self._generated = Counter(
            "warmstate_generated_tokens", "Tokens generated", self._model_label, registry=self._registry
        )
        tiers, verdicts = ("memory", "disk", "computed"), ("accepted", "rejected")
        self._prompt_tokens = self._counter("prompt_tokens", "Prompt tokens by source", "tier", tiers)
        self._drafts = self._counter("draft_tokens", "Draft tokens that were verified", "outcome", verdicts)
        self._requests = self._counter("requests", "Requests other than polls", "outcome", get_args(Outcome))
        phases = ("prompt", "generation")
        self._seconds = self._counter("request_seconds", "Time that requests have run", "phase", phases)

    def _counter(self, name: str, description: str, label: str, values: Iterable[str]) -> Counter:
        """Returns a counter that shows a zero for each of its label's values from the start."""
        counter = Counter(
            f"warmstate_{name}", description, [label, *self._model_label], registry=self._registry
        )
        for value, model in product(values, self._models):
            counter.labels(value, *model)
        return counter

    def count(self, record: RequestRecord) -> None:
        def series(metric: Any, *labels: str) -> Any:
            values = [*labels, record.model] if self._model_label else labels
            return metric.labels(*values) if values else metric

        def total(name: str, replies: Iterable[Reply] = record.replies) -> float:
            return float(sum(getattr(reply.timings, name) for reply in replies))

        series(self._requests, record.outcome or "").inc()
        for seconds in record.first_token_seconds.values():
            series(self._first_token).observe(seconds)
        if not record.replies:
            return
        from_disk = total(
            "cache_n", (each for each in record.replies if each.report and each.report.tier == "disk")
        )
        series(self._prompt_tokens, "disk").inc(from_disk)
        series(self._prompt_tokens, "memory").inc(total("cache_n") - from_disk)
        series(self._prompt_tokens, "computed").inc(total("prompt_n"))
        series(self._generated).inc(total("predicted_n"))
        series(self._drafts, "accepted").inc(total("draft_n_accepted"))
        series(self._drafts, "rejected").inc(total("draft_n") - total("draft_n_accepted"))
        series(self._seconds, "prompt").inc(total("prompt_ms") / 1000)
        series(self._seconds, "generation").inc(total("predicted_ms") / 1000)

    def render(self, statuses: Mapping[str, Json]) -> bytes:
        """Returns the text of `/metrics`. `statuses` has each model's status under its name."""
        return generate_latest(self._registry) + generate_latest(_EngineMetrics(statuses, self._model_label))
