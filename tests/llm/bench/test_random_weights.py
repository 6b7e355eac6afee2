from dataclasses import replace

import numpy as np
import pytest

from fucina.llm.bench import random_weights
from fucina.llm.bench.shapes import SHAPES
from fucina.llm.formats import FORMATS
from fucina.llm.kernels import reference
from fucina.llm.kernels.cuda import layout
from fucina.llm.runtime.engine import Chunk
from fucina.llm.runtime.memory import Limits


@pytest.mark.parametrize(("name", "gigabytes"), [("1.7b", 1.05), ("8b", 4.91), ("30b-a3b", 18.55)])
def test_q4_k_m_shapes_have_the_size_of_llama_cpps_files(name, gigabytes):
    shape = SHAPES[name]
    graph = shape.graph()
    formats = random_weights.choose_formats(graph, "Q4_K_M", shape)
    size = sum(formats[name].row_bytes(np.prod(dims)) for name, dims in graph.weights.items())
    assert size / 1e9 == pytest.approx(gigabytes, abs=0.005)


@pytest.mark.parametrize("weight_format", FORMATS.values(), ids=str)
def test_random_weights_are_centred_and_keep_activations_near_one(weight_format):
    low, high = random_weights.byte_bounds(weight_format, 1024)
    noise = np.random.default_rng(0).integers(0, 256, low.shape, np.uint8)
    values = reference.weight_values(weight_format, low ^ (noise & (low ^ high))) * 1024**0.5
    assert abs(values.mean()) < 0.03
    assert 0.5 < values.std() < 1.5


@pytest.mark.parametrize("weight_format", FORMATS.values(), ids=str)
def test_the_cuda_layout_only_moves_the_bits_that_may_be_random(weight_format):
    low, high = random_weights.byte_bounds(weight_format, 512)
    flips = np.random.default_rng(0).integers(0, 256, low.shape, np.uint8) & (low ^ high)
    first, last, between = (layout.pack(weight_format, rows) for rows in (low, high, low ^ flips))
    assert not ((first ^ between) & ~(first ^ last)).any()
    assert np.bitwise_count(first ^ between).sum() == np.bitwise_count(flips).sum()


@pytest.mark.parametrize(
    "smaller",
    [
        {"width": 256, "heads": (2, 1, 128), "hidden": 32},
        pytest.param({"hidden": 256}, marks=pytest.mark.slow),
    ],
    ids=["narrow", "full-width"],
)
def test_random_weights_spread_tokens_over_all_experts_in_every_layer(cpu, smaller):
    shape = replace(SHAPES["30b-a3b"], vocabulary=8192, **smaller)
    quant = "Q4_0" if shape.hidden % 256 else "Q4_K_M"
    engine = random_weights.random_engine(shape, quant, cpu, Limits(context=512))
    engine.step([Chunk(engine.pages.open(), list(range(512)))])
    loads = []
    for launch in engine.last_program.launches:
        cpu.run(launch)
        if launch.kernel.name == "route":
            chosen = np.argsort(-cpu.read(launch.buffers["scores"]))[:, :8]
            loads.append(np.bincount(chosen.ravel(), minlength=128))
    busiest = np.sort(loads)[:, -8:].sum(axis=1) / (512 * 8)
    print(
        f"Fewest experts used: {np.count_nonzero(loads, axis=1).min()}; top 8: {busiest.max():.0%}"
    )
    assert len(loads) == 48
    assert np.count_nonzero(loads, axis=1).min() >= 126
    assert busiest.max() < 0.2
