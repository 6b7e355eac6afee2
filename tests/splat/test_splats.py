import dataclasses

import numpy as np
import pytest

from tests.splat.formats.likeness import make_splats


@pytest.mark.parametrize("rows", [[1, 2], slice(1, 3), np.array([False, True, True, False])])
def test_a_selection_is_a_copy(rows):
    splats = dataclasses.replace(make_splats(4), antialiased=True)
    selected = splats.select(rows)
    assert selected.antialiased
    for name, values in selected.arrays().items():
        np.testing.assert_array_equal(values, getattr(splats, name)[1:3])
        assert not np.shares_memory(values, getattr(splats, name))
