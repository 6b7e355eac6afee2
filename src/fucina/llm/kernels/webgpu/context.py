"""What the lowering of every operation works with."""

from dataclasses import dataclass
from pathlib import Path

from fucina.device import Contract, Kernel
from fucina.device.kernel import Constant
from fucina.device.webgpu import WebGpu
from fucina.evidence.variants import Choices
from fucina.llm.kernels.backend import Workspace
from fucina.llm.kernels.operations import KvLayer


@dataclass(frozen=True)
class Context:
    gpu: WebGpu
    workspace: Workspace
    deterministic: bool
    choices: Choices


def kernel(contract: Contract, /, **constants: Constant) -> Kernel:
    """Return the kernel in the file that is named after it."""
    return Kernel(contract, Path(__file__).with_name(f"{contract.name}.wgsl"), constants)


def pool_constants(kv: KvLayer) -> dict[str, Constant]:
    """`pages.wgsl` sees the pool as words, so it needs the width of an element."""
    return {"KV_BITS": 8 * kv.pool.dtype.itemsize}


def power_of_two(least: int) -> int:
    """Return the first that is `least` or more."""
    return 1 << max(least - 1, 0).bit_length()
