"""Train, draw and load 3D Gaussian splats."""

from fucina.splat.formats import load
from fucina.splat.renderer import Frame, rasterize
from fucina.splat.splats import Splats
from fucina.splat.training.run import TrainingResult, train

__all__ = ["Frame", "Splats", "TrainingResult", "load", "rasterize", "train"]
