"""A model's logits on a fixed text, and how far two sets of them are apart."""

from collections.abc import Sequence

import numpy as np

from fucina.device.buffer import Array
from fucina.llm.evidence.interpreter import Routing, Tie, interpret, log_softmax
from fucina.llm.gguf import GgufFile
from fucina.llm.runtime.engine import Chunk, Engine
from fucina.llm.runtime.sampling import GREEDY

TEXT = (
    "The village forge stood where the road crossed the river, because the smith needed both "
    "travellers and water. Every morning she lit the charcoal, worked the bellows until the fire "
    "turned from red to yellow, and laid out the orders of the day: four horseshoes, a hinge for "
    "the mill, and thirty nails. Iron can be shaped only while it is hot, so she planned each blow "
    "before the bar left the fire. Her apprentice once asked how she knew that a blade was good. "
    '"I do not know," she said. "I test it." She bent it in the vice, let it spring back, and then '
    "cut a copper coin in half. In 1862 the railway came, and most people expected the forge to "
    "close. Instead it grew, for engines break far from any factory, and someone must mend them. "
    "Today the building is a museum, open from April to October, and the anvil is still there."
)
TOKENS = 176
"""More than one tile of positions, and of tokens."""
_ALONE, _IN_PROMPT = 16, 64
_TIES_TRIED = 8


def scored_logits(engine: Engine, tokens: Sequence[int]) -> Array:
    """Read most tokens as a prompt and the last one by one. Return the logits of the last 80."""
    end = max(len(tokens) - _ALONE, 1)
    chunks = [(tokens[:end], min(end, _IN_PROMPT)), *(([token], 1) for token in tokens[end:])]
    sequence, rows = engine.pages.open(), []
    try:
        for chunk, draws in chunks:
            engine.step([Chunk(sequence, chunk, [GREEDY] * draws)])
            rows.append(engine.logits())
    finally:
        engine.pages.close(sequence)
    return np.concatenate(rows)


def divergences(reference: Array, logits: Array) -> Array:
    """Return the KL divergence of each position, in nats."""
    expected, actual = log_softmax(reference), log_softmax(logits)
    each: Array = (np.exp(expected) * (expected - actual)).sum(axis=-1)
    return each


def against_float64(
    file: GgufFile, tokens: Sequence[int], logits: Array, limit: float
) -> tuple[float, int]:
    """Return the mean KL of the last positions' `logits`, and how many ties it took to get there.

    While it is over `limit`, the reference tries the other expert at a tie, first where the logits
    differ most, and keeps that choice if it brings them closer.
    """

    def by_position(routing: Routing) -> Array:
        scored = divergences(interpret(file, tokens, routing)[-len(logits) :], logits)
        return np.pad(scored / len(logits), (len(tokens) - len(logits), 0))

    best, tried = Routing(), set[Tie]()
    errors = by_position(best)
    while errors.sum() > limit and len(tried) < _TIES_TRIED and (ties := best.gaps.keys() - tried):
        _, _, tie = min((-errors[tie.position], best.gaps[tie], tie) for tie in ties)
        tried.add(tie)
        routing = Routing(best.swapped | {tie})
        if (trial := by_position(routing)).sum() < errors.sum():
            best, errors = routing, trial
    return float(errors.sum()), len(best.swapped)
