"""A loaded language model: the object that `fucina.load` returns."""

import reprlib
import threading
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from fucina.errors import InputError
from fucina.llm.runtime.generation import Generation, Reply, Stream
from fucina.llm.runtime.prompts import Prompt, checked_ids, is_list, require_room
from fucina.llm.runtime.requests import Options
from fucina.llm.runtime.runtime import Runtime
from fucina.llm.runtime.sampling import Sampler, Sampling
from fucina.llm.runtime.scores import AllLogits
from fucina.llm.text import Tokenizer

if TYPE_CHECKING:
    from fucina.llm.runtime.sessions.session import Session
    from fucina.llm.runtime.sessions.store import SessionStore


class Model:
    """A loaded language model, as `fucina.load` returns it. Leaving a `with` block closes it.

    Threads may share a model. Their replies then share its steps, and its pool of pages.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._sessions: SessionStore | None = None
        self._lock = threading.Lock()

    @property
    def context(self) -> int:
        """The most tokens that a prompt and its reply may have together."""
        return self._runtime.context

    @property
    def vocabulary_size(self) -> int:
        """The length of a row of logits, which padding may make more than the tokenizer's."""
        return self._runtime.vocabulary

    @property
    def device(self) -> str:
        """`cpu`, `cuda` or `webgpu`: where it runs. If the CPU runs only a part, it is the GPU."""
        return self._runtime.backend

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's own tokenizer, with its chat template."""
        return self._runtime.tokenizer

    def logits(self, token_ids: Sequence[int] | NDArray[np.integer]) -> NDArray[np.float32]:
        """Return, for each token, the scores of the next: `[len(token_ids), vocabulary_size]`."""
        ids = checked_ids(token_ids, self.vocabulary_size)
        require_room(len(ids), self.context, reply=False)
        observer = AllLogits(len(ids), self.vocabulary_size)
        if ids:
            self._runtime.finish([Reply(ids, Sampler(Sampling(), ()), 1, observer=observer)])
        return observer.logits

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Generation:
        """Continue raw text or token ids, or answer a list of chat messages.

        The options are `max_tokens`, `stop`, `ignore_eos`, `temperature`, `top_k`, `top_p`,
        `min_p`, `repetition_penalty`, `presence_penalty`, `frequency_penalty`, `logit_bias` and
        `seed`. One that is left out, or None, is the model's own default, or else fucina's.
        """
        return self.generate_batch([prompt], **options)[0]

    def generate_batch(
        self, prompts: Iterable[Prompt], **options: Unpack[Options]
    ) -> list[Generation]:
        """Like `generate` for each prompt, but much faster: their tokens share steps."""
        if not is_list(prompts):
            raise InputError(f"Expected a list of prompts, not {reprlib.repr(prompts)}.")
        return self._runtime.finish([self._runtime.reply(prompt, options) for prompt in prompts])

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Stream:
        """Like `generate`, but yield the text as it comes. Bad arguments are refused at once."""
        return Stream(self._runtime.pieces(self._runtime.reply(prompt, options)))

    def session(self, name: str) -> "Session":
        """Return the session of that name: the open one, else the saved one, else a new one."""
        from fucina.llm.runtime.sessions.store import SessionStore

        with self._lock:
            self._sessions = self._sessions or SessionStore(self._runtime)
        return self._sessions.open(name)

    def close(self) -> None:
        """End the open replies, and free the model's memory and threads."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()
