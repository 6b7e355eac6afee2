import json
import shutil
from dataclasses import replace
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence
from typer.testing import CliRunner

from fucina.cli.splat import app
from fucina.errors import InputError
from fucina.splat import demo, load
from fucina.splat.formats import save
from fucina.splat.formats.ply import write_ply
from fucina.splat.kernels import reference
from fucina.splat.tracer import write_scene
from fucina.splat.viewer import stage


def invoke(*words):
    device = [] if words[0] == "convert" else ["--device", "cpu"]
    result = CliRunner().invoke(app, [*map(str, words), *device], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="module")
def trained(small_scene, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    report = json.loads(invoke("train", small_scene, "-o", folder, "--steps", 80, "--json"))
    assert (report["path"], report["steps"]) == (str(folder / "splats.ply"), 80)
    return report["path"]


@pytest.mark.parametrize(("background", "level"), [("white", 255), ("black", 0)])
def test_eval_scores_the_pictures_that_render_writes(
    trained, small_scene, tmp_path, background, level
):
    options = (trained, small_scene, "--background", background)
    paths = invoke("render", *options, "-o", tmp_path).splitlines()
    psnrs, ssims = [], []
    for path, photograph in zip(paths, sorted((small_scene / "test").iterdir()), strict=True):
        rgba = np.asarray(Image.open(photograph), float)
        truth = np.rint(level + (rgba[..., :3] - level) * rgba[..., 3:] / 255) / 255
        ours = np.asarray(Image.open(path)) / 255
        psnrs.append(-10 * np.log10(np.mean((ours - truth) ** 2)))
        ssims.append(reference.ssim(ours, truth)[0].mean())
    assert json.loads(invoke("eval", *options, "--json")) == {
        "psnr": pytest.approx(np.mean(psnrs), abs=1e-3),
        "ssim": pytest.approx(np.mean(ssims), abs=1e-4),
        "views": 3,
        "split": "test",
        "background": background,
    }
    assert invoke("eval", *options) == invoke("eval", *options, "--json")
    with pytest.raises(InputError, match="--overwrite"):
        invoke("render", *options, "-o", tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--split", "val"), "It has: train, test"),
        (("--background", "green"), "white or black"),
        (("--max-resolution", 0), "whole number from 1"),
    ],
)
def test_bad_options_are_explained(trained, small_scene, options, message):
    with pytest.raises(InputError, match=message):
        invoke("eval", trained, small_scene, *options)


def test_train_takes_variants(trained, small_scene, tmp_path):
    options = ("train", small_scene, "-o", tmp_path, "--steps", 80, "--variant", "sort=host")
    with pytest.raises(InputError, match="fused, per-tensor, not 'slow'"):
        invoke(*options, "--variant", "adam=slow")
    invoke(*options)
    assert (tmp_path / "splats.ply").read_bytes() == Path(trained).read_bytes()


def psnr(splats, scene):
    return json.loads(invoke("eval", splats, scene))["psnr"]


def test_an_upright_export_stands_on_its_floor_and_still_fits_its_scene(
    trained, small_scene, tmp_path
):
    options = ("--steps", 80, "--upright", "--export", "spz, .SOG", "--export", "compressed.ply")
    lines = invoke("train", small_scene, "-o", tmp_path, *options).splitlines()
    assert lines[1:] == [
        str(tmp_path / f"splats.{end}") for end in ("spz", "sog", "compressed.ply")
    ]
    heights = -load(tmp_path).means[:, 1]
    assert np.corrcoef(heights, load(trained).means[:, 2])[0, 1] > 0.999  # The scene's z is up.
    assert psnr(tmp_path, small_scene) == pytest.approx(psnr(trained, small_scene), abs=0.01)
    for export in lines[1:]:
        assert psnr(export, small_scene) == pytest.approx(psnr(trained, small_scene), abs=0.3)
    invoke("convert", trained, tmp_path / "later.ply", "--upright")
    np.testing.assert_allclose(load(tmp_path / "later.ply").means, load(tmp_path).means, atol=1e-6)


def test_a_splat_that_is_not_finite_spoils_no_score(trained, small_scene, tmp_path, caplog):
    splats = load(trained)
    save(tmp_path / "sound.ply", splats.select(slice(20, None)))
    splats.sh[:20, 0] = np.inf
    with (tmp_path / "spoilt.ply").open("wb") as file:
        write_ply(file, splats)
    assert psnr(tmp_path / "spoilt.ply", small_scene) == psnr(tmp_path / "sound.ply", small_scene)
    assert "Left out 20 splats" in caplog.text
    assert len(load(tmp_path / "spoilt.ply")) == len(splats)


