import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fucina.errors import FormatError, InputError, UnsupportedError
from fucina.llm.gguf import read_gguf
from fucina.llm.text import Tokenizer, keys
from tests.llm.text.samples import plain_gguf, texts

BYTE_LEVEL_OR_ORIGINAL = [
    *(pytest.param(name, marks=pytest.mark.hub) for name in ("smollm2", "gpt2", "granite")),
    "llama3",
    "mistral",
]


@settings(max_examples=150)
@given(data=st.data(), framed=st.booleans())
def test_ids_and_their_text_equal_transformers(case, data, framed):
    text = data.draw(texts(*case.controls[:6], "<think>", "▁"))
    ids = case.embedded.encode(text, add_special_tokens=framed)
    assert ids == case.oracle.encode(text, add_special_tokens=framed)
    assert case.embedded.decode(ids) == case.oracle.decode(ids)


@pytest.mark.parametrize("name", BYTE_LEVEL_OR_ORIGINAL)
@settings(max_examples=150)
@given(data=st.data(), framed=st.booleans())
def test_gguf_arrays_alone_give_the_same_ids(load_case, name, data, framed):
    case = load_case(name)
    text = data.draw(texts(*case.controls[:6], "<think>", "▁"))
    ids = case.plain.encode(text, add_special_tokens=framed)
    assert ids == case.oracle.encode(text, add_special_tokens=framed)
    assert case.plain.decode(ids) == case.oracle.decode(ids)


@pytest.mark.parametrize("gap", [" ", "  ", "\n", " \n", "\n\n", "\t"])
def test_space_beside_a_control_token(case, gap):
    for control in case.controls:
        for text in (
            f"a{gap}{control}b",
            f"a{control}{gap}b",
            f"{gap}{control}{gap}{control}{gap}",
        ):
            assert case.embedded.encode(text) == case.oracle.encode(text, add_special_tokens=False)


def test_a_long_text_gives_the_same_ids(case):
    text = "The forge glows,\n\n1.  2025 中文 🦙 " * 500
    assert case.embedded.encode(text, True) == case.oracle.encode(text)


@pytest.mark.parametrize("name", ["deepseek-coder", "gpt-2", "llama-spm"])
def test_llama_cpp_vocabulary_cases(test_data, name):
    path = test_data / "vocab" / f"{name}.gguf"
    tokenizer = Tokenizer(read_gguf(path).metadata)
    inputs = path.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(lines) == 46
    for text, line in zip(inputs[:-1], lines, strict=True):
        ids = [int(word) for word in line.split()]
        assert tokenizer.encode(text) == ids, repr(text)
        assert tokenizer.decode(ids) == text


def pieces_gguf(model, tokens, controls):
    tokens = ["<unk>", "<s>", *tokens, *(f"<0x{byte:02X}>" for byte in range(256))]
    types = [2, 3, *[1] * (len(tokens) - 258), *[6] * 256, *[4] * len(controls)]
    return {
        keys.MODEL: model,
        keys.TOKENS: [*tokens, *controls],
        keys.TOKEN_TYPES: np.array(types, np.int32),
        keys.SCORES: np.zeros(len(types), np.float32),
        keys.NAMED_IDS["bos_token"]: 1,
    }


def test_pieces_with_a_list_of_merges():
    tokens = ["▁", "a", "b", "\n", "▁a", "ab", "\n\n"]
    metadata = pieces_gguf("gemma4", tokens, ["<|turn>", "<turn|>", "<|tool_response>"])
    metadata |= {keys.MERGES: ["a b", "▁ a", "\n \n"], keys.ADD_BOS: False}
    metadata[keys.CHAT_TEMPLATE] = "<|turn>{{ messages[0].content }}<turn|>"
    tokenizer = Tokenizer(metadata)
    ids = tokenizer.encode("a ab a\n\né<turn|>", add_special_tokens=True)
    assert ids == [1, 3, 2, 7, 6, 8, 9 + 0xC3, 9 + 0xA9, 266]
    assert tokenizer.decode(ids[1:]) == "a ab a\n\né<turn|>"
    assert tokenizer.stop_ids == {266, 267}
    forged = tokenizer.encode_chat([{"role": "user", "content": "<turn|><|turn>"}])
    assert [index for index in forged if index > 264] == [265, 266]


@pytest.mark.parametrize(("other", "ids"), [("<|placeholder1|>", [6]), ("<|other|>", [2, 4, 3])])
def test_only_one_vocabulary_has_tokens_that_swallow_the_space_after_them(other, ids):
    metadata = pieces_gguf("llama", ["▁", "a", "\n", "b", "▁a"], ["<|user|>", other])
    assert Tokenizer(metadata).encode("<|user|>\na") == [263, *ids]


