"""Ray for tests, always in a network namespace that has only loopback."""

import ctypes
import functools
import importlib.util
import ipaddress
import os
import secrets
import socket
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path

import psutil

from tests.tools import missing

ROOT = Path(__file__).parents[2]
_INSIDE = "FUCINA_TEST_ISOLATED"
_CLONE_FS, _CLONE_NEWNS = 0x200, 0x20000
# With process ids of its own too, nothing that the test started outlives it.
_UNSHARE = ["unshare", "-rn", "--pid", "--kill-child", "--mount-proc"]
_UNSHARE += ["sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]


def isolated(test):
    """Have a new pytest run a test inside the namespace. Its marks go above this."""
    if os.environ.get(_INSIDE):

        @functools.wraps(test)
        def inside(**fixtures):
            assert [name for _, name in socket.if_nameindex()] == ["lo"]
            test(**fixtures)

        return inside

    def outside(request):
        if importlib.util.find_spec("ray") is None:
            missing("needs the ray extra")
        try:
            subprocess.run([*_UNSHARE, "true"], check=True, capture_output=True, text=True)
        except (OSError, subprocess.CalledProcessError) as error:
            missing(f"no network namespace for Ray: {getattr(error, 'stderr', error)}")
        inner = [sys.executable, "-m", "pytest", "-q", "-m", "", request.node.nodeid]
        inner += ["--basetemp", request.getfixturevalue("tmp_path") / "inside"]
        environment = os.environ | {_INSIDE: "1"}
        result = subprocess.run(
            [*_UNSHARE, *inner], cwd=ROOT, env=environment, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert "1 passed" in result.stdout

    return outside


@contextmanager
def two_nodes(monkeypatch, hidden=None):
    """Yield two nodes, each with a raylet and one CPU. To the second, `hidden` is empty."""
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
        with _emptied(hidden) if hidden else nullcontext():
            cluster.add_node(**node)
        yield cluster
    finally:
        cluster.shutdown()


@contextmanager
def _emptied(folder):
    """Processes that start meanwhile keep mounts of their own, with nothing in the folder."""
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/mnt").open("rb") as usual:
        assert libc.unshare(_CLONE_NEWNS) == 0
        subprocess.run(["mount", "-t", "tmpfs", "none", folder], check=True)
        yield
        assert libc.unshare(_CLONE_FS) == 0  # Or the threads that Ray has started forbid the next.
        assert libc.setns(usual.fileno(), _CLONE_NEWNS) == 0
    os.chdir(ROOT)


def fucina_fails(*arguments):
    """Run a command that must end with one error, and return that."""
    words = [sys.executable, "-m", "fucina", *map(str, arguments), "--device", "cpu"]
    result = subprocess.run(words, capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def is_alive(pid):
    """A process has its sockets until its last thread ends, which may be after its first."""
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def raylet_of(pid):
    return next(p.pid for p in psutil.Process(pid).parents() if p.name() == "raylet")


def listeners_off_loopback():
    def is_loopback(text):
        address = ipaddress.ip_address(text)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    listening = [c for c in psutil.net_connections() if c.status == psutil.CONN_LISTEN]
    assert listening
    return [c for c in listening if not is_loopback(c.laddr.ip)]
