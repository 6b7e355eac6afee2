import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from fucina.signals import STOPS, handling, interrupt_deferred, stops_noted


@pytest.mark.parametrize("first", STOPS)
def test_a_stop_is_noted_and_a_second_one_acts_at_once(first):
    with stops_noted() as noted:
        signal.raise_signal(first)
        assert noted.is_set()
        assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


def test_a_programs_own_handler_stays_and_the_usual_ones_come_back():
    before, heard = [signal.getsignal(number) for number in STOPS], []
    with handling([signal.SIGTERM], lambda number, _: heard.append(number)), stops_noted() as noted:
        signal.raise_signal(signal.SIGTERM)
    assert (heard, noted.is_set()) == ([signal.SIGTERM], False)
    assert [signal.getsignal(number) for number in STOPS] == before


def test_a_deferred_interrupt_comes_after_the_outermost_block():
    reached = []

    def work():
        with interrupt_deferred():
            with interrupt_deferred():
                signal.raise_signal(signal.SIGINT)
            reached.append("the end")

    with pytest.raises(KeyboardInterrupt):
        work()
    assert reached == ["the end"]


def test_other_threads_change_no_handler():
    def work():
        with stops_noted(), interrupt_deferred():
            return signal.getsignal(signal.SIGINT)

    with ThreadPoolExecutor() as pool:
        assert pool.submit(work).result() is signal.default_int_handler
