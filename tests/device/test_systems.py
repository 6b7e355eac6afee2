"""What differs between systems and processors, with their answers stood in for."""

import ctypes
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from fucina import storage
from fucina.device import cache, host
from fucina.device.cpu import CCompiler, compiler, target
from fucina.device.cpu.target import Target
from fucina.errors import DeviceError, StorageError
from tests.device.test_cache import FakeCompiler

BOTH = ("dotprod", "i8mm")
needs_a_shell = pytest.mark.skipif(sys.platform == "win32", reason="its compilers are scripts")


def pretend(monkeypatch, module, system):
    monkeypatch.setattr(module, "sys", SimpleNamespace(platform=system))


def macos_settings(monkeypatch, settings):
    def read(name):
        value = settings.get(name, "")
        return value.to_bytes(4, "little") if isinstance(value, int) else value.encode()

    monkeypatch.setattr(host, "macos_setting", read)


@pytest.mark.parametrize(
    ("dotprod", "i8mm", "expected"), [(0, 0, ()), (1, 0, BOTH[:1]), (1, 1, BOTH), (0, 1, ())]
)
@pytest.mark.parametrize("system", ["linux", "darwin", "win32"])
def test_the_system_names_arms_extensions(monkeypatch, tmp_path, system, dotprod, i8mm, expected):
    pretend(monkeypatch, target, system)
    if system == "linux":
        features = f"fp asimd svei8mm{' asimddp' * dotprod}{' i8mm' * i8mm}"
        (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nFeatures\t: {features}\n")
        monkeypatch.setattr(host, "_PROCESSORS", tmp_path / "cpuinfo")
    elif system == "darwin":
        prefix = "hw.optional.arm.FEAT_"
        macos_settings(monkeypatch, {f"{prefix}DotProd": dotprod, f"{prefix}I8MM": i8mm})
    else:
        kernel32 = SimpleNamespace(IsProcessorFeaturePresent={43: dotprod, 66: i8mm}.get)
        monkeypatch.setattr(ctypes, "windll", SimpleNamespace(kernel32=kernel32), raising=False)
    assert target.arm_extensions() == expected


def install_compiler(folder, name, script):
    (folder / name).write_text(f"#!/bin/sh\n{script}\n")
    (folder / name).chmod(0o755)


@pytest.fixture
def only_here(monkeypatch, tmp_path):
    """A folder that holds the only compilers."""
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setitem(sys.modules, "ziglang", None)
    monkeypatch.setattr(compiler, "_predefined_macros", compiler._predefined_macros.__wrapped__)
    return tmp_path


ARM_MACROS = "printf '#define %s 1\\n' LANES __aarch64__ SIMD_NEON SIMD_DOTPROD"


@needs_a_shell
def test_a_compiler_that_lacks_i8mm_still_gives_dot_products(only_here):
    install_compiler(only_here, "cc", f'case "$*" in *i8mm*) exit 1;; esac; {ARM_MACROS}')
    found = CCompiler(target=Target("linux", "arm64", BOTH))
    assert found.instruction_set == "NEON with dot product"
    assert "-march=armv8.2-a+dotprod\n" in found.identity


@needs_a_shell
def test_a_stub_of_a_compiler_is_passed_over_and_else_is_heard(only_here):
    mac = Target("darwin", "arm64")
    install_compiler(only_here, "cc", "echo No developer tools were found. >&2; exit 1")
    with pytest.raises(DeviceError, match="No developer tools"):
        CCompiler(target=mac)
    install_compiler(only_here, "clang", ARM_MACROS)
    assert CCompiler(target=mac).identity.startswith("clang ")


@needs_a_shell
def test_a_compiler_for_another_processor_is_refused(only_here):
    install_compiler(only_here, "cc", ARM_MACROS)
    with pytest.raises(DeviceError, match=r"runs as x86-64, and .* builds for another processor"):
        CCompiler(target=Target("darwin", "x86-64"))


@pytest.mark.parametrize(
    ("system", "architecture", "words"),
    [
        ("linux", "x86-64", ["tested on x86-64 with Linux"]),
        ("linux", "arm64", ["only under emulation"]),
        ("darwin", "arm64", ["only under emulation", "macOS they have only been compiled"]),
        ("win32", "x86-64", ["only under Wine"]),
        ("win32", "arm64", ["only under emulation", "Windows on Arm they have only been compiled"]),
        ("freebsd14", "riscv64", ["never run on riscv64", "never been built for freebsd14"]),
    ],
)
def test_each_target_says_what_has_run(system, architecture, words):
    standing = Target(system, architecture).standing()
    assert all(each in standing for each in words)


@pytest.mark.parametrize(("second", "cores"), [("Efficiency", 6), ("Performance", 18)])
def test_a_macs_efficiency_cores_are_left_out(monkeypatch, tmp_path, second, cores):
    settings = {"hw.nperflevels": 2, "hw.perflevel0.physicalcpu": 6, "hw.perflevel1.name": second}
    macos_settings(monkeypatch, settings | {"hw.perflevel1.physicalcpu": 12})
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "absent")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert host.usable_cores() == cores


@pytest.fixture
def many_cores(monkeypatch, tmp_path):
    macos_settings(monkeypatch, {})
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(48), raising=False)
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")


def test_affinity_limits_the_threads(monkeypatch, many_cores):
    assert host.usable_cores() == 48
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: [0, 2, 4], raising=False)
    assert host.usable_cores() == 3


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "max 100000"}, 48),
        ("0::/my jobs/one", {"my jobs/cpu.max": "400000 100000"}, 4),
        ("3:cpuacct,cpu:/a", {"cpu/cpu.cfs_quota_us": "500", "cpu/cpu.cfs_period_us": "100"}, 5),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 48),
    ],
)
def test_a_quota_limits_the_threads(many_cores, tmp_path, membership, files, cores):
    for name, content in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert host.usable_cores() == cores


def refuse_renames(monkeypatch, times):
    """As Windows does while a file is open."""
    refusals, replace = iter(range(times)), Path.replace

    def refuse(draft, path):
        if next(refusals, None) is not None:
            raise PermissionError(13, "Access is denied")
        return replace(draft, path)

    pretend(monkeypatch, storage, "win32")
    monkeypatch.setattr(storage, "_PAUSES", (0, 0))
    monkeypatch.setattr(Path, "replace", refuse)


def test_windows_gets_time_to_release_a_file(monkeypatch, tmp_path):
    refuse_renames(monkeypatch, 5)
    with pytest.raises(StorageError, match="denied"), storage.atomic_write(tmp_path / "a") as file:
        file.write(b"three refusals")
    with storage.atomic_write(tmp_path / "a") as file:
        file.write(b"two")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"two"]


def test_a_kernel_that_another_process_has_loaded_meanwhile_serves(monkeypatch, tmp_path):
    class Overtaken(FakeCompiler):
        def compile(self, *arguments):
            super().compile(*arguments)
            cache.build(FakeCompiler(tmp_path), tmp_path / "main.c", "text")
            refuse_renames(monkeypatch, 99)

    monkeypatch.setenv("FUCINA_HOME", str(tmp_path))
    assert cache.holds(cache.build(Overtaken(tmp_path), tmp_path / "main.c", "text"))
    with pytest.raises(StorageError):
        cache.build(FakeCompiler(tmp_path), tmp_path / "main.c", "another text")
