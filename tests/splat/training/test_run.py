import errno
import json
import shutil
import signal
from contextlib import suppress
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from fucina.errors import CapacityError, FormatError, InputError, StorageError, UnsupportedError
from fucina.splat import load, train
from fucina.splat.kernels.layout import EXPOSURE
from fucina.splat.tracer import write_scene
from fucina.splat.training import run
from fucina.splat.training.checkpoint import Source, load_checkpoint, save_checkpoint
from fucina.splat.training.model import Model
from fucina.splat.training.recipe import Settings
from fucina.splat.training.trainer import Snapshot, Trainer

SHORT = {"steps": 60, "max_splats": 400, "seed": 5, "device": "cpu", "threads": 1}


@pytest.fixture(scope="module")
def finished(small_scene, tmp_path_factory):
    return train(small_scene, tmp_path_factory.mktemp("run") / "new" / "folder", **SHORT)


@pytest.fixture
def stopped(small_scene, tmp_path, request):
    """The folder of a run that Ctrl-C, or the signal given, stopped."""
    advance = Trainer.advance

    def press_after_a_while(trainer, steps):
        if trainer.step >= 30:
            signal.raise_signal(getattr(request, "param", signal.SIGINT))
        advance(trainer, min(steps, 7))

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "advance", press_after_a_while)
        with pytest.raises(KeyboardInterrupt):
            train(small_scene, tmp_path, **SHORT)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint.npz"]
    return tmp_path


def test_a_run_leaves_its_result_alone_and_keeps_it(small_scene, finished):
    folder = finished.path.parent
    assert sorted(path.name for path in folder.iterdir()) == [
        "splats.ply",
        "splats.ply.fucina.json",
    ]
    assert (finished.steps, finished.splats) == (60, len(load(finished.path)))
    with pytest.raises(InputError, match="--overwrite"):
        train(small_scene, folder, **SHORT)
    with pytest.raises(InputError, match="has finished"):
        train(small_scene, folder, resume=True)


@pytest.mark.parametrize(
    ("stopped", "settings"),
    [(signal.SIGINT, SHORT), (signal.SIGTERM, {"device": "cpu"})],
    indirect=["stopped"],
)
def test_a_run_resumed_after_a_signal_writes_the_same_file(
    small_scene, finished, stopped, settings
):
    resumed = train(small_scene, stopped, resume=True, **settings)
    assert resumed.path.read_bytes() == finished.path.read_bytes()


def test_a_checkpoint_is_not_lost_or_misused(small_scene, stopped, tmp_path_factory):
    with pytest.raises(InputError, match="--resume` continues"):
        train(small_scene, stopped, **SHORT)
    with pytest.raises(InputError, match="steps 60, not 70"):
        train(small_scene, stopped, resume=True, steps=70)
    other = tmp_path_factory.mktemp("other")
    write_scene(other, side=40, views=(2, 1))
    with pytest.raises(InputError, match="other views"):
        train(other, stopped, resume=True)
    assert train(small_scene, stopped, overwrite=True, steps=2, device="cpu").steps == 2


