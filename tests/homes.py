"""A FUCINA_HOME of a test's own, which still shares the compiled kernels."""

from fucina.storage import cache_dir


def own_home(monkeypatch, home):
    kernels = cache_dir("kernels")
    kernels.mkdir(parents=True, exist_ok=True)
    (home / "cache").mkdir(parents=True)
    (home / "cache" / "kernels").symlink_to(kernels)
    monkeypatch.setenv("FUCINA_HOME", str(home))
    return home
