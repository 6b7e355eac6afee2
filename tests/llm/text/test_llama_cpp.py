"""llama.cpp must find in our artifacts the tokenizer that we do, and we in its files."""

import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fucina
from fucina.llm.gguf import read_gguf
from fucina.llm.text import Tokenizer
from tests.llm.checkpoints import tiny_checkpoint
from tests.llm.text.samples import plain_gguf, texts

pytestmark = pytest.mark.slow
llama_cpp = pytest.importorskip("llama_cpp", reason="llama-cpp-python is not installed")

# Scripts that are old enough for both programs' Unicode tables to agree on them.
SETTLED = st.one_of(
    st.characters(min_codepoint=first, max_codepoint=last)
    for first, last in ((0x20, 0x7E), (0xA0, 0x24F), (0x400, 0x4FF), (0x4E00, 0x9FA5))
)


def peer_of(path):
    model = llama_cpp.Llama(str(path), vocab_only=True, verbose=False)
    return lambda text, framed: model.tokenize(text.encode(), add_bos=framed, special=True)


def test_llama_cpp_gives_our_ids_from_our_artifact(case, tmp_path):
    folder = tmp_path / "model"
    model_type = "mistral" if '"mistral"' in (case.folder / "config.json").read_text() else "llama"
    tiny_checkpoint(model_type, folder, vocab_size=case.embedded.vocabulary_size + 5)
    (folder / "chat_template.jinja").unlink()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(case.folder / name, folder / name)
    path = fucina.compile(folder, tmp_path / "model.gguf", "F16")
    metadata = read_gguf(path).metadata
    peer = peer_of(path)
    embedded, plain = map(Tokenizer, (metadata, plain_gguf(metadata)))
    # llama.cpp puts a space after each control token and before a leading one; Llama 2's class
    # in transformers does neither. So there, the two agree only on texts that have no such place.
    always_agree = not case.folder.name.startswith("llama2")

    @settings(max_examples=500)
    @given(texts(*case.controls[:6], "<think>", alphabet=SETTLED), st.booleans())
    def check(text, framed):
        expected = peer(text, framed)
        assert plain.encode(text, framed) == expected
        if always_agree or not (text.startswith(" ") or any(c in text for c in case.controls)):
            assert embedded.encode(text, framed) == expected
            assert case.oracle.encode(text, add_special_tokens=framed) == expected

    check()


@pytest.mark.parametrize("name", ["deepseek-coder", "gpt-2", "llama-spm"])
def test_we_give_llama_cpps_ids_from_its_files(test_data, name):
    path = test_data / "vocab" / f"{name}.gguf"
    peer, tokenizer = peer_of(path), Tokenizer(read_gguf(path).metadata)
    prose = (test_data / "text" / "eval.txt").read_text("utf-8")[:50_000]
    assert tokenizer.encode(prose) == peer(prose, False)

    @settings(max_examples=1000)
    @given(texts("</s>", "<|endoftext|>", " " * 17, "---", "===", alphabet=SETTLED), st.booleans())
    def check(text, framed):
        assert tokenizer.encode(text, framed) == peer(text, framed)

    check()
