"""The served models. They load on demand within one budget, and the least recently used leaves."""

import asyncio
import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from fucina.errors import CapacityError, FucinaError
from fucina.llm.runtime.runtime import Runtime
from fucina.llm.server.errors import ApiError
from fucina.llm.server.resident import Resident
from fucina.progress import log


@dataclass
class Served:
    name: str
    open: Callable[[int | None, bool], Runtime]
    """Takes the bytes that it may plan for, and whether other models are beside it. Beside them
    it must get its whole context or fail, so that the context never depends on who came first."""
    context: int | None = None
    origin: str = ""
    """The name that its saved sessions know it by."""


class Models:
    """For the HTTP loop alone."""

    def __init__(
        self, served: Sequence[Served], budget: int | None = None, unload_after: float | None = None
    ) -> None:
        self.served = {model.name: model for model in served}
        self.budget = budget
        self.residents: dict[str, Resident] = {}
        self._unload_after = unload_after
        self._moving = asyncio.Lock()  # Held while a model is loaded or unloaded.
        self._timers: dict[Resident, asyncio.Task[None]] = {}

    def find(self, name: str | None) -> Served:
        if name is None and len(self.served) == 1:
            return next(iter(self.served.values()))
        if name not in self.served:
            problem = f"There is no model {name[:200]!r} here" if name else "Name a model"
            message = f"{problem}. These are served: {', '.join(self.served)}."
            raise ApiError(400 if name is None else 404, message, "model_not_found", "model")
        return self.served[name]

    async def acquire(self, name: str | None) -> Resident:
        """Return a model, which stays loaded until `release`."""
        served = self.find(name)
        if (resident := self.residents.get(served.name)) is None:
            async with self._moving:
                resident = self.residents.get(served.name) or await self._load(served)
        self.hold(resident)
        return resident

    def hold(self, resident: Resident) -> None:
        if timer := self._timers.pop(resident, None):
            timer.cancel()
        resident.users += 1
        resident.unused.clear()

    def release(self, resident: Resident) -> None:
        resident.users -= 1
        resident.last_used = time.monotonic()
        if not resident.users:
            resident.unused.set()
            if self._unload_after is not None and resident.name in self.residents:
                self._timers[resident] = asyncio.create_task(self._expire(resident))

    @property
    def fault(self) -> ApiError | None:
        return next((each.fault for each in self.residents.values() if each.fault), None)

    async def close(self) -> None:
        while self.residents:
            await self.residents.popitem()[1].close()

    async def _load(self, served: Served) -> Resident:
        if fault := self.fault:
            raise fault.copy()
        log.info("Loading %s", served.name)
        while True:
            others = list(self.residents.values())
            taken = sum(other.planned_bytes for other in others)
            room = None if self.budget is None else max(0, self.budget - taken)
            resident = Resident(served.name)
            try:
                await resident.load(partial(served.open, room, bool(others)))
            except FucinaError as error:
                if not (others and isinstance(error, CapacityError)):
                    message = f"{served.name} could not be loaded. {error}"
                    raise ApiError(503, message, "model_not_loaded", "model") from None
            else:
                served.context = resident.runtime.context
                self.residents[served.name] = resident
                return resident
            await self._unload(min(others, key=lambda other: (other.users > 0, other.last_used)))

    async def _expire(self, resident: Resident) -> None:
        await asyncio.sleep(self._unload_after or 0)
        async with self._moving:
            del self._timers[resident]  # From here on, nothing cancels it.
            if resident.fault is None:  # A failed model stays, so that /health goes on saying so.
                await self._unload(resident)

    async def _unload(self, resident: Resident) -> None:
        """Take no more requests for a model, let the open ones finish, and free it."""
        del self.residents[resident.name]
        if timer := self._timers.pop(resident, None):
            timer.cancel()
        await resident.unused.wait()
        await resident.close()
        gc.collect()
        log.info("Unloaded %s", resident.name)
