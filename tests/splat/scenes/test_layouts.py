import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image
from plyfile import PlyData, PlyElement

from fucina.errors import FormatError, InputError, UnsupportedError
from fucina.splat.scenes import load_scene
from fucina.splat.scenes.images import read_mask, read_pixels
from tests.splat.scenes.writers import (
    LENSES,
    NAMES,
    POSE,
    write_colmap,
    write_image,
    write_transforms,
)


def intrinsics(view):
    camera = view.camera
    return pytest.approx((camera.fx, camera.fy, camera.cx, camera.cy, camera.width, camera.height))


@pytest.mark.parametrize(
    ("suffix", "model"),
    [(".bin", "sparse/0"), (".txt", "sparse/0"), (".bin", "sparse"), (".txt", ".")],
)
def test_colmap(tmp_path, suffix, model):
    write_colmap(tmp_path, suffix, model)
    scene = load_scene(tmp_path)
    views = scene.views("train")
    assert [view.path for view in views] == [tmp_path / "images" / name for name in NAMES]
    assert intrinsics(views[0]) == (50, 44, 17, 13.5, 40, 30)
    assert intrinsics(views[1]) == (60, 60, 20, 15, 40, 30)
    np.testing.assert_allclose(views[2].camera.world_to_camera, POSE, atol=1e-12)
    np.testing.assert_allclose(scene.points.positions, [[4, 2, 3], [5, 2, 3]])
    np.testing.assert_allclose(scene.points.colours, [[1, 0, 0.2]] * 2)


@pytest.mark.parametrize("inside", [".", "sparse", "sparse/0"])
def test_colmaps_photographs_are_found_from_any_of_its_folders(tmp_path, monkeypatch, inside):
    write_colmap(tmp_path, ".bin")
    (tmp_path / "images").rename(tmp_path / "Images_4")
    (tmp_path / "images").mkdir()
    write_image(tmp_path / "Masks" / "a.png")
    monkeypatch.chdir(tmp_path / inside)
    views = load_scene(".").views("train")
    assert [view.path.absolute() for view in views] == [tmp_path / "Images_4" / n for n in NAMES]
    assert views[0].mask.absolute() == tmp_path / "Masks" / "a.png"


def test_the_largest_colmap_model_is_used_and_named(tmp_path, caplog):
    write_colmap(tmp_path, ".bin", "sparse/0", NAMES[:1])
    write_colmap(tmp_path, ".txt", "sparse/1")
    with caplog.at_level("INFO", "fucina"):
        assert len(load_scene(tmp_path).views("train")) == 3
    assert str(tmp_path / "sparse" / "1") in caplog.text


@pytest.mark.parametrize("stem", ["cameras", "images", "points3D"])
def test_a_cut_off_or_absurd_colmap_file_is_named(tmp_path, stem):
    write_colmap(tmp_path, ".bin")
    file = tmp_path / "sparse" / "0" / f"{stem}.bin"
    whole = file.read_bytes()
    for content in [whole[:n] for n in range(0, len(whole), 7)] + [b"\xff" * 8 + whole[8:]]:
        file.write_bytes(content)
        with pytest.raises(FormatError, match=f"{stem}.bin is cut off or damaged"):
            load_scene(tmp_path)


@pytest.mark.parametrize("stem", ["cameras", "images", "points3D"])
def test_a_text_file_that_ends_early_is_named_and_one_that_was_thinned_is_read(tmp_path, stem):
    write_colmap(tmp_path, ".txt")
    file = tmp_path / "sparse" / "0" / f"{stem}.txt"
    thinned = file.read_bytes().replace(
        b"# A comment", b"# Title\r\n# Number of records: 9, mean 2"
    )
    file.write_bytes(thinned)
    assert len(load_scene(tmp_path).views("train")) == 3
    file.write_bytes(thinned.rstrip())
    with pytest.raises(FormatError, match=rf"{stem}\.txt is cut off.* of its 9 records"):
        load_scene(tmp_path)


