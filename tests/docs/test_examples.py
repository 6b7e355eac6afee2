"""Runs each page's examples in order, in a folder that has the files which they name.

SmolLM2-135M is the real one. Other models, scenes and texts are small stand-ins, and flags are
added that end a command soon.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack, contextmanager

import huggingface_hub
import numpy as np
import pytest
from PIL import Image

import fucina
from fucina.device import Contract, Grid, Kernel, reads, writes
from fucina.device.cuda import nvidia_gpu_present
from fucina.splat.scenes import load_scene
from fucina.splat.tracer import write_scene
from fucina.storage import cache_dir
from tests.cli.tree import parse
from tests.docs.pages import PAGES, ROOT, blocks, name_of
from tests.llm.checkpoints import tiny_checkpoint
from tests.splat.photos.cameras import write_video

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_ADDRESS = "http://127.0.0.1:8000"
SHORT_ROUND = "--prompt 8 --decode 2 --depth 0"
ADDED = {
    "fucina run": "--max-tokens 4",
    "fucina chat": "--max-tokens 4 <<< Hello",
    "fucina serve": "--port 0",
    "fucina bench": f"--repeats 1 {SHORT_ROUND}",
    "fucina profile lego": "--seconds 0.1",
    "fucina profile model.gguf": f"--seconds 0.1 {SHORT_ROUND}",
    "fucina ab lego": "--seconds 0.1",
    "fucina ab model.gguf": f"--seconds 0.1 {SHORT_ROUND}",
    "fucina audit lego": "--budget 1",
    "fucina audit model.gguf": f"--budget 1 {SHORT_ROUND}",
    "fucina splat demo": "--steps 10",
    "fucina splat train": "--steps 10 --port 0",
    "fucina splat sweep": "--steps 10",
    "fucina splat view": "--port 0",
    "fucina splat render out -o": "--orbit 2 --size 64x64",
}
SERVERS = ("fucina serve", "fucina splat view")
LENGTHY = ("fucina check", "fucina splat sweep")
SLOW_PAGES = ("evidence", "quantising", "scheduling", "splat-variants")
EXAMPLES = [
    pytest.param(page, id=name_of(page), marks=[pytest.mark.slow] * (page.stem in SLOW_PAGES))
    for page in PAGES
    if {"sh", "python"} & {kind for kind, _ in blocks(page)}
]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A folder of a hub id's name goes before the hub."""
    folder = tmp_path_factory.mktemp("desk")
    tiny_checkpoint("llama", folder / "checkpoint", max_position_embeddings=512)
    tiny_checkpoint("llama", folder / "wide-heads", head_dim=32)  # As q8_0 keys need.
    fucina.compile(folder / "wide-heads", folder / "model.gguf")
    real = huggingface_hub.snapshot_download(SMOL, allow_patterns=["*.json", "*.safetensors"])
    write_scene(folder / "lego", side=40, views=(12, 3))
    fucina.splat.train(folder / "lego", folder / "trained", steps=50, device="cpu")
    for name, target in {
        "HuggingFaceTB/SmolLM2-1.7B-Instruct": real,
        "Qwen/Qwen3-0.6B-GGUF:Q8_0": folder / "checkpoint",
        "ship": folder / "lego",
        "walk.mov": folder / "lego",
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(target)
    prose = (ROOT / "docs" / "running.md").read_bytes()
    for name, size in {"wiki": 2000, "other": 2000, "report": 100, "edit-request": 100}.items():
        (folder / f"{name}.txt").write_text(prose[:size].decode(errors="ignore"))
    return folder


class Desk:
    """A reader's folder and shell."""

    def __init__(self, folder, stack, thorough):
        self.folder, self._stack, self._thorough = folder, stack, thorough
        self._address = DEFAULT_ADDRESS
        (folder / "home").mkdir()
        (folder / "home" / "cache").symlink_to(cache_dir(""))
        paths = {"FUCINA_HOME": str(folder / "home"), "PYTHONPATH": str(ROOT / "src")}
        self._options = {"cwd": folder, "env": os.environ | paths, "text": True}

    def sh(self, text):
        for line in filter(None, (line.partition(" #")[0].strip() for line in text.splitlines())):
            assert line.startswith(("pip install", "fucina ")), line
            if line.startswith("pip install"):
                assert set(re.findall(r"\w+", line.partition("[")[2])) <= extras(), line
            elif self._can_run(line):
                added = next((v for start, v in ADDED.items() if line.startswith(start)), "")
                command = ["bash", "-c", f"exec {shlex.quote(sys.executable)} -m {line} {added}"]
                if line.startswith(SERVERS):
                    self._address = self._stack.enter_context(self._serving(command))
                else:
                    self._run(command)
            else:
                parse(shlex.split(line)[1:])

    def python(self, text):
        self._run([sys.executable, "-c", text.replace(DEFAULT_ADDRESS, self._address)])

    def c(self, text):
        (self.folder / text.split()[1]).write_text(text)  # Its first line is `// NAME`.

    def _can_run(self, line):
        if "--replicas" in line:  # Ray starts only in the namespace of its own tests.
            return False
        if "--device cuda" in line:
            return self._thorough and nvidia_gpu_present()
        return self._thorough or not line.startswith(LENGTHY)

    def _run(self, command):
        result = subprocess.run(command, capture_output=True, **self._options)
        assert result.returncode == 0, f"{command[-1]}\n{result.stdout}{result.stderr}"

    @contextmanager
    def _serving(self, command):
        with subprocess.Popen(command, stderr=subprocess.PIPE, **self._options) as process:
            try:
                said = ""
                while not (address := re.search(r"http://127\.0\.0\.1:\d+", said)):
                    said += (line := process.stderr.readline())
                    assert line, f"{command[-1]}\n{said}"
                yield address[0]
            finally:
                process.kill()


def extras():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return set(project["optional-dependencies"])


def follow(page, folder, thorough):
    with ExitStack() as stack:
        desk = Desk(folder, stack, thorough)
        for language, text in blocks(page):
            if language != "text":
                getattr(desk, language)(text)


@pytest.fixture
def folder(stand_ins, tmp_path):
    return shutil.copytree(stand_ins, tmp_path / "desk", symlinks=True)


@pytest.mark.hub
@pytest.mark.parametrize("page", EXAMPLES)
def test_the_quick_examples_run_and_the_others_parse(page, folder):
    follow(page, folder, thorough=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["captures", "devices", "evidence", "ray"])
def test_the_lengthy_examples_run_too(name, folder, test_data):
    views = load_scene(test_data / "flask").views("train")[:16:2]
    (folder / "walk.mov").unlink()
    write_video(folder / "walk.mov", [Image.open(view.path) for view in views])
    follow(ROOT / "docs" / f"{name}.md", folder, thorough=True)


def test_the_wgsl_example_scales(webgpu, tmp_path):
    (text,) = (text for _, text in blocks(ROOT / "docs" / "kernels" / "webgpu.md"))
    (tmp_path / "scale.wgsl").write_text(text)
    contract = Contract("scale", (reads("x", np.float32, ("n",)), writes("y", np.float32, ("n",))))
    x, y = webgpu.upload(np.arange(8, dtype=np.float32)), webgpu.allocate((8,), np.float32)
    kernel = Kernel(contract, tmp_path / "scale.wgsl", {"FACTOR": 2.0})
    webgpu.run(kernel.bind(Grid(threads=32), x=x, y=y))
    assert webgpu.read(y).tolist() == list(range(0, 16, 2))
