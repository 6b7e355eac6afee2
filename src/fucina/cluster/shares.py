"""How a cluster is divided among workers that are all alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from fucina.device.cpu.backend import MAX_THREADS
from fucina.device.selection import require_device_name
from fucina.errors import CapacityError, InputError


@dataclass(frozen=True)
class Node:
    cpus: int
    gpus: int
    memory: int
    id: str = ""
    host: str = ""
    own: bool = False
    """Whether this program started it, and so it has this program's files and release."""


@dataclass(frozen=True)
class Share:
    """What each worker gets."""

    threads: int
    gpus: int
    memory: int
    """Of the host's, in proportion to its threads, on the node where that is least."""

    def __str__(self) -> str:
        return f"{self.threads} CPU{'s' * (self.threads > 1)}{' and a GPU' * self.gpus}"

    def places(self, node: Node) -> int:
        by_cpus = node.cpus // self.threads
        return min(by_cpus, node.gpus // self.gpus) if self.gpus else by_cpus


def divide(
    nodes: Sequence[Node], device: str, threads: int | None, wanted: int, needed: int
) -> Share:
    """Return the largest share that lets `wanted` workers run at once, or as many as can.

    Fewer than `needed` are refused.
    """
    require_device_name(device)
    if threads is not None and not 1 <= threads <= MAX_THREADS:
        raise InputError(f"--threads must be between 1 and {MAX_THREADS}, not {threads}.")
    gpus = int(device == "cuda" or (device == "auto" and any(node.gpus for node in nodes)))

    def places(count: int) -> int:
        return sum(Share(count, gpus, 0).places(node) for node in nodes)

    if (room := places(threads or 1)) < needed:
        each = Share(threads or 1, gpus, 0)
        cpus, cards = sum(node.cpus for node in nodes), sum(node.gpus for node in nodes)
        raise CapacityError(
            f"Ray has room for {room} of {needed} workers with {each} each (CPUs: {cpus}, GPUs: "
            f"{cards}). Add nodes, or ask for less{', or give --device cpu' * gpus}."
        )
    counts = range(1, MAX_THREADS + 1)
    threads = threads or max(count for count in counts if places(count) >= min(wanted, room))
    hosts = [node for node in nodes if Share(threads, gpus, 0).places(node)]
    return Share(threads, gpus, min(node.memory * threads // node.cpus for node in hosts))
