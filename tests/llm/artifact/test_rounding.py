import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from fucina.errors import NumericalError
from fucina.llm.artifact import presets
from fucina.llm.artifact.rounding import convert, decode
from fucina.llm.formats import BF16, F16, F32, Q4_0, Q8_0

WRITABLE = [F32, F16, BF16, Q8_0, Q4_0]


def ours(values, format):
    return convert(np.asarray(values, np.float32).view(np.uint8), F32, format, "The tensor")


def reference(values, format):
    kind = gguf.GGMLQuantizationType[format.name]
    return gguf.quantize(np.asarray(values, np.float32), kind).view(np.uint8)


@pytest.mark.parametrize("format", WRITABLE, ids=str)
def test_random_weights_round_to_the_reference_bits(format):
    random = np.random.default_rng(0)
    values = random.standard_normal((512, 256)) * 10 ** random.uniform(-9, 3, (512, 1))
    assert np.array_equal(ours(values, format), reference(values, format))


@pytest.mark.parametrize("format", [Q8_0, Q4_0], ids=str)
@given(halves=arrays(np.int16, (2, 32), elements=st.integers(-254, 254)), nudge=st.integers(-1, 1))
def test_ties_and_their_neighbours_round_to_the_reference_bits(format, halves, nudge):
    values = halves.astype(np.float32) / (2 if format == Q8_0 else 32)
    values = np.where(values != 0, np.nextafter(values, values + nudge), values)
    values[0, 5] = 127 if format == Q8_0 else -8  # This block's scale is exactly 1.
    assert np.array_equal(ours(values, format), reference(values, format))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", [Q8_0, Q4_0], ids=str)
@pytest.mark.parametrize("value", [0.0, -0.0, 1e-44, -1e-38])
def test_vanishing_blocks_come_back_as_zero(format, value):
    assert not decode(ours(np.full((1, 32), value), format), format).any()


@pytest.mark.parametrize(
    ("format", "fits", "overflows"),
    [(F16, 65519, 65520), (BF16, 3.39e38, 3.4e38), (Q8_0, 8.32e6, 8.33e6), (Q4_0, 524e3, 525e3)],
    ids=str,
)
def test_overflow_is_an_error_and_all_below_it_is_finite(format, fits, overflows):
    assert np.isfinite(decode(ours(np.full((1, 32), -fits), format), format)).all()
    with pytest.raises(NumericalError, match=f"The tensor holds .* too large for {format}"):
        ours(np.full((1, 32), -overflows), format)


@pytest.mark.parametrize("format", WRITABLE, ids=str)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_weights_are_an_error(format, value):
    values = np.ones((2, 32))
    values[1, 7] = value
    with pytest.raises(NumericalError, match="The tensor holds NaN or infinity"):
        ours(values, format)


def test_presets_have_the_numbers_that_llama_cpp_gives_them():
    theirs = {kind.name.partition("_")[2]: kind.value for kind in gguf.LlamaFileType}
    assert presets.FILE_TYPES.items() <= theirs.items()