def test_a_text_model_without_its_keypoint_lines_is_refused(tmp_path):
    write_colmap(tmp_path, ".txt")
    file = tmp_path / "sparse" / "0" / "images.txt"
    file.write_bytes(b"\n".join(line for line in file.read_bytes().splitlines() if b".png" in line))
    with pytest.raises(FormatError, match="no line of keypoints"):
        load_scene(tmp_path)


def test_a_camera_of_a_model_that_is_not_read_is_refused_by_name(tmp_path):
    write_colmap(tmp_path, ".bin", lenses=LENSES | {7: (7, "FOV", (60, 60, 20, 15, 0.1))})
    with pytest.raises(UnsupportedError, match=r"cameras\.bin.*FOV.*image_undistorter"):
        load_scene(tmp_path)
    for settings in ({"camera_model": "EQUIRECTANGULAR"}, {"latlong": True}):
        write_transforms(tmp_path, **settings)
        with pytest.raises(UnsupportedError, match=r"transforms\.json.*(EQUIRECT|latlong)"):
            load_scene(tmp_path)


@pytest.mark.parametrize("quaternion", ["0 0 0 0", "nan 0 0 1", "inf 0 0 1"])
def test_a_singular_or_non_finite_colmap_pose_is_named_with_its_file(tmp_path, quaternion):
    write_colmap(tmp_path, ".txt")
    file = tmp_path / "sparse" / "0" / "images.txt"
    file.write_bytes(file.read_bytes().replace(b"0.8 0.3 -0.4 0.2", quaternion.encode()))
    with pytest.raises(FormatError, match=r"images\.txt, image 'a\.png'.*singular or not finite"):
        load_scene(tmp_path)


def test_a_model_with_only_its_shrunk_images_and_both_kinds_of_file(tmp_path):
    write_colmap(tmp_path, ".txt")
    write_colmap(tmp_path, ".bin")
    shutil.rmtree(tmp_path / "images")
    for name in NAMES:
        write_image(tmp_path / "images_2" / name, (20, 15))
    assert intrinsics(load_scene(tmp_path).views("train")[0]) == (25, 22, 8.5, 6.75, 20, 15)


def test_instant_ngps_angle_of_a_frame_overrides_the_files_focal_length(tmp_path):
    write_image(tmp_path / "images" / "a.png")
    write_transforms(tmp_path, frame={"camera_angle_x": np.pi / 2}, aabb_scale=16, w=40.0)
    assert intrinsics(load_scene(tmp_path).views("train")[0]) == (20, 44, 17, 13.5, 40, 30)


def test_lego(test_data):
    scene = load_scene(test_data / "lego", hold_out=True)
    assert [len(scene.views(split)) for split in ("train", "val", "test")] == [100, 13, 25]
    view = scene.views("train")[0]
    assert intrinsics(view) == (1111.111, 1111.111, 400, 400, 800, 800)
    np.testing.assert_allclose(view.camera.project(np.zeros((1, 3)))[0], [[400, 400]], atol=0.01)


def test_nerfstudio_with_a_point_cloud_and_a_frames_own_intrinsics(tmp_path):
    write_image(tmp_path / "images" / "a.png")
    columns = [(n, "f8") for n in "xyz"] + [(n, "u1") for n in ("red", "green", "blue")]
    cloud = PlyElement.describe(np.array([(1, 2, 3, 255, 0, 51)], columns), "vertex")
    PlyData([cloud], text=True).write(tmp_path / "cloud.ply")
    write_transforms(tmp_path, frame={"fl_x": 70}, ply_file_path="cloud.ply", k1=0)
    scene = load_scene(tmp_path / "transforms.json")
    assert intrinsics(scene.views("train")[0]) == (70, 44, 17, 13.5, 40, 30)
    np.testing.assert_allclose(scene.views("train")[0].camera.world_to_camera, POSE, atol=1e-12)
    np.testing.assert_allclose(scene.points.colours, [[1, 0, 0.2]])


@pytest.mark.parametrize(
    "name",
    [
        "images\\città 写真.JPG",
        "./Images/città 写真.jpg",
        "images/città 写真",
        "C:\\Users\\Ada\\scan\\images\\città 写真.JPG",
        "/content/drive/scan/images/città 写真.JPG",
    ],
)
def test_names_as_other_systems_write_them(tmp_path, name):
    path = tmp_path / "images" / unicodedata.normalize("NFD", "città 写真.JPG")
    write_image(path, format="JPEG")
    write_transforms(tmp_path, [name])
    assert load_scene(tmp_path).views("train")[0].path.samefile(path)


