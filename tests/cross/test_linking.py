"""Every C source compiles and links for macOS and Windows, and exports its function."""

from contextlib import suppress
from functools import cache as once
from pathlib import Path

import pytest

import fucina
from fucina.device import cache
from fucina.device.cpu import CpuDevice
from tests.cross.cases import CASES, EVERY_SOURCE, harness_for, is_among
from tests.cross.machines import MACHINES

PACKAGE = Path(fucina.__file__).parent
LIBRARIES = {"darwin": (".dylib", b"\xcf\xfa\xed\xfe"), "win32": (".dll", b"MZ")}


class Collector(CpuDevice):
    """Notes the kernels that it is given, and runs none."""

    runs_kernels = False

    def __init__(self):
        super().__init__(threads=1)
        self.kernels = []

    def record(self, launches):
        self.kernels += [launch.kernel for launch in launches]
        return super().record([])


@once
def units(thorough):
    """Return the function of each unit: one for each source, or all that the checks use."""
    with Collector() as device:
        for job, case in CASES:
            if thorough or is_among(case, EVERY_SOURCE):
                with suppress(AssertionError):  # Its results are missing.
                    case.run(harness_for(device, job, case))
    kernels = {(k.source, thorough and k.text): k for k in reversed(device.kernels)}.values()
    pool = device.compiler.include_dir / "pool.c", '#include "pool.c"\n'
    return {pool: "pool_run"} | {(kernel.source, kernel.text): kernel.name for kernel in kernels}


@pytest.mark.parametrize(
    ("machine", "thorough"),
    [
        ("macos", False),
        ("windows", False),
        pytest.param("macos", True, marks=pytest.mark.slow),
        pytest.param("windows", True, marks=pytest.mark.slow),
        pytest.param("intel-macos", False, marks=pytest.mark.slow),
        pytest.param("arm-windows", False, marks=pytest.mark.slow),
    ],
)
def test_every_source_links(machine, thorough):
    compiler = MACHINES[machine].compiler
    suffix, magic = LIBRARIES[compiler.target.system]
    assert {source for source, _ in units(thorough)} == set(PACKAGE.rglob("*.c"))
    for (source, text), function in units(thorough).items():
        library = cache.build(compiler, source, text)
        content = library.read_bytes()
        assert library.suffix == suffix
        assert content.startswith(magic)
        assert f"{function}\0".encode() in content  # It is stripped of all but its exports.
