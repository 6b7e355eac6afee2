"""The replicas' /status and /metrics, each made into one."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from prometheus_client import Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector


def merged_status(texts: Mapping[int, str]) -> dict[str, Any]:
    """Return the sums of their memory, and each one's models."""
    reports = {replica: json.loads(text) for replica, text in texts.items()}
    sums: Counter[str] = Counter()
    for report in reports.values():
        sums.update({name: size for name, size in report["memory"].items() if size is not None})
    models = [
        model | {"replica": replica}
        for replica, report in reports.items()
        for model in report["models"]
    ]
    return {"memory": {"budget_bytes": None, **sums}, "models": models}


def merged_metrics(texts: Mapping[int, str]) -> bytes:
    """Return every sample, with its replica as a label."""
    ready = GaugeMetricFamily("fucina_replicas_ready", "Replicas that answer.", len(texts))
    families: dict[str, Metric] = {ready.name: ready}
    for replica, text in texts.items():
        for family in text_string_to_metric_families(text):
            merged = families.setdefault(
                family.name, Metric(family.name, family.documentation, family.type)
            )
            for sample in family.samples:
                labels = sample.labels | {"replica": str(replica)}
                merged.add_sample(sample.name, labels, sample.value)
    return generate_latest(_Collected(families.values()))


@dataclass
class _Collected(Collector):
    families: Iterable[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.families
