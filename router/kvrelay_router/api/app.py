"""The HTTP application: every API's routes, behind the access rules."""

import asyncio
import functools
import time
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from kvrelay_router.api import admin, chat, completions, models, responses, tokenization
from kvrelay_router.api.access import AccessControl
from kvrelay_router.api.protocol import json_response
from kvrelay_router.api.routes import HttpRoute, openapi_document
from kvrelay_router.api.status.routes import add_status_routes
from kvrelay_router.gateway import Gateway


async def openapi(request: web.Request, gateway: Gateway) -> web.Response:
    """This document."""
    return json_response(await gateway.off_loop(lambda: openapi_document(ROUTES), 0))


ROUTES = (
    *chat.ROUTES,
    *completions.ROUTES,
    *responses.ROUTES,
    *models.ROUTES,
    *tokenization.ROUTES,
    *admin.ROUTES,
    HttpRoute("GET", "/openapi.json", openapi, None, dict[str, Any], "open"),
)


def make_app(gateway: Gateway) -> web.Application:
    app = web.Application()
    AccessControl(gateway, ROUTES).install(app)
    for route in ROUTES:
        path = route.path.replace("{model}", "{model:.+}")  # a model's name may have slashes in it
        app.router.add_route(route.method, path, functools.partial(route.handler, gateway=gateway))
    add_status_routes(app, gateway)
    return app


class KeptConnections:
    """Closes connections that send no request, and in a drain those that are kept alive."""

    def __init__(self, app: web.Application) -> None:
        self._is_closing = False
        # By the task that serves each connection. None while it has a request.
        self._idle: dict[asyncio.Task[None], asyncio.Transport | None] = {}
        self._used: set[web.RequestHandler] = set()  # the open connections that have had a request

        @web.middleware
        async def track(request: web.Request, handler: Handler) -> web.StreamResponse:
            return await self._track(request, handler)

        app.middlewares.insert(0, track)

    def close(self) -> None:
        """Sends clients back to their load balancer: the idle ones now, the others after their replies."""
        self._is_closing = True
        for transport in filter(None, self._idle.values()):
            transport.close()

    async def drop_silent(self, server: web.Server, timeout_s: float) -> None:
        """Closes each connection whose first request's headers take this long. aiohttp would wait an hour."""
        since_s: dict[web.RequestHandler, float] = {}
        while True:
            now_s = time.monotonic()
            since_s = {
                each: since_s.get(each, now_s) for each in server.connections if each not in self._used
            }
            for connection, seen_s in since_s.items():
                if now_s - seen_s >= timeout_s:
                    connection.force_close()
            await asyncio.sleep(timeout_s / 4)

    async def _track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        connection, transport, protocol = request.task, request.transport, request.protocol
        if connection not in self._idle:
            self._used.add(protocol)
            connection.add_done_callback(lambda _: self._used.discard(protocol))
            connection.add_done_callback(self._idle.pop)
        self._idle[connection] = None
        response = await handler(request)
        if self._is_closing:
            response.force_close()
        elif not connection.done():
            self._idle[connection] = transport
        return response
