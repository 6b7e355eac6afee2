import errno
import shutil
import subprocess
import sys

import pytest

from fucina.errors import CapacityError, StorageError
from fucina.storage import atomic_write, cache_dir, clear_abandoned, require_disk, workshop


def write_then_fail(path, error):
    with atomic_write(path) as file:
        file.write(b"half")
        raise error


def test_a_file_appears_only_when_it_is_whole(tmp_path):
    path = tmp_path / "new" / "file"
    with atomic_write(path) as file:
        file.write(b"whole")
        assert not path.exists()
    assert path.read_bytes() == b"whole"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("error", "reported"),
    [
        (KeyboardInterrupt(), KeyboardInterrupt),
        (OSError(errno.ENOSPC, "No space left on device"), CapacityError),
        (OSError(errno.EIO, "Input/output error"), StorageError),
    ],
)
def test_a_failed_write_keeps_the_old_file(tmp_path, error, reported):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(reported):
        write_then_fail(path, error)
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_in_place_of_the_folder_is_a_clear_error(tmp_path):
    (tmp_path / "file").touch()
    with (
        pytest.raises(StorageError, match="Could not write"),
        atomic_write(tmp_path / "file" / "x"),
    ):
        pass


def test_only_the_work_of_dead_writers_is_cleared(tmp_path):
    script = (
        "import os, pathlib, sys\nfrom fucina.storage import atomic_write\n"
        "with atomic_write(pathlib.Path(sys.argv[1])):\n    os._exit(1)"
    )
    bystander = tmp_path / ".notes"
    bystander.mkdir()
    with workshop(tmp_path) as living:
        subprocess.run([sys.executable, "-c", script, tmp_path / "file"], timeout=120)
        assert len(list(tmp_path.glob("*/draft"))) == 1
        clear_abandoned(tmp_path)
        assert {path for path in tmp_path.iterdir() if path.is_dir()} == {living, bystander}
    assert list(tmp_path.iterdir()) == [bystander]


def test_disk_is_measured_where_the_folder_will_be(tmp_path):
    path = tmp_path / "not" / "yet" / "file"
    require_disk(path, 1)
    with pytest.raises(CapacityError, match=r"file needs .* but its disk has .* free"):
        require_disk(path, shutil.disk_usage(tmp_path).total + 1)
    assert list(tmp_path.iterdir()) == []


def test_fucina_home_moves_the_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("FUCINA_HOME", str(tmp_path))
    assert cache_dir("artifacts") == tmp_path / "cache" / "artifacts"
