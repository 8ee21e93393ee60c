"""The cluster secret and certificates, and the gRPC interceptor that checks the secret."""

import hmac
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import grpc

from kvrelay_core.config import RouterConfig, WorkerConfig
from kvrelay_rpc.tls import ClusterTls

_TOKEN_KEY = "kvrelay-secret-bin"
_PROBE = "/grpc.health.v1.Health/Check"


@dataclass(frozen=True, slots=True)
class ClusterCredentials:
    secret: str = field(default="", repr=False)  # empty: whoever connects is let in
    also_accepted: str = field(default="", repr=False)
    tls: ClusterTls | None = None

    @classmethod
    def of(cls, config: RouterConfig | WorkerConfig) -> "ClusterCredentials":
        tls = ClusterTls(config.cluster_tls, config.cluster_tls_mode) if config.cluster_tls else None
        return cls(config.cluster_secret, config.accepted_cluster_secret, tls)

    @property
    def accepted(self) -> tuple[str, ...]:
        return (self.secret, self.also_accepted) if self.also_accepted else (self.secret,)


def secret_metadata(secret: str) -> tuple[tuple[str, bytes], ...]:
    return ((_TOKEN_KEY, _token(secret)),) if secret else ()


class SecretGuard(grpc.aio.ServerInterceptor):
    """Refuses a call without the secret, before its body is read. A probe may ask whether it serves."""

    def __init__(self, credentials: ClusterCredentials) -> None:
        self._tokens = [_token(secret) for secret in credentials.accepted]

    async def intercept_service(
        self, continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]], call: grpc.HandlerCallDetails
    ) -> Any:
        given = dict(call.invocation_metadata or ()).get(_TOKEN_KEY)
        is_member = isinstance(given, bytes) and any(hmac.compare_digest(given, own) for own in self._tokens)
        if is_member:
            return await continuation(call)
        if call.method == _PROBE:
            return _as_if_empty(await continuation(call))
        return grpc.stream_stream_rpc_method_handler(_refuse)


def _as_if_empty(unary: Any) -> Any:
    """Answers without reading the request, so that a stranger cannot make the server hold a large one."""

    async def answer(_: object, context: Any) -> None:
        await context.write(await unary.unary_unary(unary.request_deserializer(b""), context))

    return grpc.stream_stream_rpc_method_handler(answer, response_serializer=unary.response_serializer)


async def _refuse(_: object, context: Any) -> None:
    await context.abort(
        grpc.StatusCode.UNAUTHENTICATED,
        "The cluster secret is missing or wrong. Give every router and worker the same one.",
    )


def _token(secret: str) -> bytes:
    """The gRPC token. It is derived, so that whoever sees it cannot prove the secret on a KV port."""
    return hmac.digest(secret.encode(), b"kvrelay grpc", "sha256")
