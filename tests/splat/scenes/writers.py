"""Small scenes in each layout, saved as Windows saves text."""

import json
import struct

import numpy as np
from PIL import Image

from fucina.splat.kernels import reference

QUAT, SHIFT = (0.8, 0.3, -0.4, 0.2), (0.5, -1.0, 3.0)
POSE = np.eye(4)
POSE[:3] = np.column_stack([reference.rotations(np.array([QUAT]))[0], SHIFT])
LENSES = {1: (1, "PINHOLE", (50.0, 44.0, 17.0, 13.5)), 7: (0, "SIMPLE_PINHOLE", (60.0, 20.0, 15.0))}
NAMES = ("a.png", "città 写真 b.png", "deep/c.png")


def write_image(path, size=(40, 30), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(0).integers(256, size=(size[1], size[0], 3), dtype=np.uint8)
    Image.fromarray(pixels).save(path, **options)


def write_colmap(folder, suffix, model="sparse/0", names=NAMES, lenses=LENSES):
    for name in names:
        write_image(folder / "images" / name)
    shots = [(i, name, (1, 7)[i % 2]) for i, name in enumerate(names)]
    if suffix == ".bin":
        cameras = [
            struct.pack(f"<IIQQ{len(values)}d", i, kind, 40, 30, *values)
            for i, (kind, _, values) in lenses.items()
        ]
        images = [
            struct.pack("<I7dI", i, *QUAT, *SHIFT, lens) + name.encode() + b"\0"
            + struct.pack("<Q", i) + bytes(24 * i)
            for i, name, lens in shots
        ]  # fmt: skip
        points = [
            struct.pack("<Q3d3BdQ4I", i, i, 2, 3, 255, 0, 51, 0.5, 2, *range(4)) for i in (4, 5)
        ]
        files = [
            struct.pack("<Q", len(rows)) + b"".join(rows) for rows in (cameras, images, points)
        ]
    else:
        cameras = [" ".join(map(str, (i, kind, 40, 30, *v))) for i, (_, kind, v) in lenses.items()]
        images = [
            " ".join(map(str, (i, *QUAT, *SHIFT, lens, name))) + "\r\n" + "1.5 2.5 -1 " * i
            for i, name, lens in shots
        ]
        points = [f"{i} {i} 2 3 255 0 51 0.5 0 1 2 3" for i in (4, 5)]
        files = [
            "\r\n".join(["# A comment", *rows, ""]).encode("utf-8-sig")
            for rows in (cameras, images, points)
        ]
    (folder / model).mkdir(parents=True, exist_ok=True)
    for stem, content in zip(("cameras", "images", "points3D"), files, strict=True):
        (folder / model / f"{stem}{suffix}").write_bytes(content)


def write_transforms(folder, names=("images/a.png",), frame=None, **settings):
    camera_to_world = np.linalg.inv(POSE) * (1, -1, -1, 1)
    frames = [
        {"file_path": n, "transform_matrix": camera_to_world.tolist()} | (frame or {})
        for n in names
    ]
    document = {"fl_x": 50, "fl_y": 44, "cx": 17, "cy": 13.5, "w": 40, "h": 30, "frames": frames}
    text = json.dumps(document | settings, indent=1, ensure_ascii=False).replace("\n", "\r\n")
    (folder / "transforms.json").write_bytes(text.encode("utf-8-sig"))
