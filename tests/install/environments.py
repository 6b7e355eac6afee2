"""New virtual environments, used as a user would: from another folder, with nothing cached."""

import os
import re
import subprocess
import sys

PATIENCE = 1800


class Environment:
    def __init__(self, folder, with_pip):
        self.python = folder / "my env" / "bin" / "python"
        self.work = folder / "work"
        self.work.mkdir()
        self.with_pip = with_pip
        left_out = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE", "VIRTUAL_ENV", "CC")
        self.variables = {name: text for name, text in os.environ.items() if name not in left_out}
        self.variables["FUCINA_HOME"] = str(folder / "home")
        self.variables["ZIG_GLOBAL_CACHE_DIR"] = str(folder / "zig")
        flags = () if with_pip else ("--without-pip",)
        self.succeed(sys.executable, "-m", "venv", *flags, self.python.parents[1])

    def run(self, *words, **variables):
        return subprocess.run(
            words,
            cwd=self.work,
            env=self.variables | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )

    def succeed(self, *words, **variables):
        result = self.run(*words, **variables)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    @property
    def fucina(self):
        return self.python.with_name("fucina")

    def install(self, *words):
        if self.with_pip:
            self.succeed(self.python, "-m", "pip", "install", *words)
        else:
            uv = sys.executable, "-m", "uv"
            self.succeed(*uv, "pip", "install", "--python", self.python, *words)

    def named_command(self, *words, **variables):
        """Return the installing command in the error that these arguments of fucina's get."""
        result = self.run(self.fucina, *words, **variables)
        assert (result.returncode, "Traceback" in result.stderr) == (1, False), result.stderr
        commands = re.findall(r"Install it with `(.*?)`", result.stderr.splitlines()[-1])
        assert len(commands) == 1, result.stderr
        return commands[0]
