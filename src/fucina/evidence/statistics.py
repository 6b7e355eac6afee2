"""Confidence intervals for the few, noisy samples that timings and short runs give."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

CONFIDENCE = 0.99
"""An audit makes dozens of comparisons, so one false alarm in twenty would be too many."""


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float


def mean_interval(samples: Sequence[float], confidence: float = CONFIDENCE) -> Estimate:
    """Return the mean of two or more samples, with Student's interval."""
    mean, count = statistics.fmean(samples), len(samples)
    error = math.sqrt(sum((x - mean) ** 2 for x in samples) / (count - 1) / count)
    margin = student_quantile(confidence, count - 1) * error
    return Estimate(mean, mean - margin, mean + margin)


def trimmed_interval(samples: Sequence[float], confidence: float = CONFIDENCE) -> Estimate:
    """Return the mean without the outer fifths, with Tukey and McLaughlin's interval.

    A round that the system interrupted then costs one sample, and does not widen the interval.
    """
    ordered, count = np.sort(samples), len(samples)
    cut = count // 5
    kept = ordered[cut : count - cut]
    clipped = np.clip(ordered, kept[0], kept[-1])
    error = math.sqrt(clipped.var() * count / (len(kept) * (len(kept) - 1)))
    mean, margin = float(kept.mean()), student_quantile(confidence, len(kept) - 1) * error
    return Estimate(mean, mean - margin, mean + margin)


def student_quantile(confidence: float, degrees: int) -> float:
    """Return the t within ± which Student's distribution has `confidence` of its mass."""
    # With t = sqrt(degrees) * tan(angle), the density is a power of the angle's cosine.
    angles = np.linspace(0, math.pi / 2, 20001)
    mass = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees - 1))
    return math.sqrt(degrees) * math.tan(np.interp(confidence * mass[-1], mass, angles[1:]))
