"""A native compiler and runtime for AI models."""

from fucina.errors import FucinaError
from fucina.version import VERSION

__version__ = VERSION
__all__ = ["FucinaError"]
