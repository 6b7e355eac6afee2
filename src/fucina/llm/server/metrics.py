"""What /metrics reports, in Prometheus's terms."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from fucina.llm.server.jobs import Job
from fucina.llm.server.models import Models

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 60, 300)
_GAUGES = {
    "running": ("replies_running", "Replies being written."),
    "waiting": ("replies_waiting", "Replies in the queue."),
    "pool_tokens": ("pool_tokens", "Tokens that the pool of keys and values holds."),
    "pool_tokens_used": ("pool_tokens_used", "Those in use, cached prefixes included."),
}


class Metrics(Collector):
    def __init__(self, models: Models) -> None:
        self._models = models
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, labels, "fucina", registry=registry)

        def histogram(name: str, meaning: str) -> Histogram:
            return Histogram(
                name, meaning, ["model"], "fucina", registry=registry, buckets=_SECONDS
            )

        self.refusals = counter("refusals", "Requests answered with an error.", "status")
        self._requests = counter("requests", "Requests that reached a model.", "model", "outcome")
        self._tokens = counter("tokens", "Tokens of those that have ended.", "model", "kind")
        self._first = histogram("first_token_seconds", "From the queue to the first token.")
        self._later = histogram("inter_token_seconds", "A request's mean time between tokens.")

    def record(self, job: Job) -> None:
        model, written = job.model, [len(reply.token_ids) for reply in job.replies]
        cancelled = any(reply.cancelled for reply in job.replies)
        outcome = "failed" if job.error else "cancelled" if cancelled else "finished"
        self._requests.labels(model, outcome).inc()
        counts = (*job.prompt_usage(), sum(written))
        for kind, count in zip(("prompt", "cached", "generated"), counts, strict=True):
            self._tokens.labels(model, kind).inc(count)
        if job.first_token is not None and max(written):
            self._first.labels(model).observe(job.first_token - job.started)
            if steps := max(written) - 1:
                self._later.labels(model).observe((time.monotonic() - job.first_token) / steps)

    def collect(self) -> Iterator[Metric]:
        statuses = {name: each.runtime.status() for name, each in self._models.residents.items()}
        for key, (name, meaning) in _GAUGES.items():
            gauge = GaugeMetricFamily(f"fucina_{name}", meaning, labels=["model"])
            for model, status in statuses.items():
                gauge.add_metric([model], status[key])
            yield gauge
        labels = ["model", "kind"]
        memory = GaugeMetricFamily("fucina_memory_bytes", "The memory account.", labels=labels)
        counts = CounterMetricFamily("fucina_scheduler", "Counts since loading.", labels=labels)
        for model, status in statuses.items():
            for kind, size in status["memory"].items():
                memory.add_metric([model, kind.removesuffix("_bytes")], size)
            for kind, count in status["counts"].items():
                counts.add_metric([model, kind], count)
        yield from (memory, counts)
