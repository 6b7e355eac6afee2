"""From the command's arguments to a list of runs."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from fucina.device.selection import BACKENDS
from fucina.errors import FucinaError, InputError
from fucina.evidence.variants import Choices, Edit, names_a_file
from fucina.progress import silenced
from fucina.splat.kernels.variants import stages
from fucina.splat.scenes import MAX_RESOLUTION, Scene, digest_views, load_scene, require_resolution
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
    max_resolution: int = MAX_RESOLUTION
    exposure: bool = False
    antialias: bool = False
    kernels: tuple[str, ...] = ()
    """As `train` takes its variants."""
    edits: tuple[str, ...] = ()
    """The digests of the files among those."""
    background: str = "white"
    scored_resolution: int = MAX_RESOLUTION
    """The sweep's own limit, so that variants which train on smaller photographs compare."""

    @property
    def files(self) -> list[Path]:
        """The user's own sources among the kernels."""
        return [Path(flag.partition("=")[2]) for flag in self.kernels if names_a_file(flag)]

    def changes_from(self, earlier: "Setup") -> list[tuple[str, object, object]]:
        """Return each field that differs, with its earlier value and its own."""
        old = asdict(earlier)
        return [(name, old[name], new) for name, new in asdict(self).items() if new != old[name]]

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
    views: str | None
    """The digest of the scene's views when the sweep began. None if they could not be read."""

    def __str__(self) -> str:
        return f"{self.scene}, {self.variant}, seed {self.seed}"

    @property
    def place(self) -> Path:
        """Its folder within the sweep's."""
        digest = hashlib.sha256(os.fsencode(self.variant)).hexdigest()[:12]
        variant = self.variant if _PLAIN_NAME.fullmatch(self.variant) else f"variant-{digest}"
        return Path(self.scene, variant, f"seed-{self.seed}")

    def has_other_views_than(self, earlier: "Run") -> bool:
        """A scene that can no longer be read is taken to be as it was."""
        return self.views not in (None, earlier.views)


def plan_runs(
    scenes: Sequence[Path], variants: Sequence[str], seeds: int, base: Setup
) -> list[Run]:
    """One seed of everything comes before the next, so a sweep that is cut short still compares."""
    if (count := len(scenes) * max(len(variants), 1) * seeds) > MAX_RUNS:
        raise InputError(f"That makes {count:,} runs, and a sweep may have {MAX_RUNS:,}.")
    base = replace(base, scored_resolution=base.max_resolution)
    setups = {name: _setup(name, base) for name in map(_spelled_alike, variants or [DEFAULT])}
    sources = _named(scenes)
    views = {scene: _views_if_any(source, base) for scene, source in sources.items()}
    return [
        Run(scene, variant, seed, source, setup, views[scene])
        for seed in range(seeds)
        for scene, source in sources.items()
        for variant, setup in setups.items()
    ]


def scored_scene(source: str, setup: Setup) -> tuple[Scene, str]:
    """Return a scene as it is scored, and a digest of the views that it trains and scores on."""
    scene = load_scene(source, setup.scored_resolution, hold_out=True)
    digests = "".join(digest_views(scene.views(split)) for split in ("train", "test"))
    return scene, hashlib.sha256(digests.encode()).hexdigest()


def _views_if_any(source: str, setup: Setup) -> str | None:
    """Each run reports what is wrong with its scene, so nothing is said here."""
    with silenced(), suppress(FucinaError, OSError, MemoryError):
        return scored_scene(source, setup)[1]
    return None


def _spelled_alike(variant: str) -> str:
    changes = (change.strip() for change in variant.split(","))
    return ",".join(sorted(changes, key=lambda change: change.partition("=")[0]))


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
