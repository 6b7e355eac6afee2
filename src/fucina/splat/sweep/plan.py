"""From the command's arguments to a list of runs."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fucina.device.selection import BACKENDS
from fucina.errors import InputError
from fucina.evidence.variants import Choices, Edit, names_a_file
from fucina.splat.kernels.variants import stages
from fucina.splat.scenes import require_resolution
from fucina.splat.training.recipe import FULL_RUN, Settings
from fucina.storage import expanded

DEFAULT = "default"
MAX_RUNS = 10_000

_NUMBERS = ("steps", "max-splats", "max-resolution")
_SWITCHES = ("exposure", "antialias")
_PLAIN_NAME = re.compile(r"[a-z0-9_=,-]{1,80}")


@dataclass(frozen=True)
class Setup:
    """All that decides a score, beside the scene and the seed."""

    steps: int = FULL_RUN
    max_splats: int | None = None
    max_resolution: int | None = None
    exposure: bool = False
    antialias: bool = False
    kernels: tuple[str, ...] = ()
    """As `train` takes its variants."""
    edits: tuple[str, ...] = ()
    """The digests of the files among those."""
    background: str = "white"

    @property
    def files(self) -> list[Path]:
        """The user's own sources among the kernels."""
        return [Path(flag.partition("=")[2]) for flag in self.kernels if names_a_file(flag)]

    def with_current_edits(self) -> "Setup":
        return replace(self, edits=tuple(str(Edit.read(path)) for path in self.files))


@dataclass(frozen=True)
class Run:
    scene: str
    variant: str
    seed: int
    source: str
    """The scene's absolute path."""
    setup: Setup

    def __str__(self) -> str:
        return f"{self.scene}, {self.variant}, seed {self.seed}"

    @property
    def place(self) -> Path:
        """Its folder within the sweep's."""
        digest = hashlib.sha256(os.fsencode(self.variant)).hexdigest()[:12]
        variant = self.variant if _PLAIN_NAME.fullmatch(self.variant) else f"variant-{digest}"
        return Path(self.scene, variant, f"seed-{self.seed}")


def plan_runs(
    scenes: Sequence[Path], variants: Sequence[str], seeds: int, base: Setup
) -> list[Run]:
    """One seed of everything comes before the next, so a sweep that is cut short still compares."""
    if (count := len(scenes) * max(len(variants), 1) * seeds) > MAX_RUNS:
        raise InputError(f"That makes {count:,} runs, and a sweep may have {MAX_RUNS:,}.")
    names = [",".join(part.strip() for part in text.split(",")) for text in variants or [DEFAULT]]
    setups, sources = {name: _setup(name, base) for name in names}, _named(scenes)
    return [
        Run(scene, variant, seed, source, setup)
        for seed in range(seeds)
        for scene, source in sources.items()
        for variant, setup in setups.items()
    ]


def _named(scenes: Sequence[Path]) -> Mapping[str, str]:
    """A scene goes by its own name, so that sweeps compare wherever their scenes lie."""
    paths = list(dict.fromkeys(Path(os.path.abspath(scene)) for scene in scenes))  # noqa: PTH100 (a link keeps its name)
    named: dict[str, Path] = {}
    for path in paths:
        if (other := named.setdefault(path.name.casefold(), path)) != path:
            raise InputError(
                f"The scenes {other} and {path} have the same name, which a sweep knows them by. "
                "Rename one, or give a symbolic link to it."
            )
    return {path.name: str(path) for path in paths}


def _setup(variant: str, base: Setup) -> Setup:
    setup = base
    for change in variant.split(",") if variant != DEFAULT else ():
        setup = _changed(setup, change)
    Settings(setup.steps, setup.max_splats)  # It refuses what is out of range.
    require_resolution(setup.max_resolution)
    return setup.with_current_edits()


def _changed(setup: Setup, change: str) -> Setup:
    key, _, value = change.partition("=")
    if change in _SWITCHES:
        return replace(setup, **{change: True})  # type: ignore[arg-type]
    if key in _NUMBERS and re.fullmatch(r"[0-9]{1,18}", value):
        return replace(setup, **{key.replace("-", "_"): int(value)})  # type: ignore[arg-type]
    if key not in _NUMBERS and names_a_file(change):
        path = expanded(value).absolute()
        return replace(setup, kernels=(*setup.kernels, f"{key}={path}"))
    # The device is not known here, so a stage's variant need only exist on some backend.
    if any(_offers(Choices(stages(backend)), key, value) for backend in BACKENDS):
        return replace(setup, kernels=(*setup.kernels, change))
    raise InputError(
        f"A variant cannot have {change!r}. It is `{DEFAULT}`, or some of these, with commas "
        f"between them: {', '.join(f'{name}=N' for name in _NUMBERS)}, {', '.join(_SWITCHES)}, "
        "and STAGE=NAME or STAGE=FILE as `fucina check --list` names them."
    )


def _offers(choices: Choices, stage: str, name: str) -> bool:
    return bool(choices.get(stage)) and any(v.name == name for v in choices.stage(stage).variants)
