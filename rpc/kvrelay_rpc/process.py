"""The life of a role's process: its event loop and its signals."""

import asyncio
import signal
from collections.abc import Awaitable, Callable

import uvloop


def run_process(main: Callable[[asyncio.Event], Awaitable[None]]) -> None:
    """Run `main` to its end. SIGTERM and SIGINT set its event, which asks it to drain and return."""

    async def run() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await main(stop)

    uvloop.run(run())
