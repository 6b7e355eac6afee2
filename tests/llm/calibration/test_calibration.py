import json

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import fucina
from fucina.cli import app
from fucina.cli.quality import figure_lines
from fucina.device.cpu import CpuDevice
from fucina.errors import CapacityError, InputError, NumericalError
from fucina.llm.artifact import inspect_model, verify_artifact
from fucina.llm.calibration.moments import Collector
from fucina.llm.calibration.runner import Batch
from fucina.llm.calibration.workbench import Workbench
from fucina.llm.compiling import Recipe, preview_model
from fucina.llm.gguf import read_gguf
from fucina.llm.sources import locate, open_source
from tests.llm.checkpoints import KINDS, edit_weights, reference_logits, tiny_checkpoint
from tests.llm.ggufs import contents, rewrite, weights, without_fucina_keys
from tests.llm.measures import log_probabilities, mean_kl

TOKENS = np.random.default_rng(0).integers(384, size=(2, 45), dtype=np.int32)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    return folder, tiny_checkpoint("granitemoe", folder)


@pytest.fixture(scope="module")
def calibrated(mixture, prose, tmp_path_factory):
    path = tmp_path_factory.mktemp("calibrated") / "model.gguf"
    return fucina.compile(mixture[0], path, "IQ4_NL", calibrate=prose, threads=1)


def through_parts(folder, visit=lambda bench, runner: None):
    """Return the logits of TOKENS, from one part after another."""
    with CpuDevice(threads=1) as device:
        bench, batch = Workbench(open_source(locate(folder)), {}, device), Batch(TOKENS)
        runner = bench.runner({})
        for part in bench.parts[:-1]:
            runner.load(part)
            runner.run(Batch(batch.tokens[::-1], batch.values))  # Another batch leaves no trace.
            batch = runner.run(batch, visit(bench, runner))
        runner.load(bench.parts[-1])
        return np.concatenate(list(runner.logits(batch))).reshape(*TOKENS.shape, -1)


def assert_parts_agree(folder, model):
    for logits, tokens in zip(through_parts(folder), TOKENS, strict=True):
        # Parts run in a context past the tiny LongRoPE's threshold, so the reference must too.
        expected = reference_logits(model, 2 * tokens.tolist())[: len(tokens)]
        assert np.abs(log_probabilities(logits) - log_probabilities(expected)).max() < 2e-3


def divergence(path, model, tokens):
    with fucina.load(path, device="cpu", threads=1, kv="f32") as loaded:
        return mean_kl(reference_logits(model, tokens), loaded.logits(tokens))


def test_parts_give_the_logits_of_the_whole(mixture):
    assert_parts_agree(*mixture)


def test_moments_are_those_of_each_experts_inputs_weighted_by_its_squared_share(mixture):
    folder, model = mixture
    found, inputs = {}, []

    def collect(bench, runner):
        collector = Collector(runner, bench.quantiser, set(runner.part.matrices))
        found.update(collector.moments)
        return collector.replay

    through_parts(folder, collect)
    layer = model.model.layers[1]
    hook = layer.post_attention_layernorm.register_forward_hook(
        lambda *call: inputs.append(call[2])
    )
    with torch.no_grad():
        model(torch.tensor(TOKENS).long())
    hook.remove()
    x = inputs[0].reshape(-1, 64).double().numpy()
    router = open_source(locate(folder)).tensors["blk.1.ffn_gate_inp.weight"].read(0, 6).view("f4")
    scores = np.exp(x @ router.T)
    scores[scores < np.sort(scores, axis=1)[:, -2:-1]] = 0
    squares = np.square(scores / scores.sum(axis=1, keepdims=True))
    expected = np.triu(np.einsum("te,ti,tj->eij", squares, x, x))
    actual = np.triu(found["blk.1.ffn_up_exps.weight"].products)
    assert np.abs(actual - expected).max() < 1e-3 * expected.max()


