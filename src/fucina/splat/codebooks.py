"""Choose a few values, or vectors, to stand for many."""

import math

import numpy as np

from fucina.device.buffer import Array
from fucina.progress import progress

_ROUNDS = 8
_BATCH = 16384
_SAMPLES_PER_ENTRY = 128


def scalar_codebook(values: Array) -> tuple[Array, Array]:
    """Return 256 rising levels, and for each value the byte of the nearest."""
    distinct = np.unique(values).astype(np.float64) if values.size else np.zeros(1)
    if len(distinct) <= 256:
        levels = np.pad(distinct, (0, 256 - len(distinct)), "edge")
    else:
        # The squared error is least where levels are as dense as the cube root of the values'
        # density, and that density is one over the gap between neighbours.
        due = np.cumsum(np.diff(distinct, prepend=distinct[0]) ** (2 / 3))
        levels = np.interp(np.linspace(0, due[-1], 256), due, distinct)
    return levels, np.searchsorted((levels[1:] + levels[:-1]) / 2, values).astype(np.uint8)


def vector_codebook(vectors: Array, size: int) -> tuple[Array, Array]:
    """Return at most `size` entries, and for each vector the index of a near one.

    This is k-means twice, into groups and then within each, which costs N·√size and not N·size.
    """
    if len(vectors) <= size:
        return vectors, np.arange(len(vectors))
    random = np.random.default_rng(0)
    _, group_of_vector = _k_means(vectors, math.isqrt(size), random)
    counts = np.bincount(group_of_vector)
    groups = np.split(np.argsort(group_of_vector, kind="stable"), np.cumsum(counts)[:-1])
    entries, labels, taken = [], np.empty(len(vectors), np.int64), 0
    with progress("Clustering", len(vectors)) as advance:
        for members in filter(len, groups):
            share = 1 + (size - len(groups)) * len(members) // len(vectors)
            centres, within = _k_means(vectors[members], share, random)
            entries.append(centres)
            labels[members] = taken + within
            taken += len(centres)
            advance(len(members))
    return np.concatenate(entries), labels


def _k_means(vectors: Array, size: int, random: np.random.Generator) -> tuple[Array, Array]:
    sample = vectors[random.permutation(len(vectors))[: _SAMPLES_PER_ENTRY * size]]
    centres = sample[:size].copy()
    for _ in range(_ROUNDS):
        labels = nearest(sample, centres)
        order = np.argsort(labels, kind="stable")
        used, starts, counts = np.unique(labels[order], return_index=True, return_counts=True)
        centres[used] = np.add.reduceat(sample[order], starts) / counts[:, None]
    return centres, nearest(vectors, centres)


def nearest(vectors: Array, centres: Array) -> Array:
    """Return, for each vector, the index of the nearest centre."""
    half_squares = np.square(centres).sum(axis=1) / 2
    batches = (vectors[start : start + _BATCH] for start in range(0, len(vectors), _BATCH))
    return np.concatenate([(half_squares - batch @ centres.T).argmin(axis=1) for batch in batches])
