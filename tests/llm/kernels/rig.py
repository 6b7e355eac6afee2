"""The package's rig, which here skips the formats that a backend lacks."""

import pytest

from fucina.llm.evidence import rig
from fucina.llm.evidence.rig import Sequences, random_blocks

__all__ = ["Rig", "Sequences", "random_blocks"]


class Rig(rig.Rig):
    def require(self, weight_format):
        if weight_format not in self.backend.formats:
            pytest.skip(f"this backend widens {weight_format}")
