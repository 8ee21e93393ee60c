"""The HTTP server: it listens, times out headers that never end, and closes connections in a drain."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Iterator
from typing import cast

from aiohttp import StreamReader, web
from aiohttp.typedefs import Handler

from kvrelay_core.config import RouterConfig
from kvrelay_core.errors import StartupError
from kvrelay_rpc.addresses import join_address

_BACKLOG = 4096


class HttpServer:
    def __init__(self, app: web.Application, config: RouterConfig, close_grace_s: float) -> None:
        self._config = config
        self._is_draining = False

        @web.middleware
        async def track(request: web.Request, handler: Handler) -> web.StreamResponse:
            connection = cast(_Connection, request.protocol)
            with connection.serving(request):
                response = await handler(request)
            if self._is_draining:
                response.force_close()
            return response

        app.middlewares.insert(0, track)
        # A client that has gone cancels its handler, and with it its request.
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=close_grace_s)

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[int]:
        """Yields the port."""
        config = self._config
        await self._runner.setup()
        connect = functools.partial(_Connection, self._server, config.slow_client_timeout_s)
        try:
            listener = await asyncio.get_running_loop().create_server(
                connect, config.host.strip("[]"), config.port, backlog=_BACKLOG
            )
        except OSError as error:
            raise StartupError(
                f"Cannot listen for HTTP on {join_address(config.host, config.port)}: {error.strerror}. "
                "Stop what uses the port, or choose another with --host and --port."
            ) from error
        try:
            yield listener.sockets[0].getsockname()[1]
        finally:
            listener.close()
            await self._runner.cleanup()

    def begin_drain(self) -> None:
        """Sends clients back to their load balancer: the idle ones now, the others after their replies."""
        self._is_draining = True
        for connection in self._server.connections:
            if cast(_Connection, connection).is_idle and connection.transport:
                connection.transport.close()

    @property
    def _server(self) -> web.Server:
        assert self._runner.server is not None
        return self._runner.server


class _Connection(web.RequestHandler):
    """A connection that is closed if a request's headers take too long. aiohttp would wait an hour.

    An idle one is kept for that hour: closing it before a load balancer does could lose a request.
    """

    def __init__(self, server: web.Server, timeout_s: float) -> None:
        super().__init__(server, loop=asyncio.get_running_loop(), access_log=None)  # type: ignore[arg-type]
        self.is_idle = False  # between one request and the next
        self._last_body: StreamReader | None = None
        self._headers_timeout_s = timeout_s
        self._headers_timer = asyncio.get_running_loop().call_later(timeout_s, self.force_close)

    @contextlib.contextmanager
    def serving(self, request: web.Request) -> Iterator[None]:
        self._headers_timer.cancel()
        self.is_idle, self._last_body = False, request.content
        try:
            yield
        finally:
            self.is_idle = True

    def data_received(self, data: bytes) -> None:
        # The rest of a refused request's body may still be arriving.
        if self.is_idle and self._last_body is not None and self._last_body.is_eof():
            self.is_idle = False
            loop = asyncio.get_running_loop()
            self._headers_timer = loop.call_later(self._headers_timeout_s, self.force_close)
        super().data_received(data)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._headers_timer.cancel()
        self._last_body = None
        super().connection_lost(exc)
