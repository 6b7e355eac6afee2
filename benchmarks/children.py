"""The memory of a command that a benchmark runs, on Linux and macOS."""

import os
import subprocess
import sys


def wait_for_peak_bytes(process: subprocess.Popen[bytes]) -> int:
    """Return the most that a process had resident. If it fails, so does the benchmark."""
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        said = process.stderr.read().decode() if process.stderr else ""
        sys.exit(f"{said}This failed: {process.args}")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
