"""Errors as each API reports them."""

import json
import traceback
from collections.abc import Mapping
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Scope

from fucina.errors import (
    CapacityError,
    ConflictError,
    ContextError,
    DeviceError,
    FucinaError,
    InputError,
    QueueFullError,
    UnsupportedError,
)
from fucina.progress import log

to_json = json.JSONEncoder(separators=(",", ":")).encode
"""It writes ASCII, so no client can take a character of the text for the end of a line."""

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_KINDS: tuple[tuple[type[FucinaError], int, str | None], ...] = (
    (ContextError, 400, "context_length_exceeded"),
    (QueueFullError, 429, "rate_limit_exceeded"),
    (ConflictError, 409, "conflict"),
    (InputError, 400, None),
    (UnsupportedError, 400, "unsupported"),
    (DeviceError, 503, "device_failed"),
    (CapacityError, 507, "insufficient_capacity"),
    (FucinaError, 500, None),
)


class ApiError(FucinaError):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def copy(self) -> "ApiError":
        """An error that is kept must not itself be raised: each raise lengthens its traceback."""
        return ApiError(self.status, str(self), self.code, self.param)

    def for_openai(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = _TYPES[429] if self.status == 429 else kind
        fields = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": fields}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _TYPES.get(
            self.status, "invalid_request_error" if self.status < 500 else "api_error"
        )
        # Anthropic's errors have no code, so its clients look for these words.
        lead = "prompt is too long: " if self.code == "context_length_exceeded" else ""
        fields = {"type": kind, "message": lead + str(self), "code": self.code}
        return {"type": "error", "error": fields}

    def response(self, scope: Scope) -> Response:
        anthropic = scope["path"].startswith("/v1/messages") or any(
            name == b"anthropic-version" for name, _ in scope["headers"]
        )
        headers = {429: {"Retry-After": "1"}, 401: {"WWW-Authenticate": "Bearer"}}.get(self.status)
        body = self.for_anthropic() if anthropic else self.for_openai()
        return json_response(body, self.status, headers)


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, f"{param}: {problem}", "invalid_value", param)


def unsupported(param: str, what: str = "This") -> ApiError:
    return ApiError(400, f"{param}: {what} is not supported.", "unsupported_parameter", param)


def shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down.", "shutting_down")


def api_error(error: BaseException) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ClientDisconnect):
        return ApiError(400, "The body was cut off.")
    for kind, status, code in _KINDS:
        if isinstance(error, kind):
            return ApiError(status, str(error), code)
    # Its message is left out of the log, since it might quote a prompt.
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("A request failed with %s:\n%s", type(error).__name__, frames)
    return ApiError(500, f"The server failed with {type(error).__name__}. Its log says where.")


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(to_json(body), status, headers, "application/json")
