"""A model that the GPU cannot hold: what goes to the CPU, and that the results stay the same."""

import functools
from itertools import pairwise

import numpy as np
import pytest

import fucina
from fucina.device import host
from fucina.errors import CapacityError, InputError
from fucina.llm.bench.random_weights import choose_formats
from fucina.llm.bench.shapes import SHAPES
from fucina.llm.compiler.passes import fuse
from fucina.llm.compiler.stages import ExpertsStage, QkvStage
from fucina.llm.families import build_graph
from fucina.llm.gguf import read_gguf
from fucina.llm.kernels import backend_for
from fucina.llm.runtime import loading, parts
from fucina.llm.runtime.engine import Chunk
from fucina.llm.runtime.loading import start_engine
from fucina.llm.runtime.memory import Limits
from fucina.llm.runtime.placement import weights_of
from fucina.llm.runtime.sampling import GREEDY
from fucina.llm.runtime.split import Offload, choose_split, offload_for, splits
from tests.homes import own_home
from tests.llm.checkpoints import VOCABULARY, tiny_checkpoint
from tests.llm.measures import chunked_logits, log_probabilities
from tests.simulator import SimulatedCuda

GB = 10**9
TEXT = np.random.default_rng(0).integers(0, VOCABULARY, 45).tolist()


def tensors(stages):
    return {weight.tensor for stage in stages for weight in weights_of(stage)}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @functools.cache
    def artifact(kind):
        folder = tmp_path_factory.mktemp(kind)
        tiny_checkpoint(kind, folder)
        return read_gguf(fucina.compile(folder, folder / "model.gguf", "F32"))

    return artifact


def test_experts_leave_first_then_layers_and_the_head_last():
    stages = fuse(SHAPES["30b-a3b"].graph())
    order = splits(stages)
    assert all(a.on_cpu < b.on_cpu for a, b in pairwise(order))
    assert [order[i].description for i in (0, 47, 48, 95, 96)] == [
        "the experts of 1 of 48 layers",
        "the experts of 48 of 48 layers",
        "all experts and 1 of 48 layers",
        "all experts and 48 of 48 layers",
        "the whole model",
    ]
    assert order[47].on_cpu == {stage for stage in stages if isinstance(stage, ExpertsStage)}
    with_first_layer = tensors(order[48].on_cpu - order[47].on_cpu)
    assert {name.split(".")[1] for name in with_first_layer} == {"0", "weight"}
    assert set(stages) - order[95].on_cpu == {stages[-1]}


@pytest.mark.parametrize(
    ("room", "words"), [(162, "1 of 32"), (150, "3 of 32"), (1, "32 of 32"), (0, "the whole")]
)
def test_the_least_split_that_fits_is_chosen(room, words):
    stages = fuse(SHAPES["8b"].graph())  # Five in a layer, the lookup, the turns and the head.
    assert choose_split(stages, lambda kept: len(kept) <= room).description.startswith(words)


def test_layers_that_share_keys_and_values_stay_together(tiny):
    artifact = tiny("gemma4")
    stages = fuse(build_graph(artifact.metadata, artifact.tensors, "model"))
    projections = [stage for stage in stages if isinstance(stage, QkvStage)]
    assert len({stage.cache for stage in projections}) < len(projections)
    for split in splits(stages):
        places = {(stage.cache, stage in split.on_cpu) for stage in projections}
        assert len(places) == len(dict(places))


def test_only_auto_or_a_size_allows_a_split():
    assert offload_for("cuda", None, 2) is None
    assert offload_for("auto", None, 2) == Offload(None, 2, auto=True)
    assert offload_for("auto", "8G", 2) == Offload(8 * GB, 2, auto=True)
    assert offload_for("cuda", "8G", None) == Offload(8 * GB, None)
    with pytest.raises(InputError, match="--gpu-memory"):
        offload_for("cpu", "plenty", None)


@pytest.fixture
def lay_out(monkeypatch):
    """Plan a full-size shape for a GPU and a CPU with so much free. Nothing is allocated."""

    def layout(name, offload, gpu_free=80 * GB, cpu_free=64 * GB, context=None, shared=False):
        gpu, graph = SimulatedCuda(132, hopper=True), SHAPES[name].graph()
        gpu.free_bytes, gpu.shares_memory = lambda: gpu_free, shared
        monkeypatch.setattr(host, "available_memory", lambda: cpu_free)
        formats = choose_formats(graph, "Q4_K_M", SHAPES[name])
        limits = Limits(context, offload=offload)
        return parts.Planner(fuse(graph), formats, limits, graph.context).layout(backend_for(gpu))

    return layout


@pytest.mark.parametrize(
    ("name", "budget", "context", "words"),
    [
        ("30b-a3b", 8 * GB, None, "the experts of 31 of 48 layers"),
        ("30b-a3b", 2 * GB, 32768, "all experts and 28 of 48 layers"),
        ("8b", 4 * GB, None, "runs 10 of 32 layers"),
    ],
)
def test_a_split_fills_its_budget_and_no_more(lay_out, name, budget, context, words):
    layout = lay_out(name, Offload(budget, 1), context=context)
    (_, on_cpu), (_, on_gpu) = layout.parts
    assert words in layout.split
    assert budget - 0.45 * GB < on_gpu.total_bytes <= budget
    assert on_cpu.context == on_gpu.context >= (context or 4096)


def test_what_is_free_decides_where_no_size_is_given(lay_out):
    assert lay_out("8b", Offload(None, 1)).split is None
    layout = lay_out("8b", Offload(None, 1), gpu_free=4 * GB)
    assert layout.parts[-1][1].total_bytes < 3.8 * GB
    ((placement, _),) = lay_out("8b", Offload(0, 1)).parts
    assert (placement.backend.device.backend, placement.whole) == ("cpu", True)


