"""The fleet's time, which a simulation replaces."""

import asyncio
import time
from collections.abc import Callable


class Clock:
    def now_s(self) -> float:
        return time.monotonic()

    def wall_ns(self) -> int:
        return time.time_ns()

    def soon(self, callback: Callable[[], None]) -> None:
        """Call it once this turn of the event loop has made all its changes."""
        asyncio.get_running_loop().call_soon(callback)
