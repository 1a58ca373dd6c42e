"""Failures in the shape of OpenAI's API."""

import logging
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from sharding.errors import InputError, ShardcError
from sharding.runtime.engine.capacity import TooLong

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Refusal(Exception):
    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code = param, status, code

    def document(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.document(), self.status, _HEADERS.get(self.status))


def refusal_of(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case HTTPException():
            return Refusal(error.detail, status=error.status_code)
        case ShardcError():
            return Refusal(
                f"{error.message}; {error.hint}" if error.hint else error.message,
                status=400 if isinstance(error, InputError) else 500,
                code="context_length_exceeded" if isinstance(error, TooLong) else None,
            )
    logging.getLogger(__name__).error("this is a bug in shardc; please report it", exc_info=error)
    return Refusal(f"unexpected {type(error).__name__}; the server's log has more", status=500)


def json_response(document: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(document), status, headers, "application/json")
