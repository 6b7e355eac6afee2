"""fucina in new environments, installed in each way that a user might."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import uv
from PIL import Image

from tests.install.environments import Environment

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CPU = ("--device", "cpu")


@pytest.fixture
def wheel(built, tmp_path):
    return Path(shutil.copy(next(built.glob("*.whl")), tmp_path))


@pytest.fixture
def git_url(clone, tmp_path):
    folder = shutil.copytree(clone, tmp_path / "repository")
    git = "git", "-c", "user.name=Test", "-c", "user.email=test@example.org"
    for words in ("init",), ("add", "."), ("commit", "--no-gpg-sign", "--message", "Start"):
        subprocess.run([*git, *words], cwd=folder, check=True, capture_output=True, timeout=60)
    return f"git+{folder.as_uri()}"


@pytest.fixture
def no_programs(tmp_path):
    """A PATH on which there is no compiler, assembler or linker."""
    (folder := tmp_path / "programs").mkdir()
    return folder


def assert_both_jobs_work(here, **variables):
    assert "No module named 'torch'" in here.run(here.python, "-c", "import torch").stderr
    question = "What is the capital of France?"
    assert "Paris" in here.succeed(here.fucina, "run", SMOL, question, *CPU, **variables)
    demo = json.loads(here.succeed(here.fucina, "splat", "demo", "--json", *CPU, **variables))
    assert demo["psnr"] > 30
    results = json.loads(here.succeed(here.fucina, "check", "--json", *CPU, **variables))["results"]
    assert {result["job"] for result in results} >= {"llm", "splat"}
    assert {result["outcome"] for result in results} == {"passed"}


def test_from_a_git_url(git_url, tmp_path):
    here = Environment(tmp_path, with_pip=True)
    here.install(git_url)
    assert_both_jobs_work(here)


def test_from_a_wheel_with_no_compiler_but_ziglang(wheel, no_programs, tmp_path):
    here = Environment(tmp_path, with_pip=True)
    here.install(f"{wheel}[ziglang]")
    assert_both_jobs_work(here, PATH=no_programs)


def test_with_the_oldest_libraries_that_are_allowed(clone, wheel, no_programs, tmp_path):
    here = Environment(tmp_path, with_pip=False)
    oldest = "--resolution", "lowest-direct", "--extra", "ziglang"
    here.install(*oldest, "--requirements", clone / "pyproject.toml")
    here.install("--no-deps", wheel)
    assert_both_jobs_work(here, PATH=no_programs)


@pytest.mark.parametrize("way", ["wheel and pip", "git and uv", "editable and no installer"])
def test_the_named_command_works_however_fucina_came(way, wheel, git_url, no_programs, tmp_path):
    here = Environment(tmp_path, with_pip=way == "wheel and pip")
    if way == "editable and no installer":
        here.install("--editable", tmp_path / "repository")
    else:
        here.install(wheel if way == "wheel and pip" else git_url)
        wheel.unlink()
        shutil.rmtree(tmp_path / "repository")
    if way == "git and uv":
        (no_programs / "uv").symlink_to(uv.find_uv_bin())

    command = here.named_command("splat", "demo", *CPU, PATH=no_programs)
    assert "ziglang" in command
    assert f"`{command}`" in here.succeed(here.fucina, "devices", PATH=no_programs)
    here.succeed("/bin/sh", "-c", command, PATH=no_programs)
    devices = json.loads(here.succeed(here.fucina, "devices", "--json", PATH=no_programs))
    assert devices["devices"][0]["usable"]


SCENE, SPLATS = "fucina-demo/demo-scene", "fucina-demo/splats.ply"
# For each extra: what it makes importable, and the ways to meet its absence.
EXTRAS = {
    "cuda": (
        "fucina.device.cuda.backend, pynvml",
        [("check", "--device", "cuda"), ("check", "--compile-only")],
    ),
    "webgpu": (
        "fucina.device.webgpu.backend",
        [("splat", "eval", SPLATS, SCENE, "--device", name) for name in ("webgpu", "metal")],
    ),
    "photos": (
        "fucina.splat.photos.poses, fucina.splat.photos.stills, fucina.splat.photos.video",
        [
            ("splat", "train", "photos", "-o", "out"),
            ("splat", "train", "walk.mov", "-o", "out"),
            ("splat", "render", SPLATS, "-o", "orbit.mp4"),
        ],
    ),
    "viewer": (
        "fucina.splat.viewer.live, fucina.splat.viewer.stage",
        [("splat", "view", SPLATS), ("splat", "train", SCENE, "-o", "out", "--view")],
    ),
    "ray": (
        "fucina.llm.server.replicas.on_ray",
        [
            ("serve", SMOL, "--port", "0", "--replicas", "2"),
            ("splat", "sweep", SCENE, "--ray", "local"),
        ],
    ),
}


def test_each_missing_extra_names_its_command_at_every_way_in(wheel, tmp_path):
    here = Environment(tmp_path, with_pip=False)
    here.variables["PATH"] += f"{os.pathsep}{Path(uv.find_uv_bin()).parent}"
    here.install(wheel)
    here.succeed(here.fucina, "splat", "demo", "--steps", "10", *CPU)
    (here.work / "walk.mov").write_bytes(b"\0\0\0\x14ftypqt  ")
    (here.work / "photos").mkdir()
    for number in range(8):
        Image.new("RGB", (64, 64), (number, 0, 0)).save(here.work / "photos" / f"{number}.jpg")

    commands = {}
    for extra, (_, ways_in) in EXTRAS.items():
        (commands[extra],) = {here.named_command(*words) for words in ways_in}
    listing = here.succeed(here.fucina, "devices")
    assert all(f"`{commands[extra]}`" in listing for extra in ("cuda", "webgpu"))
    for extra, (modules, _) in EXTRAS.items():
        assert here.run(here.python, "-c", f"import {modules}").returncode == 1
        here.succeed("/bin/sh", "-c", commands[extra])
        here.succeed(here.python, "-c", f"import {modules}")
    assert "Install it" not in here.succeed(here.fucina, "devices")
