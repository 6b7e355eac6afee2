"""What a reply may ask to know of the logits: all of them, or its tokens' log-probabilities."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from fucina.device.buffer import Array


class Observer(Protocol):
    position: int
    """The next position whose logits it wants. It wants all later ones too."""

    def observe(self, logits: Array, following: int) -> None:
        """Take the logits at `position`, and the token that came next."""


@dataclass(frozen=True, slots=True)
class TokenScore:
    """A token's log-probability under the model itself: before penalties, biases and filters."""

    token: int
    logprob: float
    top: list[tuple[int, float]]
    """The likeliest tokens in its place, with theirs, the best first."""


class LogProbabilities:
    """Scores each token after `position`, with the `top` likeliest beside it."""

    def __init__(self, position: int, top: int) -> None:
        self.position = position
        self.scores: list[TokenScore] = []
        self._top = top

    def observe(self, logits: Array, following: int) -> None:
        peak = logits.max()
        total = float(peak) + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))
        count = min(self._top, len(logits))
        best = np.argpartition(logits, -count)[-count:].tolist() if count else []
        top = [(token, float(logits[token]) - total) for token in best]
        top.sort(key=lambda pair: (-pair[1], pair[0]))
        self.scores.append(TokenScore(following, float(logits[following]) - total, top))
        self.position += 1


class AllLogits:
    def __init__(self, positions: int, vocabulary: int) -> None:
        self.position = 0
        self.logits = np.empty((positions, vocabulary), np.float32)

    def observe(self, logits: Array, following: int) -> None:
        self.logits[self.position] = logits
        self.position += 1
