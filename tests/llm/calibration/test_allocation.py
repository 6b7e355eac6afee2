from itertools import product

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fucina.llm.calibration.allocation import allocate
from fucina.llm.calibration.guides import rounding_order


@given(
    tensors=st.lists(st.tuples(st.integers(1, 9), st.floats(1e-3, 1e3)), min_size=1, max_size=5),
    spare=st.integers(0, 200),
)
def test_the_choice_fits_and_loses_no_more_than_the_best_one_a_step_smaller(tensors, spare):
    sizes = {n: {bits: bits * rows for bits in range(4)} for n, (rows, _) in enumerate(tensors)}
    costs = {n: {bits: cost / 4**bits for bits in range(4)} for n, (_, cost) in enumerate(tensors)}

    def total(table, choice):
        return sum(table[name][bits] for name, bits in enumerate(choice))

    chosen = list(allocate(sizes, costs, spare).values())
    assert total(sizes, chosen) <= spare
    room = max(spare - max(rows for rows, _ in tensors), 0)
    rivals = [c for c in product(range(4), repeat=len(tensors)) if total(sizes, c) <= room]
    assert total(costs, chosen) <= min(total(costs, rival) for rival in rivals) * (1 + 1e-9)


def test_nothing_is_spent_on_what_saves_nothing():
    sizes = {"a": {"small": 1, "better": 1, "large": 2}}
    assert allocate(sizes, {"a": {"small": 2.0, "better": 1.0, "large": 1.0}}, 9) == {"a": "better"}
    assert allocate({}, {}, 9) == {}


def test_the_loudest_column_is_rounded_first_and_groups_stay_together():
    diagonal = np.random.default_rng(0).random(96)
    diagonal[37] = 100
    order = rounding_order(diagonal)
    assert order[-1] == 37
    assert sorted(order) == list(range(96))
    assert not any(np.ptp(order.reshape(-1, size) // size, axis=1).any() for size in (16, 32))
