"""Join a Ray cluster, or start one that only this program can reach."""

import logging
import os
import secrets
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import psutil

from fucina.cluster.shares import Node
from fucina.device.host import usable_cores
from fucina.errors import FucinaError, InputError
from fucina.extras import needing
from fucina.signals import handling, interrupt_deferred

LOCAL = "local"
"""The address that starts a Ray here."""

_OBJECT_STORE_BYTES = 80 * 2**20  # Near Ray's least. Nothing large passes through it.
_CONNECT_SECONDS = 10
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
_FOR_STARTING = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every system, this keeps Ray to loopback.
    "RAY_AUTH_MODE": "token",
    # Or it starts a process for each CPU, and none of those has our workers' environment.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
# Or it would try a stale address, or a port that is not Ray's, for a quarter of an hour.
_FOR_JOINING = {
    "RAY_NUM_REDIS_GET_RETRIES": "1",
    "RAY_py_gcs_connect_timeout_s": str(_CONNECT_SECONDS),
}


@contextmanager
def connected(address: str, least_cpus: int = 1) -> Iterator[list[Node]]:
    """Yield the nodes. A local Ray counts `least_cpus` even where there are fewer cores."""
    if address == LOCAL:  # Ray reads its environment as it is imported.
        os.environ.update(_FOR_STARTING, RAY_AUTH_TOKEN=secrets.token_hex(32))
    else:
        for name, value in _FOR_JOINING.items():
            os.environ.setdefault(name, value)
    with interrupt_deferred(), needing("ray", "Running on Ray"):  # Its import can swallow one.
        import ray
    handler = signal.getsignal(signal.SIGTERM)
    on_sigterm = handler if callable(handler) else signal.default_int_handler
    with ExitStack() as stack:
        stack.enter_context(handling([signal.SIGTERM], on_sigterm))
        stack.enter_context(_leaving_no_process())
        stack.callback(ray.shutdown)
        if address == LOCAL:
            _start(max(usable_cores(), least_cpus))
        else:
            _join(address)
        # Ray has put in its own, which would let nothing finish and print a crash report.
        stack.enter_context(handling([signal.SIGTERM], on_sigterm))
        stack.enter_context(redirect_stdout(sys.stderr))  # Ray prints its warnings among results.
        yield [_node(entry, address == LOCAL) for entry in ray.nodes() if entry["Alive"]]


@contextmanager
def without_api_server() -> Iterator[None]:
    """Start no process for the dashboard.

    With both the dashboard and usage statistics off, Ray still starts one, and that asks the
    metadata addresses of three clouds where it runs. No setting prevents it.
    """
    with patch("ray._private.node.Node.start_api_server"):
        yield


def _start(cpus: int) -> None:
    import ray

    try:
        with without_api_server():
            ray.init(
                LOCAL,
                num_cpus=cpus,
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                **_QUIET,
            )
    except Exception as error:  # On a machine that is too busy, it is a bare Exception.
        raise FucinaError(f"Could not start Ray: {error}") from None


def _join(address: str) -> None:
    import ray

    head = None if address == "auto" else _host_and_port(address)
    try:
        if head:  # The system tells at once, and in plainer words, that nothing listens.
            socket.create_connection(head, _CONNECT_SECONDS).close()
        ray.init(address, **_QUIET)
    except (OSError, RuntimeError, ray.exceptions.RayError) as error:
        raise InputError(f"Could not join Ray at {address}: {error}") from None


def _host_and_port(address: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(f"//{address}")
        if parts.hostname and parts.port:
            return parts.hostname, parts.port
    raise InputError(f"--ray takes the head's HOST:PORT, auto or {LOCAL}, not {address!r}.")


def _node(entry: dict[str, Any], own: bool) -> Node:
    cpus, gpus, memory = (int(entry["Resources"].get(name, 0)) for name in ("CPU", "GPU", "memory"))
    return Node(cpus, gpus, memory, entry["NodeID"], entry["NodeManagerAddress"], own)


@contextmanager
def _leaving_no_process() -> Iterator[None]:
    """Ray cannot shut down a start that failed or was interrupted, so its processes would stay."""
    own = psutil.Process()
    earlier = set(own.children(recursive=True))
    try:
        yield
    finally:
        for process in set(own.children(recursive=True)) - earlier:
            with suppress(psutil.Error):
                process.kill()
