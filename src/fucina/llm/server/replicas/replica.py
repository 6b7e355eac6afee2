"""What Ray Serve runs: the plain server, on its node's address, for the front alone."""

import asyncio
import importlib
import logging
import os
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray import serve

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
        self._notices = _Notices()
        log.handlers = [logging.StreamHandler(), self._notices]  # Ray's logs have the stream.
        log.setLevel(logging.INFO)
        self._lease: Path = data_dir("sessions") / orders.lease
        self._saw_lease, self._born = self._lease.exists(), time.monotonic()
        self._host: str = ray.util.get_node_ip_address()
        _keep_serve_to(self._host)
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
        if (self._saw_lease or waited) and not self._lease.exists():  # The front was killed.
            serve.delete(serve.get_replica_context().app_name, _blocking=False)
        if self._has_told_error or (self._service and self._service.models.fault):
            raise RuntimeError("This replica has failed.")

    def _serve(self, orders: Orders, index: int) -> None:
        try:
            if not self._saw_lease:  # Its node may have joined since the front checked them.
                raise StorageError(
                    f"{self._lease.parent} is not shared with the server. "
                    "Set FUCINA_HOME to a folder that all nodes have."
                )
            self._service = service = orders.plan.service(mark_of(index))
            with listen(self._host, 0) as listener:
                server = Server(service, Access(self._host, orders.key), listener)
                self._notices.addFilter(lambda _: service.state == "loading")
                names = list(service.models.served)
                self._address = Address(server.url, os.getpid(), names, self._notices.kept)
                server.run_until_stopped()
        except (FucinaError, OSError, MemoryError) as error:
            self._error = f"On the node {self._host}: {str(error) or 'Out of memory.'}"


class _Notices(logging.Handler):
    """Keeps what the plain server would have told its user, such as the device and the context."""

    def __init__(self) -> None:
        super().__init__()
        self.kept: list[tuple[int, str]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.kept.append((record.levelno, record.getMessage()))


def _keep_serve_to(host: str) -> None:
    """Have Ray Serve's side of this replica listen on its node's address alone.

    Once the constructor returns, Serve opens a gRPC port on every interface, whatever Ray's own
    address is. No setting prevents it.
    """
    module: Any = importlib.import_module("ray.serve._private.replica")
    add_port = module.add_port_to_grpc_server
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    module.add_port_to_grpc_server = lambda server, _: add_port(server, address)
