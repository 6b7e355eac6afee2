"""Have Ray Serve keep the replicas running, for as long as the front is."""

import logging
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray import serve

from fucina.cluster.shares import Node, Share, divide
from fucina.cluster.workers import require_alike, warn_if_taken, worker_options
from fucina.errors import CapacityError, FucinaError
from fucina.llm.server.app import BaseServer
from fucina.llm.server.guards import Access
from fucina.llm.server.plan import Plan
from fucina.llm.server.replicas.front import Front, Locate
from fucina.llm.server.replicas.link import Address
from fucina.llm.server.replicas.replica import Orders, Replica
from fucina.progress import log
from fucina.sizes import format_bytes
from fucina.storage import data_dir, make_private, workshop

_CHECK_SECONDS = 2
_STARTS = 3
_PROCESS_BYTES = 150_000_000  # Less than a replica takes before it has a model.


def serve_replicas(
    plan: Plan, count: int, nodes: list[Node], access: Access, listener: socket.socket
) -> None:
    """Serve until told to stop. Ray must be connected."""
    settings = plan.settings
    share = divide(nodes, settings.device, settings.threads, wanted=count, needed=count)
    _require_memory(nodes, count)
    memory = settings.memory
    if memory is None and share.memory and not share.gpus:
        memory = share.memory
    plan = replace(plan, settings=replace(settings, threads=share.threads, memory=memory))
    log.info("Replicas: %d, with %s each.", count, share)
    make_private(data_dir("sessions"))
    with workshop(data_dir("sessions")) as lease:
        require_alike(filter(share.places, nodes), plan.paths(), lease, "FUCINA_HOME")
        warn_if_taken(share, count)
        orders = Orders(plan, lease.name, secrets.token_hex(32))
        with _deployed(orders, count, share) as replicas:
            front = Front(replicas, orders.key)
            BaseServer(front, front, access, listener).run_until_stopped()


def _require_memory(nodes: list[Node], count: int) -> None:
    """A local Ray has CPUs for any number of replicas, so only this limits them."""
    needed, memory = count * _PROCESS_BYTES, sum(node.memory for node in nodes)
    if 0 < memory < needed:
        raise CapacityError(
            f"{count} replicas need over {format_bytes(needed)} without their models, and Ray has "
            f"{format_bytes(memory)}. Add nodes, or ask for fewer."
        )


@contextmanager
def _deployed(orders: Orders, count: int, share: Share) -> Iterator[list[Locate]]:
    """Each replica is an application of its own, so that it can be asked for by its number."""
    deployment = serve.deployment(
        Replica,
        ray_actor_options=worker_options(share),
        health_check_period_s=_CHECK_SECONDS,
        graceful_shutdown_wait_loop_s=0,
        graceful_shutdown_timeout_s=0,  # The front has drained by then.
        max_constructor_retry_count=_STARTS,
    )
    prefix = f"fucina-{secrets.token_hex(4)}"
    targets = [
        serve.RunTarget(deployment.bind(orders, index), f"{prefix}-{index}", route_prefix=None)
        for index in range(count)
    ]
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
    serve.start(proxy_location="Disabled")
    try:
        handles = serve.run_many(targets, wait_for_applications_running=False)
        yield [partial(_locate, handle) for handle in handles]
    finally:
        for target in targets:
            with suppress(ray.exceptions.RayError, serve.exceptions.RayServeException):
                serve.delete(target.name, _blocking=False)


async def _locate(handle: Any) -> Address:
    try:
        found: Address | str = await handle.address.remote()
    except (ray.exceptions.RayError, serve.exceptions.RayServeException) as error:
        found = f"A replica died as it started. {error}"
    if isinstance(found, str):
        raise FucinaError(found)
    return found
