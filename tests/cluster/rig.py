"""Ray for tests, always in a network namespace that has only loopback."""

import functools
import importlib.util
import ipaddress
import os
import secrets
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
_INSIDE = "FUCINA_TEST_ISOLATED"
# With process ids of its own too, nothing that the test started outlives it.
_UNSHARE = ["unshare", "-rn", "--pid", "--kill-child", "--mount-proc"]
_UNSHARE += ["sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]


def isolated(test):
    """Mark a test as slow, and have a new pytest run it inside the namespace."""
    if os.environ.get(_INSIDE):

        @functools.wraps(test)
        def inside(**fixtures):
            assert [name for _, name in socket.if_nameindex()] == ["lo"]
            test(**fixtures)

        return pytest.mark.slow(inside)

    def outside(request):
        if importlib.util.find_spec("ray") is None:
            pytest.skip("needs the ray extra")
        try:
            subprocess.run([*_UNSHARE, "true"], check=True, capture_output=True, text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"no network namespace for Ray: {getattr(error, 'stderr', error)}")
        inner = [sys.executable, "-m", "pytest", "-q", "-m", "slow", request.node.nodeid]
        inner += ["--basetemp", request.getfixturevalue("tmp_path") / "inside"]
        environment = os.environ | {_INSIDE: "1"}
        result = subprocess.run(
            [*_UNSHARE, *inner], cwd=ROOT, env=environment, capture_output=True, text=True
        )
        assert "1 passed" in result.stdout, result.stdout + result.stderr

    return pytest.mark.slow(outside)


@contextmanager
def two_nodes(monkeypatch):
    """Yield a cluster of two nodes, each with a raylet and one CPU."""
    assert os.environ.get(_INSIDE)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
    from ray.cluster_utils import Cluster

    from fucina.cluster.connection import without_api_server

    node = {"num_cpus": 1, "object_store_memory": 80 * 2**20, "include_dashboard": False}
    with without_api_server():
        cluster = Cluster(initialize_head=True, head_node_args=node)
    try:
        cluster.second = cluster.add_node(**node)
        yield cluster
    finally:
        cluster.shutdown()


def raylet_of(pid):
    return next(p.pid for p in psutil.Process(pid).parents() if p.name() == "raylet")


def listeners_off_loopback():
    def is_loopback(text):
        address = ipaddress.ip_address(text)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    listening = [c for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN]
    assert listening
    return [c for c in listening if not is_loopback(c.laddr.ip)]
