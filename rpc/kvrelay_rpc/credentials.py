"""The shared secret that a call carries."""

import hmac
from typing import Any

import grpc

# The -bin suffix lets the secret hold any character.
_SECRET_KEY = "kvrelay-secret-bin"


def secret_metadata(secret: str) -> tuple[tuple[str, bytes], ...]:
    return ((_SECRET_KEY, secret.encode()),) if secret else ()


async def require_secret(context: "grpc.aio.ServicerContext[Any, Any]", secret: str) -> None:
    """Abort the call unless it carries the secret. An empty secret leaves the service open."""
    if not secret:
        return
    for key, value in context.invocation_metadata() or ():
        if key == _SECRET_KEY and isinstance(value, bytes) and hmac.compare_digest(value, secret.encode()):
            return
    await context.abort(
        grpc.StatusCode.UNAUTHENTICATED,
        "The cluster secret is missing or wrong. Give every router and worker the same one.",
    )
