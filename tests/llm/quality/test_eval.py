import json

import numpy as np
import pytest
from typer.testing import CliRunner

import fucina
from fucina.cli import app
from fucina.errors import FormatError, InputError, StorageError
from fucina.llm.gguf import read_gguf
from fucina.llm.quality import corpus
from fucina.llm.quality.corpus import Corpus, read_text
from fucina.llm.quality.scores import Tally
from fucina.llm.text import keys
from tests.llm.checkpoints import reference_logits, tiny_checkpoint, tiny_tokenizer
from tests.llm.ggufs import without_fucina_keys
from tests.llm.measures import log_probabilities

TEXT = " ".join(f"The smith counts to {n}, and hammers {n * n} times." for n in range(25))


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    (folder / "text.txt").write_text(TEXT + "\n")
    model = tiny_checkpoint("granitemoe", folder)
    return folder, model, fucina.compile(folder, folder / "model.gguf", "Q8_0")


def evaluate(model, text, *flags):
    command = ["eval", model, "--text", text, "--device", "cpu", "--threads", 1, "--kv", "f32"]
    return (
        CliRunner().invoke(app, list(map(str, [*command, *flags])), catch_exceptions=False).stdout
    )


def test_the_second_half_of_each_chunk_is_scored_beside_the_reference(tiny):
    folder, model, artifact = tiny
    flags = "--reference", folder, "--context", 150, "--chunks", 2
    result = json.loads(evaluate(artifact, folder / "text.txt", *flags, "--json"))
    chunks = np.array(tiny_tokenizer().encode(TEXT)[:300]).reshape(2, 150)
    with fucina.load(artifact, device="cpu", threads=1, kv="f32") as loaded:
        ours, theirs = (
            np.concatenate([log_probabilities(logits(chunk))[75:149] for chunk in chunks.tolist()])
            for logits in (loaded.logits, lambda chunk: reference_logits(model, chunk))
        )
    following = np.arange(148), chunks[:, 76:].ravel()
    divergences = (np.exp(theirs) * (theirs - ours)).sum(axis=1)
    perplexity = np.exp(-ours[following].mean())
    expected = {
        "tokens": 148,
        "perplexity": perplexity,
        "perplexity_error": perplexity * ours[following].std(ddof=1) / 148**0.5,
        "reference_perplexity": np.exp(-theirs[following].mean()),
        "mean_kl": divergences.mean(),
        "mean_kl_error": divergences.std(ddof=1) / 148**0.5,
        "p99_kl": np.quantile(divergences, 0.99),
        "top1_agreement": np.mean(ours.argmax(axis=1) == theirs.argmax(axis=1)),
    }
    assert {name: result[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    assert f"{result['mean_kl']:.6f} ± " in evaluate(artifact, folder / "text.txt", *flags)


def test_a_chunk_is_as_long_as_the_model_allows_and_needs_no_reference(tiny, tmp_path):
    foreign = without_fucina_keys(tiny[2], tmp_path / "foreign.gguf")
    result = json.loads(evaluate(foreign, tiny[0] / "text.txt", "--json"))
    assert (result["context"], result["chunks"]) == (256, len(tiny_tokenizer().encode(TEXT)) // 256)
    assert "mean_kl" not in result


def test_what_cannot_be_scored_is_refused_before_anything_is_compiled(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("FUCINA_HOME", str(tmp_path / "home"))
    (tmp_path / "short.txt").write_text("Hello world!")
    with pytest.raises(InputError, match="fewer than one chunk of 256"):
        evaluate(tiny[0], tmp_path / "short.txt")
    for flags, message in [(("--chunks", 0), "At least one"), (("--context", 1), "at least 4")]:
        with pytest.raises(InputError, match=message):
            evaluate(tiny[2], tiny[0] / "text.txt", *flags)
    tiny_checkpoint("granitemoe", tmp_path, vocab_size=400)
    with pytest.raises(InputError, match="another vocabulary"):
        evaluate(tiny[0], tiny[0] / "text.txt", "--reference", tmp_path)
    assert not list(tmp_path.glob("home/cache/artifacts/*"))


def test_bos_starts_every_chunk_and_control_tokens_stay_text(tiny):
    metadata = read_gguf(tiny[2]).metadata
    text = "Hello <|im_start|> world! " * 4
    bare = Corpus(text, metadata).tokens.tolist()
    assert tiny_tokenizer().decode(bare, skip_special_tokens=True) == text
    metadata = {key: value for key, value in metadata.items() if key != keys.OUTLINE}
    chunks = Corpus(text, metadata | {keys.ADD_BOS: True}).chunks(8)
    assert chunks[:2].tolist() == [[0, *bare[:7]], [0, *bare[8:15]]]


def test_the_error_of_a_percentile_is_its_spread_over_samples():
    figures = []
    for seed in range(40):
        logits, tally = np.random.default_rng(seed).standard_normal((2, 2000, 8), "f4"), Tally()
        tally.add(np.zeros(2000, int), *logits)
        figures.append(tally.figures()["p99_kl"])
    spread = np.std([figure.value for figure in figures])
    assert np.mean([figure.error for figure in figures]) == pytest.approx(spread, rel=0.3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_text_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "text.txt").write_text("Café\n\n猫\n", encoding, newline=newline)
    assert read_text(tmp_path / "text.txt") == "Café\n\n猫"


def test_what_is_not_a_text_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "MAX_TEXT_BYTES", 8)
    path = tmp_path / "text.txt"
    for data, kind, message in [
        (b"", InputError, "is empty"),
        (b"caf\xe9", FormatError, "UTF-8"),
        (b"a\0b", FormatError, "UTF-8"),
        (b"123456789", InputError, "more than 8 bytes"),
    ]:
        path.write_bytes(data)
        with pytest.raises(kind, match=message):
            read_text(path)
    for path in (tmp_path, tmp_path / "missing.txt", "word " * 2000):
        with pytest.raises(StorageError, match=r"^Could not read the text file .{,250}$"):
            read_text(path)
