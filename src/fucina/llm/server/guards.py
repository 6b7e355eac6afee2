"""Who may call the server. Host and Origin are checked because any web page can aim at loopback."""

import hmac
import ipaddress
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from fucina.errors import InputError
from fucina.llm.server.errors import ApiError

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?))\.?(?::\d{1,5})?", re.ASCII)
_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[^/\s]+")


@dataclass
class Access:
    host: str = "127.0.0.1"
    api_key: str | None = field(default=None, repr=False)
    keyless: bool = False
    """Whether an address other than loopback may go without a key."""
    hosts: Sequence[str] = ()
    origins: Sequence[str] = ()

    def __post_init__(self) -> None:
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            raise InputError("--api-key takes one or more ASCII characters, with no spaces.")
        if not (is_loopback(self.host) or self.api_key or self.keyless):
            raise InputError(
                f"Other machines could reach --host {self.host!r}. Give --api-key, or --no-api-key "
                "to let anyone there use the server."
            )
        self.hosts = [host if host == "*" else _checked_host(host) for host in self.hosts]
        self.origins = [origin.lower().rstrip("/") for origin in self.origins]
        for origin in self.origins:
            if origin != "*" and not _ORIGIN.fullmatch(origin):
                raise InputError(f"--allow-origin takes scheme://host[:port], not {origin!r}.")

    def check_address(self, headers: Headers) -> None:
        host = headers.get("host", "").lower()
        if not self._answers_to(name := _host_name(host) or host):
            raise ApiError(
                403,
                f"This server does not answer to the host {name[:200]!r}. If it should, start it "
                "with --allow-host and that name.",
                "host_not_allowed",
            )
        own = f"http://{host}"
        origin = headers.get("origin", own).lower()
        if origin not in (own, *self.origins) and "*" not in self.origins:
            raise ApiError(
                403,
                f"Pages from {origin[:200]!r} may not call this server. If they should, start it "
                "with --allow-origin and that origin.",
                "origin_not_allowed",
            )

    def check_key(self, headers: Headers) -> None:
        if self.api_key is None:
            return
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (
            token.strip() if scheme.lower() == "bearer" else "",
            headers.get("x-api-key", ""),
        )
        if not any(hmac.compare_digest(key.encode(), self.api_key.encode()) for key in offered):
            raise ApiError(
                401,
                "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or as "
                "`x-api-key: KEY`.",
                "invalid_api_key",
            )

    def _answers_to(self, name: str) -> bool:
        if is_loopback(name) or name in (self.host.lower(), *self.hosts) or "*" in self.hosts:
            return True
        # A page can point its own name at this machine, but it can't pass for a bare address.
        return _address(name) is not None and not is_loopback(self.host)


def guarded(app: ASGIApp, access: Access) -> ASGIApp:
    """Check the address, then answer a browser's preflight, which has no key, then check that."""

    async def with_key(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if scope["path"] != "/health":
                access.check_key(Headers(scope=scope))
        except ApiError as error:
            return await error.response(scope)(scope, receive, send)
        return await app(scope, receive, send)

    with_cors = CORSMiddleware(with_key, access.origins, allow_methods=["*"], allow_headers=["*"])

    async def with_address(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            access.check_address(Headers(scope=scope))
        except ApiError as error:
            return await error.response(scope)(scope, receive, send)
        return await with_cors(scope, receive, send)

    return with_address


def is_loopback(host: str) -> bool:
    address = _address(host)
    return host.lower() == "localhost" if address is None else address.is_loopback


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _host_name(host: str) -> str | None:
    match = _HOST.fullmatch(host)
    return (match[1] or match[2]) if match else None


def _checked_host(host: str) -> str:
    if (name := _host_name(host.lower())) is None:
        raise InputError(f"--allow-host takes a name such as gpu.example.org, not {host!r}.")
    return name
