"""The errors that a user can cause or mend. Each message names the cause, and the mend if any."""


class FucinaError(Exception):
    """The base of every error that fucina raises on purpose."""


class InputError(FucinaError, ValueError):
    """An argument is out of range, or names something that does not exist."""


class FormatError(FucinaError):
    """A file is cut off, damaged, or not what it claims to be."""


class UnsupportedError(FucinaError):
    """The input is sound, but asks for something that fucina cannot compute."""


class CapacityError(FucinaError):
    """The work does not fit in the context, the memory or the disk."""


class ContextError(CapacityError):
    """A prompt leaves no room in the context."""


class QueueFullError(CapacityError):
    """Too many requests are waiting. The same one may succeed later."""


class ConflictError(FucinaError):
    """Something else has, or has changed, what was asked for."""


class StorageError(FucinaError):
    """A file could not be fetched, read or written."""


class DeviceError(FucinaError):
    """A device or its compiler is missing, or failed."""


class NumericalError(FucinaError):
    """A computation gave NaN or infinity."""
