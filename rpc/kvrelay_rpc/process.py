"""Starts a router's or worker's event loop, signal handlers and tracer."""

import asyncio
import logging
import signal
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import uvloop

if TYPE_CHECKING:
    from kvrelay_rpc.tracing import Tracer

logger = logging.getLogger(__name__)


def open_tracer(endpoint: str | None, role: str) -> "Tracer | None":
    if endpoint is None:
        return None
    from kvrelay_rpc.tracing import Tracer

    return Tracer(endpoint, role)


def run_process(main: Callable[[asyncio.Event], Awaitable[None]]) -> None:
    """Run `main` to its end. SIGTERM and SIGINT set its event, which asks it to drain and return."""

    async def run() -> None:
        asyncio.get_running_loop().set_exception_handler(_log_unhandled)
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await main(stop)

    uvloop.run(run())


def _log_unhandled(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """Logs an unhandled exception. The default handler also prints the task, which may quote a request."""
    logger.error("%s", context["message"], exc_info=context.get("exception"))
