"""What `check`, `profile`, `ab` and `audit` work on: a model, a model's shape, or a scene."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fucina.device import Device, open_device
from fucina.errors import InputError
from fucina.evidence import check, limits, stored
from fucina.evidence.check import Result, Task
from fucina.evidence.compile_only import CompileOnly
from fucina.evidence.variants import Choices
from fucina.evidence.workload import Job, Workload
from fucina.storage import expanded


def jobs() -> dict[str, Job]:
    from fucina.llm.evidence.cases import JOB as LLM
    from fucina.splat.evidence import JOB as SPLAT

    return {job.name: job for job in (LLM, SPLAT, limits.JOB)}


@dataclass(frozen=True)
class Target:
    """The options of a command. Those that are None were not given."""

    source: str | None
    shape: str | None = None
    quant: str | None = None
    prompt: int | None = None
    decode: int | None = None
    depth: int | None = None
    batch: int | None = None
    checkpoint: Path | None = None
    max_resolution: int | None = None
    revision: str | None = None

    @property
    def given(self) -> bool:
        return any(value is not None for value in vars(self).values())

    def open(self, device: Device) -> Workload:
        from fucina.splat.evidence import is_scene, open_workload

        if (self.source is None) == (self.shape is None):
            raise InputError("Give a model, a scene's folder or --shape, and only one of them.")
        scene = expanded(self.source or "")
        if self.source and is_scene(scene):
            self._refuse(("quant", "prompt", "decode", "depth", "batch", "revision"), "a scene")
            return open_workload(scene, device, self.checkpoint, self.max_resolution)

        from fucina.llm.evidence.workload import Round, open_model, open_shape
        from fucina.llm.sources import at_revision

        self._refuse(("checkpoint", "max_resolution"), "a language model")
        sizes = {name: getattr(self, name) for name in ("prompt", "decode", "depth", "batch")}
        work = Round(**{name: size for name, size in sizes.items() if size is not None})
        if self.source is not None:
            return open_model(
                str(at_revision(self.source, self.revision)), self.quant, device, work
            )
        self._refuse(("revision",), "a shape")
        return open_shape(self.shape or "", self.quant, device, work)

    def _refuse(self, names: Sequence[str], what: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                flag = "from" if name == "checkpoint" else name.replace("_", "-")
                raise InputError(f"--{flag} does not apply to {what}.")


def choices_for(workload: Workload, flags: Sequence[str] | None) -> Choices:
    job, device = workload.job, workload.device
    return stored.choose(job.name, job.stages(device.backend), device, flags or ())


@dataclass(frozen=True)
class CheckPlan:
    """All that another process needs to list the same tasks."""

    backend: str
    threads: int | None
    choices: dict[str, Choices]
    """For each job that is to be checked."""
    target: Target
    compile_only: bool = False
    kernels_only: bool = False

    def __call__(self) -> tuple[Device, list[Task]]:
        device = CompileOnly() if self.compile_only else open_device(self.backend, self.threads)
        return device, self.tasks(self.target.open(device) if self.target.given else None)

    def run(self, workload: Workload | None) -> list[Result]:
        """Run the tasks in another process, which a kernel may crash."""
        results = check.run_apart(self, self.tasks(workload))
        if all(result.kernels for result in results):  # Else the missing one may have crashed.
            ran = {kernel for result in results for kernel in result.kernels}
            for choices in self.choices.values():
                choices.require_kernels(ran)
        return results

    def tasks(self, workload: Workload | None) -> list[Task]:
        tasks = []
        for name, choices in self.choices.items():
            job = jobs()[name]
            # A shipped case names its own variants, so only edited kernels carry over.
            base = replace(choices, names={})
            tasks += [Task(job, case, base) for case in job.cases(self.backend)]
            for case in workload.cases() if workload and workload.job.name == name else ():
                if case.scope == "kernel" or not (self.kernels_only or self.compile_only):
                    named = replace(case, name=f"its own {case.name}")
                    tasks.append(Task(job, named, choices))
        return tasks
