"""antimatter15's `.splat`: 32 bytes a splat, with no header and no harmonics above degree 0."""

from pathlib import Path
from typing import BinaryIO

import numpy as np

from fucina.errors import FormatError
from fucina.splat.formats import packing
from fucina.splat.formats.packing import LOG_SCALE_LIMIT
from fucina.splat.splats import SH_0, Splats

_RECORD = np.dtype(
    [
        ("position", "<f4", 3),
        ("size", "<f4", 3),
        ("colour", "u1", 3),
        ("alpha", "u1"),
        ("quat", "u1", 4),
    ]
)


def write_dot_splat(file: BinaryIO, splats: Splats) -> None:
    records = np.empty(len(splats), _RECORD)
    records["position"] = splats.means
    records["size"] = np.exp(splats.scales.clip(-LOG_SCALE_LIMIT, LOG_SCALE_LIMIT))
    records["colour"] = packing.to_codes(0.5 + SH_0 * splats.sh[:, 0], 0, 1, 255)
    records["alpha"] = packing.alpha_bytes(splats.opacities)
    records["quat"] = packing.to_codes(packing.unit_quats(splats.quats), -1, 127 / 128, 255)
    file.write(records.data)


def read_dot_splat(path: Path) -> Splats:
    if (size := path.stat().st_size) % _RECORD.itemsize:
        raise FormatError(
            f"{path} is cut off or no .splat file: its {size:,} bytes are no multiple of "
            f"{_RECORD.itemsize}."
        )
    records = np.fromfile(path, _RECORD)
    if (records["size"] < 0).any():  # With no header, nothing else gives another kind of file away.
        raise FormatError(f"{path} is damaged or no .splat file: it holds negative sizes.")
    return Splats(
        records["position"],
        np.log(records["size"].clip(np.finfo(np.float32).tiny)),
        records["quat"] / 128 - 1,
        packing.logits_of(records["alpha"] / 255),
        (records["colour"][:, None] / 255 - 0.5) / SH_0,
    )
