"""Presets, rules and importance matrices: all that needs no run of the model."""

import struct

import numpy as np
import pytest
import torch

import fucina
from fucina.errors import FormatError, InputError, NumericalError
from fucina.llm.artifact import inspect_model, presets, preview_artifact, verify_artifact
from fucina.llm.artifact.plan import choose_formats
from fucina.llm.artifact.rules import parse_rules
from fucina.llm.compiling import Recipe, preview_model
from fucina.llm.formats import F32
from fucina.llm.gguf import lay_out, read_gguf, write_gguf
from fucina.llm.gguf.layout import stored_bytes
from fucina.llm.sources import locate, open_source
from tests.llm.checkpoints import edit_weights, tiny_checkpoint
from tests.llm.ggufs import weights

EXPERTS = "blk.0.ffn_up_exps.weight"


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its rows have 256 weights, but for those of the down projection, which have 160."""
    folder = tmp_path_factory.mktemp("wide")
    tiny_checkpoint("llama", folder, hidden_size=256, num_hidden_layers=8)
    return folder


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    tiny_checkpoint("granitemoe", folder)
    return folder


def formats(report):
    return {tensor.name.removesuffix(".weight"): tensor.format for tensor in report.tensors}


def test_q4_k_m_is_llama_cpps_mix_with_its_stand_ins_for_short_rows(wide):
    chosen = choose_formats(open_source(locate(wide)).graph, "Q4_K_M")

    def by_layer(role):
        return "".join(chosen[f"blk.{layer}.{role}.weight"].format.name[1] for layer in range(8))

    assert [by_layer(role) for role in ("attn_q", "attn_v", "ffn_down")] == [
        "44444444",
        "64464466",
        "85585588",
    ]
    assert chosen["output.weight"].format.name == "Q6_K"
    assert chosen["blk.1.ffn_down.weight"].reason == "for Q4_K: rows of 160 do not divide by 256"


def test_a_preset_pays_for_our_own_keys_if_it_can(wide):
    graph = open_source(locate(wide)).graph

    def size(excess):
        chosen = choose_formats(graph, "Q4_K_M", excess)
        return sum(stored_bytes(graph.weights[name], c.format) for name, c in chosen.items())

    assert 20_000 <= size(0) - size(20_000) < 40_000
    assert size(10**9) == size(0)


def test_every_preset_is_planned_and_more_bits_take_more_bytes(wide):
    sizes = {name: preview_artifact(wide, name).bytes for name in presets.WRITABLE}
    ascending = ["Q2_K_S", "Q3_K_S", "Q3_K_L", "Q4_K_M", "Q5_K_M", "Q6_K", "Q8_0", "F16", "F32"]
    assert sorted(ascending, key=sizes.get) == ascending


def test_a_preset_is_written_as_planned_in_the_same_bytes_at_any_thread_count(wide, tmp_path):
    one, three = (fucina.compile(wide, tmp_path / f"{n}.gguf", "q4_k", threads=n) for n in (1, 3))
    assert one.read_bytes() == three.read_bytes()
    assert verify_artifact(one).digests
    planned, written = preview_artifact(wide, "Q4_K_M"), inspect_model(one)
    assert (written.quant, written.bytes) == ("Q4_K_M", planned.bytes)
    assert written.tensors == planned.tensors
    ours, exact = read_gguf(one), read_gguf(fucina.compile(wide, tmp_path / "f32.gguf", "F32"))
    for name in ours.tensors:
        error = weights(ours, name) - weights(exact, name)
        assert np.square(error).mean() < 0.006 * np.square(weights(exact, name)).mean(), name


@pytest.mark.parametrize(("value", "message"), [(np.inf, "NaN or infinity"), (1e5, "too large")])
def test_weights_that_no_scale_holds_are_refused_by_name(checkpoint, output, value, message):
    edit_weights(checkpoint, {"model.layers.1.mlp.up_proj.weight": torch.full((160, 64), value)})
    with pytest.raises(NumericalError, match=rf"layers\.1\.mlp\.up_proj.*{message}"):
        fucina.compile(checkpoint, output, "Q4_K_M")
    assert not list(output.parent.iterdir())


@pytest.mark.parametrize(
    ("pattern", "places"),
    [("output.weight", [0]), ("output", [0]), ("blk.1", [1]), ("blk.1*", [1, 2]), ("outp", [1, 2])],
)
def test_a_rule_means_whole_parts_of_a_name_and_finds_a_tied_head(pattern, places):
    names = ["token_embd.weight", "blk.1.attn_output.weight", "blk.10.attn_output.weight"]
    assert parse_rules({pattern: "F16"})[0].matches(names) == [names[place] for place in places]


def test_the_first_rule_that_matches_decides(wide):
    rules = ["blk.[01].attn_v = f16", "attn_v=Q2_K", "output=Q4_0", "blk.7.*=Q6_K"]
    chosen = formats(preview_model(wide, Recipe("Q4_K_M", rules=rules)))
    expected = {"blk.1.attn_v": "F16", "blk.7.attn_v": "Q2_K", "output": "Q4_0"}
    expected |= {"blk.0.attn_output": "Q4_K", "blk.7.attn_q": "Q6_K", "blk.7.ffn_down": "Q8_0"}
    assert chosen.items() >= (expected | {"blk.7.attn_norm": "F32"}).items()
    for one in ({"ffn_up": "BF16"}, "ffn_up=BF16"):
        assert formats(preview_model(wide, Recipe(rules=one)))["blk.3.ffn_up"] == "BF16"


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("attn_v", "PATTERN=TYPE"),
        ("=Q8_0", "PATTERN=TYPE"),
        ("*" * 999 + "=Q8_0", "at most 256"),
        (5, "PATTERN=TYPE"),
        ("attn_v=Q4_K_M", "not the type of a tensor"),
        ("attention=Q8_0", "fits none"),
        ("attn_norm=Q8_0", "fits none"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_bad_rules_are_refused(wide, rule, message):
    with pytest.raises(InputError, match=message):
        preview_model(wide, Recipe(rules=[rule]))


def write_imatrix(path, entries):
    if path.suffix == ".dat":
        parts = [struct.pack("<i", len(entries))]
        for name, values in entries.items():
            parts += [struct.pack(f"<i{len(name)}sii", len(name), name.encode(), 1, values.size)]
            parts += [values.tobytes()]
        path.write_bytes(b"".join(parts))
        return path
    stored = {f"{name}.in_sum2": values for name, values in entries.items()}
    stored |= {f"{name}.counts": np.ones((len(v), 1), "f4") for name, v in entries.items()}
    placed = lay_out((name, values.shape, F32) for name, values in stored.items())
    write_gguf(path, {"general.type": "imatrix"}, placed, lambda tensor: [stored[tensor.name]])
    return path


@pytest.mark.parametrize("name", ["imatrix.gguf", "imatrix.dat"])
def test_an_importance_matrix_guides_each_expert_that_it_reached(mixture, tmp_path, caplog, name):
    squares = np.ones((6, 64), np.float32)
    squares[range(6), range(6)], squares[4] = 1000, 0
    imatrix = write_imatrix(tmp_path / name, {EXPERTS: squares})
    guided = fucina.compile(mixture, tmp_path / "guided.gguf", "Q5_0", imatrix=imatrix)
    plain, exact = (fucina.compile(mixture, tmp_path / f"{q}.gguf", q) for q in ("Q5_0", "F32"))
    ours, before, true = (weights(read_gguf(path), EXPERTS) for path in (guided, plain, exact))
    for expert in (0, 1, 2, 3, 5):
        errors = (np.square(each - true)[expert, :, expert].sum() for each in (ours, before))
        assert next(errors) < 0.5 * next(errors)
    assert np.array_equal(ours[4], before[4])
    assert "never reached 1 of 6 experts (4)" in caplog.text
    assert inspect_model(guided).calibration["unreached_experts"] == {EXPERTS: 1}


def test_what_an_importance_matrix_does_not_cover_is_reported(mixture, tmp_path, caplog):
    squares = np.random.default_rng(0).random((6, 64), np.float32)
    squares[2] = 1  # As llama-imatrix fills in an expert without data.
    imatrix = write_imatrix(tmp_path / "imatrix.dat", {EXPERTS: squares})
    preview_model(mixture, Recipe("Q5_0", imatrix=imatrix))
    assert "never reached 1 of 6 experts (2)" in caplog.text
    assert "no entry for 13 of 14 matrices, such as blk.0.attn_q.weight" in caplog.text


@pytest.mark.parametrize("name", ["imatrix.gguf", "imatrix.dat"])
def test_a_wrong_or_damaged_importance_matrix_is_refused(mixture, tmp_path, output, name):
    def refused(path, kind, message):
        with pytest.raises(kind, match=message):
            fucina.compile(mixture, output, "Q5_0", imatrix=path)

    path, ones = tmp_path / name, np.ones((6, 64), np.float32)
    refused(path, InputError, "no importance matrix")
    refused(write_imatrix(path, {EXPERTS: ones[:5]}), InputError, "another model: it has 320")
    refused(write_imatrix(path, {"other.weight": ones}), InputError, "names none")
    refused(write_imatrix(path, {EXPERTS: ones * np.nan}), FormatError, "NaN")
    path.write_bytes(path.read_bytes()[:-200])
    refused(path, FormatError, "cut off")
    refused(mixture / "config.json", FormatError, "not an importance matrix")
    refused(fucina.compile(mixture, tmp_path / "model.gguf"), FormatError, "not an importance")
