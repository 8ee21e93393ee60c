"""What each tenant is using of this router, held against its limits."""

import contextlib
import math
import time
from collections.abc import Iterator

from kvrelay_router.errors import RequestError
from kvrelay_router.tenants import Tenant

_MINUTE_S = 60.0


class LeakyBucket:
    """Recent use, which drains at the limit's rate. So a minute's worth may come at once."""

    def __init__(self) -> None:
        self._level = 0.0
        self._drained_s = 0.0

    def add(self, amount: int, per_minute: int | None) -> None:
        if per_minute is not None:
            self._drain(per_minute)
            self._level += amount

    def wait_s(self, per_minute: int | None) -> float:
        """How long until it has room for one more."""
        if per_minute is None:
            return 0.0
        self._drain(per_minute)
        return max(0.0, self._level + 1 - per_minute) * _MINUTE_S / per_minute

    def _drain(self, per_minute: int) -> None:
        now_s = time.monotonic()
        self._level = max(0.0, self._level - (now_s - self._drained_s) * per_minute / _MINUTE_S)
        self._drained_s = now_s


class Quota:
    """One tenant's use. The limits come with each call, so a reload changes them and forgives nothing."""

    def __init__(self) -> None:
        self.num_requests = 0  # open ones
        self.requests = LeakyBucket()
        self.tokens = LeakyBucket()

    @contextlib.contextmanager
    def serving(self, tenant: Tenant) -> Iterator[None]:
        self.requests.add(1, tenant.requests_per_minute)
        self.num_requests += 1
        try:
            yield
        finally:
            self.num_requests -= 1

    def refusal(self, tenant: Tenant) -> RequestError | None:
        """Why the tenant may not begin a request now."""
        most = tenant.max_concurrent_requests
        waits_s = {
            "requests_per_minute": self.requests.wait_s(tenant.requests_per_minute),
            "tokens_per_minute": self.tokens.wait_s(tenant.tokens_per_minute),
            "max_concurrent_requests": float(most is not None and self.num_requests >= most),
        }
        limit = max(waits_s, key=waits_s.__getitem__)
        return _over(tenant, limit, waits_s[limit])

    def token_refusal(self, tenant: Tenant) -> RequestError | None:
        """Why a request that has begun may not be computed now."""
        return _over(tenant, "tokens_per_minute", self.tokens.wait_s(tenant.tokens_per_minute))


def _over(tenant: Tenant, limit: str, wait_s: float) -> RequestError | None:
    if not wait_s:
        return None
    retry_after_s = math.ceil(wait_s)
    message = (
        f"The tenant {tenant.name} has reached its {limit} of {getattr(tenant, limit)}. "
        f"Retry in {retry_after_s} s, or ask the operator for more."
    )
    return RequestError(429, message, code="rate_limit_exceeded", retry_after_s=retry_after_s, cause=limit)
