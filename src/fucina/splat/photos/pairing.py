"""Which images to match. All pairs of a few hundred would take a processor an hour."""

from collections.abc import Callable
from itertools import combinations

import numpy as np

from fucina.device.buffer import Array
from fucina.splat.codebooks import nearest, vector_codebook
from fucina.splat.splats import unit_vectors

_ALL_PAIRS_UP_TO = 30
_STEPS = (1, 2, 3, 4, 6, 8)
_LOOK_ALIKES = {"video": 3, "photographs": 10}
_WORDS = 64
_SAMPLE = 20_000


def choose_pairs(
    count: int, descriptors: Callable[[int], Array], is_video: bool
) -> list[tuple[int, int]]:
    """Pair each image with the next few, and with those that look most like it.

    The second kind closes a video's loops, and joins photographs that are in no order.
    """
    if count <= _ALL_PAIRS_UP_TO and not is_video:
        return list(combinations(range(count), 2))
    pairs = {(first, first + step) for step in _STEPS for first in range(count - step)}
    signatures = _signatures(count, descriptors)
    wanted = _LOOK_ALIKES["video" if is_video else "photographs"]
    for index, signature in enumerate(signatures):
        ranked = np.argsort(-signatures @ signature, kind="stable").tolist()
        others = [other for other in ranked if abs(other - index) > max(_STEPS)][:wanted]
        pairs.update((min(index, other), max(index, other)) for other in others)
    return sorted(pairs)


def _signatures(count: int, descriptors: Callable[[int], Array]) -> Array:
    """Return a unit vector for each image: its descriptors' offsets from a vocabulary (VLAD)."""
    random, each = np.random.default_rng(0), _SAMPLE // count + 1
    sample = np.concatenate([random.permutation(descriptors(i))[:each] for i in range(count)])
    words, _ = vector_codebook(sample.astype(np.float32), _WORDS)
    signatures = np.zeros((count, *words.shape), np.float32)
    for index, signature in enumerate(signatures):
        if len(found := descriptors(index).astype(np.float32)) and len(words):
            labels = nearest(found, words)
            np.add.at(signature, labels, found - words[labels])
    return unit_vectors(unit_vectors(signatures).reshape(count, words.size))