def test_a_damaged_or_newer_checkpoint_is_refused(small_scene, stopped):
    path = stopped / "checkpoint.npz"
    whole = path.read_bytes()
    for content in (b"", whole[: len(whole) // 2], whole[:5000] + b"flip" + whole[5004:]):
        path.write_bytes(content)
        with pytest.raises(FormatError, match=r"checkpoint\.npz is cut off or damaged"):
            train(small_scene, stopped, resume=True)
    np.savez(path, header=json.dumps({"version": 3}))
    with pytest.raises(UnsupportedError, match="version 3"):
        train(small_scene, stopped, resume=True)


def test_no_flipped_bit_changes_what_a_checkpoint_holds(scene, tmp_path):
    """The archive's directory has no checksum, and a flip there can hide a whole array."""
    views, path = scene.views("train"), tmp_path / "checkpoint.npz"
    exposures = np.ones(len(views), EXPOSURE)
    start = Snapshot.at_start(views, scene.points, Settings(9, max_splats=2, exposure=True))
    save_checkpoint(path, replace(start, step=1, exposures=exposures), Source())
    whole = path.read_bytes()
    for place in range(whole.index(b"PK\1\2"), len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        with suppress(FormatError, StorageError):
            assert load_checkpoint(path)[0].exposures.tobytes() == exposures.tobytes()


def test_a_checkpoint_has_the_fields_of_version_2(stopped):
    """They are fields of dataclasses, so renaming one would orphan every stored checkpoint."""
    with np.load(stopped / "checkpoint.npz") as archive:
        header = json.loads(archive["header"].item())
        columns = {name: archive[name].shape[1] for name in archive if name != "header"}
    assert columns == {"parameters": 59, "moments": 71, "statistics": 2}
    assert " ".join(header) == "version source settings recipe scene_size step"
    assert " ".join(header["source"]) == "max_resolution hold_out frames views"
    assert " ".join(header["settings"]) == "steps max_splats seed exposure antialias"
    assert " ".join(header["recipe"]) == (
        "random_splats start_opacity ssim_weight alpha_weight mean_rate last_mean_rate scale_rate "
        "quat_rate opacity_rate colour_rate harmonics_rate exposure_rates haste cooldown noise "
        "coarse_phases least_side refinements refine_interval refine_until grow_until grow_score "
        "grow_share largest_extent opacity_decay ramp pixels_per_splat budget_range"
    )


def test_numpys_scalars_get_into_a_checkpoint(small_scene, tmp_path, monkeypatch):
    monkeypatch.setattr(run, "CHECKPOINT_SECONDS", 0)
    numbers = {"steps": np.int32(3), "frames": np.int64(9), "max_resolution": np.int64(20)}
    switches = {"hold_out": np.True_, "antialias": np.False_}
    assert train(small_scene, tmp_path, device="cpu", **numbers, **switches).steps == 3


@pytest.mark.parametrize(
    "bad",
    [
        {"steps": True},
        {"frames": -3},
        {"port": "80"},
        {"hold_out": "no"},
        {"overwrite": "no"},
        {"export": [3]},
        {"variants": None},
    ],
    ids=str,
)
def test_a_bad_argument_is_named_before_any_work(tmp_path, bad):
    with pytest.raises(InputError, match=f"{next(iter(bad))} must be"):
        train(tmp_path / "no scene", tmp_path, **bad)


def test_a_checkpoint_of_version_1_goes_on_as_it_would_have(small_scene, finished, stopped):
    path = stopped / "checkpoint.npz"
    with np.load(path) as archive:
        arrays = dict(archive)
    header = json.loads(arrays.pop("header").item())
    header["version"] = 1
    header["settings"] = {
        name: header["settings"][name] for name in ("steps", "max_splats", "seed")
    }
    del header["recipe"]["exposure_rates"], header["source"]["frames"]
    np.savez(path, header=json.dumps(header), **arrays)
    resumed = train(small_scene, stopped, resume=True, device="cpu")
    assert resumed.path.read_bytes() == finished.path.read_bytes()


def test_a_run_that_diverges_exports_only_finite_splats(
    small_scene, finished, tmp_path, monkeypatch
):
    splats = Model.splats

    def diverged(model):
        result = splats(model)
        result.means[0], result.scales[1], result.sh[2] = np.nan, np.inf, -np.inf
        return result

    monkeypatch.setattr(Model, "splats", diverged)
    result = train(small_scene, tmp_path, **SHORT)
    written = load(result.path)
    assert written.finite().all()
    assert len(written) == result.splats == finished.splats - 3


def test_a_full_disk_keeps_the_last_checkpoint_and_training_goes_on(
    small_scene, finished, stopped, monkeypatch, caplog
):
    last = (stopped / "checkpoint.npz").read_bytes()

    def fill_the_disk(file, **_):
        assert (stopped / "checkpoint.npz").read_bytes() == last
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "savez", fill_the_disk)
    monkeypatch.setattr(run, "CHECKPOINT_SECONDS", 0)
    resumed = train(small_scene, stopped, resume=True, device="cpu")
    assert caplog.text.count("No space left") > 1
    assert resumed.path.read_bytes() == finished.path.read_bytes()


def test_a_disk_with_no_room_for_the_result_is_refused_before_training(
    small_scene, tmp_path, monkeypatch
):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=50_000))
    with pytest.raises(CapacityError, match=r"splats\.ply needs 99\.2 kB"):
        train(small_scene, tmp_path, **SHORT)


def test_an_output_that_cannot_be_written_is_refused_before_training(small_scene, finished):
    with pytest.raises(StorageError, match="Could not write to"):
        train(small_scene, finished.path / "inside", device="cpu")
