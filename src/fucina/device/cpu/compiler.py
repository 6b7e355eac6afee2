"""Find a C compiler and build shared libraries with it."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from fucina.device.cpu.target import Target, this_machine
from fucina.errors import DeviceError
from fucina.extras import mend

# Contraction is off because the order and rounding of every sum are part of a kernel's contract:
# a kernel that wants a fused multiply-add asks for one.
_FLAGS = ("-std=c11", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno")
_ZIG_FLAGS = ("-g0", "-s")  # Else it spends much of its time on debugging information.
# Zig takes minutes of processor time to build MinGW's runtime, so kernels link to Windows's own.
_BARE_ENTRY = "\nint enter_library(void) { return 1; }\n"
_BARE_LINK = ("-nostdlib", "-Wl,--entry=enter_library", "-lkernel32", "-lucrtbase", "-lcompiler_rt")
_SETS = {
    "SIMD_AVX512": "AVX-512",
    "SIMD_AVX2": "AVX2",
    "SIMD_I8MM": "NEON with i8mm",
    "SIMD_DOTPROD": "NEON with dot product",
    "SIMD_NEON": "NEON",
}
_ARCHITECTURE_MACROS = {"x86-64": "__x86_64__", "arm64": "__aarch64__"}


class CCompiler:
    """`$CC`, else the system's compiler, else the one in the `ziglang` package.

    Code is tuned for this processor, or for `target` if `$CC` builds for that. With `portable`, it
    is the plain C that runs on any. Without `avx512`, it is what an x86 processor with no more than
    AVX2 would get.
    """

    include_dir = Path(__file__).parent

    def __init__(
        self,
        portable: bool = False,
        flags: Sequence[str] = (),
        avx512: bool = True,
        target: Target | None = None,
    ) -> None:
        self.target = target = target or this_machine()
        self.suffix = target.library_suffix
        if target.architecture == "x86-64" and not avx512:
            flags = ("-mno-avx512f", *flags)
        self._command, macros = _first_that_works(_commands(target, portable, flags), target)
        self.identity = f"{shlex.join(self._command)}\n{macros}"
        self.instruction_set = next(
            (name for macro, name in _SETS.items() if f"#define {macro} " in macros), "portable C"
        )

    def compile(self, text: str, include_dirs: tuple[Path, ...], output: Path) -> None:
        # Some linkers tell what to make, or add an extension, by the name that they are given.
        unit, library = output.with_name("unit.c"), output.with_name(f"unit{self.suffix}")
        includes = [f"-I{folder}" for folder in include_dirs]
        steps = [[*includes, str(unit), "-shared", "-o", str(library), "-pthread", "-lm"]]
        if self.target.system == "win32" and _is_zig(self._command):
            text, code = text + _BARE_ENTRY, str(unit.with_suffix(".obj"))
            link = [code, "-shared", "-o", str(library), *_BARE_LINK]
            steps = [[*includes, "-c", str(unit), "-o", code], link]
        unit.write_text(text, encoding="utf-8")
        for step in steps:
            # The compiler's own temporary files go where a killed run's leftovers are cleared.
            _run([*self._command, *step], {"TMPDIR": str(output.parent)})
        library.replace(output)


def _commands(target: Target, portable: bool, flags: Sequence[str]) -> Iterator[tuple[str, ...]]:
    for compiler in _compilers(target):
        zig = _is_zig(compiler)
        for tuning in [("-DSIMD_PORTABLE",)] if portable else target.tunings(zig):
            yield *compiler, *_FLAGS, *tuning, *(_ZIG_FLAGS if zig else ()), *flags


def _mend() -> str:
    return (
        "Get one (Debian and Ubuntu: `apt install gcc`; macOS: `xcode-select --install`), or name "
        f"one in CC. The ziglang extra is one too. {mend('ziglang')}"
    )


def _is_zig(command: Sequence[str]) -> bool:
    return any(Path(word).stem in ("zig", "ziglang", "python-zig") for word in command)


def _name(command: Sequence[str]) -> str:
    return "zig" if _is_zig(command) else command[0]


def _compilers(target: Target) -> Iterator[Sequence[str]]:
    chosen = os.environ.get("CC", "")
    if shutil.which(chosen):  # A path with spaces, as under Program Files, needs no quotes.
        yield [chosen]
        return
    try:
        words = shlex.split(chosen.replace("\\", "\\\\") if sys.platform == "win32" else chosen)
    except ValueError as error:
        raise DeviceError(f"CC is not a command: {error}.") from None
    if words:
        if not shutil.which(words[0]):
            raise DeviceError(f"CC names the C compiler {words[0]!r}, which was not found.")
        yield words
        return
    # On Windows, gcc misaligns AVX's vectors on the stack, and clang may need Visual Studio.
    if target.system != "win32":
        yield from ([name] for name in ("cc", "gcc", "clang") if shutil.which(name))
    if importlib.util.find_spec("ziglang"):
        yield sys.executable, "-m", "ziglang", "cc"


def _first_that_works(
    commands: Iterable[tuple[str, ...]], target: Target
) -> tuple[tuple[str, ...], str]:
    """A compiler may be too old for the flags, and a Mac has a `cc` even without one."""
    errors = []
    for command in commands:
        try:
            macros = _predefined_macros(command)
        except DeviceError as error:
            errors.append(error)
            continue
        if f"#define {_ARCHITECTURE_MACROS.get(target.architecture, 'LANES')} " in macros:
            return command, macros
        errors.append(
            DeviceError(
                f"This Python runs as {target.architecture}, and the C compiler {_name(command)} "
                f"builds for another processor. {_mend()}"
            )
        )
    if errors:
        raise errors[0]
    raise DeviceError(f"fucina builds its CPU kernels with a C compiler, and found none. {_mend()}")


@cache
def _predefined_macros(command: tuple[str, ...]) -> str:
    """These name the compiler's version, and every extension that the processor has."""
    header = str(CCompiler.include_dir / "target.h")
    listing = _run([*command, "-DMAX_LANES=16", "-dM", "-E", "-x", "c", header], {})
    if "#define LANES " not in listing:
        raise DeviceError(f"{_name(command)} does not behave as a C compiler. {_mend()}")
    return "\n".join(sorted(listing.splitlines()))


def _run(command: Sequence[str], environment: dict[str, str]) -> str:
    try:
        result = subprocess.run(
            command,
            capture_output=True,
            stdin=subprocess.DEVNULL,
            encoding="utf-8",
            errors="replace",
            env=os.environ | environment,
        )
    except OSError as error:
        message = f"The C compiler {_name(command)} did not start: {error}. {_mend()}"
        raise DeviceError(message) from error
    if result.returncode:
        output = result.stderr.strip()[:4000] or f"It gave no reason. {_mend()}"
        raise DeviceError(
            f"The C compiler {_name(command)} failed ({result.returncode}):\n{output}"
        )
    return result.stdout
