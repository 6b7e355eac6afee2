from concurrent.futures import ThreadPoolExecutor

import pytest

from fucina.device import cache
from fucina.errors import DeviceError


class FakeCompiler:
    identity, suffix = "fake 1.0", ".bin"

    def __init__(self, include_dir):
        self.include_dir, self.calls = include_dir, 0

    def compile(self, text, include_dirs, output):
        self.calls += 1
        output.write_text(text)
        if "fail" in text:
            raise DeviceError("it failed")


TEXT = '#include "main.c"\n'


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("FUCINA_HOME", str(tmp_path / "home"))
    (tmp_path / "include").mkdir()
    (tmp_path / "include" / "deep.h").write_text("int deep;")
    (tmp_path / "near.h").write_text('#include "deep.h"')
    (tmp_path / "main.c").write_text('#include <math.h>\n  # include "near.h"')
    return FakeCompiler(tmp_path / "include")


def test_every_input_is_part_of_the_key(compiler, tmp_path):
    def key(text=TEXT):
        cache._digest_of_include.cache_clear()
        return cache.locate(compiler, tmp_path / "main.c", text)

    keys = [key(), key("#define WIDTH 8\n" + TEXT)]
    for name in ("main.c", "near.h", "include/deep.h"):
        with (tmp_path / name).open("a") as file:
            file.write("\n")
        keys.append(key())
    assert key() == keys[-1]
    compiler.identity = "fake 1.1"
    assert len({*keys, key()}) == 6


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b"x" + b[1:]])
def test_an_entry_is_compiled_once_and_again_if_damaged(compiler, tmp_path, damage):
    path = cache.build(compiler, tmp_path / "main.c", TEXT)
    whole = cache.build(compiler, tmp_path / "main.c", TEXT).read_bytes()
    assert compiler.calls == 1
    path.write_bytes(damage(whole))
    assert cache.build(compiler, tmp_path / "main.c", TEXT).read_bytes() == whole


def test_builds_that_fail_or_race_leave_only_whole_entries(compiler, tmp_path):
    with pytest.raises(DeviceError):
        cache.build(compiler, tmp_path / "main.c", TEXT + "fail")
    with ThreadPoolExecutor(8) as pool:
        paths = set(pool.map(lambda _: cache.build(compiler, tmp_path / "main.c", TEXT), range(8)))
    (path,) = paths
    assert list(path.parent.iterdir()) == [path]
    assert cache.holds(path)