def test_exports_are_checked_before_training(small_scene, tmp_path):
    (tmp_path / "splats.spz").write_text("mine")
    for name, message in (("obj", "no format 'obj'"), ("spz", "--overwrite")):
        with pytest.raises(InputError, match=message):
            invoke("train", small_scene, "-o", tmp_path, "--export", name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_convert_replaces_nothing_unasked(trained, tmp_path):
    output = tmp_path / "città 写真.splat"
    output.write_text("mine")
    with pytest.raises(InputError, match="--overwrite"):
        invoke("convert", trained, output)
    assert output.read_text() == "mine"
    count = len(load(trained))
    report = json.loads(invoke("convert", trained, output, "--overwrite", "--json"))
    assert report == {"path": str(output), "splats": count, "bytes": 32 * count}


def test_antialiasing_is_remembered_by_every_format(small_scene, tmp_path):
    options = ("--steps", 5, "--antialias", "--export", "compressed.ply,splat,spz,sog")
    lines = invoke("train", small_scene, "-o", tmp_path, *options).splitlines()
    assert [load(path).antialiased for path in (tmp_path, *lines[1:])] == [True] * 5


@pytest.mark.parametrize("command", ["eval", "render", "orbit", "view"])
def test_antialias_says_what_lost_notes_would_have(
    trained, small_scene, tmp_path, monkeypatch, command
):
    bare = shutil.copy(trained, tmp_path / "bare.ply")
    save(tmp_path / "noted.ply", replace(load(bare), antialiased=True))
    monkeypatch.setattr(stage, "show", lambda _, splats, *rest: print(splats.antialiased))

    def outcome(splats, *flags):
        if command in ("eval", "view"):
            return invoke(command, splats, *[small_scene] * (command == "eval"), *flags)
        cameras = [small_scene] if command == "render" else ["--orbit", 1, "--size", "40x40"]
        paths = invoke("render", splats, *cameras, "-o", tmp_path, "--overwrite", *flags)
        return [Path(path).read_bytes() for path in paths.splitlines()]

    assert outcome(bare, "--antialias") == outcome(tmp_path / "noted.ply") != outcome(bare)


def test_render_names_the_options_that_it_cannot_honour(trained, small_scene, tmp_path, caplog):
    options = ("render", trained, small_scene, "--size", "8x8", "--max-resolution", 20)
    view, *_ = invoke(*options, "--up", "x", "-o", tmp_path).splitlines()
    (frame,) = invoke(*options, "--orbit", 1, "-o", tmp_path).splitlines()
    assert (Image.open(view).size, Image.open(frame).size) == ((20, 20), (8, 8))
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert [warning.split()[0] for warning in warnings] == ["--up", "--size", "--max-resolution"]
    for name in ("still.png", "orbit.MOV"):
        with pytest.raises(InputError, match="Name a folder"):
            invoke("render", trained, "-o", tmp_path / name)
    for name in ("wide.webp", "wide.mp4"):
        with pytest.raises(InputError, match="longest side is 16,383"):
            invoke("render", trained, "--size", "8192x2", "--depth", "-o", tmp_path / name)


@pytest.mark.parametrize("name", ["orbit.gif", "orbit.WEBP", "orbit.mp4"])
def test_an_orbit_is_an_animation_of_its_images(trained, tmp_path, name):
    options = ("render", trained, "--orbit", 4, "--size", "64x48")
    stills = [Image.open(path) for path in invoke(*options, "-o", tmp_path / "stills").splitlines()]
    invoke(*options, "-o", tmp_path / name)
    if name.endswith("mp4"):
        with av.open(tmp_path / name) as video:
            frames = [frame.to_image() for frame in video.decode(video=0)]
    else:
        frames = [f.convert("RGB") for f in ImageSequence.Iterator(Image.open(tmp_path / name))]
    errors = np.abs(np.array(frames, float)[:, None] - np.array(stills)).mean(axis=(2, 3, 4))
    assert errors.argmin(axis=1).tolist() == [0, 1, 2, 3]
    assert errors.diagonal().max() < 5
    with pytest.raises(InputError, match="--overwrite"):
        invoke(*options, "-o", tmp_path / name)


def test_depth_comes_beside_each_view(trained, small_scene, tmp_path):
    picture, shaded, values, *_ = invoke(
        "render", trained, small_scene, "--depth", "-o", tmp_path
    ).splitlines()
    depth, photograph = np.load(values), Image.open(small_scene / "test" / Path(picture).name)
    assert np.mean((depth > 0) == (np.asarray(photograph)[..., 3] > 127)) > 0.9
    assert np.median(depth[depth > 0]) == pytest.approx(3.5, abs=0.4)  # The cameras are 3.7 away.
    np.testing.assert_array_equal(np.asarray(Image.open(shaded)) > 0, depth > 0)


def test_the_demo_saves_truth_beside_result(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "write_scene", lambda folder: write_scene(folder, 32, (12, 3)))
    (tmp_path / "demo.png").write_text("mine")
    with pytest.raises(InputError, match=r"demo\.png exists"):
        invoke("demo", "-o", tmp_path)
    report = json.loads(invoke("demo", "-o", tmp_path, "--steps", 200, "--overwrite", "--json"))
    truth, result = np.hsplit(np.asarray(Image.open(report["picture"])) / 255, 2)
    assert 0 < np.abs(truth - result).mean() < 0.4 * np.abs(truth - 1).mean()


@pytest.mark.slow
def test_the_whole_demo_is_sharp(tmp_path):
    assert json.loads(invoke("demo", "-o", tmp_path, "--json"))["psnr"] > 30
