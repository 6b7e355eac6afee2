"""The splat job, as `fucina check`, `profile`, `ab` and `audit` see it."""

from fucina.splat.evidence.cases import JOB
from fucina.splat.evidence.workload import open_workload
from fucina.splat.scenes import is_scene

__all__ = ["JOB", "is_scene", "open_workload"]
