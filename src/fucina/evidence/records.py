"""Versioned JSON that says what ran, where, and with what result. It names no path and no host."""

import hashlib
import json
import math
import os
import re
import subprocess
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any, Literal

from fucina.device import Device
from fucina.evidence.contention import Contention
from fucina.evidence.variants import Choices
from fucina.evidence.workload import Scope, Subject, Workload
from fucina.version import VERSION

FORMAT, FORMAT_VERSION = "fucina record", 1
_PACKAGE = Path(__file__).parent.parent
_CODE = {".py", ".c", ".h", ".cu", ".wgsl"}
_FOLDERS = re.compile(r"(?<![\w./])(?:[A-Za-z]:|~)?(?:[/\\][^/\\\s'\":]+)+[/\\]")

Kind = Literal["check", "bench", "profile", "ab", "audit"]


@dataclass(frozen=True)
class Machine:
    backend: str
    hardware: str
    driver: str | None
    """None where no real hardware of this backend ran the kernels."""
    compiler: str

    @classmethod
    def of(cls, device: Device) -> "Machine":
        # A C compiler's identity lists its macros. Clang names itself in its version; GCC does not.
        identity = device.toolchain
        version = re.search(r'#define __VERSION__ "(.*?)"', identity)
        compiler = version[1] if version else identity.partition("\n")[0]
        if version and "lang" not in compiler:
            compiler = f"GCC {compiler}"
        return cls(device.backend, device.name, device.driver, without_folders(compiler))


@dataclass(frozen=True)
class Build:
    version: str
    commit: str | None
    """Known in a checkout. It ends in `+edits` if the package's files differ from it."""
    sources: str
    """A digest of the package's code, which an installed package has too."""


@cache
def this_build() -> Build:
    digest = hashlib.sha256()
    for path in sorted(path for path in _PACKAGE.rglob("*") if path.suffix in _CODE):
        digest.update(path.relative_to(_PACKAGE).as_posix().encode() + b"\0")
        digest.update(hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).digest())
    # An environment may lie inside the checkout of some other project.
    commit = _git("ls-files", "version.py") and _git("rev-parse", "HEAD")
    if commit and _git("status", "--porcelain", "."):
        commit += "+edits"
    return Build(VERSION, commit or None, f"sha256:{digest.hexdigest()}")


@dataclass(frozen=True)
class Record:
    """Its fields, and those of the dataclasses among its results, are the stored format's keys."""

    kind: Kind
    scope: Scope
    machine: Machine
    variants: Mapping[str, Mapping[str, str]]
    """For each job that took part, the choices that it started from."""
    subject: Subject | None
    results: Any
    contention: Contention | None = None
    fucina: Build = field(default_factory=this_build)
    date: str = field(default_factory=lambda: f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}")

    def heading(self) -> list[str]:
        """Return lines that say what ran, and where."""
        lines = [f"{self.machine.backend}: {self.machine.hardware}"]
        if subject := self.subject:
            settings = "".join(f", {key} {value}" for key, value in subject.settings.items())
            lines.insert(0, f"{subject.name}{settings}, {subject.weights} weights")
            for choices in self.variants.values():
                lines.append("Variants: " + ", ".join(f"{k}={v}" for k, v in choices.items()))
        return lines

    def to_json(self) -> str:
        content = {"format": FORMAT, "version": FORMAT_VERSION, **asdict(self)}
        return json.dumps(_tidy(content), indent=1, allow_nan=False)


def record_of(
    kind: Kind, workload: Workload, choices: Choices, results: object, contention: Contention
) -> Record:
    machine, variants = Machine.of(workload.device), {workload.job.name: choices.described()}
    return Record(kind, "whole model", machine, variants, workload.subject, results, contention)


def without_folders(text: str) -> str:
    """Cut the paths in a message down to their last names."""
    home = os.path.join(Path.home(), "")  # noqa: PTH118 (it ends in a separator)
    return _FOLDERS.sub("", text.replace(home, "~/"))  # A home's name may have spaces.


def _tidy(value: Any) -> Any:
    """Six digits are more than any timing has. JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: _tidy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_tidy(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.6g}") if math.isfinite(value) else None
    return value


def _git(*arguments: str) -> str:
    try:
        command = ["git", "--no-optional-locks", "-C", str(_PACKAGE), *arguments]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except OSError:
        return ""
    return "" if result.returncode else result.stdout.strip()
