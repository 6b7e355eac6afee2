"""Compile kernels with NVRTC, which needs neither a GPU nor the toolkit."""

from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from fucina.errors import DeviceError
from fucina.extras import mend


class Nvrtc:
    """Gives machine code for `capability`, or PTX for a GPU that is newer than NVRTC."""

    include_dir = Path(__file__).parent
    suffix = ".cubin"

    def __init__(self, capability: tuple[int, int], hopper: bool) -> None:
        try:
            _, *version = nvrtc.nvrtcVersion()
        except RuntimeError as error:
            raise DeviceError(
                f"NVIDIA's compiler library, NVRTC, was not found. {mend('cuda')}"
            ) from error
        wanted = 10 * capability[0] + capability[1]
        known = max(arch for arch in _checked(nvrtc.nvrtcGetSupportedArchs()) if arch <= wanted)
        self._native = known == wanted
        target = f"{'sm' if self._native else 'compute'}_{known}"
        if hopper and target == "sm_90":
            target += "a"  # With the instructions that later GPUs dropped.
        self._flags = [f"--gpu-architecture={target}", "--std=c++17", *["-DHOPPER"] * hopper]
        self.identity = f"NVRTC {version} {self._flags}"

    def compile(self, text: str, include_dirs: tuple[Path, ...], output: Path) -> None:
        options = [flag.encode() for flag in self._flags]
        options += [b"-I" + bytes(folder) for folder in include_dirs]
        program = _checked(nvrtc.nvrtcCreateProgram(text.encode(), b"unit.cu", 0, [], []))
        try:
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            if status:
                log = _fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
                message = log.decode(errors="replace").strip("\0\n")[:4000]
                raise DeviceError(f"NVRTC failed ({status.name}):\n{message}")
            if self._native:
                output.write_bytes(_fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN))
            else:
                output.write_bytes(_fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX))
        finally:
            nvrtc.nvrtcDestroyProgram(program)


def _fetch(program: Any, get_size: Any, get_content: Any) -> bytes:
    content = bytearray(_checked(get_size(program)))
    _checked(get_content(program, content))
    return bytes(content)


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise DeviceError(f"NVRTC failed ({status.name}).")
    return values[0] if values else None
