"""Find a C compiler and build shared libraries with it."""

import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from fucina.errors import DeviceError

# Contraction is off because the order and rounding of every sum are part of a kernel's contract:
# a kernel that wants a fused multiply-add asks for one.
_FLAGS = ("-std=c11", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno")
_SETS = {"SIMD_AVX512": "AVX-512", "SIMD_AVX2": "AVX2"}
_MEND = (
    "Install one (Debian and Ubuntu: `apt install gcc`; macOS: `xcode-select --install`), "
    "or `pip install ziglang`. CC names another."
)


class CCompiler:
    """`$CC`, else the system's compiler, else the one in the `ziglang` package.

    Code is tuned for this processor. With `portable`, it is the plain C that runs on any. Without
    `avx512`, it is what an x86 processor with no more than AVX2 would get.
    """

    include_dir = Path(__file__).parent
    suffix = ".dll" if sys.platform == "win32" else ".so"

    def __init__(
        self, portable: bool = False, flags: Sequence[str] = (), avx512: bool = True
    ) -> None:
        is_x86 = platform.machine().lower() in ("x86_64", "amd64")
        native = "-march=native" if is_x86 else "-mcpu=native"
        target = ["-DSIMD_PORTABLE" if portable else native]
        if is_x86 and not avx512:
            target.append("-mno-avx512f")
        self._command = (*_find(), *_FLAGS, *target, *flags)
        macros = _predefined_macros(self._command)
        self.identity = f"{shlex.join(self._command)}\n{macros}"
        self.instruction_set = next(
            (name for macro, name in _SETS.items() if f"#define {macro} " in macros), "portable C"
        )

    def compile(self, text: str, include_dirs: tuple[Path, ...], output: Path) -> None:
        unit = output.with_name("unit.c")
        unit.write_text(text, encoding="utf-8")
        includes = [f"-I{folder}" for folder in include_dirs]
        link = ["-shared", "-pthread", "-o", str(output), "-lm"]
        # The compiler's own temporary files go where a killed run's leftovers are cleared.
        _run([*self._command, *includes, str(unit), *link], {"TMPDIR": str(output.parent)})


def _find() -> list[str]:
    try:
        chosen = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise DeviceError(f"CC is not a command: {error}.") from None
    if chosen:
        if not shutil.which(chosen[0]):
            raise DeviceError(f"CC names the C compiler {chosen[0]!r}, which was not found.")
        return chosen
    for name in ("cc", "gcc", "clang"):
        if shutil.which(name):
            return [name]
    if importlib.util.find_spec("ziglang"):
        return [sys.executable, "-m", "ziglang", "cc"]
    raise DeviceError(f"fucina builds its CPU kernels with a C compiler, and found none. {_MEND}")


@cache
def _predefined_macros(command: tuple[str, ...]) -> str:
    """These name the compiler's version, and every extension that the processor has."""
    header = str(CCompiler.include_dir / "target.h")
    listing = _run([*command, "-DMAX_LANES=16", "-dM", "-E", "-x", "c", header], {})
    if "#define LANES " not in listing:
        raise DeviceError(f"{command[0]} does not behave as a C compiler. {_MEND}")
    return "\n".join(sorted(listing.splitlines()))


def _run(command: Sequence[str], environment: dict[str, str]) -> str:
    try:
        result = subprocess.run(
            command,
            capture_output=True,
            stdin=subprocess.DEVNULL,
            text=True,
            errors="replace",
            env=os.environ | environment,
        )
    except OSError as error:
        raise DeviceError(f"The C compiler {command[0]} did not start: {error}. {_MEND}") from error
    if result.returncode:
        output = result.stderr.strip()[:4000] or f"It gave no reason. {_MEND}"
        raise DeviceError(f"The C compiler {command[0]} failed ({result.returncode}):\n{output}")
    return result.stdout
