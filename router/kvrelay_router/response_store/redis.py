"""Records in a Redis or Valkey. Each is one hash, so that it expires or is evicted whole."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

import redis.asyncio as redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from kvrelay_core.errors import StartupError
from kvrelay_router.response_store.database import OWNER, TIMEOUT_S, DatabaseError, Fields

_MAX_CONNECTIONS = 64
# Its arguments: the time to live, whether there is a condition, the owner, and then names and values.
_WRITE = f"""
if ARGV[2] == '1' and redis.call('HGET', KEYS[1], '{OWNER}') ~= ARGV[3] then return 0 end
redis.call('HSET', KEYS[1], unpack(ARGV, 4))
return redis.call('PEXPIRE', KEYS[1], ARGV[1])
"""


class RedisDatabase:
    def __init__(self, url: str, password: str | None, ttl_s: float) -> None:
        self._ttl_ms = math.ceil(1000 * ttl_s)
        try:
            pool = redis.BlockingConnectionPool.from_url(
                url.replace("valkey", "redis", url.startswith("valkey")),
                password=password,
                max_connections=_MAX_CONNECTIONS,
                retry=Retry(NoBackoff(), 1),  # an idle connection may have been closed
            )
            pool.make_connection()
        except (TypeError, ValueError):  # whose message may quote the password
            raise StartupError(
                "--response-store has a bad port or parameter. Write it as redis://HOST:6379/0, and give "
                "the password in --response-store-password."
            ) from None
        self._client = redis.Redis.from_pool(pool)
        self._write = self._client.register_script(_WRITE)

    async def open(self) -> None:
        with _translated():
            try:
                async with asyncio.timeout(TIMEOUT_S):
                    await self._client.ping()
            except redis.AuthenticationError as error:
                raise StartupError(
                    f"The server of --response-store refuses this router: {error} "
                    "Check the URL and --response-store-password."
                ) from None

    async def read(
        self, tenant: str, keys: Sequence[str], names: Sequence[str], *, renew: bool = False
    ) -> list[Fields]:
        commands = self._client.pipeline(transaction=False)
        for key in keys:
            commands.hmget(_key(tenant, key), list(names))
        for key in keys if renew else ():
            commands.pexpire(_key(tenant, key), self._ttl_ms)
        with _translated():
            records = (await commands.execute())[: len(keys)]
        return [
            {name: value for name, value in zip(names, values, strict=True) if value is not None}
            for values in records
        ]

    async def write(self, tenant: str, key: str, fields: Mapping[str, bytes], if_owner: bytes | None) -> bool:
        pairs: Iterator[str | bytes] = itertools.chain.from_iterable(fields.items())
        arguments: list[int | str | bytes] = [
            self._ttl_ms,
            int(if_owner is not None),
            if_owner or b"",
            *pairs,
        ]
        with _translated():
            return bool(await self._write([_key(tenant, key)], arguments))

    async def delete(self, tenant: str, key: str) -> bool:
        with _translated():
            return bool(await self._client.delete(_key(tenant, key)))

    async def close(self) -> None:
        await self._client.aclose()


def _key(tenant: str, key: str) -> str:
    return f"kvrelay:{tenant}:{key}"


@contextlib.contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (redis.RedisError, OSError) as error:
        raise DatabaseError(error) from None
