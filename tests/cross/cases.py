"""The cases of `fucina check`, and a few of them that between them use every C source."""

from fucina.evidence import limits
from fucina.evidence.harness import Harness
from fucina.evidence.variants import Choices
from fucina.llm.evidence import cases as llm
from fucina.splat.evidence import cases as splat

CASES = [(job, case) for job in (limits.JOB, llm.JOB, splat.JOB) for case in job.cases("cpu")]

# The starts of their names.
EVERY_SOURCE = (
    *("the bandwidth", "every i8", "products and lookups in Q4_K", "turns", "blend"),
    *("projection (rms norm of 256, query F16", "attention (4 on", "delta rule", "sample"),
    "experts (rms norm of 160, router F32 7×160, gate Q4_0",
    *("randomise", "quantiser: second", "quantiser: Cholesky", "quantiser: IQ4_XS"),
    *("a whole step", "a mask and an exposure"),
)


def is_among(case, starts):
    return case.name.startswith(starts) and not case.variants


def harness_for(device, job, case):
    return Harness(device, Choices(job.stages("cpu"), case.variants))
