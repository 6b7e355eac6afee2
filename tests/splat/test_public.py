"""What `fucina.splat` exports must keep working, so it grows only on purpose."""

import dataclasses
import inspect

import numpy as np
import pytest

from fucina import splat
from tests.splat.formats.likeness import make_splats

ARGUMENTS = {
    "load": "path",
    "rasterize": "means scales quats opacities sh * world_to_camera intrinsics width height "
    "antialias device threads",
    "train": "scene output * steps max_splats seed max_resolution hold_out exposure antialias "
    "image_cache frames export upright view port resume overwrite device threads variants",
}
ATTRIBUTES = {
    "Frame": "backward image",
    "Splats": "antialiased arrays finite means opacities quats scales select sh",
    "TrainingResult": "exports path seconds splats steps",
}


def test_nothing_else_is_exported():
    assert sorted(splat.__all__) == sorted(ARGUMENTS | ATTRIBUTES)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_the_functions_keep_their_arguments(name):
    parameters = inspect.signature(getattr(splat, name)).parameters.values()
    by_place = " ".join(each.name for each in parameters if each.kind is not each.KEYWORD_ONLY)
    by_name = " ".join(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)
    assert " * ".join(filter(None, (by_place, by_name))) == ARGUMENTS[name]


@pytest.mark.parametrize("name", ATTRIBUTES)
def test_the_classes_keep_their_attributes(name):
    kind = getattr(splat, name)
    names = {*dir(kind), *inspect.get_annotations(kind)}
    assert " ".join(sorted(each for each in names if each[0] != "_")) == ATTRIBUTES[name]


@pytest.mark.parametrize("rows", [[1, 2], slice(1, 3), np.array([False, True, True, False])])
def test_a_selection_is_a_copy(rows):
    splats = dataclasses.replace(make_splats(4), antialiased=True)
    selected = splats.select(rows)
    assert selected.antialiased
    for name, values in selected.arrays().items():
        np.testing.assert_array_equal(values, getattr(splats, name)[1:3])
        assert not np.shares_memory(values, getattr(splats, name))
