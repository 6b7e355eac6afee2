"""fucina in a pseudo-terminal."""

import signal
import sys

import pexpect


def spawn(*arguments, **options):
    """Ctrl-C reaches it even if the tests run as a background job, which ignores that signal."""
    return pexpect.spawn(
        sys.executable,
        ["-m", "fucina", *map(str, arguments)],
        encoding="utf-8",
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    )
