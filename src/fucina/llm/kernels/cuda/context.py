"""What the lowering of every operation works with."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from fucina.device import Buffer, Contract, Kernel
from fucina.device.contract import Operand
from fucina.device.cuda import Gpu
from fucina.device.kernel import Constant
from fucina.evidence.variants import Choices
from fucina.llm.kernels.backend import Workspace

ARRIVAL_COUNTERS = 16384


@dataclass(frozen=True)
class Context:
    gpu: Gpu
    workspace: Workspace
    arrivals: Buffer
    """Counters by which the blocks that share a sum find their last. Zero between launches."""
    deterministic: bool
    choices: Choices


def kernel(contract: Contract, source: str | None = None, /, **constants: Constant) -> Kernel:
    """Return the kernel in `source`, by default the file that is named after it."""
    path = Path(__file__).with_name(source or f"{contract.name}.cu")
    return Kernel(contract, path, {"STARTS_EARLY": True, **constants})


@cache
def extended(contract: Contract, operand: Operand, present: bool) -> Contract:
    """Add an operand that few models have. Even absent, it would move every other's arguments."""
    return replace(contract, operands=(*contract.operands, operand)) if present else contract
