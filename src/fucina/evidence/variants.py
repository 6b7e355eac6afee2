"""The forms that each stage of a job can take, and a choice among them."""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from pathlib import Path

from fucina.device import Device, Kernel, Launch, Program
from fucina.errors import InputError
from fucina.sizes import format_bytes
from fucina.storage import expanded

SOURCE_SUFFIXES = {"cpu": ".c", "cuda": ".cu", "webgpu": ".wgsl"}
MAX_SOURCE_BYTES = 1 << 20


class Risk(IntEnum):
    """How far a variant's results may be from those of its stage's plainest form."""

    SAME_BITS = 0
    REORDERED_SUMS = 1
    LOWER_PRECISION = 2

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


@dataclass(frozen=True)
class Variant:
    name: str
    risk: Risk
    summary: str


@dataclass(frozen=True)
class Stage:
    """A part of a job that has several forms on one backend. The default is the first."""

    name: str
    variants: tuple[Variant, ...]
    rows: tuple[str, ...]
    """The kernels, copies and host sections whose time it decides, in any of its forms.

    A file that is given for the stage replaces the source of the first.
    """
    option: str = ""
    """The option that chooses it, if it is more than a matter of speed. No audit stores it."""

    def __getitem__(self, name: str) -> Variant:
        for variant in self.variants:
            if variant.name == name:
                return variant
        names = ", ".join(variant.name for variant in self.variants)
        raise InputError(f"On this device the variants of {self.name} are {names}, not {name!r}.")


HOST, IDLE = "host", "idle"
"""A profile's rows for the host's unnamed work, and for the gaps between launches."""

LAUNCH = Stage(
    "launch",
    (
        Variant("replay", Risk.SAME_BITS, "one native call for a whole step"),
        Variant("single", Risk.SAME_BITS, "one native call for each kernel"),
    ),
    (HOST, IDLE),
)
"""A stage of every job. `Choices.record` sees to it."""


@dataclass(frozen=True)
class Edit:
    """A user's own copy of a kernel's source."""

    name: str
    text: str

    @classmethod
    def read(cls, path: Path) -> "Edit":
        try:
            if not path.is_file():
                raise InputError(f"There is no file {path}.")
            with path.open("rb") as file:
                content = file.read(MAX_SOURCE_BYTES + 1)
        except OSError as error:
            raise InputError(f"Could not read {path}: {error.strerror}.") from error
        if len(content) > MAX_SOURCE_BYTES:
            raise InputError(f"{path} is over {format_bytes(MAX_SOURCE_BYTES)}: not a kernel.")
        encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        text = content.decode(encoding, errors="replace")
        if "\0" in text or not text.strip():
            raise InputError(f"{path} is not the source of a kernel: it is empty, or not text.")
        return cls(path.name, text.replace("\r\n", "\n").replace("\r", "\n"))

    def __str__(self) -> str:
        return f"{self.name} (sha256:{hashlib.sha256(self.text.encode()).hexdigest()[:16]})"


