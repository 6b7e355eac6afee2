"""The frames of a video that are worth training on."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from PIL import Image

from fucina.errors import FormatError
from fucina.progress import progress
from fucina.splat.photos.capture import CONTAINERS, LEAST_PHOTOS
from fucina.splat.photos.stills import write_copy

_FRAMES_A_SECOND = 3
_USUAL_FRAMES = (120, 300)
_JUDGED_SIDE = 640  # Small enough to average noise away, which would pass for sharpness.
_SPARE_SECONDS = 1.0  # The last frame may not say how long it lasts.
_NEIGHBOURS = 3
_BLURRED = 0.3
"""A frame with less than this share of its neighbours' sharpness is worse than none."""


def write_sharpest(path: Path, folder: Path, max_resolution: int, frames: int | None) -> list[str]:
    """Cut the video into even parts, write the sharpest frame of each upright, and name them."""
    total, seconds = _measure(path)
    parts = frames or int(np.clip(_FRAMES_A_SECOND * seconds, *_USUAL_FRAMES))
    names, scores = [], []
    with _opened(path) as container, progress("Choosing frames", total) as advance:
        container.streams.video[0].thread_type = "AUTO"
        numbered = enumerate(container.decode(video=0))
        for _, part in groupby(numbered, lambda item: item[0] * parts // total):
            score, index, frame = max((_sharpness(frame), index, frame) for index, frame in part)
            image = Image.fromarray(
                np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
            )
            names.append(write_copy(image, folder, f"{index:06}", max_resolution))
            scores.append(score)
            advance(max(total // parts, 1))
    kept = []
    for index, name in enumerate(names):
        usual = np.median(scores[max(index - _NEIGHBOURS, 0) : index + _NEIGHBOURS + 1])
        if scores[index] >= _BLURRED * usual:
            kept.append(name)
        else:
            (folder / name).unlink()
    return kept


def _measure(path: Path) -> tuple[int, float]:
    """Return the frames and the seconds that a player shows, without decoding anything."""
    with _opened(path) as container:
        if not container.streams.video:
            raise FormatError(f"{path} holds no video.")
        stream, whole, shown, end = container.streams.video[0], 0, 0, 0.0
        for packet in container.demux():
            if packet.pts is not None:
                end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            if packet.stream is stream and packet.size and not packet.is_corrupt:
                whole += 1
                shown += not packet.is_discard
        # A trimmed MP4 or MOV still counts the frames that it hides, but does not index them.
        if whole < (listed := len(stream.index_entries)):
            raise FormatError(f"{path} is cut off: it has {whole} of its {listed} frames.")
        duration = (container.duration or 0) / av.time_base
        if not stream.frames and end < duration - _SPARE_SECONDS:  # Matroska counts no frames.
            raise FormatError(f"{path} is cut off: it has {end:.1f} of its {duration:.1f} seconds.")
        if shown < LEAST_PHOTOS:
            raise FormatError(f"{path} has {shown} frames, and poses need {LEAST_PHOTOS}.")
        return shown, shown / float(stream.average_rate or 30)


def _sharpness(frame: av.VideoFrame) -> float:
    """Return the mean square of the Laplacian."""
    excess = max(frame.width / _JUDGED_SIDE, frame.height / _JUDGED_SIDE, 1)
    width, height = (max(round(side / excess), 3) for side in (frame.width, frame.height))
    small = frame.reformat(width, height, "gray", interpolation="AREA")
    grey = small.to_ndarray().astype(np.float32)
    curvature = np.diff(grey, 2, axis=0)[:, 1:-1] + np.diff(grey, 2, axis=1)[1:-1]
    return float(np.square(curvature).mean())


@contextmanager
def _opened(path: Path) -> Iterator[InputContainer]:
    reader = CONTAINERS[path.suffix.lower()]
    try:
        with av.open(f"file:{path}", "r", reader, metadata_errors="replace") as video:
            yield video
    except av.FFmpegError as error:
        raise FormatError(f"{path} is cut off, damaged or no video: {error.strerror}.") from error
