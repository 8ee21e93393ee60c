"""Errors in Anthropic's shape, whichever part of the router raised them."""

from typing import Literal

from aiohttp import web
from msgspec import Struct
from msgspec.json import encode

from kvrelay_router.api.protocol import ErrorReply, error_response
from kvrelay_router.errors import RequestError

_OVERLOADED = 529  # Anthropic's status for a service that is too busy, whoever asks
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    _OVERLOADED: "overloaded_error",
}


class ErrorDetails(Struct):
    error_code: str


class MessagesError(Struct, omit_defaults=True):
    type: str
    message: str
    details: ErrorDetails | None = None


class MessagesErrorReply(Struct):
    type: Literal["error"]
    error: MessagesError
    request_id: str

    @staticmethod
    def of(error: RequestError, request_id: str) -> "MessagesErrorReply":
        kind = _TYPES.get(_status(error), "api_error" if error.status >= 500 else "invalid_request_error")
        details = ErrorDetails(error.code) if error.code else None
        return MessagesErrorReply(
            "error", MessagesError(kind, ErrorReply.of(error).error.message, details), request_id
        )


def is_anthropic(request: web.Request) -> bool:
    """Whether its client expects Anthropic's shapes. Both APIs have /v1/models."""
    path = request.path
    return path.startswith("/v1/messages") or (
        path.startswith("/v1/models") and "anthropic-version" in request.headers
    )


def messages_error_response(error: RequestError, request_id: str) -> web.Response:
    response = error_response(error)  # for its headers
    response.set_status(_status(error))
    response.body = encode(MessagesErrorReply.of(error, request_id))
    return response


def _status(error: RequestError) -> int:
    return _OVERLOADED if error.code == "overloaded" else error.status
