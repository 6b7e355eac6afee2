import pytest
from hypothesis import given
from hypothesis import strategies as st

from fucina.errors import CapacityError
from fucina.llm.kernels.operations import PAGE
from fucina.llm.runtime.pages import PageBook

MOVES = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 6 * PAGE)), max_size=40)


@given(MOVES)
def test_pages_are_never_shared_lost_or_taken_from_higher_than_needed(moves):
    book, busiest = PageBook(pages=10, slots=3), 0
    sequences = [book.open() for _ in range(3)]
    for index, length in moves:
        sequence = sequences[index]
        others = sum(len(other.pages) for other in sequences if other is not sequence)
        if length <= sequence.length:
            book.rewind(sequence, length)
        elif others + -(-length // PAGE) <= 10:
            book.make_room({sequence: length})
            sequence.length = length
        else:
            with pytest.raises(CapacityError):
                book.make_room({sequence: length})
        held = [page for each in sequences for page in each.pages]
        busiest = max(busiest, len(held))
        assert len(set(held)) == len(held) == 10 - book.free_pages
        assert len(sequence.pages) == -(-sequence.length // PAGE)
        assert book.high_water == busiest


def test_a_batch_gets_its_pages_whole_or_not_at_all():
    book = PageBook(pages=3, slots=2)
    first, second = book.open(), book.open()
    with pytest.raises(CapacityError, match="128 more tokens, and the KV pool has 96 of 96"):
        book.make_room({first: 2 * PAGE, second: PAGE + 1})
    assert first.pages == second.pages == []
    with pytest.raises(CapacityError, match="2 sequences are already open"):
        book.open()
    book.close(first)
    assert book.open().slot == 0


def test_a_shared_page_is_copied_for_the_first_to_write_to_it():
    book = PageBook(pages=4, slots=2)
    first = book.open()
    book.make_room({first: PAGE + 5})
    first.length = PAGE + 5
    second = book.share(first, PAGE + 2)
    assert (second.pages, book.free_pages) == ([0, 1], 2)
    assert book.make_room({second: PAGE + 3, first: PAGE + 6}) == [(2, 1)]
    assert (first.pages, second.pages) == ([0, 1], [0, 2])
    book.close(first)
    assert book.free_pages == 2
    book.close(second)
    assert book.free_pages == 4
