"""How a sequence's next token is chosen. The device does the choosing; the host keeps the state."""

import copy
import math
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

import numpy as np

from fucina.device.buffer import Array
from fucina.errors import InputError
from fucina.llm.gguf import Metadata
from fucina.llm.kernels.operations import ADJUSTMENT

_RANGES = {
    "temperature": (0, 100),
    "top_k": (0, 2**31 - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "presence_penalty": (-100, 100),
    "frequency_penalty": (-100, 100),
}
_MODEL_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repetition_penalty": "general.sampling.penalty_repeat",
}
_MAX_BIAS = 1e4
_WORD = 2**64 - 1
_GOLDEN_RATIO = 0x9E3779B97F4A7C15
_LEAST_TEMPERATURE = 1e-20  # Anything lower is greedy in effect, and near zero as a float32.


@dataclass(frozen=True)
class Sampling:
    """The defaults take the likeliest token. `repetition_penalty` counts the prompt's tokens too,
    as in transformers; the other two count only generated ones, as in OpenAI's API.
    """

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None

    def __post_init__(self) -> None:
        for name in _RANGES:
            if not _in_range(name, value := getattr(self, name)):
                kind = "a whole number" if name == "top_k" else "a number"
                low, high = _RANGES[name]
                raise InputError(f"{name} must be {kind} from {low} to {high}, not {value!r}.")
        if not isinstance(self.seed, Integral | None):
            raise InputError(f"seed must be a whole number, not {self.seed!r}.")
        if not isinstance(self.logit_bias, Mapping) or not all(
            isinstance(bias, Real) and (abs(bias) <= _MAX_BIAS or bias == -math.inf)
            for bias in self.logit_bias.values()
        ):
            raise InputError(
                f"logit_bias must map token ids to numbers within ±{_MAX_BIAS:g}, or to -inf."
            )


def model_defaults(metadata: Metadata) -> dict[str, Any]:
    """Return the settings that a model ships. One out of range, like a top-k of -1, is off."""
    shipped = {name: metadata.get(key) for name, key in _MODEL_KEYS.items()}
    return {name: v for name, v in shipped.items() if v is not None and _in_range(name, v)}


def _in_range(name: str, value: object) -> bool:
    low, high = _RANGES[name]
    kind = Integral if name == "top_k" else Real
    return isinstance(value, kind) and low <= value <= high  # type: ignore[operator]


@dataclass(frozen=True)
class Draw:
    """One choice of a token: its settings, its random number, and its changes to the logits."""

    sampling: Sampling
    uniform: float = 0.0
    adjustments: Array | None = None  # ADJUSTMENT [any]
    mask: Array | None = None  # uint32 [ceil(vocabulary / 32)]

    def settings(self, first_adjustment: int) -> tuple[float, ...]:
        """Return the fields of a `SAMPLING` record."""
        chosen = self.sampling
        temperature = chosen.temperature if chosen.temperature >= _LEAST_TEMPERATURE else 0
        filters = temperature, chosen.top_k, chosen.top_p, chosen.min_p
        count = 0 if self.adjustments is None else len(self.adjustments)
        return *filters, self.uniform, self.mask is not None, first_adjustment, count


GREEDY = Draw(Sampling())


class Sampler:
    """The random numbers and penalties of one sequence.

    A token's random number depends on the seed and on `position` alone. So a draw can be made
    ahead of time, or made again, and two numbers are all the state that a session stores.
    """

    def __init__(self, sampling: Sampling, prompt: Iterable[int]) -> None:
        self._sampling = sampling
        self.seed = secrets.randbits(64) if sampling.seed is None else int(sampling.seed) & _WORD
        self.position = 0
        """How many tokens have been accepted under this seed."""
        self._key = _scramble(self.seed)
        self._counts: dict[int, int] = {}  # How often each token has been generated.
        self._rows: dict[int, int] = {}  # Each adjusted token's row of the table.
        self._table = np.zeros(64, ADJUSTMENT)
        self.penalises = (
            sampling.repetition_penalty != 1
            or sampling.presence_penalty != 0
            or sampling.frequency_penalty != 0
        )
        for token in sampling.logit_bias:
            self._adjust(token, 1.0)
        if sampling.repetition_penalty != 1:
            for token in dict.fromkeys(prompt):
                self._adjust(token, sampling.repetition_penalty)

    @property
    def adjustment_count(self) -> int:
        return len(self._rows)

    def draw(self, ahead: int = 0) -> Draw:
        """Return the draw of the next token, or without penalties, of one further `ahead`."""
        bits = _scramble(self._key + (self.position + ahead + 1) * _GOLDEN_RATIO)
        uniform = (bits >> 40) / 2**24  # Exact as a float32, so below 1.
        return Draw(self._sampling, uniform, self._table[: len(self._rows)] if self._rows else None)

    def draws_along(self, guess: Sequence[int]) -> list[Draw]:
        """Return the draws of the next token, and of the one after each token of `guess`."""
        draws, sampler = [self.draw()], self
        for token in guess:
            sampler = copy.copy(sampler)
            if self.penalises:
                sampler._counts, sampler._rows = dict(sampler._counts), dict(sampler._rows)
                sampler._table = sampler._table.copy()
            sampler.accept(token)
            draws.append(sampler.draw())
        return draws

    def accept(self, token: int) -> None:
        """Count a generated token."""
        self.position += 1
        if self.penalises:
            self._counts[token] = self._counts.get(token, 0) + 1
            self._adjust(token, self._sampling.repetition_penalty)

    def _adjust(self, token: int, penalty: float) -> None:
        sampling, row = self._sampling, self._rows.setdefault(token, len(self._rows))
        if row == len(self._table):
            self._table = np.resize(self._table, 2 * row)
        bias = sampling.logit_bias.get(token, 0.0)
        if count := self._counts.get(token):
            bias -= sampling.presence_penalty + sampling.frequency_penalty * count
        self._table[row] = token, penalty, bias


def _scramble(word: int) -> int:
    """The output function of SplitMix64."""
    word &= _WORD
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    word = (word ^ word >> 27) * 0x94D049BB133111EB & _WORD
    return word ^ word >> 31
