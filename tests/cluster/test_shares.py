import pytest

from fucina.cluster.shares import Node, Share, divide
from fucina.errors import CapacityError, InputError

CPUS = [Node(8, 0, 800), Node(4, 0, 200)]
MIXED = [Node(2, 0, 10), Node(16, 4, 1600)]


@pytest.mark.parametrize(
    ("nodes", "device", "threads", "wanted", "share"),
    [
        (CPUS, "auto", None, 1, Share(8, 0, 800)),
        (CPUS, "auto", None, 3, Share(4, 0, 200)),
        (CPUS, "auto", None, 4, Share(2, 0, 100)),
        (CPUS, "auto", None, 100, Share(1, 0, 50)),
        (CPUS, "cpu", 3, 1, Share(3, 0, 150)),
        ([Node(512, 0, 512)], "cpu", None, 1, Share(256, 0, 256)),
        (MIXED, "auto", None, 100, Share(4, 1, 400)),
        (MIXED, "cpu", None, 2, Share(8, 0, 800)),
    ],
)
def test_workers_get_the_most_that_lets_all_run(nodes, device, threads, wanted, share):
    assert divide(nodes, device, threads, wanted, needed=1) == share


@pytest.mark.parametrize(
    ("nodes", "device", "threads", "message"),
    [
        (CPUS, "cuda", None, "0 of 5 workers with 1 CPU and a GPU each"),
        (CPUS, "cpu", 4, "3 of 5 workers with 4 CPUs each"),
        (MIXED, "auto", None, "4 of 5 .* --device cpu"),
    ],
)
def test_too_small_a_cluster_is_refused_with_the_numbers(nodes, device, threads, message):
    with pytest.raises(CapacityError, match=message):
        divide(nodes, device, threads, wanted=5, needed=5)


@pytest.mark.parametrize("threads", [-1, 0, 257])
def test_threads_that_no_worker_could_start_are_refused(threads):
    with pytest.raises(InputError, match="between 1 and 256"):
        divide([Node(512, 0, 0)], "cpu", threads, wanted=1, needed=1)


def test_so_is_a_device_that_none_could_open():
    with pytest.raises(InputError, match="no device named 'gpu'"):
        divide(MIXED, "gpu", None, wanted=1, needed=1)
