"""Peak memory of training on far more photographs than the image cache holds.

    python benchmarks/splat_photographs.py SCENE --steps 2200 --image-cache 512MiB --device cpu

The scene's views are saved as JPEGs again and again, until there are `--count` files. Other options
go to `fucina splat train`.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from children import wait_for_peak_bytes
from PIL import Image

from fucina.sizes import format_bytes
from fucina.splat.scenes import load_scene
from fucina.splat.scenes.images import read_pixels

TO_OPENGL = np.diag([1.0, -1.0, -1.0, 1.0])


def write_scene(folder, views, count):
    """Return the bytes that the photographs take once decoded."""
    frames, decoded = [], 0
    for index in range(count):
        view, path = views[index % len(views)], folder / f"{index}.jpg"
        if index < len(views):
            Image.fromarray(read_pixels(view)[..., :3]).save(path, quality=95)
        else:
            shutil.copy(folder / f"{index % len(views)}.jpg", path)
        camera = view.camera
        pose = np.linalg.inv(camera.world_to_camera) @ TO_OPENGL
        lens = {"fl_x": camera.fx, "fl_y": camera.fy, "cx": camera.cx, "cy": camera.cy}
        frames.append({"file_path": path.name, "transform_matrix": pose.tolist(), **lens})
        decoded += 4 * camera.width * camera.height
    (folder / "transforms.json").write_text(json.dumps({"frames": frames}))
    return decoded


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scene")
    parser.add_argument("--count", type=int, default=2000)
    options, words = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        decoded = write_scene(Path(folder), load_scene(options.scene).views("train"), options.count)
        command = [sys.executable, "-m", "fucina", "splat", "train", folder, "-o", f"{folder}/out"]
        with subprocess.Popen([*command, *words]) as process:
            peak = wait_for_peak_bytes(process)
    print(
        f"{options.count:,} photographs, {format_bytes(decoded)} decoded: "
        f"a peak of {format_bytes(peak)} resident"
    )


if __name__ == "__main__":
    main()
