import numpy as np
import pytest

from fucina.errors import CapacityError, InputError, NumericalError, UnsupportedError
from fucina.llm.bench.random_weights import random_engine
from fucina.llm.bench.shapes import SHAPES, Shape
from fucina.llm.runtime.engine import Chunk
from fucina.llm.runtime.memory import Limits
from fucina.llm.runtime.sampling import GREEDY, Draw, Sampler, Sampling

SMALL = Shape("small", 2, 64, (4, 2, 16), 160, 384)
PAGE_BYTES = 2 * 2 * 2 * 32 * 16 * 2


def test_each_draw_has_its_own_settings_biases_and_mask(device):
    engine = random_engine(SMALL, "Q8_0", device, Limits(context=256))
    mask = np.zeros(12, np.uint32)
    mask[10] = 1 << 3
    favour = [Sampler(Sampling(logit_bias={0: -1, token: 100}), ()).draw() for token in (7, 383)]
    draws = [favour[0], GREEDY, Draw(Sampling(temperature=1), 0.5, mask=mask), favour[1]]
    drawn = engine.step([Chunk(engine.pages.open(), [1, 2, 3], [draw]) for draw in draws])
    assert drawn == [7, engine.logits()[1].argmax(), 323, 383]


def test_every_size_of_step_fits_the_planned_scratch(device):
    engine = random_engine(Shape("wide", 1, 2048, (2, 1, 16), 32, 384), "Q8_0", device, Limits(64))
    buckets = engine.placement.backend.buckets
    for size in [(a, b) for a in buckets for b in buckets if b <= min(a, engine.max_outputs)]:
        step = engine.parts[0].step(size)
        step.lower(engine.stages)
        assert 0 < step.buffer_bytes + step.workspace_bytes <= engine.plan.scratch_bytes


def test_a_step_that_fails_leaves_its_sequences_as_they_were(cpu):
    engine = random_engine(SMALL, "Q8_0", cpu, Limits(context=40))
    sequence, fresh = engine.pages.open(), engine.pages.open()
    engine.step([Chunk(sequence, [1, 2, 3])])
    with pytest.raises(NumericalError, match="every token is forbidden"):
        engine.step([Chunk(sequence, [9, 9], [Draw(Sampling(), mask=np.zeros(12, np.uint32))])])
    with pytest.raises(CapacityError, match="41 tokens is past the context of 40"):
        engine.step([Chunk(sequence, [9] * 38)])
    engine.step([Chunk(sequence, [4], [GREEDY]), Chunk(fresh, [1, 2, 3, 4], [GREEDY])])
    assert np.array_equal(*engine.logits())


@pytest.mark.parametrize("name", ["cpu", "cuda"])
def test_pages_past_two_to_the_31_elements_hold_the_same_values(request, name):
    device = request.getfixturevalue(name)
    pages = 2**32 // PAGE_BYTES + 8
    if device.free_bytes() < 1.2 * pages * PAGE_BYTES:
        pytest.skip("needs 5 GB of free memory, of which it uses little")
    engine = random_engine(SMALL, "Q8_0", device, Limits(context=128, contexts=pages // 4))
    results = []
    for first_page in (0, pages - 4):
        engine.pages.high_water = first_page
        sequence = engine.pages.open()
        engine.step([Chunk(sequence, list(range(70)))])
        engine.step([Chunk(sequence, [5], [GREEDY])])
        assert min(sequence.pages) == first_page
        results.append(engine.logits())
    assert np.array_equal(*results)


def test_the_default_context_is_what_memory_holds(cpu, monkeypatch):
    plan = random_engine(SMALL, "Q8_0", cpu, Limits()).plan
    assert plan.context == 131072
    free = plan.weight_bytes + plan.scratch_bytes + 1000 * PAGE_BYTES
    monkeypatch.setattr(cpu, "free_bytes", lambda: free)
    plan = random_engine(SMALL, "Q8_0", cpu, Limits()).plan
    assert 900 * 32 <= plan.context <= 1000 * 32
    assert plan.weight_bytes + plan.scratch_bytes + plan.kv_bytes <= free
    with pytest.raises(CapacityError, match=r"context of 64,000 tokens.*Use a context of 3\d,\d+ "):
        random_engine(SMALL, "Q8_0", cpu, Limits(context=64000))


def test_a_model_past_the_memory_is_refused_before_any_is_taken(cpu, monkeypatch):
    monkeypatch.setattr(cpu, "free_bytes", lambda: 4 * 10**9)
    monkeypatch.setattr(cpu, "allocate", None)
    with pytest.raises(CapacityError, match=r"needs 5\.\d+ GB .* has 4\.00 GB free. Use a smaller"):
        random_engine(SHAPES["8b"], "Q4_K_M", cpu, Limits())


def test_impossible_limits_are_refused(cpu):
    for limits in ({"context": 0}, {"context": 1.5}, {"kv": "f8"}, {"kv": None}):
        with pytest.raises(InputError, match=next(iter(limits))):
            Limits(**limits)
    with pytest.raises(InputError, match="131,073 tokens is more than this model's 131,072"):
        random_engine(SMALL, "Q8_0", cpu, Limits(context=131073))
    with pytest.raises(UnsupportedError, match="heads of 20 elements"):
        random_engine(Shape("odd", 1, 64, (2, 2, 20), 64, 10), "F16", cpu, Limits())
