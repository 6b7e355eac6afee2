"""`--gpu-memory` on the commands, with the simulator as the GPU."""

import json

import pytest

import fucina.device
from fucina.llm.bench.shapes import SHAPES, Shape
from fucina.llm.runtime import loading
from fucina.llm.runtime.loading import LoadSettings
from fucina.llm.server import catalogue
from tests.simulator import SimulatedCuda


@pytest.fixture
def gpu(monkeypatch):
    device = SimulatedCuda()
    for module in (fucina.device, loading, catalogue):
        monkeypatch.setattr(module, "open_device", lambda *_: device)
    return device


@pytest.mark.parametrize(
    "words", [("run", "Hi", "--max-tokens", 1), ("chat",)], ids=["run", "chat"]
)
def test_a_model_too_large_is_refused_or_split_as_the_flags_say(
    command, artifact, gpu, home, words
):
    gpu.free_bytes = lambda: 100_000
    arguments = words[0], artifact, *words[1:], "--threads", 1
    assert "With `--gpu-memory SIZE`" in command(*arguments, "--device", "cuda")[0]
    assert "--gpu-memory" in command(*arguments, "--gpu-memory", "much")[0]
    for flags in ("--device", "auto"), ("--device", "cuda", "--gpu-memory", "8G"):
        status, _, err = command(*arguments, *flags)
        assert not status
        assert "the CPU runs the whole model" in err


def test_bench_reports_the_split_of_a_shape(command, gpu, monkeypatch):
    small = Shape("Small", 2, 32, (1, 1, 32), 4096, 64, False, (4, 2), "qwen3moe")
    monkeypatch.setitem(SHAPES, "small", small)
    sizes = "--prompt", 0, "--decode", 1, "--repeats", 1, "--threads", 1, "--quant", "F16"
    status, out, _ = command("bench", "--shape", "small", *sizes, "--gpu-memory", "20M", "--json")
    assert not status
    results = json.loads(out)["results"]
    assert "the CPU runs the experts of 2 of 2 layers" in results["split"]
    assert results["speeds"]["decode"]["tokens_per_second"] > 0
    assert results["device_bytes_per_second"] is None


def test_served_models_share_the_size_and_are_split_only_alone(artifact, gpu, home, tmp_path):
    other = tmp_path / "other.gguf"
    other.write_bytes(artifact.read_bytes())
    settings = LoadSettings(threads=1, gpu_memory="100K")
    models = catalogue.catalogue([str(artifact), str(other)], settings, None)
    assert models.budget == 100_000
    served = models.find("other")
    with pytest.raises(fucina.errors.CapacityError):
        served.open(models.budget, True)
    runtime = served.open(models.budget, False)
    assert runtime.backend == "cpu"
    runtime.close()
