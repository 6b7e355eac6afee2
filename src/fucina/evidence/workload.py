"""What a job supplies to be checked, profiled, compared and audited."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from fucina.device import Device, Launch
from fucina.evidence.gates import Gate
from fucina.evidence.harness import Harness
from fucina.evidence.variants import Choices, Risk, Stage

Scope = Literal["compiled only", "kernel", "whole model"]
Arithmetic = Literal["f32", "f16", "i8"]


@dataclass(frozen=True)
class Case:
    """Runs kernels on the harness, as its `choices` say, and raises `CheckError` if they are wrong.

    A `FucinaError` means that it could not run. It may return a figure that is worth showing.
    """

    name: str
    run: Callable[[Harness], str | None]
    variants: Mapping[str, str] = field(default_factory=dict)
    """The variants that it is there to check. The other stages take their defaults."""
    scope: Scope = "kernel"


@dataclass(frozen=True)
class Job:
    """Both functions take the name of a backend."""

    name: str
    stages: Callable[[str], Sequence[Stage]]
    cases: Callable[[str], Iterable[Case]]


@dataclass(frozen=True)
class Subject:
    """What was run. It names no path, since records are shared."""

    name: str
    weights: Literal["real", "random"]
    digests: Mapping[str, str] = field(default_factory=dict)
    """Of each input, from `digest_files`."""
    settings: Mapping[str, str | int | float] = field(default_factory=dict)
    """All else that decides the work: a format, a step of training, a count of splats."""


@dataclass(frozen=True)
class Cost:
    """The least that one launch must move to and from memory, and compute (a multiply-add is 2)."""

    bytes: float
    operations: float = 0
    arithmetic: Arithmetic = "f32"
    shape: str = ""
    """Sets this launch's row apart from the kernel's other rows."""


class Run(ABC):
    """A workload under one set of choices. It goes in rounds of 0.02 to 0.3 s, if it can.

    The n-th rounds of any two runs of a workload do the same work, from the same state and seed.
    """

    @abstractmethod
    def prepare(self) -> None:
        """Get ready for a round. This is not timed."""

    @abstractmethod
    def advance(self) -> None:
        """Do a round as a real run would, with the host's work. Any number may be asked for."""

    @abstractmethod
    def cost(self, launch: Launch) -> Cost | None:
        """Return the mean cost of a launch in the last round, or None if it is not known."""


class Workload(ABC):
    """A model or a scene on a device. Several of its runs are alive at a time."""

    job: Job
    device: Device
    subject: Subject
    round: str
    """What a round is: `4 steps of training`."""

    @abstractmethod
    def start(self, choices: Choices) -> Run:
        """Return a run whose programs come from `choices.record`."""

    @abstractmethod
    def judge(self, a: Choices, b: Choices, risk: Risk, seconds: float) -> list[Gate]:
        """Hold the results of `b` against those of `a`. A gate past `seconds` is undecided."""

    def shorten_rounds(self, length: float) -> float:
        """Give later runs rounds of at most `length` times the full ones, or else the shortest.

        Return the length that they get.
        """
        return 1.0

    def cases(self) -> Iterable[Case]:
        """Return checks at the subject's own shapes, and of its results as a whole."""
        return ()


def digest_files(paths: Iterable[Path]) -> str:
    """Return one digest for the contents of some files, in their order."""
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    whole = (
        digests[0] if len(digests) == 1 else hashlib.sha256("".join(digests).encode()).hexdigest()
    )
    return f"sha256:{whole}"
