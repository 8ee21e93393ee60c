"""The HTTP server: it listens, times out headers that never end, and closes connections in a drain."""

import asyncio
import contextlib
import functools
import ssl
from collections.abc import AsyncIterator, Iterator
from typing import Any, cast

from aiohttp import StreamReader, web
from aiohttp.http import HttpProcessingError, RawRequestMessage
from aiohttp.typedefs import Handler

from kvrelay_core.config import RouterConfig
from kvrelay_core.errors import StartupError
from kvrelay_router.call import ApiCall
from kvrelay_router.errors import RequestError
from kvrelay_rpc.addresses import join_address

_BACKLOG = 4096
_PROBES = ("/health", "/live")


class HttpServer:
    def __init__(self, app: web.Application, config: RouterConfig, close_grace_s: float) -> None:
        self._config = config
        self._is_draining = False

        @web.middleware
        async def track(request: web.Request, handler: Handler) -> web.StreamResponse:
            connection = cast(_Connection, request.protocol)
            with connection.serving(request):
                if connection.is_for_probes and request.path not in _PROBES:
                    return web.Response(status=404, text=f"This port has only {' and '.join(_PROBES)}.")
                response = await handler(request)
            if self._is_draining:
                response.force_close()
            return response

        app.middlewares.insert(0, track)
        # A client that has gone cancels its handler, and with it its request.
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=close_grace_s)

    @contextlib.asynccontextmanager
    async def listening(self, tls: ssl.SSLContext | None = None) -> AsyncIterator[int]:
        """Yields the port."""
        config = self._config
        await self._runner.setup()
        if config.root_path:
            self._strip_prefix(config.root_path)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._runner.cleanup)
            listener = await self._listen(config.port, tls, is_for_probes=False)
            stack.callback(listener.close)
            if config.probe_port is not None:
                stack.callback((await self._listen(config.probe_port, None, is_for_probes=True)).close)
            yield listener.sockets[0].getsockname()[1]

    async def _listen(self, port: int, tls: ssl.SSLContext | None, *, is_for_probes: bool) -> asyncio.Server:
        config = self._config
        connect = functools.partial(_Connection, self._server, config.slow_client_timeout_s, is_for_probes)
        try:
            return await asyncio.get_running_loop().create_server(
                connect, config.host.strip("[]"), port, backlog=_BACKLOG, ssl=tls
            )
        except OSError as error:
            raise StartupError(
                f"Cannot listen for HTTP on {join_address(config.host, port)}: {error.strerror}. "
                "Stop what uses the port, or choose another with --host and --port."
            ) from error

    def _strip_prefix(self, prefix: str) -> None:
        """Takes it off as a request is made, so that routes and access rules see one and the same path."""
        make_request = self._server.request_factory

        def without_prefix(message: RawRequestMessage, *rest: Any) -> web.BaseRequest:
            if (path := message.url.raw_path).startswith(f"{prefix}/"):
                url = message.url.with_path(path.removeprefix(prefix), encoded=True, keep_query=True)
                message = message._replace(url=url)
            return make_request(message, *rest)

        self._server.request_factory = without_prefix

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

    def __init__(self, server: web.Server, timeout_s: float, is_for_probes: bool) -> None:
        super().__init__(server, loop=asyncio.get_running_loop(), access_log=None)  # type: ignore[arg-type]
        self.is_for_probes = is_for_probes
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

    def log_exception(self, *args: Any, **details: Any) -> None:
        """A client's broken HTTP is a refusal like any other, and no fault of the router's."""
        error = details.get("exc_info")
        if isinstance(error, HttpProcessingError):
            with ApiCall("HTTP") as call:
                call.fail(RequestError(400, "The request is not valid HTTP.", cause="malformed_http"))
        elif not isinstance(error, web.RequestPayloadError):  # whose request has its line already
            super().log_exception(*args, **details)

    def connection_lost(self, exc: BaseException | None) -> None:
        self._headers_timer.cancel()
        self._last_body = None
        super().connection_lost(exc)
