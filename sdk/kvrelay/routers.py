"""Which router a call goes to, and whether it tries again. Both clients share this; it does no I/O."""

import itertools
import random
import time
from collections.abc import Sequence
from typing import Any

import grpc

from kvrelay.errors import (
    CancelledError,
    DeadlineExceededError,
    KvrelayError,
    RateLimitError,
    UnavailableError,
    from_rpc_error,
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
_PASSING_TROUBLES = (None, "shutdown", "not_ready", "model_changed")  # None: the connection failed
# Time for a router with the stream's own model to restart, or for a load balancer to come round to one.
_OTHER_MODEL_PATIENCE_S = 10.0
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

    def attempts(self, timeout_s: float | None, model: str) -> "Attempts":
        return Attempts(self, next(self._turns) % len(self.addresses), timeout_s, model)


class Attempts:
    """One call's way through the routers.

    A request can be what ends a router. So it is given up once two were lost before they had admitted or
    answered it. After the first, a client sends it only to a router that has just answered a probe.
    """

    def __init__(self, routers: Routers, first: int, timeout_s: float | None, model: str) -> None:
        self.model = model  # which a probe asks about, since another may be down
        self.index = first
        self.is_cancelled = False
        self.is_suspect = False  # a router was lost while it had the request, and before it had answered
        self._routers = routers
        self._deadline_s = None if timeout_s is None else time.monotonic() + timeout_s
        self._failing_since_s: float | None = None
        self._num_failures = 0
        self._was_answered = False  # the latest attempt
        self._other_model: KvrelayError | None = None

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
        self._routers.has_answered = self._was_answered = True
        self._failing_since_s, self._num_failures = None, 0
        self.is_suspect, self._other_model = False, None

    def explain(self, rpc_error: Any) -> KvrelayError:
        """The error of the latest attempt. Notes whether its router had admitted the request."""
        if "kvrelay-admitted" in dict(tuple(rpc_error.initial_metadata() or ())):
            self._was_answered, self.is_suspect = True, False
        return from_rpc_error(rpc_error, self.address)

    def pause_after(self, error: KvrelayError, *, was_probe: bool = False) -> float:
        """Move on to the next router, and say how long to wait before trying it. Raises to give up."""
        routers, left_s, now_s = self._routers, self.time_left_s(), time.monotonic()
        was_answered, self._was_answered = self._was_answered, False
        if error.code == "model_changed":
            self._other_model = error
        elif not isinstance(error, UnavailableError | RateLimitError):
            raise error
        elif not (error.code or was_probe or was_answered or "failed to connect" in str(error).lower()):
            self._note_loss(error)
        self._failing_since_s = self._failing_since_s or now_s
        self._num_failures += 1
        self.index = (self.index + 1) % len(routers.addresses)
        rounds, rest = divmod(self._num_failures, len(routers.addresses))
        if rest:
            return 0.0
        # Addresses that have never answered are more likely wrong than down.
        may_pass = error.code in _PASSING_TROUBLES and (routers.has_answered or error.code is not None)
        patience_s = routers.retry_timeout_s
        if self._other_model is not None:
            patience_s = min(patience_s, _OTHER_MODEL_PATIENCE_S)
        if not may_pass or now_s - self._failing_since_s >= patience_s:
            raise self._other_model or error
        pause_s = min(_FIRST_PAUSE_S * 2 ** min(rounds, 10), _LONGEST_PAUSE_S) * random.uniform(0.5, 1)
        return min(pause_s, left_s or pause_s)

    def _note_loss(self, error: KvrelayError) -> None:
        if self.is_suspect:
            raise UnavailableError(
                "Two routers in a row were lost before they had answered this request, the last at "
                f"{self.address}. It may be the cause, so it goes to no other. See the routers' logs.",
                "request_breaks_routers",
            ) from error
        self.is_suspect = True
