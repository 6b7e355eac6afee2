import struct

import numpy as np
import pillow_heif
import pycolmap
import pytest
from PIL import ExifTags, Image, ImageFilter

from fucina.errors import FormatError, InputError
from fucina.splat.photos.capture import find_capture
from fucina.splat.photos.pairing import choose_pairs
from fucina.splat.photos.stills import write_upright
from fucina.splat.photos.video import write_sharpest
from tests.splat.photos.cameras import difference, texture, write_video


@pytest.fixture
def copies(tmp_path):
    (tmp_path / "copies").mkdir()
    return tmp_path / "copies"


def phone_exif(orientation, focal_length=26):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Make] = orientation, "Phone"
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.FocalLengthIn35mmFilm: focal_length}
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSLatitudeRef: "N"}
    return exif.tobytes()


def test_photographs_are_turned_upright_and_grouped_by_their_lens(tmp_path, copies):
    pillow_heif.register_heif_opener()
    files = [tmp_path / name for name in ("a 写真.JPG", "b.HEIC", "c.jpg", "d.png")]
    for file in files[:2]:
        texture().rotate(90, expand=True).save(file, exif=phone_exif(6), quality=95)
    texture().save(files[2], exif=phone_exif(1, focal_length=77), quality=95)
    texture().save(files[3])
    groups = write_upright(files, copies, 1920)
    assert groups == [["00000_a_.jpg", "00001_b.jpg"], ["00002_c.jpg"], ["00003_d.jpg"]]
    for copy in map(Image.open, copies.iterdir()):
        assert difference(copy, texture()) < 12
        assert not {ExifTags.IFD.GPSInfo, ExifTags.Base.Orientation} & set(copy.getexif())
    write_upright(files, copies, 48)
    guess = pycolmap.infer_camera_from_image(copies / "00001_b.jpg")
    assert (guess.width, guess.height) == (48, 32)
    assert guess.focal_length == pytest.approx(48 * 26 / 36, rel=0.03)


@pytest.mark.parametrize("name", ["cut.jpg", "cut.heic"])
def test_a_cut_off_photograph_is_named(tmp_path, copies, name):
    pillow_heif.register_heif_opener()
    texture().save(path := tmp_path / name)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(FormatError, match=name):
        write_upright([path], copies, 1920)


@pytest.mark.parametrize(("name", "rotation"), [("a.mp4", 0), ("a.MOV", -90), ("a.mp4", 180)])
def test_the_sharpest_frames_of_a_video_are_taken_upright(tmp_path, copies, name, rotation):
    sharp = [2, 3, 7, 14, 16]  # The part from 9 to 11 has none.
    frames = [
        texture(i) if i in sharp else texture(i).filter(ImageFilter.GaussianBlur(2))
        for i in range(18)
    ]
    names = write_sharpest(write_video(tmp_path / name, frames, rotation), copies, 1920, 6)
    assert names == sorted(path.name for path in copies.iterdir()) == [f"{i:06}.jpg" for i in sharp]
    assert difference(Image.open(copies / names[2]), texture(7)) < 12


def test_a_video_that_a_phone_trimmed_gives_the_frames_that_it_shows(tmp_path, copies):
    """Trimming only rewrites the edit list: here, to 0.4 s from frame 25."""
    path = write_video(tmp_path / "trimmed.mov", map(texture, range(90)))
    content = bytearray(path.read_bytes())
    edit = content.rindex(b"elst") + 12
    _, start = struct.unpack_from(">II", content, edit)
    struct.pack_into(">II", content, edit, 400, start + 25 * 512)
    path.write_bytes(content)
    names = write_sharpest(path, copies, 1920, 12)
    assert len(names) == 12
    for index, name in enumerate(names, 25):
        assert difference(Image.open(copies / name), texture(index)) < 12


@pytest.mark.parametrize(
    ("name", "options"),
    [("cut.mp4", {}), ("cut.mp4", {"movflags": "faststart"}), ("cut.mkv", {})],
)
def test_a_cut_off_video_is_named(tmp_path, copies, name, options):
    path = write_video(tmp_path / name, map(texture, range(90)), **options)
    assert len(write_sharpest(path, copies, 1920, 3)) == 3
    whole = path.read_bytes()
    for content in (b"", b"#EXTM3U\n", whole[: len(whole) // 2], whole[:100]):
        path.write_bytes(content)
        with pytest.raises(FormatError, match=name):
            write_sharpest(path, copies, 1920, None)


def test_what_a_folder_offers(tmp_path, small_scene):
    def offered(*names):
        for name in names:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).touch()
        capture = find_capture(tmp_path)
        return capture and [file.name for file in capture.files]

    assert find_capture(small_scene) is find_capture(tmp_path / "absent") is None
    with pytest.raises(FormatError, match=r"nothing to solve.*3 or more photographs \(\.jpg"):
        offered("notes.txt", "._a.jpg", "cover.jpg", "a.dng", "b.dng", "c.dng")
    with pytest.raises(FormatError, match=r"cover\.jpg has no camera poses.*a video \(\.mp4"):
        find_capture(tmp_path / "cover.jpg")
    assert offered("images/b.jpg", "images/a.HEIC", "images/c.png") == ["a.HEIC", "b.jpg", "c.png"]
    assert offered("walk.MOV") == ["walk.MOV"]
    with pytest.raises(InputError, match="2 videos"):
        offered("other.mp4")
    assert offered("x.jpg", "y.jpg") == ["cover.jpg", "x.jpg", "y.jpg"]


@pytest.mark.parametrize("is_video", [True, False])
def test_images_that_look_alike_are_paired_however_far_apart(is_video):
    descriptors = np.random.default_rng(0).integers(256, size=(100, 200, 128), dtype=np.uint8)
    descriptors[97, :100] = descriptors[2, :100]
    pairs = choose_pairs(100, descriptors.__getitem__, is_video)
    assert {(2, 97), *zip(range(99), range(1, 100), strict=True)} <= set(pairs)
    assert len(pairs) < 1600
