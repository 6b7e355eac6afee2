"""viser's server, kept to this machine and to the page that it serves itself."""

import io
import re
import socket
from contextlib import redirect_stdout, suppress

import viser
from viser.infra import WebsockClientConnection

from fucina.errors import InputError
from fucina.progress import log
from fucina.splat.viewer import LAST_PORT

_HOST = "127.0.0.1"
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")


class PrivateServer(viser.ViserServer):
    """Any page in a browser can open a WebSocket to loopback, and viser asks none for its origin.

    It has no public way to see a request either, which is why its minor version is pinned.
    """

    def __init__(self, title: str, port: int) -> None:
        title = title.encode(errors="replace").decode()  # A file's name need not be Unicode.
        with redirect_stdout(io.StringIO()):  # Its banner.
            super().__init__(_HOST, _next_free(port), title, verbose=False)
        self.url = f"http://{_HOST}:{self.get_port()}"
        self._has_refused = False
        self._websock_server.on_client_connect(self._refuse_other_pages)
        self._websock_server.disconnect_all_clients()  # Any that came before the check.

    def stop(self) -> None:
        with redirect_stdout(io.StringIO()):
            super().stop()

    def request_share_url(self, verbose: bool = True) -> None:
        """viser would open a tunnel to the internet for any client that asks."""

    def _refuse_other_pages(self, client: WebsockClientConnection) -> None:
        """It runs before the connection has carried a message either way."""
        connection = self._websock_server._live_connections[client.client_id]
        assert connection.request is not None
        headers = connection.request.headers
        host, origin = (",".join(headers.get_all(name)) for name in ("Host", "Origin"))
        if _LOOPBACK.fullmatch(host) and origin == f"http://{host}":
            return
        connection.transport.abort()
        if not self._has_refused:  # A page that is refused tries again and again.
            self._has_refused = True
            log.warning("Refused a page from %r. Only %s may watch.", origin[:200], self.url)


def _next_free(port: int) -> int:
    """viser's own search would hang past the last port."""
    for candidate in range(port, LAST_PORT + 1):
        with suppress(OSError), socket.create_server((_HOST, candidate)):
            return candidate
    raise InputError(f"No port from {port} on is free. Choose another with --port.")
