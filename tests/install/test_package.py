"""What the wheel and the sdist hold."""

import tarfile
import zipfile


def package_files(clone):
    files = (path for path in (clone / "src").rglob("*") if path.is_file())
    names = {path.relative_to(clone / "src").as_posix() for path in files}
    return {name for name in names if name.startswith("fucina/") and "__pycache__" not in name}


def test_the_wheel_holds_every_file_of_the_package_and_no_other(clone, built):
    (wheel,) = built.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert held == package_files(clone)
    assert {"c", "cu", "h", "wgsl", "typed"} <= {name.rpartition(".")[2] for name in held}


def test_the_sdist_holds_the_package_and_nothing_that_a_command_left(clone, built):
    (sdist,) = built.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}
    others = {".gitignore", "PKG-INFO", "README.md", "pyproject.toml"}
    assert held == others | {f"src/{name}" for name in package_files(clone)}
