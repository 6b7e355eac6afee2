"""On Hopper a launch starts while the one before still runs, which the simulator never does.

So each kernel is run up to its wait, with all that another launch may write out of its reach.
"""

import pytest

from tests.llm.kernels.cuda_operations import operations, rarer_operations
from tests.llm.kernels.rig import Rig
from tests.simulator import KernelFaultError, SimulatedCuda

STEP = {"count", "positions", "sequences", "rows", "page_table"}
WEIGHTS = {f"{kind}{i}" for kind in ("weights", "bias") for i in range(3)}
WEIGHTS |= {"norm_weight", "norm_bias", "query_weight", "key_weight", "factor", "expert_scales"}


def readable(launch):
    constants = launch.kernel.constants
    # The router ended before the gated product let the one after it start.
    follows_gate = constants.get("ROUTED") and not constants["GATED"]
    return STEP | WEIGHTS | ({"scores"} if follows_gate else set())


@pytest.fixture
def rig():
    return Rig(SimulatedCuda(hopper=True))


@pytest.mark.parametrize("make", [operations, rarer_operations])
def test_simulated_kernels_read_only_weights_and_the_step_before_their_wait(rig, make):
    for operation in make(rig):
        for launch in rig.backend.lower(operation, rig.allocate):
            rig.device.check_start(launch, readable(launch))


def test_the_simulator_reports_an_early_read(rig):
    (product,) = rig.backend.lower(next(rarer_operations(rig)), rig.allocate)
    with pytest.raises(KernelFaultError, match="matvec: an access before the wait"):
        rig.device.check_start(product, STEP)
    rig.device.check_start(product, STEP | WEIGHTS)
