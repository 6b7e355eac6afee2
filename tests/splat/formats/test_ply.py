import numpy as np
import pytest
from plyfile import PlyData, PlyElement

from fucina.errors import FormatError, StorageError, UnsupportedError
from fucina.splat import load
from fucina.splat.evidence.rig import make_camera, make_table
from fucina.splat.formats import save
from fucina.splat.kernels import layout

TABLE = make_table(make_camera(8, 8), 9)


@pytest.fixture
def ply(tmp_path):
    save(tmp_path / "splats.ply", layout.from_table(TABLE))
    return tmp_path / "splats.ply"


@pytest.mark.parametrize(("count", "harmonics"), [(9, 1), (9, 4), (9, 9), (1, 16), (0, 16)])
def test_what_is_written_is_read_back(tmp_path, count, harmonics):
    splats = layout.from_table(TABLE[:count], harmonics)
    save(tmp_path / "splats.ply", splats)
    for name, values in load(tmp_path).arrays().items():
        np.testing.assert_array_equal(values, getattr(splats, name), strict=True)


def test_inrias_file_is_written_again_byte_for_byte(test_data, tmp_path):
    original = test_data / "splats" / "inria.ply"
    save(tmp_path / "again.ply", load(original))
    assert (tmp_path / "again.ply").read_bytes() == original.read_bytes()


def test_the_higher_harmonics_are_stored_colour_by_colour(ply):
    green_of_the_third = layout.from_table(TABLE).sh[:, 3, 1]
    np.testing.assert_array_equal(PlyData.read(ply)["vertex"]["f_rest_17"], green_of_the_third)


@pytest.mark.parametrize("options", [{"text": True}, {"byte_order": ">"}])
def test_other_encodings_and_orders_read_the_same(ply, tmp_path, options):
    vertices = PlyData.read(ply)["vertex"].data
    names = sorted(name for name in vertices.dtype.names if not name.startswith("n"))
    doubles = vertices[names].astype([(name, "f8") for name in names])
    PlyData([PlyElement.describe(doubles, "vertex")], **options).write(tmp_path / "other.ply")
    np.testing.assert_array_equal(layout.to_table(load(tmp_path / "other.ply")), TABLE)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_comment_may_be_in_any_language(ply, encoding):
    comment = "comment Città, by Jörg\n".encode(encoding)
    ply.write_bytes(ply.read_bytes().replace(b"element", comment + b"element", 1))
    np.testing.assert_array_equal(layout.to_table(load(ply)), TABLE)


def test_no_nan_or_infinity_is_exported(tmp_path, caplog):
    table = TABLE.copy()
    table[2, 0], table[5, 58] = np.nan, np.inf
    save(tmp_path / "splats.ply", layout.from_table(table))
    np.testing.assert_array_equal(layout.to_table(load(tmp_path)), np.delete(TABLE, [2, 5], axis=0))
    assert "Left out 2 splats" in caplog.text


def test_infinities_that_mean_flat_or_opaque_lose_no_splat(ply, tmp_path):
    data = PlyData.read(ply, mmap=False)
    data["vertex"]["scale_2"], data["vertex"]["opacity"] = -np.inf, np.inf
    data.write(ply)
    assert save(tmp_path / "again.ply", splats := load(ply)) == 9
    assert splats.scales[:, 2].max() < -15
    assert splats.opacities.min() > 15


def test_a_cut_off_file_is_named(ply):
    whole = ply.read_bytes()
    for length in range(0, len(whole), 97):
        ply.write_bytes(whole[:length])
        with pytest.raises(FormatError, match=r"splats\.ply"):
            load(ply)


@pytest.mark.parametrize(
    ("old", "new", "error", "message"),
    [
        (b"vertex 9", b"vertex 99999999999999", FormatError, "cannot hold"),
        (b"vertex 9", b"vertex -9", FormatError, "damaged"),
        (b"element vertex", b"element face", FormatError, "no vertex element"),
        (b"rot_2", b"rot_9", FormatError, "lacks the number rot_2"),
        (b"f_rest_44", b"other", UnsupportedError, "44 f_rest"),
        (b"float nx", b"uint packed_position", FormatError, "no chunk element"),
    ],
)
def test_a_bad_header_is_explained(ply, old, new, error, message):
    ply.write_bytes(ply.read_bytes().replace(old, new))
    with pytest.raises(error, match=message):
        load(ply)


def test_what_holds_no_splats(tmp_path):
    cloud = np.zeros(3, [(name, "f4") for name in "xyz"])
    PlyData([PlyElement.describe(cloud, "vertex")]).write(tmp_path / "cloud.ply")
    with pytest.raises(FormatError, match="plain point cloud"):
        load(tmp_path / "cloud.ply")
    with pytest.raises(StorageError, match="No such file"):
        load(tmp_path)
    with pytest.raises(UnsupportedError, match=r"\.ksplat"):
        load(tmp_path / "scene.ksplat")
