"""The package's rig, with random weights. It skips the formats that a backend lacks."""

import numpy as np
import pytest

from fucina.llm.evidence import rig
from fucina.llm.evidence.rig import Sequences, random_blocks
from fucina.llm.kernels import reference
from fucina.llm.kernels.operations import Affine, Weights

__all__ = ["Rig", "Sequences", "random_blocks"]


class Rig(rig.Rig):
    def require(self, weight_format):
        if weight_format not in self.backend.formats:
            pytest.skip(f"this backend widens {weight_format}")

    def weights(self, weight_format, rows, columns, experts=0):
        parts = [random_blocks(self.rng, weight_format, rows, columns) for _ in range(experts or 1)]
        return self.pack(weight_format, parts, columns, experts)

    def pack(self, weight_format, parts, columns, experts=0):
        self.require(weight_format)
        data = np.concatenate([self.backend.pack(weight_format, part) for part in parts])
        values = np.stack([reference.weight_values(weight_format, part) for part in parts])
        weights = Weights(self.upload(data), weight_format, len(parts[0]), columns, experts)
        return weights, values if experts else values[0]

    def affine(self, weight_format, rows, columns, biased=False):
        """Return an affine map, and the function that it should compute."""
        weights, values = self.weights(weight_format, rows, columns)
        bias = self.normal(rows) if biased else np.zeros(rows)
        return Affine(weights, self.upload(bias) if biased else None), lambda h: h @ values.T + bias
