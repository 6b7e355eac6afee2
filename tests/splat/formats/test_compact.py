import gzip
import json
import shutil
import struct
import subprocess
import zipfile
from dataclasses import replace

import numpy as np
import pytest

from fucina.errors import FormatError, FucinaError, InputError, UnsupportedError
from fucina.splat import load
from fucina.splat.formats import save, sog
from tests.splat.formats.likeness import (
    COMPACT,
    PRECISION,
    assert_near,
    features,
    make_splats,
)


def saved(folder, suffix, splats=None):
    save(folder / f"scene.{suffix}", make_splats() if splats is None else splats)
    return folder / f"scene.{suffix}"


@pytest.mark.parametrize("suffix", COMPACT)
@pytest.mark.parametrize(("count", "harmonics"), [(600, 16), (257, 9), (256, 4), (1, 1)])
def test_splats_come_back_within_their_formats_precision(tmp_path, suffix, count, harmonics):
    splats = make_splats(count, harmonics)
    back = load(saved(tmp_path, suffix, splats))
    assert back.sh.shape == (count, 1 if suffix == "splat" else harmonics, 3)
    assert_near(splats, back, PRECISION[suffix])


@pytest.mark.parametrize("suffix", COMPACT)
def test_no_splats_and_extreme_ones_can_be_written(tmp_path, suffix):
    assert len(load(saved(tmp_path, suffix, make_splats(0)))) == 0
    splats = make_splats(6)
    splats.scales[0], splats.quats[1], splats.opacities[2], splats.sh[3] = 3e38, 0, -3e38, 3e38
    splats.means[4], splats.means[5] = 1e5, np.nan
    back = load(saved(tmp_path, suffix, splats))
    assert len(back) == 5
    assert back.finite().all()


def test_more_harmonics_than_a_palette_holds_are_clustered(tmp_path):
    splats = make_splats(5000)
    kinds = make_splats(40).sh[np.arange(5000) % 40]
    splats = replace(splats, sh=kinds + 0.01 * splats.sh)
    sample = splats.select(np.arange(300))
    assert_near(sample, load(saved(tmp_path, "sog", splats)), PRECISION["sog"] | {"rest": 0.02})


def test_a_spz_refuses_a_place_that_it_cannot_hold(tmp_path):
    splats = make_splats(2)
    splats.means[0] = 1e8
    with pytest.raises(InputError, match="--upright"):
        saved(tmp_path, "spz", splats)
    assert not list(tmp_path.iterdir())


def test_other_tools_files_load(test_data):
    counts = {path.name: len(load(path)) for path in (test_data / "splats").iterdir()}
    assert counts == {
        "biker.compressed.ply": 152_746,
        "biker.spz": 152_746,
        "inria.ply": 9_080,
        "three.ply": 3,
        "three.splat": 3,
        "three.spz": 3,
        "wave.sog": 4_225,
    }


@pytest.mark.parametrize(
    ("suffix", "coarser"),
    [("splat", {"alphas": 1 / 255, "colours": 0.014}), ("spz", {"rest": 1 / 16 + 1 / 256})],
    ids=["their writer errs by up to a whole step", "their writer keeps four bits of a harmonic"],
)
def test_the_twins_of_a_ply_agree_with_it(test_data, suffix, coarser):
    original, twin = (load(test_data / "splats" / f"three.{end}") for end in ("ply", suffix))
    assert_near(original, twin, PRECISION[suffix] | coarser)


def test_the_compressed_twins_agree(test_data):
    first, second = (load(test_data / "splats" / f"biker.{e}") for e in ("compressed.ply", "spz"))
    sample = first.select(np.arange(0, len(first), 1000))
    assert_near(sample, second, PRECISION["spz"])


