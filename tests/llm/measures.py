"""Ways to get logits from an engine, and to compare two sets of them."""

import numpy as np

from fucina.llm.runtime.engine import Chunk
from fucina.llm.runtime.sampling import GREEDY


def log_probabilities(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def mean_kl(reference, logits):
    expected, actual = log_probabilities(reference), log_probabilities(logits)
    return float((np.exp(expected) * (expected - actual)).sum(axis=-1).mean())


def chunked_logits(engine, tokens, sizes):
    """Feed a text in chunks of these sizes, and return the logits of every position."""
    sequence, rows = engine.pages.open(), []
    for size in sizes:
        chunk = tokens[sequence.length : sequence.length + size]
        engine.step([Chunk(sequence, chunk, [GREEDY] * size)])
        rows.append(engine.logits())
    assert sequence.length == len(tokens)
    engine.pages.close(sequence)
    return np.concatenate(rows)
