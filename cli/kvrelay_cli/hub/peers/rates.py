"""Measures how fast a source sends, before a download and during it."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator

WINDOW_S = 5.0
_TICK_S = 0.05


class SlowError(Exception):
    """Another source would finish sooner."""


class Meter:
    def __init__(self) -> None:
        self.num_bytes = 0
        self.kept_bytes = 0  # that would not be fetched again after a change of source
        self._num_writing = 0

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Time spent on our own disk is not held against the source, since every source would need it."""
        self._num_writing += 1
        try:
            yield
        finally:
            self._num_writing -= 1

    async def watch(self, total_bytes: int, rival_bytes_per_s: float) -> None:
        """Raises once starting over with the rival would be quicker than going on, or nothing comes."""
        # In ticks, so that a pause of this process is not held against the source either.
        counts = deque([self.num_bytes], maxlen=round(WINDOW_S / _TICK_S) + 1)
        while True:
            await asyncio.sleep(_TICK_S)
            if not self._num_writing:
                counts.append(self.num_bytes)
            if len(counts) != counts.maxlen:
                continue
            if not (rate := (counts[-1] - counts[0]) / WINDOW_S):
                raise SlowError(f"it has sent nothing for {WINDOW_S:g} s")
            if (total_bytes - self.num_bytes) * rival_bytes_per_s > (total_bytes - self.kept_bytes) * rate:
                raise SlowError(f"it sends {in_mb(rate)}, and another source sent {in_mb(rival_bytes_per_s)}")


async def measure(read: Callable[[Meter], Iterable[Awaitable[None]]], duration_s: float) -> float:
    """Bytes a second of some streams together. The first half, which has the handshakes, is left out."""
    meter, started_s = Meter(), time.monotonic()
    streams = asyncio.gather(*read(meter), return_exceptions=True)
    await asyncio.wait([streams], timeout=duration_s / 2)
    half_bytes, half_s = meter.num_bytes, time.monotonic()
    await asyncio.wait([streams], timeout=duration_s / 2)
    if streams.done():
        return 0.0 if any(streams.result()) else meter.num_bytes / (time.monotonic() - started_s)
    rate = (meter.num_bytes - half_bytes) / (time.monotonic() - half_s)
    streams.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await streams
    return rate


def in_mb(bytes_per_s: float) -> str:
    return f"{bytes_per_s / 1e6:,.1f} MB/s"
