"""A set of 3D Gaussians, in the raw values that files store and training changes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fucina.device.buffer import Array
from fucina.errors import InputError
from fucina.splat.arguments import as_floats, as_switch

HARMONICS = 16
"""Spherical harmonics to degree 3."""
HARMONIC_COUNTS = (1, 4, 9, HARMONICS)
SH_0 = 0.28209479177387814
"""The constant harmonic: a splat with no others has the colour 0.5 + SH_0 · sh[0]."""
MAX_SPLATS = 2**30
_ARRAYS = ("means", "scales", "quats", "opacities", "sh")


@dataclass(frozen=True, eq=False)
class Splats:
    """Five float32 arrays, with a row for each of `len(splats)` splats.

    Other numbers are converted. Arrays that are contiguous float32 already are not copied.
    """

    means: Array
    """[N, 3]: the centres, in the world."""
    scales: Array
    """[N, 3]: the logarithm of the standard deviation along each of the splat's axes."""
    quats: Array
    """[N, 4]: the rotations, as quaternions of any length with w first."""
    opacities: Array
    """[N]: the logits of the opacities."""
    sh: Array
    """[N, 1, 4, 9 or 16, 3]: the coefficients of the spherical harmonics, by colour."""
    antialiased: bool = field(default=False, kw_only=True)
    """Whether they were trained with Mip-Splatting's filter, and so should be drawn with it."""

    def __post_init__(self) -> None:
        for name, values in self.arrays().items():
            object.__setattr__(self, name, as_floats(name, values))
        object.__setattr__(self, "antialiased", as_switch("antialiased", self.antialiased))
        count = len(self.means)
        expected: dict[str, list[tuple[int, ...]]] = {
            "means": [(count, 3)],
            "scales": [(count, 3)],
            "quats": [(count, 4)],
            "opacities": [(count,)],
            "sh": [(count, harmonics, 3) for harmonics in HARMONIC_COUNTS],
        }
        for name, values in self.arrays().items():
            if values.shape not in expected[name]:
                shapes = " or ".join(str(list(shape)) for shape in expected[name])
                raise InputError(f"{name} must have the shape {shapes}, not {list(values.shape)}.")

    def __len__(self) -> int:
        return len(self.means)

    def arrays(self) -> dict[str, Array]:
        """Return the five arrays by their names, which are those that `rasterize` takes."""
        return {name: getattr(self, name) for name in _ARRAYS}

    def select(self, rows: Array | Sequence[int] | slice) -> "Splats":
        """Return a copy of some splats, chosen by their indices, a mask of booleans or a slice."""
        chosen = np.arange(len(self))[rows]
        selected = {name: values[chosen] for name, values in self.arrays().items()}
        return Splats(**selected, antialiased=self.antialiased)

    def finite(self) -> Array:
        """Return bool [N]: for each splat, whether all of its values are finite."""
        finite = np.ones(len(self), bool)
        for values in self.arrays().values():
            finite &= np.isfinite(values).all(axis=tuple(range(1, values.ndim)))
        return finite


def unit_vectors(vectors: Array) -> Array:
    """Scale along the last axis. A vector of no length stays as it is."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(lengths > 0, lengths, 1)
