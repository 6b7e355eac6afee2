"""Join a Ray cluster, or start one that only this program can reach."""

import importlib
import logging
import os
import secrets
import signal
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from fucina.cluster.shares import Node, Share
from fucina.device.host import usable_cores
from fucina.errors import InputError
from fucina.extras import needing

LOCAL = "local"
"""The address that starts a Ray here."""

_OBJECT_STORE_BYTES = 80 * 2**20  # Near Ray's least. Nothing large passes through it.
_CONNECT_SECONDS = 10
_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every system, this keeps Ray to loopback.
    "RAY_AUTH_MODE": "token",
}


@contextmanager
def connected(address: str, least_cpus: int = 1) -> Iterator[list[Node]]:
    """Yield the nodes. A local Ray counts `least_cpus` even where there are fewer cores."""
    if address == LOCAL:  # Ray reads these as it is imported.
        os.environ.update(_PRIVATE, RAY_AUTH_TOKEN=secrets.token_hex(32))
    with needing("ray", "Running on Ray"):
        import ray
    common: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        if address == LOCAL:
            with without_api_server():
                ray.init(
                    LOCAL,
                    num_cpus=max(usable_cores(), least_cpus),
                    object_store_memory=_OBJECT_STORE_BYTES,
                    include_dashboard=False,
                    **common,
                )
        else:
            try:
                _require_listener(address)
                ray.init(address, **common)
            except (OSError, RuntimeError, ray.exceptions.RayError) as error:
                raise InputError(f"Could not join Ray at {address}: {error}") from None
        if callable(on_sigterm):  # Ray has put in its own, which would let nothing finish.
            signal.signal(signal.SIGTERM, on_sigterm)
        resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        with redirect_stdout(sys.stderr):  # Ray prints its warnings where results belong.
            yield [Node(*(int(r.get(k, 0)) for k in ("CPU", "GPU", "memory"))) for r in resources]
    finally:
        ray.shutdown()


@contextmanager
def without_api_server() -> Iterator[None]:
    """Start no process for the dashboard.

    With both the dashboard and usage statistics off, Ray still starts one, and that asks the
    metadata addresses of three clouds where it runs. No setting prevents it.
    """
    with patch("ray._private.node.Node.start_api_server"):
        yield


def keep_replica_to(host: str) -> None:
    """Have this replica of Ray Serve listen on its node's address alone.

    Once its constructor returns, Serve opens a gRPC port on every interface, whatever Ray's own
    address is. No setting prevents it.
    """
    replica: Any = importlib.import_module("ray.serve._private.replica")
    add_port, address = (
        replica.add_port_to_grpc_server,
        f"[{host}]:0" if ":" in host else f"{host}:0",
    )
    replica.add_port_to_grpc_server = lambda server, _: add_port(server, address)


def worker_options(share: Share) -> dict[str, Any]:
    """Return the options of a task or actor. It keeps its files where this program does."""
    home = os.environ.get("FUCINA_HOME")
    shared = {"FUCINA_HOME": os.path.abspath(os.path.expanduser(home))} if home else {}  # noqa: PTH100, PTH111
    return {"num_cpus": share.threads, "num_gpus": share.gpus, "runtime_env": {"env_vars": shared}}


def _require_listener(address: str) -> None:
    """Ray itself would go on trying for minutes."""
    if address == "auto":
        return
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port):
        raise InputError(f"--ray takes the head's HOST:PORT, auto or {LOCAL}, not {address!r}.")
    socket.create_connection((host, port), _CONNECT_SECONDS).close()
