import shutil
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from fucina.errors import CapacityError, FormatError, UnsupportedError
from fucina.splat.scenes import archive, is_scene, load_scene
from fucina.splat.scenes.images import read_pixels
from tests.splat.scenes.writers import NAMES, write_colmap, write_transforms


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FUCINA_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def write_zip(path, members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", compression) as file:
        for name, content in members.items():
            file.writestr(name, content)
    return path


@pytest.mark.parametrize(
    ("prefix", "slash", "layout"),
    [("", "/", "colmap"), ("My scan/export/", "/", "json"), ("./scan/", "\\", "colmap")],
)
def test_a_zip_reads_as_its_folder_does(tmp_path, prefix, slash, layout):
    folder = tmp_path / "scene"
    write_colmap(folder, ".bin")
    if layout == "json":
        shutil.rmtree(folder / "sparse")
        write_transforms(folder, [f"images/{name}" for name in NAMES])
    members = {
        (prefix + file.relative_to(folder).as_posix()).replace("/", slash): file.read_bytes()
        for file in folder.rglob("*.*")
    }
    litter = {"__MACOSX/._scan": b"", ".DS_Store": b"", "empty/": b"", "ReadMe.txt": b""}
    path = write_zip(tmp_path / "scan.ZIP", members | litter)
    assert is_scene(path)
    for ours, theirs in zip(*(load_scene(p).views("train") for p in (path, folder)), strict=True):
        assert (ours.path.name, ours.camera.fx) == (theirs.path.name, theirs.camera.fx)
        np.testing.assert_array_equal(read_pixels(ours), read_pixels(theirs))


def test_names_in_utf_8_that_are_not_flagged_so(tmp_path):
    path = write_zip(tmp_path / "a.zip", {"citt__.png": b""})
    path.write_bytes(path.read_bytes().replace(b"citt__", "città".encode()))
    assert [file.name for file in archive.unpacked(path).iterdir()] == ["città.png"]


@pytest.mark.parametrize(
    "name", ["../out", "a/../../out", "..\\out", "a/.. /out", "{}/out", "C:\\out", "a/C:out"]
)
def test_a_name_that_leads_out_is_refused_before_anything_is_written(tmp_path, name):
    path = write_zip(tmp_path / "a.zip", {"first": b"", name.format(tmp_path): b""})
    with pytest.raises(FormatError, match=r"a\.zip holds .*out', which leads out"):
        load_scene(path)
    assert list(tmp_path.iterdir()) == [path]


def test_a_link_is_not_followed(tmp_path):
    link = zipfile.ZipInfo("link")
    link.external_attr = 0o120777 << 16
    folder = archive.unpacked(write_zip(tmp_path / "a.zip", {link: str(tmp_path)}))
    assert (folder / "link").read_text() == str(tmp_path)


def test_a_zip_past_the_limits_is_refused_from_its_directory(tmp_path, home, monkeypatch):
    path = write_zip(tmp_path / "a.zip", {"a": bytes(1000), "b": b""})
    whole = path.read_bytes()
    size_at = whole.index(b"PK\1\2") + 24
    path.write_bytes(whole[:size_at] + struct.pack("<I", 4 * 10**9) + whole[size_at + 4 :])
    with pytest.raises(CapacityError, match=r"a\.zip would unpack to 4\.00 GB.* 100\.0 MB"):
        load_scene(path)
    monkeypatch.setattr(archive, "MAX_MEMBERS", 1)
    with pytest.raises(CapacityError, match=r"a\.zip lists 2 files"):
        load_scene(path)
    assert not home.exists()


def test_a_cut_off_zip_or_one_that_understates_a_size_is_named_and_leaves_nothing(tmp_path, home):
    whole = write_zip(tmp_path / "a.zip", {"a": bytes(100_000)}).read_bytes()
    size_at = whole.index(b"PK\1\2") + 24
    lying = whole[:size_at] + struct.pack("<I", 10) + whole[size_at + 4 :]
    for content in (lying, whole[:35] + b"flip" + whole[39:], whole[:-9], whole[:50], b""):
        (tmp_path / "a.zip").write_bytes(content)
        with pytest.raises(FormatError, match=r"a\.zip is cut off or damaged"):
            load_scene(tmp_path / "a.zip")
    assert not list((home / "cache" / "scenes").iterdir())


def test_a_method_whose_output_cannot_be_bounded_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="Deflate"):
        load_scene(write_zip(tmp_path / "a.zip", {"a": b""}, zipfile.ZIP_BZIP2))


def test_an_error_inside_names_the_zip_and_the_files_go_with_the_process(tmp_path, home):
    path = write_zip(tmp_path / "a.zip", {"transforms.json": b"{"})
    command = [sys.executable, "-m", "fucina", "splat", "train", path, "-o", tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=300)
    assert "a.zip/transforms.json is not valid JSON" in result.stderr.replace("\\", "/")
    assert not list((home / "cache" / "scenes").iterdir())
