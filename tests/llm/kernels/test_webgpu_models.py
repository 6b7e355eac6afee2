"""Whole models on the WebGPU backend, against the CPU."""

import numpy as np
import pytest

import fucina
from fucina.errors import CapacityError
from fucina.evidence.limits import Limits as DeviceLimits
from fucina.evidence.profile import profile
from fucina.evidence.variants import Choices, Risk
from fucina.llm.artifact import rounding
from fucina.llm.bench.random_weights import random_engine
from fucina.llm.bench.shapes import Shape
from fucina.llm.evidence.cases import JOB
from fucina.llm.evidence.rig import random_blocks
from fucina.llm.evidence.workload import Round, open_model
from fucina.llm.formats import IQ2_XXS, Q8_0
from fucina.llm.gguf import read_gguf
from fucina.llm.runtime import loading
from fucina.llm.runtime.loading import start_engine
from fucina.llm.runtime.memory import Limits
from fucina.llm.runtime.model import Model
from fucina.llm.runtime.runtime import Runtime
from tests.llm.checkpoints import KINDS, VOCABULARY, tiny_checkpoint
from tests.llm.ggufs import rewrite
from tests.llm.measures import chunked_logits, log_probabilities, mean_kl

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = np.random.default_rng(0).integers(0, VOCABULARY, 50).tolist()
DEFAULTS = Choices(JOB.stages("webgpu"))


def compiled(folder, kind, quant):
    tiny_checkpoint(kind, folder)
    return read_gguf(fucina.compile(folder, folder / "model.gguf", quant))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return compiled(tmp_path_factory.mktemp("llama"), "llama", "Q8_0")


@pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, marks=() if kind == "qwen35moe" else pytest.mark.slow) for kind in KINDS],
)
def test_families_agree_with_the_cpu(webgpu, cpu, tmp_path, kind):
    artifact = compiled(tmp_path, kind, "F16")
    expected, logits = (
        chunked_logits(start_engine(artifact, device, Limits(64, "f32")), TOKENS, [45, 1, 4])
        for device in (cpu, webgpu)
    )
    assert np.abs(log_probabilities(logits) - log_probabilities(expected)).max() < 2e-3


@pytest.mark.hub
def test_a_real_model_agrees_with_the_cpu(webgpu, cpu, tmp_path):
    artifact = read_gguf(fucina.compile(SMOL, tmp_path / "f16.gguf", "F16"))
    text = "The capital of Italy is Rome, and the capital of France is"
    tokenizer = fucina.load_tokenizer(artifact.path)
    tokens = tokenizer.encode(text)
    expected, logits = (
        chunked_logits(start_engine(artifact, device, Limits(32)), tokens, [len(tokens) - 1, 1])
        for device in (cpu, webgpu)
    )
    artifact.path.unlink()
    assert mean_kl(expected, logits) < 1e-3
    assert tokenizer.decode([int(logits[-1].argmax())]) == " Paris"


def test_deterministic_logits_are_the_same_bits_in_any_step(webgpu, llama):
    engine = start_engine(llama, webgpu, Limits(64), deterministic=True)
    whole, *others = (chunked_logits(engine, TOKENS, sizes) for sizes in ([50], [1, 7, 40, 1, 1]))
    assert whole.std() > 0.5
    assert all(np.array_equal(whole, logits) for logits in others)


def test_drawn_tokens_feed_the_next_step_on_the_device(webgpu, llama):
    model = Model(Runtime(start_engine(llama, webgpu, Limits(64)), llama.metadata))
    prompt = TOKENS[:30]
    reply = model.generate(prompt, max_tokens=6, temperature=0, ignore_eos=True).token_ids
    assert reply == model.logits(prompt + reply)[len(prompt) - 1 : -1].argmax(axis=1).tolist()


def test_the_pool_is_planned_within_the_binding_limit(webgpu, llama, monkeypatch):
    page_bytes = 32 * 2 * 2 * 32 * 2  # Positions, layers, keys and values, their width, halves.
    monkeypatch.setattr(webgpu, "largest_operand", 3 * page_bytes - 1)
    plan = start_engine(llama, webgpu, Limits()).plan
    assert (plan.context, plan.kv_bytes) == (64, 2 * page_bytes)
    with pytest.raises(CapacityError, match=r"context of 65 tokens .* Those of 64 fit"):
        start_engine(llama, webgpu, Limits(65))


def test_the_plan_counts_the_copies_of_matrices_that_lie_across_a_cut(webgpu):
    from fucina.device.webgpu.adapter import choose_adapter
    from fucina.device.webgpu.backend import WebGpuDevice

    device = WebGpuDevice(choose_adapter(webgpu.name), piece_bytes=3 << 19)
    free, shape = device.free_bytes(), Shape("deep", 6, 256, (1, 1, 32), 1024, 64)
    engine = random_engine(shape, "F16", device, Limits(32, sequences=1))
    copies = engine.plan.weight_bytes - engine.placement.size
    assert copies >= 4 * 256 * 1024 * 2
    assert free - device.free_bytes() < engine.plan.total_bytes + copies / 10


def test_a_format_without_kernels_is_widened_or_under_auto_left_to_the_cpu(
    webgpu, tmp_path, monkeypatch, caplog
):
    def with_down(weight_format, blocks):
        tensors = {"blk.0.ffn_down.weight": ((64, 256), weight_format, blocks)}
        path = tmp_path / f"{weight_format}.gguf"
        return rewrite(plain, path, tensors=tensors, keep=lambda key: "fucina" not in key)

    def run(path, device):
        caplog.clear()
        with fucina.load(path, device, threads=1, context=32) as model:
            return model.device, model.logits([7]).tolist()

    tiny_checkpoint("llama", tmp_path, intermediate_size=256)
    plain = fucina.compile(tmp_path, tmp_path / "plain.gguf", quant="Q8_0")
    blocks = random_blocks(np.random.default_rng(0), IQ2_XXS, 64, 256)
    narrow = with_down(IQ2_XXS, blocks)
    widened = with_down(Q8_0, rounding.convert(blocks, IQ2_XXS, Q8_0, ""))
    on_cpu = run(narrow, "cpu")
    monkeypatch.setattr(loading, "open_device", lambda *_: webgpu)
    caplog.set_level("INFO", "fucina")

    assert run(narrow, "auto") == on_cpu
    assert "the CPU runs the whole model, since the GPU has no kernels for IQ2_XXS" in caplog.text
    backend, logits = run(narrow, "webgpu")
    assert "no kernels for IQ2_XXS. Those weights run as Q8_0" in caplog.text
    assert run(widened, "auto") == (backend, logits) == ("webgpu", logits)


def test_a_model_is_profiled_and_its_variants_judged(webgpu, llama):
    workload = open_model(str(llama.path), None, webgpu, Round(prompt=30, decode=3))
    result, _ = profile(workload, DEFAULTS, DeviceLimits(1e10, {"f32": 1e11}, 1e-7), seconds=0.01)
    assert sum(row.share for row in result.rows) == pytest.approx(1)
    down = {row.label: row for row in result.rows}["matvec decode Q8_0 64×160"]
    assert (down.calls, down.operations) == (6, 6 * 2 * 64 * 160)  # Two layers and three steps.
    assert down.bytes == 6 * (64 * 160 * 34 / 32 + 4 * (160 + 64))

    tiled = DEFAULTS.but({"product_tile": "32"})
    assert workload.judge(DEFAULTS, tiled, Risk.SAME_BITS, 1)[0].outcome == "passed"
