"""The HTTP application: every API's routes, behind the access rules."""

import asyncio
import functools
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
    """Closes keep-alive connections in a drain, so that clients go back through their load balancer."""

    def __init__(self, app: web.Application) -> None:
        self._is_closing = False
        # By the task that serves each connection. None while it has a request.
        self._idle: dict[asyncio.Task[None], asyncio.Transport | None] = {}

        @web.middleware
        async def track(request: web.Request, handler: Handler) -> web.StreamResponse:
            return await self._track(request, handler)

        app.middlewares.insert(0, track)

    def close(self) -> None:
        """The idle ones now, and the others after their replies."""
        self._is_closing = True
        for transport in filter(None, self._idle.values()):
            transport.close()

    async def _track(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        connection, transport = request.task, request.transport
        if connection not in self._idle:
            connection.add_done_callback(self._idle.pop)
        self._idle[connection] = None
        response = await handler(request)
        if self._is_closing:
            response.force_close()
        elif not connection.done():
            self._idle[connection] = transport
        return response
