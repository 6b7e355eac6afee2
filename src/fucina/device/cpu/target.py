"""The system and processor that kernels are built for, and how far each has been tested."""

import ctypes
import platform
import sys
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from fucina.device import host

_ARCHITECTURES = {"x86_64": "x86-64", "amd64": "x86-64", "aarch64": "arm64", "arm64": "arm64"}
# Compilers' names for Arm's extensions, each of which needs those before it, and the systems'.
_EXTENSIONS = ("dotprod", "i8mm")
_LINUX_FLAGS = ("asimddp", "i8mm")
_MACOS_SETTINGS = ("hw.optional.arm.FEAT_DotProd", "hw.optional.arm.FEAT_I8MM")
_WINDOWS_FEATURES = (43, 66)  # PF_ARM_V82_DP_ and PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE

_PROCESSOR_STANDINGS = {
    "x86-64": "The kernels are tested on x86-64 with Linux",
    "arm64": "On Arm the kernels have run only under emulation, and were never timed",
}
_SYSTEM_STANDINGS = {
    ("darwin", "x86-64"): "for macOS they have only been compiled",
    ("darwin", "arm64"): "for macOS they have only been compiled",
    ("win32", "x86-64"): "for Windows they have run only under Wine",
    ("win32", "arm64"): "for Windows on Arm they have only been compiled",
}


@dataclass(frozen=True)
class Target:
    system: str
    """As in `sys.platform`."""
    architecture: str
    """`x86-64`, `arm64`, or the system's name for another."""
    extensions: tuple[str, ...] = ()
    """On Arm: none, `dotprod`, or that and `i8mm`."""

    @property
    def library_suffix(self) -> str:
        return {"win32": ".dll", "darwin": ".dylib"}.get(self.system, ".so")

    def tunings(self, zig: bool) -> Iterator[tuple[str, ...]]:
        """Yield a compiler's flags for this processor, and then some for older compilers.

        On Arm `native` is not to be trusted: compilers look the processor up in a table, so they
        miss extensions that it has, or assume some that a virtual machine hides.
        """
        if self.architecture == "x86-64":
            yield ("-march=native",)
        elif self.architecture == "arm64":
            for count in range(len(self.extensions), 0, -1):
                base = "-mcpu=baseline+v8_2a" if zig else "-march=armv8.2-a"
                yield ("+".join((base, *self.extensions[:count])),)
            yield ("-mcpu=baseline",) if zig else ()
        else:
            yield ("-mcpu=native",)
            yield ()

    def standing(self) -> str:
        """Say what evidence there is that kernels work here."""
        never = f"The kernels have never run on {self.architecture}"
        text = _PROCESSOR_STANDINGS.get(self.architecture, never)
        if self.system != "linux":
            never = f"they have never been built for {self.system}"
            text += f"; {_SYSTEM_STANDINGS.get((self.system, self.architecture), never)}"
        return f"{text}. `fucina check` tests them here."


@cache
def this_machine() -> Target:
    """Kernels are loaded into Python, so they share its architecture even where it is emulated."""
    windows = sys.platform == "win32"
    machine = sysconfig.get_platform().removeprefix("win-") if windows else platform.machine()
    architecture = _ARCHITECTURES.get(machine.lower(), machine)
    return Target(sys.platform, architecture, arm_extensions() if architecture == "arm64" else ())


def arm_extensions() -> tuple[str, ...]:
    """Ask the system which instructions it lets programs use."""
    if sys.platform == "win32":
        present = [ctypes.windll.kernel32.IsProcessorFeaturePresent(n) for n in _WINDOWS_FEATURES]
    elif sys.platform == "darwin":
        present = [any(host.macos_setting(name)) for name in _MACOS_SETTINGS]
    else:
        present = [flag in host.processor_field("Features").split() for flag in _LINUX_FLAGS]
    return tuple(name for count, name in enumerate(_EXTENSIONS, 1) if all(present[:count]))
