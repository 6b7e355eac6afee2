"""Figures of quality, each with its standard error over the scored tokens."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from fucina.device.buffer import Array
from fucina.errors import NumericalError


@dataclass(frozen=True)
class Figure:
    value: float
    error: float


class Predictions:
    """Rows of logits, which it takes over, as log-probabilities."""

    def __init__(self, logits: Array) -> None:
        self.best = logits.argmax(axis=1)
        peaks = logits[np.arange(len(logits)), self.best, None]
        if not np.isfinite(peaks).all():
            raise NumericalError("The model's logits hold NaN or infinity. It may be damaged.")
        logits -= peaks
        self.probabilities = np.exp(logits)
        totals = self.probabilities.sum(axis=1, keepdims=True)
        logits -= np.log(totals)
        self.probabilities /= totals
        self.logs = logits

    def divergences(self, other: "Predictions") -> Array:
        """Return each row's KL divergence of `other` from these, in nats."""
        terms = self.logs - other.logs
        terms *= self.probabilities
        divergences: Array = terms.sum(axis=1)
        return divergences

    def surprises(self, tokens: Array) -> Array:
        return -self.logs[np.arange(len(tokens)), tokens]


@dataclass
class Tally:
    """Gathers what each scored token tells of a model, alone or beside a reference."""

    _columns: dict[str, list[float]] = field(default_factory=dict)

    def add(self, following: Array, logits: Array, reference: Array | None = None) -> None:
        """Take rows of logits, which are overwritten, and the token that came after each."""
        ours = Predictions(logits)
        columns = {"perplexity": ours.surprises(following)}
        if reference is not None:
            theirs = Predictions(reference)
            columns["reference_perplexity"] = theirs.surprises(following)
            columns["kl"] = theirs.divergences(ours)
            columns["top1_agreement"] = ours.best == theirs.best
        for name, values in columns.items():
            self._columns.setdefault(name, []).extend(values.tolist())

    @property
    def tokens(self) -> int:
        return len(self._columns.get("perplexity", ()))

    def figures(self) -> dict[str, Figure]:
        columns = {name: np.array(values, np.float64) for name, values in self._columns.items()}
        figures = {"perplexity": _exponential(_mean(columns["perplexity"]))}
        if "kl" in columns:
            figures["reference_perplexity"] = _exponential(_mean(columns["reference_perplexity"]))
            figures["mean_kl"] = _mean(columns["kl"])
            figures["p99_kl"] = _quantile(columns["kl"], 0.99)
            figures["top1_agreement"] = _mean(columns["top1_agreement"])
        return figures


def flattened(figures: Mapping[str, Figure]) -> dict[str, float]:
    """Return each figure under its name, and its error under `NAME_error`."""
    flat: dict[str, float] = {}
    for name, figure in figures.items():
        flat |= {name: figure.value, f"{name}_error": figure.error}
    return flat


def _mean(values: Array) -> Figure:
    return Figure(float(values.mean()), math.sqrt(values.var() / max(len(values) - 1, 1)))


def _exponential(figure: Figure) -> Figure:
    value = math.exp(min(figure.value, 700))  # JSON has no infinity.
    return Figure(value, value * figure.error)


def _quantile(values: Array, share: float) -> Figure:
    """The rank of a quantile is binomial; the error is how far one deviation of it reaches."""
    spread = math.sqrt(share * (1 - share) / len(values))
    low, value, high = np.quantile(values, [share - spread, share, min(share + spread, 1)])
    return Figure(float(value), float(high - low) / 2)
