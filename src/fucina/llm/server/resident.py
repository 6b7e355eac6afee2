"""A loaded model, and the thread that steps it."""

import asyncio
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from fucina.errors import DeviceError
from fucina.llm.runtime.generation import Reply
from fucina.llm.runtime.runtime import Runtime
from fucina.llm.runtime.sessions.store import SessionStore
from fucina.llm.server import courier
from fucina.llm.server.errors import ApiError, api_error
from fucina.llm.text.constraint import Vocabulary
from fucina.llm.text.dialect import Dialect
from fucina.progress import log


class Resident:
    """Its methods are for the HTTP loop, but for `vocabulary`."""

    runtime: Runtime
    sessions: SessionStore
    dialect: Dialect

    def __init__(self, name: str) -> None:
        self.name = name
        self.fault: ApiError | None = None
        self.users = 0
        self.last_used = time.monotonic()
        self.unused = asyncio.Event()
        self.unused.set()
        self._loop = asyncio.get_running_loop()
        self._watchers: dict[Reply, Callable[[], None]] = {}
        self._work, self._closing = threading.Event(), False
        self._closed: Future[None] = Future()
        self._vocabulary: Vocabulary | None = None
        self._vocabulary_lock = threading.Lock()

    async def load(self, open_runtime: Callable[[], Runtime]) -> None:
        loaded: Future[None] = Future()
        for future in (loaded, self._closed):
            future.set_running_or_notify_cancel()
        # A daemon, so that the server can exit in the midst of a download.
        threading.Thread(target=self._live, args=(open_runtime, loaded), daemon=True).start()
        await asyncio.wrap_future(loaded)

    async def close(self) -> None:
        self._closing = True
        self._work.set()
        await asyncio.wrap_future(self._closed)

    def submit(self, replies: Sequence[Reply], watcher: Callable[[], None]) -> None:
        """Have `watcher` called soon after steps change any of the replies."""
        if self.fault is not None:
            raise self.fault.copy()
        self.runtime.submit(replies)
        self._watchers.update(dict.fromkeys(replies, watcher))
        self._work.set()

    def withdraw(self, replies: Sequence[Reply]) -> None:
        for reply in replies:
            self._watchers.pop(reply, None)
            if not reply.done:
                self.runtime.cancel(reply)

    def vocabulary(self) -> Vocabulary:
        """Made on first use, since few servers are ever asked for a schema."""
        with self._vocabulary_lock:
            if self._vocabulary is None:
                self._vocabulary = Vocabulary(self.runtime.tokenizer, self.runtime.vocabulary)
            return self._vocabulary

    @property
    def planned_bytes(self) -> int:
        account = self.runtime.status()["memory"]
        return sum(size for name, size in account.items() if name != "kv_touched_bytes")

    def _live(self, open_runtime: Callable[[], Runtime], loaded: Future[None]) -> None:
        try:
            self._open(open_runtime)
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(None)
        try:
            self._step_until_closed()
        except Exception as error:
            courier.tell(self._loop, partial(self._fail, error))
            while not self._closing:
                self._work.wait()
                self._work.clear()
        finally:
            with suppress(DeviceError):  # A device that has failed may fail to close too.
                self.runtime.close()
            self._closed.set_result(None)

    def _open(self, open_runtime: Callable[[], Runtime]) -> None:
        self.runtime = open_runtime()
        try:
            self.runtime.warm_up()
            self.sessions = SessionStore(self.runtime)
            self.dialect = self.sessions.dialect
        except BaseException:
            self.runtime.close()
            raise

    def _step_until_closed(self) -> None:
        runtime = self.runtime
        pause = courier.CPU_PAUSE_SECONDS if runtime.on_host else 0
        post = courier.Courier(self._loop, self._notify, pause).post
        while not self._closing:
            if not runtime.busy:
                self._work.wait()
                self._work.clear()
            elif changed := runtime.advance():
                post(changed)

    def _notify(self, replies: Sequence[Reply]) -> None:
        for reply in replies:
            if watcher := self._watchers.get(reply):
                watcher()

    def _fail(self, error: Exception) -> None:
        message = f"{self.name} has failed, and the server must be restarted. {api_error(error)}"
        self.fault = ApiError(503, message, "device_failed")
        log.error("%s", message)
        self._notify(list(self._watchers))
