import numpy as np
import pytest

from fucina.llm.formats import FORMATS
from fucina.llm.kernels import reference
from fucina.llm.kernels.blocks import CODINGS, grid, split_blocks
from tests.llm.kernels.rig import random_blocks


@pytest.mark.parametrize("name", CODINGS)
def test_fields_give_the_values_that_gguf_reads(name):
    blocks = random_blocks(np.random.default_rng(0), FORMATS[name], 5, 768)
    coding, fields = CODINGS[name], split_blocks(FORMATS[name], blocks)

    def spread(per_block, per_group):
        factors = 1 if per_group is None else np.repeat(per_group, coding.group, axis=-1)
        return per_block.astype(np.float32)[..., None] * factors

    scales, steps = fields.scales, fields.codes.astype(np.float32) - coding.zero
    assert fields.codes.max() == (255 if coding.on_grid else 2**coding.bits - 1)
    if coding.levels:
        steps = np.array(coding.levels, np.float32)[fields.codes]
    if coding.on_grid:
        negative = np.unpackbits(fields.signs, axis=-1, bitorder="little")
        steps = grid()[fields.codes].reshape(negative.shape) * np.where(negative, -1, 1) / 8
    if coding.power_of_two:
        scales = 2.0 ** (scales - 128.0)
    values = spread(scales, fields.group_scales) * steps
    if coding.has_minimum:
        values += spread(fields.minimums, fields.group_minimums)
    assert np.array_equal(values.reshape(5, -1), reference.weight_values(FORMATS[name], blocks))