def test_a_spz_of_version_2(tmp_path):
    """One splat, by the format's description. Its y and z point the other way than a .ply's."""
    place = b"".join(round(4096 * x).to_bytes(3, "little", signed=True) for x in (1, -2, 3.5))
    columns = place + bytes([51, *(128, 128, 128), *(80, 96, 112), *(128, 128, 218)])
    header = struct.pack("<4sIIBBBB", b"NGSP", 2, 1, 0, 12, 0, 0)
    (tmp_path / "old.spz").write_bytes(gzip.compress(header + columns))
    read = features(load(tmp_path / "old.spz"))
    np.testing.assert_array_equal(read["means"], [[1, 2, -3.5]])
    np.testing.assert_allclose(read["scales"], [[-5, -4, -3]], atol=1e-6)
    np.testing.assert_allclose(read["alphas"], [0.2], atol=1e-6)
    np.testing.assert_allclose(read["axes"], [[[0, 1, 0], [-1, 0, 0], [0, 0, 1]]], atol=0.02)


@pytest.mark.parametrize("suffix", COMPACT)
def test_a_cut_off_file_is_named(tmp_path, suffix):
    path = saved(tmp_path, suffix, make_splats(40, 4))
    whole = path.read_bytes()
    for length in range(1, len(whole), 32):
        path.write_bytes(whole[:length])
        with pytest.raises(FormatError, match=r"scene\."):
            load(path)


@pytest.mark.parametrize("suffix", COMPACT)
def test_a_damaged_file_loads_or_is_named(tmp_path, suffix):
    path, random = saved(tmp_path, suffix, make_splats(40, 4)), np.random.default_rng(0)
    whole, refusals = path.read_bytes(), []
    for _ in range(300):
        damaged = bytearray(whole)
        damaged[random.integers(len(whole))] = random.integers(256)
        path.write_bytes(damaged)
        try:
            assert len(load(path)) <= 40
        except FucinaError as error:
            refusals.append(str(error))
    assert refusals
    assert all(path.name in refusal for refusal in refusals)


def rezipped(path, extra=(), **changes):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["meta.json"] = json.dumps(json.loads(members["meta.json"]) | changes)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in (members | dict(extra)).items():
            archive.writestr(name, content)
    return path


def test_absurd_counts_are_refused(tmp_path):
    path = saved(tmp_path, "spz")
    whole = path.read_bytes()
    path.write_bytes(whole[:8] + b"\xff" * 4 + whole[12:])
    for absurd in (path, rezipped(saved(tmp_path, "sog"), count=2**32 - 1)):
        with pytest.raises(FormatError, match=rf"{absurd.name} claims 4,294,967,295 splats"):
            load(absurd)


def test_a_sog_stays_within_its_limits(tmp_path, monkeypatch):
    with pytest.raises(FormatError, match="outside its folder"):
        load(rezipped(saved(tmp_path, "sog"), {"../x": ""}))
    with pytest.raises(UnsupportedError, match="version 9"):
        load(rezipped(saved(tmp_path, "sog"), version=9))
    monkeypatch.setattr(sog, "MAX_UNPACKED_BYTES", 10**6)
    with pytest.raises(FormatError, match=r"scene\.sog unpacks to"):
        load(rezipped(saved(tmp_path, "sog"), {"zeros": bytes(10**6)}))


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["ply", *COMPACT])
def test_splat_transform_reads_our_values_and_we_read_its(tmp_path, suffix):
    if not (tool := shutil.which("splat-transform")):
        pytest.skip("npm install --global @playcanvas/splat-transform")
    splats = make_splats(600, 16)
    ours = saved(tmp_path, suffix, splats)
    subprocess.run([tool, ours, tmp_path / "read.ply"], check=True)
    assert_near(splats, load(tmp_path / "read.ply"), PRECISION[suffix] | {"axes": 0.025})
    if suffix != "splat":  # It does not write those.
        theirs = tmp_path / f"theirs.{suffix}"
        subprocess.run([tool, "-g", "cpu", saved(tmp_path, "ply", splats), theirs], check=True)
        subprocess.run([tool, theirs, tmp_path / "back.ply"], check=True)
        assert_near(
            load(tmp_path / "back.ply"), load(theirs), dict.fromkeys(features(splats), 1e-4)
        )
