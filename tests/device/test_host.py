import psutil
import pytest

from fucina.device import host

GROUPS = {
    "version 2": (
        "0::/pod/box",
        {
            "pod/cpu.max": "50000 100000",
            "pod/box/cpu.max": "max 100000",
            "pod/box/memory.max": "max",
            "pod/box/memory.current": "1",
            "pod/memory.max": "5000",
            "pod/memory.current": "3000",
            "pod/memory.stat": "anon 2000\nfile 1000\n",
        },
    ),
    "version 1": (
        "4:cpu,cpuacct:/elsewhere\n3:memory:/elsewhere",
        {
            "cpu,cpuacct/cpu.cfs_quota_us": "100000",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "5000",
            "memory/memory.usage_in_bytes": "3000",
            "memory/memory.stat": "cache 7\ntotal_cache 1000\n",
        },
    ),
}


@pytest.mark.parametrize("version", GROUPS)
def test_a_containers_limits_hold(monkeypatch, tmp_path, version):
    membership, files = GROUPS[version]
    for name, content in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "membership")
    assert (host.usable_cores(), host.available_memory()) == (1, 3000)


def test_without_control_groups_the_machine_decides(monkeypatch, tmp_path):
    monkeypatch.setattr(host, "_MEMBERSHIP", tmp_path / "absent")
    assert 1 <= host.usable_cores() <= psutil.cpu_count()
    assert 0 < host.available_memory() <= psutil.virtual_memory().total