@dataclass(frozen=True)
class Choices:
    """One variant for each stage, its default unless `names` has another; and edited kernels."""

    stages: Sequence[Stage]
    names: Mapping[str, str] = field(default_factory=dict)
    edits: Mapping[str, Edit] = field(default_factory=dict)
    """By the name of the kernel."""

    def __post_init__(self) -> None:
        for stage, name in self.names.items():
            self.stage(stage)[name]  # It refuses a stage or a variant that is not there.

    def __getitem__(self, stage: str) -> str:
        return self.names.get(stage) or self.stage(stage).variants[0].name

    def get(self, stage: str) -> str | None:
        """Return the stage's variant, or None if this backend has no such stage."""
        return self[stage] if any(each.name == stage for each in self.stages) else None

    def stage(self, name: str) -> Stage:
        for stage in self.stages:
            if stage.name == name:
                return stage
        names = ", ".join(stage.name for stage in self.stages)
        raise InputError(f"On this device the stages are {names}, not {name!r}.")

    def but(self, names: Mapping[str, str]) -> "Choices":
        """Return these choices, with other variants for some stages."""
        return replace(self, names={**self.names, **names})

    def plainest(self) -> "Choices":
        """Take each stage's last variant, among those that an audit could leave by itself."""
        return self.but(
            {
                stage.name: variant.name
                for stage in self.stages
                for variant in stage.variants
                if variant.risk is not Risk.LOWER_PRECISION and not stage.option
            }
        )

    def with_flags(self, flags: Iterable[str], backend: str) -> "Choices":
        """Apply `stage=name`, `stage=FILE` and `kernel=FILE`, as `--variant` takes them."""
        names, edits = dict(self.names), dict(self.edits)
        for flag in flags:
            key, _, value = (part.strip() for part in flag.partition("="))
            if not key or not value:
                raise InputError(f"A variant is written stage=name or stage=FILE, not {flag!r}.")
            if not names_a_file(flag):
                names[key] = value
                continue
            if not value.endswith(suffix := SOURCE_SUFFIXES[backend]):
                raise InputError(f"A kernel for {backend} is a {suffix} file, not {value}.")
            kernel = self.stage(key).rows[0] if self.get(key) else key
            edits[kernel] = Edit.read(expanded(value))
        return replace(self, names=names, edits=edits)

    def require_kernels(self, names: Collection[str]) -> None:
        """Refuse a file for a kernel that is not among `names`, since it would change nothing."""
        for kernel, edit in self.edits.items():
            if kernel not in names:
                raise InputError(
                    f"{edit.name} is given for {kernel}, but no such kernel runs here. "
                    f"These do: {', '.join(sorted(names))}."
                )

    def described(self) -> dict[str, str]:
        """Return every choice by name, for people and for records."""
        edits = {f"{kernel} source": str(edit) for kernel, edit in self.edits.items()}
        return {stage.name: self[stage.name] for stage in self.stages} | edits

    def risk_against(self, other: "Choices") -> Risk:
        """Return how far the two may differ. An edited kernel is held to reordered sums."""
        risks = [Risk.SAME_BITS if self.edits == other.edits else Risk.REORDERED_SUMS]
        for stage in self.stages:
            if (mine := self[stage.name]) != (theirs := other[stage.name]):
                risks += [stage[mine].risk, stage[theirs].risk]
        return max(risks)

    def record(self, device: Device, launches: Sequence[Launch]) -> Program:
        """Record launches with the edited kernels in place, to be launched the chosen way."""
        if self.edits:
            kernels = {each: self._edited(each) for each in {x.kernel for x in launches}}
            launches = [replace(launch, kernel=kernels[launch.kernel]) for launch in launches]
        if self.get(LAUNCH.name) == "single":
            device.compile(launch.kernel for launch in launches)
            return _OneByOne(device, launches)
        return device.record(launches)

    def _edited(self, kernel: Kernel) -> Kernel:
        if (edit := self.edits.get(kernel.name)) is None:
            return kernel
        return replace(kernel, edited=f'#line 1 "edited {kernel.source.name}"\n{edit.text}\n')


def names_a_file(flag: str) -> bool:
    """No variant's name has a dot or a slash."""
    return any(mark in flag.partition("=")[2] for mark in "./\\")


class _OneByOne(Program):
    def __init__(self, device: Device, launches: Sequence[Launch]) -> None:
        super().__init__(launches)
        self._device = device
        self._programs = [device.record([launch]) for launch in launches]

    def replay(self) -> None:
        for program in self._programs:
            program.replay()

    def time(self, repeats: int = 1) -> float:
        start = self._device.timestamp()
        for _ in range(repeats):
            self.replay()
        return (self._device.timestamp()() - start()) / repeats

    def time_launches(self) -> list[float]:
        return [program.time_launches()[0] for program in self._programs]


def share_out(
    flags: Iterable[str], stages: Mapping[str, Sequence[Stage]], backend: str
) -> dict[str, Choices]:
    """Give each edit to the jobs that have its stage. One that names a kernel goes to all."""
    choices = {job: Choices(own) for job, own in stages.items()}
    for flag in flags:
        if not names_a_file(flag):
            raise InputError(
                f"Every variant is checked, so {flag!r} changes nothing. Here --variant takes "
                "STAGE=FILE; with a model or a scene, it also takes STAGE=NAME."
            )
        owners = [job for job, each in choices.items() if each.get(flag.partition("=")[0])]
        for job in owners or choices:
            choices[job] = choices[job].with_flags([flag], backend)
    return choices
