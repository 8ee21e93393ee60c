"""The life of a role's process: its log, its event loop and its signals."""

import asyncio
import logging
import os
import signal
from collections.abc import Awaitable, Callable

import uvloop


def configure_logging(role: str) -> None:
    """Log to stderr: kvrelay's own packages from INFO up, and libraries from WARNING up."""
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # gRPC's core logs by itself, at every closed connection
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: record.levelno >= logging.WARNING or record.name.startswith("kvrelay"))
    logging.basicConfig(
        level=logging.INFO,
        format=f"%(asctime)s %(levelname)-7s {role}[%(process)d] %(message)s",
        datefmt="%H:%M:%S",
        handlers=[handler],
        force=True,
    )


def run_process(role: str, main: Callable[[asyncio.Event], Awaitable[None]]) -> None:
    """Run `main` to its end. SIGTERM and SIGINT set its event, which asks it to drain and return."""
    configure_logging(role)

    async def run() -> None:
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        await main(stop)

    uvloop.run(run())
