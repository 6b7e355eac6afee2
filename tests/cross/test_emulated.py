"""Kernels against their references, on emulated Arm processors and in Wine.

Emulation shows that results are right. It says nothing of speed, and little of memory order.
"""

import signal
from dataclasses import replace

import numpy as np
import pytest

from fucina.errors import DeviceError
from fucina.evidence.limits import multiply_ones
from fucina.llm.bench.random_weights import Shape, random_engine
from fucina.llm.evidence.operations import check_exact_product
from fucina.llm.evidence.patterns import weights
from fucina.llm.formats import FORMATS
from fucina.llm.kernels.operations import Product
from fucina.llm.runtime.memory import Limits
from tests.cross.cases import CASES, EVERY_SOURCE, harness_for, is_among
from tests.cross.device import EmulatedCpu
from tests.cross.machines import MACHINES
from tests.device import test_cpu
from tests.llm.kernels import test_cpu_formats, test_products
from tests.llm.kernels.rig import Rig
from tests.llm.runtime import test_same_bits

slow = pytest.mark.slow
EMULATED = [name for name, machine in MACHINES.items() if machine.emulator]
QUICK = {
    "dotprod": (*EVERY_SOURCE, "products and lookups in F16", "the loss at 7", "resampling"),
    "i8mm": ("every i8", "products and lookups in Q4_K", "a picture of 45"),
}
QUICK_FORMATS = ("Q5_0", "Q6_K", "Q8_0", "IQ2_XXS")
# Arm's sets differ only in their products of bytes, so one for each compiler takes every case.
THOROUGH = ("i8mm", "dotprod-gcc", "windows")


def every_case():
    for name in EMULATED:
        for job, case in CASES:
            label = " ".join([name, case.name, *map("=".join, case.variants.items())])
            quick = is_among(case, QUICK.get(name, ()))
            if quick or name in THOROUGH or is_among(case, ("every", "products and")):
                marks = [] if quick else [slow]
                yield pytest.param(name, job, case, id=label.replace("×", "x"), marks=marks)


def on(*quick):
    machines = [pytest.param(name, marks=[] if name in quick else [slow]) for name in EMULATED]
    return pytest.mark.parametrize("device", machines, indirect=True)


@pytest.mark.parametrize(("device", "job", "case"), list(every_case()), indirect=["device"])
def test_case(device, job, case):
    harness = harness_for(device, job, case)
    case.run(harness)
    assert harness.launched


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in QUICK_FORMATS else [slow])
        for name, each in FORMATS.items()
        if each.quantised
    ],
)
def test_products_have_the_same_bits_in_any_tile_and_on_any_arm(name):
    """The counts take the direct path, whole tiles, and each remainder."""
    results, columns = set(), test_products.awkward_columns(FORMATS[name])
    for threads, machine in enumerate(("armv8", "dotprod", "i8mm"), 1):
        with EmulatedCpu(MACHINES[machine], threads) as device:
            check_exact_product(Rig(device), weights(FORMATS[name], 83, columns), 7)
            rig = Rig(device)
            (affine, _), x = rig.affine(FORMATS[name], 83, columns), rig.normal(12, columns)
            for count in (1, 2, 3, 4, 6, 12):
                rows = []
                for part in np.split(x, len(x) // count):
                    out = rig.output(count, 83)
                    rig.execute(Product(rig.count(count), rig.rows(part), affine, out))
                    rows.append(device.read(out[:count]).tobytes())
                results.add(b"".join(rows))
    assert len(results) == 1


@pytest.mark.parametrize(
    ("machine", "quant", "kv", "experts"),
    [
        ("i8mm", "Q4_0", "f16", False),
        pytest.param("i8mm", "Q8_0", "q8_0", True, marks=slow),
        pytest.param("dotprod", "Q4_K_M", "f16", False, marks=slow),
        pytest.param("i8mm-gcc", "Q4_K_M", "f16", False, marks=slow),
        pytest.param("armv8", "F16", "f32", True, marks=slow),
    ],
)
def test_logits_have_the_same_bits(monkeypatch, machine, quant, kv, experts):
    width = 256 if "K" in quant else 32
    shape = Shape("small", 1, width, (width // 16, 1, 32), width, 333, tied=True)
    shape = replace(shape, experts=(5, 2)) if experts else shape
    text = test_same_bits.TEXT[:140]  # Two segments of attention.
    monkeypatch.setattr(test_same_bits, "TEXT", text)
    limits, rng, runs = Limits(context=512, kv=kv, contexts=8), np.random.default_rng(1), []
    mixed = rng.choice([1, 1, 2, 3, 5, 17, 66], len(text))
    for threads, sizes, others in ((1, [1] * 140, None), (2, [140], None), (3, mixed, rng)):
        with EmulatedCpu(MACHINES[machine], threads) as device:
            engine = random_engine(shape, quant, device, limits)
            runs.append(test_same_bits.logits_by_position(engine, sizes, others))
    assert len({row.tobytes() for row in runs[0].values()}) == len(text)
    for run in runs[1:]:
        assert all(row.tobytes() == runs[0][at].tobytes() for at, row in run.items())


@on("dotprod")
def test_conversions_are_exact_and_exp_is_close(request, device):
    test_cpu.test_conversions_are_exact_and_exp_is_close(request, "device")


@on()
@pytest.mark.parametrize("name", ["Q8_0", "Q2_K", "Q3_K", "IQ4_NL", "IQ2_XXS", "MXFP4"])
def test_the_largest_sums_do_not_overflow(device, name):
    test_cpu_formats.test_the_largest_sums_do_not_overflow(Rig(device), name)


@on()
@pytest.mark.parametrize("count", [1, 19])
def test_a_product_does_not_hide_a_nan(device, count):
    test_products.test_product_does_not_hide_a_nan(Rig(device), count)


@on()
def test_barriers_order_the_phases(device):
    program, values = test_cpu.rotation(device, 1001, 25)
    program.replay()
    assert min(program.time_launches()) > 0
    assert device.read(values).tolist() == test_cpu.rotated(1001, 100)


@pytest.mark.parametrize(("built_for", "older"), [("i8mm", "dotprod"), ("dotprod", "armv8")])
def test_an_older_processor_lacks_the_instructions(monkeypatch, tmp_path, built_for, older):
    """So the newer ones are really used, and the emulator would notice one that strayed."""
    monkeypatch.chdir(tmp_path)  # For a core dump.
    with EmulatedCpu(MACHINES[older], threads=1) as device:
        device.compiler = MACHINES[built_for].compiler
        with pytest.raises(DeviceError, match=f"status {-signal.SIGILL}"):
            device.run(multiply_ones(device, "i8", 1, device.allocate((1,), np.uint32)))
