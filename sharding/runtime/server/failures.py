"""Failures in the shape of OpenAI's API, or of Anthropic's."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from sharding.errors import InputError, ShardcError
from sharding.runtime.engine.capacity import TooLong
from sharding.runtime.server.logs import LOG

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = _TYPES | {
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_LONGEST_MESSAGE = 2000  # it may quote the request


class Refusal(Exception):
    """An error response."""

    def __init__(
        self, message: str, param: str | None = None, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message[:_LONGEST_MESSAGE].encode(errors="backslashreplace").decode())
        self.param, self.status, self.code = param and param[:100], status, code

    def document(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        # Its clients know a full context by these words.
        words = "prompt is too long. " if self.code == "context_length_exceeded" else ""
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": f"{words}{self}"}}

    def response(self, path: str = "") -> Response:
        document = self.for_anthropic() if path.startswith("/v1/messages") else self.document()
        return json_response(document, self.status, _HEADERS.get(self.status))


def refusal_of(error: Exception, context: int) -> Refusal:
    match error:
        case Refusal():
            return error
        case HTTPException():
            return Refusal(error.detail, status=error.status_code)
        case TooLong():  # LiteLLM and others know this error by OpenAI's words
            message = f"This model's maximum context length is {context} tokens: {_with_hint(error)}"
            return Refusal(message, code="context_length_exceeded")
        case ShardcError():
            return Refusal(_with_hint(error), status=400 if isinstance(error, InputError) else 500)
    LOG.error("this is a bug in shardc; please report it", exc_info=error)
    return Refusal(f"unexpected {type(error).__name__}; the server's log has more", status=500)


def _with_hint(error: ShardcError) -> str:
    return f"{error.message}; {error.hint}" if error.hint else error.message


def json_response(document: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(document), status, headers, "application/json")


def json_parts(document: Mapping[str, object], key: str, items: Iterable[bytes]) -> list[bytes]:
    """The document's JSON, with a list of items that are encoded already as its last entry."""
    separated = [part for item in items for part in (b",", item)][1:]
    return [msgspec.json.encode({**document, key: []}).removesuffix(b"]}"), *separated, b"]}"]
