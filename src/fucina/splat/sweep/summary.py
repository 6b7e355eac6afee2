"""A sweep's table: means over seeds and over scenes, and their changes from an earlier sweep."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

from fucina.splat.sweep.ledger import Entry, Score
from fucina.splat.sweep.plan import Run

_Pair = tuple[Score, Score]
"""A run now, and the run of the same scene, variant and seed in the earlier sweep."""


@dataclass(frozen=True)
class Figures:
    psnr: float
    ssim: float
    splats: float
    seconds: float
    resumed: bool
    """If so, `seconds` lacks the time before a checkpoint."""


@dataclass(frozen=True)
class Change:
    """Over the runs that both sweeps have scored."""

    runs: int
    psnr: float
    ssim: float
    splats_ratio: float
    seconds_ratio: float | None
    """None unless each of those runs was unbroken, and on the same device, both times."""


@dataclass(frozen=True)
class Row:
    scene: str | None
    """None for a variant's mean, in which each scene that has a score counts once."""
    variant: str
    scored: int
    runs: int
    figures: Figures | None
    psnr_deviation: float | None
    """The standard deviation over a scene's seeds."""
    change: Change | None


def summarise(entries: Sequence[Entry], earlier: Sequence[Entry] = ()) -> list[Row]:
    before = {entry.run.place: entry.score for entry in earlier}
    variants: dict[str, dict[str, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    for entry in entries:
        variants[entry.run.variant][entry.run.scene].append(entry)
    rows = []
    for variant, scenes in variants.items():
        rows += [_row(scene, variant, [seeds], before) for scene, seeds in scenes.items()]
        rows.append(_row(None, variant, list(scenes.values()), before))
    return rows


def differences(runs: Sequence[Run], earlier: Sequence[Entry]) -> list[str]:
    """Say where an earlier sweep was set up otherwise, which a comparison might hide."""
    before = {entry.run.place: entry.run for entry in earlier if entry.score}
    if not (shared := [run for run in runs if run.place in before]):
        return ["has no score for any of these scenes, variants and seeds"]
    return list(dict.fromkeys(text for run in shared for text in _unlike(before[run.place], run)))


def _unlike(old: Run, new: Run) -> Iterator[str]:
    for name, before, now in new.setup.changes_from(old.setup):
        yield f"has {name} {before}, and this sweep {now}"
    if new.has_other_views_than(old):
        yield f"has other views of {new.scene}"


def _row(
    scene: str | None,
    variant: str,
    scenes: Sequence[Sequence[Entry]],
    before: Mapping[Path, Score | None],
) -> Row:
    """`scenes` has the entries of each scene that the row covers."""
    scores = [[entry.score for entry in seeds if entry.score] for seeds in scenes]
    pairs = [
        [(e.score, old) for e in seeds if e.score and (old := before.get(e.run.place))]
        for seeds in scenes
    ]
    has_spread = scene is not None and len(scores[0]) > 1
    return Row(
        scene,
        variant,
        scored=sum(map(len, scores)),
        runs=sum(map(len, scenes)),
        figures=_means(scores) if any(scores) else None,
        psnr_deviation=stdev(score.psnr for score in scores[0]) if has_spread else None,
        change=_change(pairs) if any(pairs) else None,
    )


def _means(scenes: Sequence[Sequence[Score]]) -> Figures:
    def mean(name: str) -> float:
        return fmean(fmean(getattr(score, name) for score in seeds) for seeds in scenes if seeds)

    resumed = any(score.first_step for seeds in scenes for score in seeds)
    return Figures(mean("psnr"), mean("ssim"), mean("splats"), mean("seconds"), resumed)


def _change(scenes: Sequence[Sequence[_Pair]]) -> Change:
    now, then = (_means([[pair[side] for pair in pairs] for pairs in scenes]) for side in (0, 1))
    alike = all(new.device == old.device for pairs in scenes for new, old in pairs)
    timed = alike and not (now.resumed or then.resumed) and then.seconds > 0
    return Change(
        sum(map(len, scenes)),
        now.psnr - then.psnr,
        now.ssim - then.ssim,
        now.splats / max(then.splats, 1),
        now.seconds / then.seconds if timed else None,
    )
