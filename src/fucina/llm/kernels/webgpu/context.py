"""What the lowering of every operation works with."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fucina.device import Contract, Kernel, reads
from fucina.device.kernel import Constant
from fucina.device.webgpu import WebGpu
from fucina.evidence.variants import Choices
from fucina.llm.kernels.backend import Workspace

COUNT = reads("count", np.int32, (1,))
POSITIONS = reads("positions", np.int32, ("capacity",))
SEQUENCES = reads("sequences", np.int32, ("capacity",))


@dataclass(frozen=True)
class Context:
    gpu: WebGpu
    workspace: Workspace
    deterministic: bool
    choices: Choices


def kernel(contract: Contract, /, **constants: Constant) -> Kernel:
    """Return the kernel in the file that is named after it."""
    return Kernel(contract, Path(__file__).with_name(f"{contract.name}.wgsl"), constants)


def power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()
