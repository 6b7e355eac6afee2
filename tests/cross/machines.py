"""The machines that the tests build for, each with its compiler and perhaps an emulator."""

import shlex
import shutil
import subprocess
import sys
import tempfile
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest

from fucina.device import cache
from fucina.device.cpu import CCompiler
from fucina.device.cpu.target import Target, this_machine
from tests.tools import missing

ARM_LIBRARIES = Path("/usr/aarch64-linux-gnu")
_INTRINSICS = {"arm64": "arm_neon.h", "x86-64": "immintrin.h"}


@dataclass(frozen=True)
class Machine:
    target: Target
    cc: tuple[str, ...]
    emulator: tuple[str, ...] = ()

    @cached_property
    def compiler(self):
        if "ziglang" in self.cc:
            pytest.importorskip("ziglang")
        _require(self.cc[0])
        if self.target.architecture == "x86-64" != this_machine().architecture:
            pytest.skip("x86 code is tuned for the processor at hand")
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("CC", shlex.join(self.cc))
            return (_Zig if "ziglang" in self.cc else CCompiler)(target=self.target)

    def runner(self):
        """Return the command that starts `runner.c` there."""
        _require(self.emulator[0])
        if self.target.system == "linux" and not (ARM_LIBRARIES / "lib/libc.so.6").exists():
            missing("needs Debian's libc6-arm64-cross")
        builder = _RunnerBuilder(self.cc, ".exe" if self.target.system == "win32" else "")
        program = cache.build(builder, Path(__file__).with_name("runner.c"), _RUNNER)
        program.chmod(0o755)
        return [*self.emulator, program]


class _Zig(CCompiler):
    """Half of a kernel's time would go to reading the intrinsics, so those are precompiled."""

    def __init__(self, target):
        flags = () if target.system == "win32" else ("-pthread",)
        super().__init__(flags=flags, target=target)
        self._folder = tempfile.TemporaryDirectory()
        header = Path(self._folder.name, "intrinsics.h")
        header.write_text(f"#include <{_INTRINSICS[target.architecture]}>\n")
        command = [*self._command, "-x", "c-header", header, "-o", f"{header}.pch"]
        subprocess.run(command, check=True)
        self._hastened = copy(self)
        self._hastened._command += ("-include-pch", f"{header}.pch")

    def compile(self, text, include_dirs, output):
        compiler = self._hastened if "} Operands;" in text else self
        CCompiler.compile(compiler, text, include_dirs, output)


_RUNNER = '#include "runner.c"\n'


@dataclass(frozen=True)
class _RunnerBuilder:
    cc: tuple[str, ...]
    suffix: str
    include_dir = Path(__file__).parent

    @property
    def identity(self):
        return shlex.join(self.cc)

    def compile(self, text, include_dirs, output):
        program = output.with_name(f"runner{self.suffix}")
        command = [*self.cc, "-O2", "-s", self.include_dir / "runner.c", "-o", program]
        subprocess.run(command, check=True)
        program.replace(output)


def _require(program):
    if not shutil.which(program):
        missing(f"needs {program}")


def _zig(triple, runtime=False):
    """Zig's runtime library takes seconds to build for each processor, and few of them need it."""
    flags = () if runtime else ("-rtlib=none",)
    return sys.executable, "-m", "ziglang", "cc", "-target", triple, *flags


def _arm(processor, cc, *extensions):
    emulator = "qemu-aarch64", "-L", str(ARM_LIBRARIES), "-cpu", processor
    return Machine(Target("linux", "arm64", extensions), cc, emulator)


_NEWEST, _GCC = "max,sve=off,pauth=off", ("aarch64-linux-gnu-gcc",)
MACHINES = {
    "armv8": _arm("cortex-a72", _zig("aarch64-linux-gnu", runtime=True)),
    "dotprod": _arm("neoverse-n1", _zig("aarch64-linux-gnu"), "dotprod"),
    "i8mm": _arm(_NEWEST, _zig("aarch64-linux-gnu"), "dotprod", "i8mm"),
    "dotprod-gcc": _arm("neoverse-n1", _GCC, "dotprod"),
    "i8mm-gcc": _arm(_NEWEST, _GCC, "dotprod", "i8mm"),
    "macos": Machine(Target("darwin", "arm64", ("dotprod", "i8mm")), _zig("aarch64-macos")),
    "intel-macos": Machine(Target("darwin", "x86-64"), _zig("x86_64-macos")),
    "windows": Machine(
        Target("win32", "x86-64"), _zig("x86_64-windows-gnu", runtime=True), ("wine",)
    ),
    "arm-windows": Machine(
        Target("win32", "arm64", ("dotprod",)), _zig("aarch64-windows-gnu", runtime=True)
    ),
}
