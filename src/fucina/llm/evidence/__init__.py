"""Language models as a job that `fucina.evidence` can check, profile, compare and audit."""

from fucina.evidence.workload import Job
from fucina.llm.evidence.cases import cases
from fucina.llm.kernels.variants import JOB_NAME, stages

JOB = Job(JOB_NAME, stages, cases)
