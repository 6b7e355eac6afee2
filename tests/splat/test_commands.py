import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from fucina.cli.splat import app
from fucina.errors import InputError
from fucina.splat import demo
from fucina.splat.kernels import reference
from fucina.splat.tracer import write_scene


def invoke(*words):
    result = CliRunner().invoke(app, [*map(str, words), "--device", "cpu"], catch_exceptions=False)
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
        (("--max-resolution", 0), "positive"),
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


def test_the_demo_saves_truth_beside_result(tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "write_scene", lambda folder: write_scene(folder, 32, (12, 3)))
    report = json.loads(invoke("demo", "-o", tmp_path, "--steps", 200, "--json"))
    truth, result = np.hsplit(np.asarray(Image.open(report["picture"])) / 255, 2)
    assert 0 < np.abs(truth - result).mean() < 0.4 * np.abs(truth - 1).mean()


@pytest.mark.slow
def test_the_whole_demo_is_sharp(tmp_path):
    assert json.loads(invoke("demo", "-o", tmp_path, "--json"))["psnr"] > 30
