"""The variants that an audit chose for each device, which later runs start from."""

import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from fucina.device import Device
from fucina.errors import FormatError
from fucina.evidence.variants import Choices, Stage
from fucina.evidence.workload import Job
from fucina.progress import log
from fucina.storage import atomic_write, data_dir

FORMAT_VERSION = 1
MAX_BYTES = 1 << 20

_Devices = dict[str, dict[str, dict[str, str]]]
"""For each device, each job's stages with their variants."""


def choose(job: str, stages: Sequence[Stage], device: Device, flags: Iterable[str] = ()) -> Choices:
    """Return the defaults, overridden by what is stored for this device, and that by `flags`."""
    try:
        stored = _read().get(_key(device), {}).get(job, {})
    except FormatError as error:
        log.warning("%s The default variants are used.", error)
        stored = {}
    offered = {(stage.name, variant.name) for stage in stages for variant in stage.variants}
    if gone := [pair for pair in stored.items() if pair not in offered]:
        log.warning("This release lacks the stored variant %s. Audit again.", _listed(gone))
    kept = dict(pair for pair in stored.items() if pair in offered)
    choices = Choices(stages, kept).with_flags(flags, device.backend)
    if used := [(stage, name) for stage, name in kept.items() if choices[stage] == name]:
        log.info("Variants from an audit: %s (`fucina audit --reset` drops them)", _listed(used))
    return choices


def store(job: Job, device: Device, accepted: Mapping[str, str]) -> dict[str, str]:
    """Add to the job's stored choices, and return them all. A default needs no storing."""
    devices = _read()
    jobs = devices.setdefault(_key(device), {})
    wanted = {**jobs.get(job.name, {}), **accepted}
    jobs[job.name] = names = {
        stage.name: variant.name
        for stage in job.stages(device.backend)
        for variant in stage.variants[1:]
        if wanted.get(stage.name) == variant.name
    }
    _write(devices)
    return names


def reset(device: Device) -> bool:
    """Drop this device's choices, or a file that cannot be read. Tell whether there were any."""
    try:
        devices = _read()
    except FormatError:
        _path().replace(_path().with_suffix(".unreadable"))
        return True
    if jobs := devices.pop(_key(device), {}):
        _write(devices)
    return any(jobs.values())


def _path() -> Path:
    return data_dir("audits") / "variants.json"


def _key(device: Device) -> str:
    return f"{device.backend}: {device.hardware}"


def _listed(pairs: Iterable[tuple[str, str]]) -> str:
    return ", ".join(f"{stage}={name}" for stage, name in pairs)


def _read() -> _Devices:
    path, mend = _path(), "`fucina audit --reset` sets it aside."
    try:
        with path.open("rb") as file:
            content = json.loads(file.read(MAX_BYTES))
        version, devices = content["version"], content["devices"]
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        raise FormatError(f"{path} is damaged; {mend}") from None
    if version != FORMAT_VERSION:
        raise FormatError(f"{path} is from another release of fucina; {mend}")
    if not _holds_names(devices, depth=3):
        raise FormatError(f"{path} is damaged; {mend}")
    return dict(devices)


def _holds_names(value: object, depth: int) -> bool:
    if depth == 0:
        return isinstance(value, str)
    return isinstance(value, dict) and all(_holds_names(v, depth - 1) for v in value.values())


def _write(devices: Mapping[str, object]) -> None:
    with atomic_write(_path()) as file:
        file.write(json.dumps({"version": FORMAT_VERSION, "devices": devices}, indent=1).encode())
