"""What a worker on Ray is given, and what its node must have. Ray must be connected."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fucina.cluster.shares import Node, Share
from fucina.errors import InputError
from fucina.progress import log
from fucina.storage import expanded
from fucina.version import VERSION


def worker_options(share: Share) -> dict[str, Any]:
    """Return the options of a task or actor. It keeps its files where this program does."""
    home = os.environ.get("FUCINA_HOME")
    shared = {"FUCINA_HOME": str(expanded(home).absolute())} if home else {}
    return {"num_cpus": share.threads, "num_gpus": share.gpus, "runtime_env": {"env_vars": shared}}


def require_alike(
    nodes: Iterable[Node], inputs: Iterable[Path], written: Path, moved_by: str
) -> None:
    """Refuse a node that has another release, or lacks any of the files that this program sees.

    It would fail its work at once, and so Ray would give it all that is waiting. `written` was just
    made, in a folder that the nodes must share and that the setting `moved_by` chooses.
    """
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    written = written.absolute()
    present = list(filter(os.path.exists, dict.fromkeys((written, *inputs))))

    @ray.remote(num_cpus=0, max_retries=0)  # type: ignore[untyped-decorator]
    def look() -> tuple[str, list[Path]]:
        """Nested, so that it is sent as code, and means the same to any release."""
        from fucina.version import VERSION

        return VERSION, [path for path in present if not path.exists()]

    looks = {}
    for node in nodes:
        if not node.own:
            there = NodeAffinitySchedulingStrategy(node.id, soft=False)
            looks[node] = look.options(scheduling_strategy=there).remote()
    for node, result in looks.items():
        try:
            release, absent = ray.get(result)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or error
            raise InputError(f"The node {node.host} could not be checked: {cause}") from None
        if release != VERSION:
            raise InputError(f"The node {node.host} has fucina {release}. Install {VERSION} there.")
        if written in absent:
            raise InputError(
                f"The node {node.host} does not share {written.parent} with this one. "
                f"Set {moved_by} to a folder that all nodes have."
            )
        if absent:
            raise InputError(f"The node {node.host} has no {absent[0]}. Every node needs it there.")


def warn_if_taken(share: Share, count: int) -> None:
    """Ray has workers wait without a word. They are not refused, as the other work may end."""
    import ray

    free = ray.available_resources()
    cpus, gpus = int(free.get("CPU", 0)), int(free.get("GPU", 0))
    if share.places(Node(cpus, gpus, 0)) < count:
        log.warning("Waiting for other work on Ray to end (free CPUs: %d, GPUs: %d).", cpus, gpus)
