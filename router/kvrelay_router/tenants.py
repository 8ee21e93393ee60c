"""Tells from a request's API key which tenant sent it."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from kvrelay_router.errors import RequestError
from kvrelay_router.inputs.bodies import SamplingBody

B = TypeVar("B", bound=SamplingBody)


@dataclass(frozen=True, slots=True)
class Tenant:
    """Those who share a prefix cache. The default tenant has no scope, and its salts are used as sent."""

    cache_scope: str = field(default="", repr=False)

    def scoped(self, body: B) -> B:
        """The body with a salt that no other tenant can send, since a cache hit reveals a prompt."""
        if not self.cache_scope:
            return body
        return replace(body, cache_salt=f"{self.cache_scope}:{body.cache_salt or ''}")


class TenantRegistry:
    """Each of several keys is a tenant. A lone key, or none, is the default tenant."""

    def __init__(self, api_keys: Sequence[str]) -> None:
        digests = {key_digest(key) for key in api_keys}
        self._by_digest = {digest: Tenant(digest if len(digests) > 1 else "") for digest in digests}

    def authenticate(self, headers: Mapping[str, str]) -> Tenant:
        if not self._by_digest:
            return Tenant()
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