def test_nerfstudios_lists_of_names_make_the_splits(tmp_path):
    for name in "abc":
        write_image(tmp_path / f"{name}.png")
    write_transforms(tmp_path, ["./a.png", "./b.png", "./c.png"], test_filenames=["b.png"])
    splits = load_scene(tmp_path, hold_out=True).splits
    stems = {split: [view.path.stem for view in views] for split, views in splits.items()}
    assert stems == {"train": ["a", "c"], "test": ["b"]}


def test_repeated_unmatched_and_absent_frames_are_named(tmp_path, caplog):
    write_image(tmp_path / "a.png")
    write_transforms(tmp_path, ["a.png", "./a.png"], test_filenames=["other.png"])
    assert len(load_scene(tmp_path).views("train")) == 1
    assert "1 frames repeat" in caplog.text
    assert "1 of test_filenames match no frame" in caplog.text
    write_transforms(tmp_path, [])
    with pytest.raises(FormatError, match="list no images"):
        load_scene(tmp_path)


def test_missing_photographs_are_counted_in_one_warning(tmp_path, caplog):
    write_colmap(tmp_path, ".bin")
    for name in NAMES[1:]:
        (tmp_path / "images" / name).unlink()
    assert len(load_scene(tmp_path).views("train")) == 1
    assert [record.getMessage()[:16] for record in caplog.records] == ["Skipped 2 images"]
    shutil.rmtree(tmp_path / "images")
    with pytest.raises(FormatError, match="no images: 3 are missing"):
        load_scene(tmp_path)


def test_intrinsics_follow_a_resized_photograph_on_each_axis(tmp_path):
    write_transforms(tmp_path)
    write_image(tmp_path / "images" / "a.png", (27, 20))
    x, y = 27 / 40, 20 / 30
    assert intrinsics(load_scene(tmp_path).views("train")[0]) == (50 * x, 44 * y, 17 * x, 9, 27, 20)
    view = load_scene(tmp_path, max_resolution=10).views("train")[0]
    assert intrinsics(view) == (12.5, 44 * 7 / 30, 4.25, 13.5 * 7 / 30, 10, 7)
    write_image(tmp_path / "images" / "a.png", (40, 40))
    with pytest.raises(FormatError, match=r"a\.png is 40×40"):
        load_scene(tmp_path)


@pytest.mark.parametrize(("size", "turns"), [((40, 30), 0), ((30, 40), -1)])
def test_an_exif_rotation_is_applied_only_where_that_fits(tmp_path, size, turns):
    exif = Image.Exif()
    exif[0x112] = 6
    write_image(tmp_path / "images" / "a.jpg", size, exif=exif)
    write_transforms(tmp_path, ["images/a.jpg"])
    stored = np.asarray(Image.open(tmp_path / "images" / "a.jpg"))
    pixels = read_pixels(load_scene(tmp_path).views("train")[0])
    np.testing.assert_array_equal(pixels[..., :3], np.rot90(stored, turns))


def test_grey_palette_16_bit_and_transparent_pixels(tmp_path):
    path = tmp_path / "images" / "a.png"
    write_image(path)
    write_transforms(tmp_path)
    (view,) = load_scene(tmp_path).views("train")
    Image.fromarray(np.full((30, 40), 100 * 257, np.uint16)).save(path)
    assert read_pixels(view)[0, 0].tolist() == [100, 100, 100, 255]
    palette = Image.new("P", (40, 30), 1)
    palette.putpalette([0, 0, 0, 10, 20, 30])
    for image, options, expected in (
        (Image.new("L", (40, 30), 70), {}, [70, 70, 70, 255]),
        (Image.new("LA", (40, 30), (70, 9)), {}, [70, 70, 70, 9]),
        (Image.new("F", (40, 30), 0.2), {"format": "TIFF"}, [51, 51, 51, 255]),
        (palette, {}, [10, 20, 30, 255]),
        (palette, {"transparency": bytes([255, 40])}, [10, 20, 30, 40]),
    ):
        image.save(path, **options)
        assert read_pixels(view)[0, 0].tolist() == expected
    Image.fromarray(np.tile(np.uint8([[255, 0, 0, 255], [0, 255, 0, 0]]), (30, 20, 1))).save(path)
    assert read_pixels(view.resized(20, 15))[0, 0].tolist() == [
        255,
        0,
        0,
        128,
    ]  # No green shows through.
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(FormatError, match=r"a\.png could not be read"):
        read_pixels(view)


