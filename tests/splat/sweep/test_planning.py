"""Variants, the ledger and the table's arithmetic. Nothing is trained."""

import copy
import json
import shutil
from pathlib import Path

import pytest
from filelock import FileLock

from fucina.errors import ConflictError, FormatError, InputError, UnsupportedError
from fucina.splat.sweep.ledger import Entry, Score, read_ledger
from fucina.splat.sweep.plan import Setup, plan_runs
from fucina.splat.sweep.run import sweep
from fucina.splat.sweep.summary import Change, Figures, differences, summarise
from fucina.splat.sweep.work import Workplace, perform


def runs_of(scenes="a", variants=(), seeds=1, **base):
    return plan_runs([Path(name) for name in scenes], variants, seeds, Setup(**base))


def scored(run, psnr, seconds=10.0, first_step=0, device="cpu"):
    return Entry(run, Score(psnr, psnr / 100, int(10 * psnr), seconds, first_step, device))


def test_variants_change_the_common_settings_and_have_folders_of_their_own(tmp_path):
    (kernel := tmp_path / "mine.c").write_text("int x;")
    variants = ["default", "steps=7, antialias,launch=single", f"adam={kernel}"]
    plain, changed, edited, *later = runs_of("a", variants, seeds=2, max_splats=9)
    assert plain.setup == Setup(max_splats=9)
    assert changed.setup == Setup(7, 9, antialias=True, kernels=("launch=single",))
    assert changed.place == Path("a/antialias,launch=single,steps=7/seed-0")
    assert len(edited.place.parts) == 3
    assert [run.seed for run in later] == [1, 1, 1]
    kernel.write_text("int y;")
    assert runs_of("a", variants, max_splats=9)[2].setup != edited.setup
    (tmp_path / "sweep.json").touch()
    assert "has changed since" in perform(edited, Workplace(tmp_path, "cpu", 1)).error


@pytest.mark.parametrize(
    "variant", ["", "steps", "steps=1.5", "steps=0", "max-resolution=0", "launch=no", "adam=no.c"]
)
def test_a_bad_variant_is_refused_before_any_work(variant):
    with pytest.raises(InputError):
        runs_of(variants=[variant])


def test_two_scenes_of_one_name_and_too_many_runs_are_refused():
    with pytest.raises(InputError, match="have the same name"):
        runs_of(["x/lego", "y/Lego"])
    with pytest.raises(InputError, match="10,002 runs"):
        runs_of("ab", seeds=5001)


def test_each_scene_counts_once_and_only_like_runs_are_compared():
    a0, b0, a1, b1 = runs = runs_of("ab", seeds=2)
    now = [scored(a0, 20), scored(b0, 30, 5, first_step=3), scored(a1, 22), Entry(b1, error="no")]
    then = [scored(a0, 10, 40), scored(b0, 28), Entry(a1), scored(b1, 99)]
    a, b, mean = summarise(now, then)
    assert (a.figures.psnr, a.psnr_deviation) == (21, pytest.approx(2**0.5))
    assert a.change == Change(1, 10, pytest.approx(0.1), 2, 0.25)
    assert (b.scored, b.runs, b.change.seconds_ratio) == (1, 2, None)
    assert mean.figures == Figures(25.5, pytest.approx(0.255), 255, 7.5, resumed=True)
    assert (mean.scored, mean.change.runs, mean.change.psnr) == (3, 2, 6)
    assert summarise(now, [scored(a0, 10, device="cuda")])[0].change.seconds_ratio is None
    assert differences(runs, then) == []
    assert differences(runs_of(steps=5), then) == ["has steps 30000, and this sweep 5"]
    assert "no score" in differences(runs_of("c"), then)[0]


def test_a_folder_keeps_its_scores_and_goes_on_only_as_it_began(tmp_path):
    place, done = Workplace(tmp_path, "cpu", 1), []

    def runner(runs, _):
        done.extend(run.scene for run in runs)
        yield from (scored(run, 20) for run in runs)

    sweep(runs_of("a"), place, runner, resume=False)
    with pytest.raises(InputError, match="Give --resume"):
        sweep(runs_of("a"), place, runner, resume=False)
    with pytest.raises(InputError, match="has steps 30000, not 5"):
        sweep(runs_of("a", steps=5), place, runner, resume=True)
    with FileLock(tmp_path / ".lock"), pytest.raises(ConflictError):
        sweep(runs_of("b"), place, runner, resume=True)
    sweep(runs_of("b"), place, runner, resume=True)
    assert sweep(runs_of("ab"), place, runner, resume=True) == read_ledger(tmp_path)
    assert done == ["a", "b"]


def test_a_scene_whose_views_have_changed_is_neither_resumed_nor_quietly_compared(
    small_scene, tmp_path
):
    scene, place = shutil.copytree(small_scene, tmp_path / "a"), Workplace(tmp_path, "cpu", 1)
    (run,) = runs_of([scene])
    earlier = sweep([run], place, lambda *_: (scored(run, 20) for _ in "a"), resume=False)
    assert differences(runs_of([shutil.copytree(scene, tmp_path / "moved" / "a")]), earlier) == []

    poses = json.loads((scene / "transforms_train.json").read_text())
    wider, turned = poses | {"camera_angle_x": 1.2}, copy.deepcopy(poses)
    for row in turned["frames"][0]["transform_matrix"][:3]:
        row[1:3] = -row[1], -row[2]
    for changed in (wider, turned, poses):
        (scene / "transforms_train.json").write_text(json.dumps(changed))
        assert (runs_of([scene])[0].views == run.views) == (changed is poses)

    (scene / "transforms_test.json").unlink()
    with pytest.raises(InputError, match="began on other views"):
        sweep(runs_of([scene]), place, None, resume=True)
    assert differences(runs_of([scene]), earlier) == ["has other views of a"]
    assert "views have changed since" in perform(run, place).error

    shutil.rmtree(scene)
    assert sweep(runs_of([scene]), place, None, resume=True) == earlier


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        ({"version": 2}, UnsupportedError),
        ({"version": 1, "runs": [{"run": 3}]}, FormatError),
        ([], FormatError),
    ],
)
def test_a_newer_or_damaged_ledger_is_refused_and_left_alone(tmp_path, content, kind):
    (tmp_path / "sweep.json").write_text(json.dumps(content))
    with pytest.raises(kind, match=r"sweep\.json"):
        sweep(runs_of(), Workplace(tmp_path, "cpu", 1), None, resume=True)
    assert json.loads((tmp_path / "sweep.json").read_text()) == content
