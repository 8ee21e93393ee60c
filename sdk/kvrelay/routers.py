"""Which router a call goes to, and whether it tries again. Both clients share this; it does no I/O."""

import itertools
import random
import time
from collections.abc import Sequence

import grpc

from kvrelay.errors import (
    CancelledError,
    DeadlineExceededError,
    KvrelayError,
    RateLimitError,
    UnavailableError,
)

CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # A frozen or cut-off router sends no error, so ask for signs of life.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 6000),
    ("grpc.http2.ping_timeout_ms", 6000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.min_reconnect_backoff_ms", 5000),  # despite its name, the time allowed for connecting
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # A name with many addresses, such as a headless service's, is many routers.
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.use_local_subchannel_pool", 1),
)
_PASSING_TROUBLES = (None, "shutdown", "not_ready")  # None: the connection failed
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.05, 1.0


class Routers:
    def __init__(
        self,
        addresses: str | Sequence[str],
        api_key: str | None,
        tls: bool | grpc.ChannelCredentials,
        retry_timeout_s: float,
    ) -> None:
        self.addresses = [addresses] if isinstance(addresses, str) else list(addresses)
        if not self.addresses or any(a.startswith(("http://", "https://")) for a in self.addresses):
            raise ValueError("Give each router's gRPC address as HOST:PORT, such as 127.0.0.1:50051.")
        self.credentials = grpc.ssl_channel_credentials() if tls is True else tls or None
        self.metadata = (("authorization", f"Bearer {api_key}"),) if api_key else ()
        self.retry_timeout_s = retry_timeout_s
        self.has_answered = False
        self.is_closed = False
        self._turns = itertools.count()

    def attempts(self, timeout_s: float | None) -> "Attempts":
        return Attempts(self, next(self._turns) % len(self.addresses), timeout_s)


class Attempts:
    """One call's way through the routers."""

    def __init__(self, routers: Routers, first: int, timeout_s: float | None) -> None:
        self.index = first
        self.is_cancelled = False
        self._routers = routers
        self._deadline_s = None if timeout_s is None else time.monotonic() + timeout_s
        self._failing_since_s: float | None = None
        self._num_failures = 0

    @property
    def address(self) -> str:
        return self._routers.addresses[self.index]

    def time_left_s(self) -> float | None:
        """For the next attempt. Raises if there must be none."""
        if self.is_cancelled or self._routers.is_closed:
            raise CancelledError("The call was cancelled, or its client was closed.")
        if self._deadline_s is None:
            return None
        if (left_s := self._deadline_s - time.monotonic()) <= 0:
            raise DeadlineExceededError("The call's timeout has passed.")
        return left_s

    def note_answer(self) -> None:
        self._routers.has_answered = True
        self._failing_since_s, self._num_failures = None, 0

    def pause_after(self, error: KvrelayError) -> float:
        """Move on to the next router, and say how long to wait before trying it. Raises to give up."""
        routers, left_s, now_s = self._routers, self.time_left_s(), time.monotonic()
        if not isinstance(error, UnavailableError | RateLimitError):
            raise error
        self._failing_since_s = self._failing_since_s or now_s
        self._num_failures += 1
        self.index = (self.index + 1) % len(routers.addresses)
        rounds, rest = divmod(self._num_failures, len(routers.addresses))
        if rest:
            return 0.0
        # Addresses that have never answered are more likely wrong than down.
        may_pass = error.code in _PASSING_TROUBLES and (routers.has_answered or error.code is not None)
        if not may_pass or now_s - self._failing_since_s >= routers.retry_timeout_s:
            raise error
        pause_s = min(_FIRST_PAUSE_S * 2 ** min(rounds, 10), _LONGEST_PAUSE_S) * random.uniform(0.5, 1)
        return min(pause_s, left_s or pause_s)
