"""What happens around every HTTP request: its id, its keys, CORS, and errors in OpenAI's shape."""

import base64
import ipaddress
import logging
import re
import uuid
from collections.abc import Sequence

from aiohttp import web
from aiohttp.typedefs import Handler

from kvrelay_router import limits, metrics
from kvrelay_router.api.protocol import error_response
from kvrelay_router.api.routes import Route
from kvrelay_router.errors import RequestError, internal_error
from kvrelay_router.gateway import Gateway, bears_key

logger = logging.getLogger(__name__)

_STATUS_PATHS = ("/status", "/status.json")
# A request that a browser or a proxy on this machine passed on is not from this machine's user.
_RELAYED_HEADERS = ("Origin", "Forwarded", "X-Forwarded-For", "X-Forwarded-Proto", "X-Real-IP")


class AccessControl:
    def __init__(self, gateway: Gateway, routes: Sequence[Route]) -> None:
        self._access = {route.path: route.access for route in routes} | dict.fromkeys(_STATUS_PATHS, "admin")
        self._gateway = gateway
        self._config = gateway.config

    def install(self, app: web.Application) -> None:
        @web.middleware
        async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
            return await self._guard(request, handler)

        app.middlewares.append(guard)
        app.on_response_prepare.append(self._add_headers)

    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.method == "OPTIONS" and self._allowed_origin(request):
                return _preflight(request)
            access = self._access.get(
                request.path, "admin" if request.path.startswith("/admin") else "client"
            )
            if access == "admin":
                self._check_admin(request)
            elif access == "client":
                self._gateway.check_api_key(request.headers.get("Authorization"))
            return await handler(request)
        except RequestError as error:
            response = error_response(error)
        except web.HTTPException as error:
            response = error_response(_explain(error, request))
            if "Allow" in error.headers:
                response.headers["Allow"] = error.headers["Allow"]
        except (web.RequestPayloadError, ConnectionError) as error:
            response = error_response(RequestError(400, f"The body could not be read: {error}"))
        except Exception:
            logger.exception("%s %s failed.", request.method, request.path)
            response = error_response(internal_error())
        if response.status == 401 and request.path in _STATUS_PATHS:
            response.headers["WWW-Authenticate"] = 'Basic realm="kvrelay: any name, and the admin key"'
        metrics.ERRORS.labels(response.status).inc()
        return response

    def _check_admin(self, request: web.Request) -> None:
        if self._config.admin_key:
            if not bears_key(_admin_authorization(request), self._config.admin_key):
                message = "The admin key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
                raise RequestError(401, message, code="invalid_api_key")
        elif not _is_from_this_machine(request):
            raise RequestError(
                403,
                "This is open only to this machine, at localhost or a loopback address. "
                "Start the router with --admin-key to open it.",
            )

    def _allowed_origin(self, request: web.Request) -> str | None:
        origin, allowed = request.headers.get("Origin"), self._config.allowed_origins
        return origin if origin and _is_plain(origin) and ("*" in allowed or origin in allowed) else None

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        given = request.headers.get("X-Request-Id", "")
        if given and _is_plain(given) and len(given) <= limits.MAX_LABEL_CHARS:
            response.headers["X-Request-Id"] = given
        else:
            response.headers.setdefault("X-Request-Id", uuid.uuid4().hex)
        if self._config.allowed_origins:
            response.headers["Vary"] = "Origin"
        if origin := self._allowed_origin(request):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "X-Request-Id, Retry-After"


def _admin_authorization(request: web.Request) -> str | None:
    """A browser sends a password by itself, even for another site's form, so one counts only for reading."""
    header = request.headers.get("Authorization", "")
    scheme, _, encoded = header.partition(" ")
    if scheme.lower() != "basic" or request.path not in _STATUS_PATHS:
        return header
    try:
        return "Bearer " + base64.b64decode(encoded).decode().partition(":")[2]
    except ValueError:
        return None


def _preflight(request: web.Request) -> web.Response:
    asked = request.headers.get("Access-Control-Request-Headers", "")
    headers = {
        "Access-Control-Allow-Methods": "GET, POST",
        "Access-Control-Allow-Headers": asked if _is_plain(asked) else "",
        "Access-Control-Max-Age": "600",
    }
    return web.Response(status=204, headers=headers)


def _explain(error: web.HTTPException, request: web.Request) -> RequestError:
    place = f"{request.method} {request.path[:200]}"
    messages = {
        404: f"There is no {place}. GET /openapi.json lists the endpoints.",
        405: f"There is no {place}. Use {error.headers.get('Allow')}.",
        413: f"The body is larger than {limits.MAX_BODY_BYTES} bytes. Send less in one request.",
    }
    return RequestError(error.status, messages.get(error.status, error.reason))


def _is_plain(header: str) -> bool:
    return header.isascii() and header.isprintable()


def _is_from_this_machine(request: web.Request) -> bool:
    """A site can point its own name at loopback. Its pages' requests then differ only in their Host."""
    host = re.sub(r":\d*$", "", request.headers.get("Host", "localhost")).strip("[]").lower()
    return (
        _is_local(request.remote)
        and (host == "localhost" or _is_local(host))
        and not any(name in request.headers for name in _RELAYED_HEADERS)
    )


def _is_local(host: str | None) -> bool:
    try:
        address = ipaddress.ip_address(host or "")
    except ValueError:
        return False
    # Dialling 0.0.0.0 or :: reaches loopback.
    return address.is_unspecified or (getattr(address, "ipv4_mapped", None) or address).is_loopback
