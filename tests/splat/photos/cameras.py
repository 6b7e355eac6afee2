"""Files as phones write them."""

import av
import numpy as np
from PIL import Image


def texture(seed=0, size=(96, 64)):
    blocks = np.random.default_rng(seed).integers(256, size=(size[1] // 8, size[0] // 8, 3))
    return Image.fromarray(blocks.astype(np.uint8)).resize(size, Image.Resampling.NEAREST)


def write_video(path, images, rotation=0, **options):
    """`rotation` is how far a player must turn the stored frames anticlockwise."""
    images = [image.rotate(-rotation, expand=True) for image in images]
    with av.open(path, "w", options=options) as video:
        stream = video.add_stream("h264", 30, {"crf": "16", "g": "10"})
        stream.width, stream.height = images[0].size
        stream.set_display_rotation(rotation)
        for image in images:
            video.mux(stream.encode(av.VideoFrame.from_image(image)))
        video.mux(stream.encode())
    return path


def difference(first, second):
    return np.abs(
        np.asarray(first.convert("RGB"), float) - np.asarray(second.convert("RGB"))
    ).mean()
