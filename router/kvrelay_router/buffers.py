"""Bounds the memory and the time that clients take to send their bodies and to read their replies."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from kvrelay_router.errors import RequestError


class BufferEvicted(TimeoutError):
    """A buffer was dropped before its deadline, to make room for others."""


class BufferBudget:
    """A limit on the bytes that are held for the transfers in one direction.

    A new transfer is never refused, or a few slow clients could shut the others out. Past the limit, those
    that have held the most for the longest are dropped.
    """

    def __init__(self, limit_bytes: int, timeout_s: float) -> None:
        self.limit_bytes = limit_bytes
        self.timeout_s = timeout_s
        self.held_bytes = 0
        self._sizes: dict[ClientBuffer, int] = {}

    @contextlib.asynccontextmanager
    async def hold(self, size_bytes: int = 0) -> AsyncIterator["ClientBuffer"]:
        """Raises TimeoutError at the buffer's deadline, and BufferEvicted if it has to make room."""
        buffer = ClientBuffer(self.timeout_s)
        try:
            async with buffer.deadline:
                self.resize(buffer, size_bytes)
                yield buffer
        except TimeoutError:
            if buffer.is_evicted:
                raise BufferEvicted from None
            raise
        finally:
            self.held_bytes -= self._sizes.pop(buffer, 0)

    def resize(self, buffer: "ClientBuffer", size_bytes: int) -> None:
        if buffer.is_evicted or not size_bytes:
            return
        self.held_bytes += size_bytes - self._sizes.get(buffer, 0)
        self._sizes[buffer] = size_bytes
        while self.held_bytes > self.limit_bytes and len(self._sizes) > 1:
            now_s = asyncio.get_running_loop().time()
            victim = max(self._sizes, key=lambda held: self._sizes[held] * (now_s - held.started_s))
            self.held_bytes -= self._sizes.pop(victim)
            victim.evict()


class ClientBuffer:
    """One body or reply in transit, and the deadline for its client's next progress."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._loop = asyncio.get_running_loop()
        self.started_s = self._loop.time()
        self.deadline = asyncio.timeout(timeout_s)
        self.is_evicted = False

    def extend(self, earned_s: float) -> None:
        """Puts the deadline off, to at most one timeout from now."""
        if not (self.is_evicted or self.deadline.expired()):
            latest_s = self._loop.time() + self._timeout_s
            self.deadline.reschedule(min((self.deadline.when() or 0) + earned_s, latest_s))

    def evict(self) -> None:
        self.is_evicted = True
        if not self.deadline.expired():
            self.deadline.reschedule(self._loop.time())


def incomplete_body(cause: TimeoutError) -> RequestError:
    if isinstance(cause, BufferEvicted):
        message = "Too many large requests are being received, and this one was the slowest. Retry shortly."
        return RequestError(429, message, code="rate_limit_exceeded")
    message = "The request did not arrive within --slow-client-timeout. Send it again, without pauses."
    return RequestError(408, message, code="request_timeout")
