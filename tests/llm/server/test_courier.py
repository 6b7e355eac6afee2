import asyncio
from unittest.mock import ANY, Mock

import pytest

from fucina.llm.server.courier import Courier
from tests.llm.server.rig import HELLO, PATIENCE, Puppet, serving


class Reply:
    def __init__(self, tokens, done=False):
        self.token_ids, self.done = [0] * tokens, done


def rounds(steps, pause, wanted):
    """Post each step from another thread, and return the first rounds that held any reply."""

    async def run():
        delivered = asyncio.Queue()
        courier = Courier(
            asyncio.get_running_loop(), lambda got: got and delivered.put_nowait(got), pause
        )
        for step in steps:
            await asyncio.to_thread(courier.post, step)
        return [await asyncio.wait_for(delivered.get(), PATIENCE) for _ in range(wanted)]

    return asyncio.run(run())


A, B = Reply(5), Reply(9)


def test_with_no_pause_each_step_is_a_round():
    assert rounds([[A], [A, B], [B]], 0, 3) == [[A], [A, B], [B]]


@pytest.mark.parametrize("urgent", [Reply(1), Reply(9, done=True)], ids=["start", "end"])
def test_steps_within_a_pause_go_together_and_a_start_or_an_end_does_not_wait(urgent):
    assert rounds([[A], [A, B], [B], [urgent]], 10 * PATIENCE, 2) == [[A], [A, B, urgent]]


def test_a_round_of_several_replies_holds_back_the_next(monkeypatch):
    monkeypatch.setattr("fucina.llm.server.courier._SECONDS_PER_SEND", 10 * PATIENCE)
    end = Reply(9, done=True)
    assert rounds([[A], [A, B], [B], [end]], 0, 3) == [[A], [A, B], [B, end]]


def test_what_is_held_goes_out_though_no_step_follows():
    assert rounds([[A], [B]], 0.05, 2) == [[A], [B]]


@pytest.mark.parametrize("as_gpu", [False, True])
def test_only_a_model_on_the_host_pauses_and_no_text_is_lost(monkeypatch, as_gpu):
    monkeypatch.setattr("fucina.llm.server.courier.CPU_PAUSE_SECONDS", pause := 10 * PATIENCE)
    monkeypatch.setattr("fucina.llm.server.courier.Courier", made := Mock(wraps=Courier))
    puppet, text = Puppet(as_gpu=as_gpu), "The smith heats the iron."
    puppet.say(text)
    with serving({"tiny": puppet}) as server:
        stream = server.openai.chat.completions.create(model="tiny", messages=HELLO, stream=True)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == text
    made.assert_called_once_with(ANY, ANY, 0 if as_gpu else pause)