@pytest.mark.parametrize(("name", "white"), [("a.png.png", 255), ("a.png", 1), ("A.JPG", 255)])
def test_a_mask_is_found_by_its_name_and_is_wholly_kept_or_ignored(tmp_path, name, white):
    write_colmap(tmp_path, ".bin")
    mask = np.zeros((60, 80), np.uint8)
    mask[:, 18:] = white
    (tmp_path / "masks").mkdir()
    Image.fromarray(mask).save(tmp_path / "masks" / name)
    masked, other, _ = load_scene(tmp_path).views("train")
    assert (read_mask(masked) == (np.arange(40) >= 9)).all()
    assert (read_mask(masked.resized(20, 15)) == (np.arange(20) >= 5)).all()
    assert read_mask(other).all()
    Image.fromarray(mask.T).save(tmp_path / "masks" / name)
    with pytest.raises(FormatError, match=f"{name} is 60×80"):
        load_scene(tmp_path)


def test_every_8th_view_is_held_out_only_when_asked(tmp_path):
    write_colmap(tmp_path, ".bin", names=[f"{i:02}.png" for i in reversed(range(17))])
    scene = load_scene(tmp_path, hold_out=True)
    assert [view.path.stem for view in scene.views("test")] == ["00", "08", "16"]
    assert len(scene.views("train")) == 14
    with pytest.raises(InputError, match="no 'test' views"):
        load_scene(tmp_path).views("test")


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        ({"transform_matrix": np.diag([1, 1, 0, 1]).tolist()}, "singular"),
        ({"transform_matrix": np.full((4, 4), np.nan).tolist()}, "not finite"),
        ({"transform_matrix": [[1, 2], [3]]}, "array of numbers"),
        ({"transform_matrix": None}, "must have the shape"),
        ({"fl_x": "wide"}, "fl_x"),
        ({"fl_x": None, "camera_angle_x": 50}, "radians"),
        ({"w": -40}, "whole numbers"),
        ({"file_path": 3}, "file_path"),
        ({"k1": -1e6}, "distortion leaves next to nothing"),
        ({"distortion_params": [0.1, 0.2]}, "must list k1"),
        ({"distortion_params": [np.nan] * 6}, "not finite"),
        ({"mask_path": "none.png"}, "mask, 'none.png', is missing"),
    ],
)
def test_a_bad_frame_is_named_with_its_file(tmp_path, frame, message):
    write_image(tmp_path / "images" / "a.png")
    write_transforms(tmp_path, frame=frame)
    with pytest.raises(FormatError, match=rf"transforms\.json.*{message}"):
        load_scene(tmp_path)


def test_a_camera_with_no_focal_length_is_named(tmp_path):
    write_image(tmp_path / "images" / "a.png")
    write_transforms(tmp_path, fl_x=None, fl_y=None)
    with pytest.raises(FormatError, match=r"transforms\.json.*camera_angle_x"):
        load_scene(tmp_path)


@pytest.mark.parametrize("text", ["", "{", "[]", '{"frames": 3}', "[" * 100_000], ids=len)
def test_a_file_that_lists_no_frames(tmp_path, text):
    (tmp_path / "transforms.json").write_text(text)
    with pytest.raises(FormatError, match=r"transforms\.json"):
        load_scene(tmp_path)


def test_what_is_no_scene(tmp_path):
    with pytest.raises(FormatError, match="no camera poses"):
        load_scene(tmp_path)
    with pytest.raises(InputError, match="no scene at"):
        load_scene(tmp_path / "absent")
