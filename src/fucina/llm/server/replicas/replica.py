"""What Ray Serve runs: the plain server, on its node's address, for the front alone."""

import asyncio
import logging
import os
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import ray
from ray import serve

from fucina.cluster.connection import keep_replica_to
from fucina.errors import FucinaError, StorageError
from fucina.llm.server.app import Server, listen
from fucina.llm.server.guards import Access
from fucina.llm.server.plan import Plan
from fucina.llm.server.replicas.link import Address
from fucina.llm.server.replicas.routing import mark_of
from fucina.llm.server.service import Service
from fucina.progress import log
from fucina.storage import clear_abandoned, data_dir

_POLL_SECONDS = 0.05
_ASKED_WITHIN_SECONDS = 60  # A living front has learnt by then that a node lacks the lease.


@dataclass(frozen=True)
class Orders:
    plan: Plan
    lease: str
    """A folder among the saved sessions, which is there for as long as the front lives."""
    key: str = field(repr=False)


class Replica:
    def __init__(self, orders: Orders, index: int) -> None:
        log.addHandler(logging.StreamHandler())  # Ray keeps it with its own logs.
        log.setLevel(logging.INFO)
        self._lease: Path = data_dir("sessions") / orders.lease
        self._shares, self._born = self._lease.exists(), time.monotonic()
        self._host: str = ray.util.get_node_ip_address()
        keep_replica_to(self._host)
        self._service: Service | None = None
        self._address: Address | None = None
        self._error = "It has stopped. Ray's logs say why."
        self._has_told_error = False
        # A daemon, and not this call, loads the model: Ray's checks go on meanwhile.
        self._thread = threading.Thread(target=self._serve, args=(orders, index), daemon=True)
        self._thread.start()

    async def address(self) -> Address | str:
        """Wait until it is ready, or return why it never will be."""
        while self._thread.is_alive():
            if self._address and self._service and self._service.state == "ok":
                return self._address
            await asyncio.sleep(_POLL_SECONDS)
        self._has_told_error = True
        return self._error

    def check_health(self) -> None:
        """Ray Serve calls this, and replaces a replica for which it raises."""
        clear_abandoned(self._lease.parent)
        waited = time.monotonic() - self._born > _ASKED_WITHIN_SECONDS
        if (self._shares or waited) and not self._lease.exists():  # The front was killed.
            serve.delete(serve.get_replica_context().app_name, _blocking=False)
        if self._has_told_error or (self._service and self._service.models.fault):
            raise RuntimeError("This replica has failed.")

    def _serve(self, orders: Orders, index: int) -> None:
        try:
            if not self._shares:
                raise StorageError(
                    f"The node {self._host} does not share {self._lease.parent} with the server. "
                    "Set FUCINA_HOME to a folder that all nodes have."
                )
            self._service = service = orders.plan.service(mark_of(index))
            with listen(self._host, 0) as listener:
                server = Server(service, Access(self._host, orders.key), listener)
                self._address = Address(server.url, os.getpid(), list(service.models.served))
                server.run_until_stopped()
        except (FucinaError, OSError, MemoryError) as error:
            self._error = str(error) or "Out of memory."
