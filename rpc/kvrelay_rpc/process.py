"""The life of a role's process: its event loop, its signals and its tracer."""

import asyncio
import signal
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

import uvloop

if TYPE_CHECKING:
    from kvrelay_rpc.tracing import Tracer


def open_tracer(endpoint: str | None, role: str) -> "Tracer | None":
    if endpoint is None:
        return None
    from kvrelay_rpc.tracing import Tracer

    return Tracer(endpoint, role)


def run_process(main: Callable[[asyncio.Event], Awaitable[None]]) -> None:
    """Run `main` to its end. SIGTERM and SIGINT set its event, which asks it to drain and return."""

    async def run() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await main(stop)

    uvloop.run(run())
