"""Sends clients back to their load balancer when this router drains."""

import asyncio

from aiohttp import web
from aiohttp.typedefs import Handler


class KeptConnections:
    """A connection that stayed open would bring a client's next requests, and their retries, here again."""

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