def test_calibration_comes_nearer_to_the_source_and_says_how_near(
    mixture, calibrated, prose, tmp_path
):
    folder, model = mixture
    tokens = fucina.load_tokenizer(folder).encode(prose.read_text())
    length = len(tokens) // 8
    held_out, scored = tokens[7 * length :][:length], slice(length // 2, length - 1)
    with fucina.load(calibrated, device="cpu", threads=1, kv="f32") as loaded:
        measured = mean_kl(
            reference_logits(model, held_out)[scored], loaded.logits(held_out)[scored]
        )
    stated = inspect_model(calibrated).calibration
    assert (stated["tokens"], stated["held_out_tokens"]) == (7 * length, length - 1 - length // 2)
    assert stated["mean_kl"] == pytest.approx(measured, rel=1e-3)
    assert verify_artifact(calibrated).digests
    plain = fucina.compile(folder, tmp_path / "plain.gguf", "IQ4_NL")
    ours, theirs = (
        np.mean([divergence(path, model, tokens[i * length :][:length]) for i in range(4)])
        for path in (calibrated, plain)
    )
    assert ours < 0.85 * theirs

    shown = CliRunner().invoke(app, ["inspect", str(calibrated)]).stdout
    assert f"{stated['mean_kl']:.6f} ± {stated['mean_kl_error']:.6f}" in shown


def test_a_calibration_is_stated_for_as_long_as_no_weight_changes(calibrated, tmp_path):
    stated = inspect_model(calibrated).calibration
    edited = rewrite(calibrated, tmp_path / "edited.gguf", {"tokenizer.chat_template": "{{ 1 }}"})
    again = fucina.compile(edited, tmp_path / "again.gguf")
    assert inspect_model(again).calibration == stated
    assert verify_artifact(again).digests
    assert preview_model(edited, Recipe()).bytes == again.stat().st_size
    for options in ({"quant": "F16"}, {"rules": "attn_v=F16"}, {"rules": "attn_v=Q4_0"}):
        assert inspect_model(fucina.compile(calibrated, again, **options)).calibration is None


def test_another_tools_gguf_calibrates_like_its_checkpoint(mixture, calibrated, prose, tmp_path):
    exact = fucina.compile(mixture[0], tmp_path / "exact.gguf", "F32")
    foreign = without_fucina_keys(exact, exact)
    path = fucina.compile(foreign, tmp_path / "model.gguf", "IQ4_NL", calibrate=prose, threads=1)
    assert contents(path) == contents(calibrated)


def test_a_divergence_that_rounds_to_zero_has_no_sign():
    assert "-" not in figure_lines({"mean_kl": -1e-9, "mean_kl_error": 1e-9})[0]


def test_the_bytes_depend_on_neither_threads_nor_how_the_text_was_saved(
    mixture, calibrated, prose, tmp_path
):
    (tmp_path / "text.txt").write_text(prose.read_text(), "utf-8-sig", newline="\r\n")
    path = tmp_path / "model.gguf"
    fucina.compile(mixture[0], path, "IQ4_NL", calibrate=tmp_path / "text.txt", threads=3)
    assert path.read_bytes() == calibrated.read_bytes()
    assert sorted(each.name for each in tmp_path.iterdir()) == ["model.gguf", "text.txt"]
    assert preview_model(mixture[0], Recipe("IQ4_NL", calibrate=prose)).bytes == path.stat().st_size


def test_experts_that_no_token_reaches_are_rounded_plainly_and_reported(mixture, tmp_path, caplog):
    (tmp_path / "text.txt").write_text("a")
    path = tmp_path / "model.gguf"
    fucina.compile(mixture[0], path, "IQ4_NL", calibrate=tmp_path / "text.txt", threads=1)
    name, stated = "blk.1.ffn_down_exps.weight", inspect_model(path).calibration
    assert stated["unreached_experts"][name] == 4
    assert f"{name}: the text never reached 4 of 6 experts" in caplog.text
    assert "too short to hold any out" in caplog.text
    assert "mean_kl" not in stated
    plain = fucina.compile(mixture[0], tmp_path / "plain.gguf", "IQ4_NL")
    same = (weights(read_gguf(path), name) == weights(read_gguf(plain), name)).all(axis=(1, 2))
    assert same.sum() == 4


@pytest.mark.parametrize("quant", ["F16", None])
def test_a_file_in_which_nothing_is_rounded_does_not_claim_a_calibration(
    mixture, prose, tmp_path, caplog, quant
):
    source = fucina.compile(mixture[0], tmp_path / "source.gguf", "Q8_0")
    path = fucina.compile(source, tmp_path / "model.gguf", quant, calibrate=prose, threads=1)
    assert "probe.txt guides no rounding" in caplog.text
    assert path.read_bytes() == fucina.compile(source, tmp_path / "plain.gguf", quant).read_bytes()


def test_a_size_goes_to_the_tensors_that_matter(tmp_path):
    model = tiny_checkpoint("granitemoe", tmp_path)
    faint = model.model.layers[0].self_attn.o_proj.weight.detach() / 1000
    edit_weights(tmp_path, {"model.layers.0.self_attn.o_proj.weight": faint})
    size = preview_model(tmp_path, Recipe("Q5_1")).bytes
    flags = ["--size", f"{size / 1000}kB", "--rule", "blk.1.attn_k=F16", "--threads", "1", "--json"]
    output = tmp_path / "model.gguf"
    command = ["compile", str(tmp_path), "-o", str(output), *flags]
    planned = json.loads(CliRunner().invoke(app, [*command, "--dry-run"]).stdout)
    assert not output.exists()
    written = json.loads(CliRunner().invoke(app, command).stdout)
    assert planned["tensors"] == written["tensors"]
    assert 0.99 * size < planned["bytes"] == output.stat().st_size <= size
    formats = {tensor["name"]: tensor["format"] for tensor in written["tensors"]}
    assert formats["blk.1.attn_k.weight"] == "F16"
    assert formats["blk.0.attn_output.weight"] in ("Q4_0", "IQ4_NL")
    assert formats["blk.1.attn_output.weight"] == "Q8_0"


def test_a_size_is_named_for_its_mean_bits_and_not_for_its_largest_tensors(mixture):
    rules = ["blk.0.ffn_gate_exps=F32", "attn_q=Q8_0", "*=Q4_0"]
    report = preview_model(mixture[0], Recipe(size="1GB", rules=rules), threads=1)
    assert 7 < 8 * sum(tensor.bytes for tensor in report.tensors) / report.parameters < 10
    assert report.quant == "Q8_0"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "1kB"}, r"does not fit in 1.00 kB.*it takes 1\d\d\.\d kB"),
        ({"size": "big"}, "must be a number of bytes"),
        ({"size": "1GB", "quant": "Q4_K_M"}, "not both"),
        ({"calibrate": "a", "imatrix": "b"}, "not both"),
        ({"calibrate": 5}, "not the name of a file"),
    ],
    ids=str,
)
def test_impossible_requests_are_refused(mixture, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        fucina.compile(mixture[0], tmp_path / "model.gguf", **options)
    assert not list(tmp_path.iterdir())


def test_the_text_is_neither_empty_nor_overwritten(mixture, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("\ufeff \r\n")
    with pytest.raises(InputError, match=r"text\.txt is empty"):
        fucina.compile(mixture[0], tmp_path / "model.gguf", "Q4_K_M", calibrate=text)
    with pytest.raises(InputError, match="is an input of this compile"):
        fucina.compile(mixture[0], text, "Q4_K_M", calibrate=text)


def test_moments_that_do_not_fit_in_memory_are_refused(mixture, monkeypatch):
    def collect(bench, runner):
        monkeypatch.setattr(runner.device, "free_bytes", lambda: 100_000)
        Collector(runner, bench.quantiser, set(runner.part.matrices))

    with pytest.raises(CapacityError, match=r"ffn_gate_exps\.weight needs .* 100\.0 kB are free"):
        through_parts(mixture[0], collect)


@pytest.mark.parametrize("name", ["self_attn.o_proj", "input_layernorm"])
def test_a_weight_that_is_not_finite_is_named(tmp_path, prose, name):
    damaged = tiny_checkpoint("granitemoe", tmp_path).get_parameter(f"model.layers.0.{name}.weight")
    edit_weights(tmp_path, {f"model.layers.0.{name}.weight": damaged.detach() * np.nan})
    with pytest.raises(NumericalError, match=rf"layers\.0\.{name}.*NaN"):
        fucina.compile(tmp_path, tmp_path / "out" / "m.gguf", "IQ4_NL", calibrate=prose, threads=1)
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_parts_give_the_logits_of_every_family(tmp_path, kind):
    assert_parts_agree(tmp_path, tiny_checkpoint(kind, tmp_path))


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_family_is_measured_and_calibrated(tmp_path, prose, kind):
    model = tiny_checkpoint(kind, tmp_path)
    plain, ours = (
        fucina.compile(tmp_path, tmp_path / f"{n}.gguf", "Q4_K_M", calibrate=text, threads=1)
        for n, text in enumerate([None, prose])
    )
    assert ours.stat().st_size <= plain.stat().st_size
    tokens = fucina.load_tokenizer(tmp_path).encode(prose.read_text())[:250]
    assert divergence(ours, model, tokens) < divergence(plain, model, tokens)


@pytest.mark.slow
def test_measured_formats_do_not_depend_on_threads(mixture, prose, tmp_path):
    one, three = (
        fucina.compile(mixture[0], tmp_path / f"{n}.gguf", "Q4_K_M", calibrate=prose, threads=n)
        for n in (1, 3)
    )
    assert one.read_bytes() == three.read_bytes()
