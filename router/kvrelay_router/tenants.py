"""Tells from a request's API key which tenant sent it."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

from msgspec.structs import replace

from kvrelay_router import metrics
from kvrelay_router.errors import RequestError

DEFAULT_NAME = "default"
NAMED_SCOPE = "kvrelay-scope/"  # begins the scopes that are made of names, which anybody can guess


class _Body(Protocol):
    """A Struct with the fields that a tenant has a say in."""

    cache_salt: str | None
    priority: int | None


B = TypeVar("B", bound=_Body)


@dataclass(frozen=True, slots=True)
class Tenant:
    """The holders of some keys, who have a cache, a share of the fleet and limits in common."""

    name: str = DEFAULT_NAME  # for logs and metrics
    id: str = field(default="", repr=False)  # the same on every router. Only the default tenant's is empty
    cache_scope: str = field(default="", repr=False)  # begins its salts. Without one, they are used as sent
    weight: float = 1.0
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    max_concurrent_requests: int | None = None
    most_urgent_priority: int | None = 0  # None for a tenant that has the fleet to itself

    @property
    def is_alone(self) -> bool:
        return self.most_urgent_priority is None

    def scoped(self, body: B) -> B:
        """The body with its priority capped, and a salt that no other tenant can send.

        A cache hit reveals a prompt.
        """
        if self.most_urgent_priority is None:
            return body
        salt = body.cache_salt or ""
        if self.cache_scope:
            salt = f"{self.cache_scope}:{salt}"
        elif salt.startswith(NAMED_SCOPE):
            salt = f"{NAMED_SCOPE}:{salt}"
        priority = max(body.priority or 0, self.most_urgent_priority)
        return replace(body, cache_salt=salt, priority=priority)  # type: ignore[type-var]


SOLE_TENANT = Tenant(most_urgent_priority=None)


class TenantRegistry:
    """The tenants of --api-key and --tenants. Each of several keys is a tenant; a lone one is the default."""

    def __init__(self, api_keys: Sequence[str], named: Mapping[str, Tenant] | None = None) -> None:
        """`named` has the tenants of a file, by the digests of their keys."""
        self._key_digests = list(dict.fromkeys(map(key_digest, api_keys)))
        self.needs_key = bool(api_keys) or named is not None
        self.update(named)

    def update(self, named: Mapping[str, Tenant] | None) -> None:
        digests = self._key_digests
        if len(digests) != 1:
            # By their places, because /metrics is open, and from a digest a weak key could be guessed.
            unnamed = [Tenant(f"key-{place}", digest, digest) for place, digest in enumerate(digests, 1)]
        elif named is None:
            unnamed = [SOLE_TENANT]
        else:
            unnamed = [next((tenant for tenant in named.values() if not tenant.id), Tenant())]
        self._by_digest = dict(zip(digests, unnamed, strict=True)) | dict(named or {})
        self.all = list(dict.fromkeys(self._by_digest.values())) if self.needs_key else [SOLE_TENANT]
        for tenant in self.all:  # or increase() would miss its first request
            metrics.count_tokens(tenant.name, 0, 0, 0)

    def authenticate(self, headers: Mapping[str, str]) -> Tenant:
        if not self.needs_key:
            return SOLE_TENANT
        for digest in presented_keys(headers):
            if tenant := self._by_digest.get(digest):
                return tenant
        raise wrong_key("API")


def presented_keys(headers: Mapping[str, str]) -> list[str]:
    """The digests of the keys in HTTP headers or gRPC metadata. Some clients fill both headers."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    keys = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [key_digest(key.strip()) for key in keys if key]


def key_digest(key: str) -> str:
    """A key's digest. Keys are compared by these, so that a comparison's time reveals nothing."""
    return hashlib.sha256(b"kvrelay key:" + key.encode(errors="surrogatepass")).hexdigest()


def wrong_key(kind: str) -> RequestError:
    message = (
        f"The {kind} key is missing or wrong. Send it as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
    )
    return RequestError(401, message, code="invalid_api_key")
