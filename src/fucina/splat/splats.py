"""A set of 3D Gaussians, in the raw values that files store and training changes."""

from dataclasses import dataclass

import numpy as np

from fucina.device.buffer import Array
from fucina.errors import InputError

HARMONICS = 16
"""Spherical harmonics to degree 3."""
HARMONIC_COUNTS = (1, 4, 9, HARMONICS)
SH_0 = 0.28209479177387814
"""The constant harmonic: a splat with no others has the colour 0.5 + SH_0 · sh[0]."""
MAX_SPLATS = 2**30
_ARRAYS = ("means", "scales", "quats", "opacities", "sh")


@dataclass(frozen=True, eq=False)
class Splats:
    """Five float32 arrays, with a row for each splat."""

    means: Array
    """[N, 3]"""
    scales: Array
    """[N, 3]: the logarithm of the standard deviation along each of the splat's axes."""
    quats: Array
    """[N, 4]: w first, of any length."""
    opacities: Array
    """[N]: logits."""
    sh: Array
    """[N, 1, 4, 9 or 16, 3]: the coefficients of the spherical harmonics, by colour."""
    antialiased: bool = False
    """Whether they were trained with Mip-Splatting's filter, and so should be drawn with it."""

    def __post_init__(self) -> None:
        for name, values in self.arrays().items():
            object.__setattr__(self, name, as_floats(name, values))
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
        return {name: getattr(self, name) for name in _ARRAYS}

    def select(self, rows: Array) -> "Splats":
        selected = {name: values[rows] for name, values in self.arrays().items()}
        return Splats(**selected, antialiased=self.antialiased)

    def finite(self) -> Array:
        """Tell for each splat whether all of its values are finite."""
        finite = np.ones(len(self), bool)
        for values in self.arrays().values():
            finite &= np.isfinite(values).all(axis=tuple(range(1, values.ndim)))
        return finite


def unit_vectors(vectors: Array) -> Array:
    """Scale along the last axis. A vector of no length stays as it is."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(lengths > 0, lengths, 1)


def as_floats(name: str, values: object, dtype: type[np.floating] = np.float32) -> Array:
    try:
        with np.errstate(over="ignore"):
            return np.ascontiguousarray(values, dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"{name} must be an array of numbers.") from error
