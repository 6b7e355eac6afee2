import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fucina.errors import InputError
from fucina.llm.text import TextStream
from tests.llm.text.samples import texts


def pushes(stream, ids):
    return [*(stream.push(index) for index in ids), stream.finish()]


def letters(tokenizer, text):
    return [index for character in text for index in tokenizer.encode(character)]


@settings(max_examples=50)
@given(text=texts(), data=st.data())
def test_a_reply_continues_the_text_of_its_context(case, text, data):
    ids = case.embedded.encode(text)
    cut = data.draw(st.integers(0, len(ids)))
    before = "".join(pushes(TextStream(case.embedded), ids[:cut]))
    after = "".join(pushes(TextStream(case.embedded, context=ids[:cut]), ids[cut:]))
    assert before + after == case.oracle.decode(ids)


def test_a_character_that_spans_tokens_comes_whole(llama3):
    ids = llama3.embedded.encode("🦙中")
    assert pushes(TextStream(llama3.embedded), ids) == ["", "", "", "🦙", "", "", "中", ""]


def test_a_reply_cut_inside_a_character_leaves_it_out(llama3):
    assert "".join(pushes(TextStream(llama3.embedded), llama3.embedded.encode("a🦙")[:-1])) == "a"


def test_the_leading_space_depends_on_the_context(mistral):
    tokenizer, ids = mistral.embedded, mistral.embedded.encode("the forge")
    assert "".join(pushes(TextStream(tokenizer), ids)) == "the forge"
    assert "".join(pushes(TextStream(tokenizer, context=ids), ids)) == " the forge"


def test_a_possible_stop_is_held_back_and_no_more(llama3):
    stream = TextStream(llama3.embedded, ["END"])
    sent = pushes(stream, letters(llama3.embedded, "aENxEENDz"))
    assert sent == ["a", "", "", "ENx", "", "E", "", "", "", ""]
    assert stream.stop_string == "END"


def test_finish_sends_what_never_became_a_stop(llama3):
    stream = TextStream(llama3.embedded, "END")
    assert pushes(stream, letters(llama3.embedded, "aEN")) == ["a", "", "", "EN"]
    assert stream.stop_string is None


@settings(max_examples=300)
@given(
    chunks=st.lists(st.sampled_from(["the", " the", "t", "h", "e", " ", "🦙"])),
    stops=st.lists(st.text("the 🦙", min_size=1, max_size=4), max_size=3),
)
def test_the_cut_does_not_depend_on_the_tokens(llama3, chunks, stops):
    text = "".join(chunks)
    ends = [end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))]
    expected = text
    if ends:
        expected = min((text[: ends[0]].removesuffix(stop) for stop in stops), key=len)
    for ids in (llama3.embedded.encode(text), letters(llama3.embedded, text)):
        stream = TextStream(llama3.embedded, stops)
        assert "".join(pushes(stream, ids)) == expected
        assert (stream.stop_string is not None) == bool(ends)


@pytest.mark.parametrize("stop", [[""], "", [1], None, ["a"] * 65, ["a" * 1025]])
def test_bad_stops_are_refused(llama3, stop):
    with pytest.raises(InputError, match="stop"):
        TextStream(llama3.embedded, stop)