def test_refusals_name_the_flag_or_the_device_that_is_short(lay_out):
    with pytest.raises(CapacityError, match=r"needs 5\.\d+ GB.* 4\.00 GB free.*--gpu-memory"):
        lay_out("8b", None, gpu_free=4 * GB)
    with pytest.raises(CapacityError, match=r"The CPU has too little memory.*experts of 31"):
        lay_out("30b-a3b", Offload(8 * GB, 1), cpu_free=4 * GB)


def test_memory_that_the_gpu_shares_with_the_cpu_is_planned_once(lay_out):
    parts = lay_out("8b", Offload(None, 1), gpu_free=4 * GB, cpu_free=7 * GB, shared=True).parts
    assert 5.5 * GB < sum(plan.total_bytes for _, plan in parts) <= 7 * GB
    with pytest.raises(CapacityError, match="The CPU has too little memory"):
        lay_out("8b", Offload(None, 1), gpu_free=4 * GB, cpu_free=4 * GB, shared=True)


@pytest.fixture(params=["simulated", "cuda", pytest.param("webgpu", marks=pytest.mark.slow)])
def gpu(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def split_engine(monkeypatch):
    """A tiny model's scratch outweighs its layers, so these tests name a split, not a size."""

    def start(artifact, gpu, words):
        def named(stages, fits):
            return next(split for split in splits(stages) if split.description == words)

        with monkeypatch.context() as patch:
            patch.setattr(parts, "choose_split", named)
            patch.setattr(parts.Planner, "_fits", lambda *_: False)
            return start_engine(artifact, gpu, Limits(kv="f32", offload=Offload(GB, 1)))

    return start


def assert_close(logits, expected):
    assert np.abs(log_probabilities(logits) - log_probabilities(expected)).max() < 2e-3


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("llama", "1 of 2 layers"),
        ("llama", "2 of 2 layers"),
        pytest.param("gpt_oss", "the experts of 2 of 2 layers", marks=pytest.mark.slow),
        pytest.param("gemma4", "2 of 5 layers", marks=pytest.mark.slow),
        ("qwen35moe", "all experts and 1 of 3 layers"),
    ],
)
def test_a_split_model_agrees_with_an_unsplit_one(tiny, gpu, split_engine, caplog, kind, words):
    chunks = [34, 1, 1, 3, 6]
    expected = chunked_logits(start_engine(tiny(kind), gpu, Limits(kv="f32")), TEXT, chunks)
    with caplog.at_level("INFO", "fucina"):
        engine = split_engine(tiny(kind), gpu, words)
    assert f"the CPU runs {words}" in caplog.text
    assert_close(chunked_logits(engine, TEXT, chunks), expected)

    program = engine.last_program
    theirs = {"cuda": ".cu", "webgpu": ".wgsl"}[gpu.backend]
    assert {launch.kernel.source.suffix for launch in program.launches} == {".c", theirs}
    assert len(program.time_launches()) == len(program.launches)
    assert program.time() > 0


def test_state_on_both_devices_is_forked_saved_and_fed(tiny, gpu, split_engine):
    def next_logits(engine, sequence, token=7, fed=None):
        engine.step([Chunk(sequence, [token], [GREEDY], fed)])
        return engine.logits()

    engine, other = (
        split_engine(tiny("qwen35moe"), gpu, "all experts and 2 of 3 layers") for _ in "ab"
    )
    first = engine.pages.open()
    (drawn,) = engine.step([Chunk(first, TEXT[:34], [GREEDY])])
    fork = engine.state.fork(first, 34)
    saved = [device.read(buffer) for device, buffer in engine.state.parts(first, 34)]
    assert {device.backend for device, _ in engine.state.parts(first, 34)} == {"cpu", gpu.backend}

    expected = next_logits(engine, first, token=drawn + 1, fed=0)
    assert np.array_equal(next_logits(engine, fork, drawn), expected)

    restored = other.pages.open()
    other.state.make_room({restored: 34})
    restored.length = 34
    for (device, buffer), content in zip(other.state.parts(restored, 34), saved, strict=True):
        device.write(buffer, content)
    assert np.array_equal(next_logits(other, restored, drawn), expected)
    elsewhere = split_engine(tiny("qwen35moe"), gpu, "all experts and 1 of 3 layers")
    assert engine.state.describe() == other.state.describe() != elsewhere.state.describe()


def test_loading_with_a_size_splits_and_keeps_one_cached_split(
    tiny, simulated, monkeypatch, tmp_path, caplog
):
    def logits(**settings):
        caplog.clear()
        with fucina.load(tiny("llama").path, "cuda", kv="f32", threads=1, **settings) as model:
            assert len(model.generate(TEXT[:3], max_tokens=3, ignore_eos=True).token_ids) == 3
            plan = model._runtime._loaded().engine.plan
            return model.logits(TEXT[:6]), plan.total_bytes - plan.kv_bytes, model.device

    cached = own_home(monkeypatch, tmp_path) / "cache" / "deployments"
    monkeypatch.setattr(loading, "open_device", lambda *_: simulated)
    caplog.set_level("INFO", "fucina")
    expected, needed, _ = logits(gpu_memory="1G")
    assert "Split" not in caplog.text
    (whole,) = cached.glob("*.bin")
    for words in "1 of 2 layers", "2 of 2 layers", "the whole model":
        actual, needed, device = logits(gpu_memory=needed)  # No room for keys and values.
        assert f"the CPU runs {words}" in caplog.text
        assert_close(actual, expected)
        assert len(list(cached.glob("*-part-*.bin"))) == 2
    assert device == "cpu"
    assert whole.exists()
