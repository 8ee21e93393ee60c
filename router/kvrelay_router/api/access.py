"""The middleware around every HTTP request: keys, origins and hosts, CORS, request ids, errors and logs."""

import base64
import ipaddress
import logging
import re
from collections.abc import Sequence
from urllib.parse import quote

from aiohttp import web
from aiohttp.typedefs import Handler

from kvrelay_router import limits
from kvrelay_router.api.delivery import API_CALL, send_whole
from kvrelay_router.api.messages.errors import is_anthropic, messages_error_response
from kvrelay_router.api.protocol import error_response
from kvrelay_router.api.routes import HttpRoute
from kvrelay_router.call import ApiCall
from kvrelay_router.errors import RequestError, internal_error
from kvrelay_router.gateway import Gateway
from kvrelay_router.tenants import key_digest, presented_keys, wrong_key
from kvrelay_rpc.addresses import is_loopback

logger = logging.getLogger(__name__)

_STATUS_PATHS = ("/status", "/status.json")
# A request that a browser or a proxy on this machine passed on is not from this machine's user.
_RELAYED_HEADERS = ("Origin", "Forwarded", "X-Forwarded-For", "X-Forwarded-Proto", "X-Real-IP")


class AccessControl:
    def __init__(self, gateway: Gateway, routes: Sequence[HttpRoute]) -> None:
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
        access = self._access.get(request.path, "admin" if request.path.startswith("/admin") else "client")
        is_routine = request.method == "OPTIONS" or (access != "client" and request.method in ("GET", "HEAD"))
        call = request[API_CALL] = ApiCall(_route(request), _client_id(request), is_routine=is_routine)
        with call:
            try:
                response = await self._serve(request, handler, access)
            except Exception as exception:
                response = _refuse(request, exception)
            call.status = response.status
            return response

    async def _serve(self, request: web.Request, handler: Handler, access: str) -> web.StreamResponse:
        if request.method == "OPTIONS" and self._allowed_origin(request):
            return _preflight(request)
        if access == "admin":
            self._check_admin(request)
        elif access == "client":
            request[API_CALL].tenant = self._gateway.tenants.authenticate(request.headers)
            if not self._gateway.tenants.needs_key:
                self._check_keyless(request)
        return await send_whole(request, await handler(request), self._gateway)

    def _check_keyless(self, request: web.Request) -> None:
        """Refuses foreign web pages and host names."""
        host, origin, allowed = _host(request), request.headers.get("Origin"), self._config.allowed_hosts
        is_our_host = _is_local_name(host) or host in allowed or "*" in allowed
        # A site can point its own name at this server (DNS rebinding), but not with a certificate for it.
        scheme, _, page_host = (origin or "").partition("://")
        is_our_page = page_host == request.headers.get("Host") and (is_our_host or scheme == "https")
        if origin is not None and not (is_our_page or self._allowed_origin(request)):
            raise RequestError(
                403,
                f"This server has no API key, so it refuses web pages such as {origin[:200]!r}. "
                "Name that origin in --allowed-origins, or set --api-key.",
                code="origin_not_allowed",
            )
        # Beyond loopback, clients use names that the router cannot know, such as a Service's.
        if (allowed or is_loopback(self._config.host)) and not is_our_host:
            raise RequestError(
                403,
                f"This server has no API key, so it does not answer to the name {host[:200]!r}. "
                "Use localhost, name it in --allowed-hosts, or set --api-key.",
                code="host_not_allowed",
            )

    def _check_admin(self, request: web.Request) -> None:
        if self._config.admin_key:
            presented = [*presented_keys(request.headers), key_digest(_status_password(request))]
            if key_digest(self._config.admin_key) not in presented:
                raise wrong_key("admin")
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
        if (call := request.get(API_CALL)) is not None:
            response.headers["X-Request-Id"] = call.client_id or call.id
            if is_anthropic(request):
                response.headers["Request-Id"] = call.id
        if self._config.allowed_origins:
            response.headers["Vary"] = "Origin"
        if origin := self._allowed_origin(request):
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "X-Request-Id, Request-Id, Retry-After"


def _refuse(request: web.Request, exception: Exception) -> web.Response:
    call = request[API_CALL]
    if isinstance(exception, RequestError):
        error = exception
    elif isinstance(exception, web.HTTPException):
        error = _explain(exception, request)
    elif isinstance(exception, web.RequestPayloadError | ConnectionError):
        error = RequestError(400, f"The body could not be read: {exception}", cause="unreadable_body")
    else:
        logger.error("Request %s failed.", call.id, exc_info=exception)
        error = internal_error()
    call.fail(error)
    response = messages_error_response(error, call.id) if is_anthropic(request) else error_response(error)
    if isinstance(exception, web.HTTPException) and "Allow" in exception.headers:
        response.headers["Allow"] = exception.headers["Allow"]
    if response.status == 408:
        response.force_close()
    if response.status == 401 and request.path in _STATUS_PATHS:
        response.headers["WWW-Authenticate"] = 'Basic realm="kvrelay: any name, and the admin key"'
    return response


def _route(request: web.Request) -> str:
    """The method and the route's pattern. Without a route, the path as it was sent, but never its query."""
    resource = request.match_info.route.resource
    path = resource.canonical if resource else quote(request.path[:100], errors="replace")
    return f"{request.method} {path}"


def _client_id(request: web.Request) -> str | None:
    given = request.headers.get("X-Request-Id", "")
    return given if given and _is_plain(given) and len(given) <= limits.MAX_LABEL_CHARS else None


def _status_password(request: web.Request) -> str:
    """The Basic password, on the status page only: a browser also sends it with other sites' forms."""
    scheme, _, encoded = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "basic" or request.path not in _STATUS_PATHS:
        return ""
    try:
        return base64.b64decode(encoded).decode().partition(":")[2].strip()
    except ValueError:
        return ""


def _preflight(request: web.Request) -> web.Response:
    asked = request.headers.get("Access-Control-Request-Headers", "")
    headers = {
        "Access-Control-Allow-Methods": "GET, POST, DELETE",
        "Access-Control-Allow-Headers": asked if _is_plain(asked) else "",
        "Access-Control-Max-Age": "600",
    }
    return web.Response(status=204, headers=headers)


def _explain(error: web.HTTPException, request: web.Request) -> RequestError:
    place = f"{request.method} {request.path[:200]}"
    messages = {
        404: f"There is no {place}. GET /openapi.json lists the endpoints.",
        405: f"There is no {place}. Use {error.headers.get('Allow')}.",
    }
    return RequestError(error.status, messages.get(error.status, error.reason))


def _is_plain(header: str) -> bool:
    return header.isascii() and header.isprintable()


def _host(request: web.Request) -> str:
    return (
        re.sub(r":\d*$", "", request.headers.get("Host", "localhost")).strip("[]").lower().removesuffix(".")
    )


def _is_from_this_machine(request: web.Request) -> bool:
    """Whether it came from loopback, for a loopback name, and through no browser or proxy."""
    is_relayed = any(name in request.headers for name in _RELAYED_HEADERS)
    return _is_local(request.remote) and _is_local_name(_host(request)) and not is_relayed


def _is_local_name(host: str) -> bool:
    return host == "localhost" or _is_local(host)


def _is_local(host: str | None) -> bool:
    try:
        address = ipaddress.ip_address(host or "")
    except ValueError:
        return False
    # Dialling 0.0.0.0 or :: reaches loopback.
    return address.is_unspecified or (getattr(address, "ipv4_mapped", None) or address).is_loopback
