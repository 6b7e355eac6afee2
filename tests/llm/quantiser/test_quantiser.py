import gguf
import numpy as np
import pytest

from fucina.device.cpu import CpuDevice
from fucina.device.cpu.memory import lend
from fucina.evidence.harness import Harness
from fucina.llm.artifact.rounding import decode
from fucina.llm.formats import IQ4_NL, IQ4_XS, Q4_1, Q4_K, Q5_0, Q5_1, Q6_K
from fucina.llm.kernels.blocks import split_blocks
from fucina.llm.quantiser import SEARCHED, Guide, Quantiser, cases, reference
from fucina.llm.quantiser.contracts import SPAN
from fucina.llm.quantiser.packing import join_blocks

# The squared error of `normal(512)`, per thousand, that llama.cpp's own quantiser gives.
THEIR_ERRORS = {"Q2_K": 88.06, "Q3_K": 22.44, "Q4_K": 5.051, "Q5_K": 1.287, "Q6_K": 0.3108}
THEIR_ERRORS |= {"IQ4_NL": 5.717, "IQ4_XS": 5.805}
QUICK = (Q4_K, IQ4_NL)  # Between them, they take both sides of each switch in the kernel.


@pytest.fixture(scope="module")
def single():
    with CpuDevice(threads=1) as device:
        yield device


def normal(rows, columns=256):
    return np.random.default_rng(0).standard_normal((rows, columns), np.float32)


def rounded(device, values, format, guide=None):
    return decode(Quantiser(device).quantise(values, format, guide or Guide()).rows(), format)


def with_feedback(quantiser, inputs):
    matrix = np.zeros((1, *inputs.shape[1:] * 2), np.float32)
    spans = np.array([(0, 0, len(inputs))], SPAN)
    factors = np.ones(len(inputs), np.float32)
    quantiser.add_moments(matrix, lend(inputs), factors, spans)
    order = np.arange(inputs.shape[1], dtype=np.int32)
    triangle = quantiser.factor(matrix[0], matrix[0].diagonal() * np.float32(1.01), order)
    return Guide(triangle.diagonal().copy(), order, triangle, probes=9)


@pytest.mark.parametrize("columns", [32, 96, 224])
@pytest.mark.parametrize("check", [cases.check_gram, cases.check_factor])
@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_moments_and_their_factors(request, backend, check, columns):
    check(Harness(request.getfixturevalue(backend)), columns)


@pytest.mark.parametrize(
    ("format", "feedback"), [*((f, False) for f in SEARCHED), *((f, True) for f in QUICK)], ids=str
)
def test_codes_are_the_nearest_and_losses_are_true(single, format, feedback):
    cases.check_quantise(Harness(single), format, feedback)


@pytest.mark.slow
@pytest.mark.parametrize("format", SEARCHED, ids=str)
@pytest.mark.parametrize("feedback", [False, True])
@pytest.mark.parametrize("backend", ["cpu", "avx2", "portable"])
def test_so_they_are_with_every_instruction_set(request, backend, format, feedback):
    cases.check_quantise(Harness(request.getfixturevalue(backend)), format, feedback, rows=65)


def test_so_they_are_in_portable_c(portable):
    cases.check_quantise(Harness(portable), IQ4_XS, feedback=False, rows=1)


@pytest.mark.parametrize("format", SEARCHED, ids=str)
def test_joining_undoes_splitting(format):
    rows = np.random.default_rng(0).integers(256, size=(3, format.row_bytes(512)), dtype=np.uint8)
    assert np.array_equal(join_blocks(format, split_blocks(format, rows)), rows)


@pytest.mark.parametrize("format", SEARCHED, ids=str)
def test_the_search_loses_less_than_llama_cpp(single, format):
    values = normal(512)
    if format.name in THEIR_ERRORS:
        theirs = THEIR_ERRORS[format.name] / 1000
    else:
        kind = gguf.GGMLQuantizationType[format.name]
        theirs = np.square(gguf.dequantize(gguf.quantize(values, kind), kind) - values).mean()
    assert np.square(rounded(single, values, format) - values).mean() < theirs


@pytest.mark.parametrize("format", SEARCHED, ids=str)
def test_odd_weights_come_back_finite_and_near(single, format):
    spike = np.zeros(256, np.float32)
    spike[77] = -3
    noise = normal(1)[0]
    rows = [0 * noise, 1e-42 * noise, 0 * noise + 0.5, 0 * noise - 0.5, spike, noise + 40]
    values = np.array(
        [*rows, 2e-4 * noise, 65000 * np.sign(noise), noise * 10.0 ** (noise - 3)], "f4"
    )
    errors = np.abs(rounded(single, values, format) - values).max(axis=1)
    assert not errors[0]
    assert errors[1] < 1e-6
    assert (errors[2:] <= 0.4 * np.abs(values[2:]).max(axis=1)).all()


@pytest.mark.parametrize("format", [Q4_1, Q5_0, Q5_1, Q6_K], ids=str)
def test_important_columns_are_rounded_more_closely(single, format):
    values, importance = normal(256), np.ones(256, np.float32)
    importance[::32] = 1000
    errors = np.square(rounded(single, values, format, Guide(importance)) - values)
    assert errors[:, ::32].mean() < 0.3 * errors.mean()


@pytest.mark.parametrize("format", QUICK, ids=str)
def test_feedback_cancels_errors_in_the_same_bits_at_any_thread_count(single, cpu, format):
    random = np.random.default_rng(1)
    inputs = random.standard_normal((700, 256), "f4") * np.arange(1, 257, dtype="f4") ** -0.7
    inputs = inputs @ random.standard_normal((256, 256), "f4")
    values = normal(100)
    one, three = (
        rounded(d, values, format, with_feedback(Quantiser(d), inputs)) for d in (single, cpu)
    )
    assert np.array_equal(one, three)
    matrix = reference.moments(inputs, np.ones(len(inputs)))
    plain = reference.losses(values, rounded(single, values, format), matrix).sum()
    assert reference.losses(values, one, matrix).sum() < 0.2 * plain