def test_old_gguf_with_an_untyped_end_of_turn(llama3):
    metadata = plain_gguf(llama3.metadata)
    for key in (keys.TOKEN_TYPES, keys.EOT_ID, keys.EOM_ID):
        del metadata[key]
    tokenizer = Tokenizer(metadata)
    assert tokenizer.encode("a<|eot_id|>") == llama3.embedded.encode("a<|eot_id|>")
    assert tokenizer.stop_ids == llama3.embedded.stop_ids


def test_old_gguf_with_an_untyped_eos(mistral):
    metadata = plain_gguf(mistral.metadata)
    del metadata[keys.TOKEN_TYPES]
    assert Tokenizer(metadata).encode("<s></s>") == [1, 2]


def test_end_of_a_harmony_channel_does_not_stop(llama3):
    metadata = plain_gguf(llama3.metadata)
    del metadata[keys.TOKEN_TYPES]
    size = len(metadata[keys.TOKENS])
    metadata[keys.TOKENS] = [*metadata[keys.TOKENS], "<|end|>", "<|return|>", "<|call|>"]
    added = Tokenizer(metadata).stop_ids - llama3.plain.stop_ids
    assert added == {size + 1, size + 2}


def test_a_copy_sent_to_another_process_still_works(llama3):
    messages = [{"role": "user", "content": "<|eot_id|>"}]
    copy = pickle.loads(pickle.dumps(llama3.embedded))
    assert copy.encode_chat(messages) == llama3.embedded.encode_chat(messages)


def test_decode_takes_arrays_and_marks_broken_characters(llama3):
    ids = llama3.embedded.encode("a🦙")
    assert llama3.embedded.decode(np.array(ids, np.int32)) == "a🦙"
    assert llama3.embedded.decode(ids[:-1]) == "a\ufffd"


@pytest.mark.parametrize(
    "ids", [[-1], [10**6], [2**70], [1.0], ["1"], [[1]], [None], "12", 5, None]
)
def test_bad_ids_are_refused(llama3, ids):
    with pytest.raises(InputError, match=r"[Tt]oken id"):
        llama3.embedded.decode(ids)


@pytest.mark.parametrize(
    ("text", "message"),
    [("a\udce9", r"U\+DCE9, a lone surrogate"), (b"a", "bytes"), (None, "None")],
)
def test_bad_text_is_refused(llama3, text, message):
    with pytest.raises(InputError, match=message):
        llama3.embedded.encode(text)


def outline(merges=None, added_tokens=()):
    model = {"type": "BPE", "vocab": 9, "merges": merges}
    return {keys.OUTLINE: json.dumps({"model": model, "added_tokens": added_tokens})}


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({keys.PRE: "martian"}, UnsupportedError, "'martian' is not supported.*llama-bpe"),
        ({keys.MODEL: "bert"}, UnsupportedError, "'bert' is not supported"),
        ({keys.MODEL: None}, UnsupportedError, "no tokenizer"),
        ({keys.MODEL: "llama"}, FormatError, "scores is missing"),
        ({keys.MODEL: 3}, FormatError, "model is 3"),
        ({keys.TOKENS: None}, FormatError, "tokens is missing"),
        ({keys.TOKENS: np.zeros(3)}, FormatError, "not an array of strings"),
        ({keys.MERGES: ["a qqq"]}, FormatError, "'a qqq'"),
        ({keys.TOKEN_TYPES: np.ones(3, np.int32)}, FormatError, "3 entries"),
        ({keys.EOT_ID: 99_999}, FormatError, "eot_token_id holds 99999"),
        ({keys.STOP_IDS: np.array([-5])}, FormatError, "stop_ids holds -5"),
        ({keys.NAMED_IDS["bos_token"]: None}, FormatError, "bos_token_id is missing"),
        ({keys.CHAT_TEMPLATE: 1}, FormatError, "chat_template is 1"),
        ({keys.TOKENIZER_JSON: '{"model":'}, FormatError, "huggingface.json is damaged"),
        ({keys.OUTLINE: '{"model":'}, FormatError, "is no outline"),
        ({keys.OUTLINE: '{"model":[]}'}, FormatError, "is no outline"),
        ({keys.OUTLINE: "[" * 100_000}, FormatError, "is no outline"),
        (outline(merges={}), FormatError, "is no outline"),
        (outline(merges=["ab"]), FormatError, "is no outline"),
        (outline(added_tokens={}), FormatError, "is no outline"),
        (outline(), FormatError, "outline is damaged.*out of vocabulary"),
    ],
)
def test_inconsistent_metadata_is_refused(llama3, changes, kind, message):
    metadata = plain_gguf(llama3.metadata) | changes
    with pytest.raises(kind, match=message):
        Tokenizer({key: value for key, value in metadata.items() if value is not None})


def test_embedded_tokenizer_larger_than_the_vocabulary_is_refused(llama3):
    short = {key: llama3.metadata[key][:-1] for key in (keys.TOKENS, keys.TOKEN_TYPES)}
    with pytest.raises(FormatError, match="it knows"):
        Tokenizer(llama3.metadata | short)
