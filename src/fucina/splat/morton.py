"""Morton's order, in which neighbours in a list are mostly neighbours in space."""

import numpy as np

from fucina.device.buffer import Array

BITS = 21
"""Of a cell's coordinate. Three fill a key of 64 bits."""

_BITS_AT_ONCE = 7


def morton_order(cells: Array) -> Array:
    """Return the stable order of cells, given as whole numbers [N, 3] under 2 ** `BITS`."""
    bits = np.arange(_BITS_AT_ONCE, dtype=np.uint64)
    values = np.arange(2**_BITS_AT_ONCE, dtype=np.uint64)
    spread = (((values[:, None] >> bits) & 1) << 3 * bits).sum(axis=1)  # abc becomes a00b00c.
    keys = np.zeros(len(cells), np.uint64)
    for axis in range(3):
        for shift in range(0, BITS, _BITS_AT_ONCE):
            keys |= spread[(cells[:, axis] >> shift) % len(spread)] << (3 * shift + axis)
    return np.argsort(keys, kind="stable")
