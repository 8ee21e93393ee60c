"""Stored responses: their format, the chains that they make, and what happens when the database fails.

A response's record holds only its own input and output, and the ids of the few before it, so that a chain
takes space in proportion to its length. The record of an open background response has an owner, the router
that runs it, and only the owner's writes succeed. Each router renews one short lease for all that it owns, so
that thousands of queued responses cost few writes.
"""

import asyncio
import contextlib
import hashlib
import itertools
import logging
import math
import re
import time
import uuid
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kvrelay_core.config import RouterConfig
from kvrelay_core.request import TokenLogprobs
from kvrelay_router.errors import RequestError
from kvrelay_router.response_store.database import OWNER, TIMEOUT_S, Database, DatabaseError, Fields
from kvrelay_router.response_store.sqlite import SqliteDatabase
from kvrelay_router.tenants import Tenant

logger = logging.getLogger(__name__)

ROUTER_LEASE_S = 5.0  # a router that is silent for this long is taken for dead
RESPONSE_LEASE_S = 300.0  # for one that lives, but could not say that it gave a response up
WHY_MISSING = "It was not stored, has expired, was deleted or made room in a full store."
_ROUTERS = "routers"  # in place of a tenant
_VERSION = b"1"
_READ_AHEAD = 32  # the responses of a chain, or the batches of a stream, that one read fetches
_HEARTBEAT_S = 1.0
_PROBE_PERIOD_S = 0.25
_WARNING_PERIOD_S = 10.0
_ID = re.compile("resp_[0-9a-f]{32}")


@dataclass(frozen=True, slots=True)
class StoredTurn:
    """What one response adds to its conversation. The items are JSON lists."""

    id: str
    earlier: Sequence[str]  # the ids of the responses before it, nearest first, but not all of them
    input: bytes
    output: bytes | None  # None while it is open

    @property
    def lineage(self) -> Sequence[str]:
        """The `earlier` of a response that continues this one."""
        return [self.id, *self.earlier][:_READ_AHEAD]

    @property
    def size_bytes(self) -> int:
        return len(self.input) + len(self.output or b"")


class Batch(msgspec.Struct, frozen=True):
    """Some of a background response's stream, and all that another router needs to go on from there."""

    events: list[bytes]
    token_ids: list[int]
    logprobs: list[TokenLogprobs | None]
    model_digest: str

    @property
    def size_bytes(self) -> int:
        return len(msgspec.msgpack.encode(self))


@dataclass(frozen=True, slots=True)
class ResponseProgress:
    owner: bytes  # empty once the response has ended
    is_abandoned: bool
    batches: Sequence[Batch]
    is_latest: bool  # no later batch had been written


def open_database(config: RouterConfig) -> Database:
    url = config.response_store
    if url in ("memory", "off") or url.startswith("sqlite:"):
        path = Path(url.removeprefix("sqlite:///")).expanduser() if url.startswith("sqlite:") else None
        return SqliteDatabase(path, config.response_store_bytes, config.response_ttl_s)
    from kvrelay_router.response_store.redis import RedisDatabase  # its client takes long to import

    return RedisDatabase(url, config.response_store_password, config.response_ttl_s)


class ResponseStore:
    """Saves and reads the Responses API's responses in a Database.

    Its methods raise a 503 if the database fails. Once it has timed out, they do so without waiting.
    """

    def __init__(self, database: Database, *, is_durable: bool) -> None:
        self.is_durable = is_durable  # it outlives this router
        self._database = database
        self._probe: asyncio.Task[None] | None = None  # while the database is not answering
        self._warned_s = -math.inf
        self._router = uuid.uuid4().hex
        self._heartbeat: asyncio.Task[None] | None = None  # from the first response that it owns
        self._live_routers: dict[str, float] = {}  # when the lease of each ends

    async def open(self) -> None:
        """A database that is down does not stop the router, most of whose work does not need it."""
        try:
            await self._database.open()
        except DatabaseError as error:
            self._warn(error)

    async def close(self) -> None:
        for task in filter(None, (self._probe, self._heartbeat)):
            task.cancel()
        await self._database.close()

    def new_owner(self) -> bytes:
        return f"{self._router} {uuid.uuid4().hex}".encode()

    async def add(self, tenant: Tenant, turn: StoredTurn, response: bytes) -> bool:
        """Stores a response that has ended. False, here and below, if it was not written."""
        return await self._write(tenant, turn.id, _new_record(turn, response), None)

    async def begin(
        self, tenant: Tenant, turn: StoredTurn, response: bytes, request: bytes, owner: bytes
    ) -> bool:
        """Stores an open response, with the request from which another router can resume it."""
        await self._announce()
        fields = _new_record(turn, response) | {"request": request, OWNER: owner} | _lease(RESPONSE_LEASE_S)
        return await self._write(tenant, turn.id, fields, None)

    async def extend(
        self, tenant: Tenant, key: str, owner: bytes, batches: Mapping[int, Batch], response: bytes | None
    ) -> bool:
        """Renews the owner's lease, and adds batches by their numbers. It is safe to repeat."""
        fields = _encoded(batches) | _lease(RESPONSE_LEASE_S) | ({"response": response} if response else {})
        return await self._write(tenant, key, fields, owner)

    async def end(
        self,
        tenant: Tenant,
        key: str,
        owner: bytes,
        batches: Mapping[int, Batch],
        response: bytes,
        output: bytes = b"[]",
    ) -> bool:
        fields = _encoded(batches) | {"response": response, "output": output, "request": b"", OWNER: b""}
        return await self._write(tenant, key, fields, owner)

    async def release(self, tenant: Tenant, key: str, owner: bytes) -> None:
        """Lets another router take the response over at once."""
        await self._write(tenant, key, _lease(-math.inf), owner)

    async def take_over(self, tenant: Tenant, key: str, old_owner: bytes, owner: bytes) -> bytes | None:
        """The response's request, or None if another router came first."""
        await self._announce()
        if not await self._write(tenant, key, {OWNER: owner} | _lease(RESPONSE_LEASE_S), old_owner):
            return None
        return (await self._read(tenant, [key], ["request"]))[0].get("request")

    async def response(self, tenant: Tenant, key: str) -> tuple[bytes, ResponseProgress] | None:
        (fields,) = await self._read(tenant, [key], ["response", OWNER, "lease"])
        return (fields["response"], await self._progress(fields, [], is_latest=False)) if fields else None

    async def progress(self, tenant: Tenant, key: str, first_batch: int) -> ResponseProgress | None:
        names = [str(number) for number in range(first_batch, first_batch + _READ_AHEAD)]
        (fields,) = await self._read(tenant, [key], [OWNER, "lease", "num_batches", *names])
        if not fields:
            return None
        num_left = int(fields.get("num_batches", 0)) - first_batch
        if num_left < 0 or not all(name in fields for name in names[:num_left]):
            # A Redis that restarts from a snapshot, or fails over, forgets its last writes.
            message = "The store has lost a part of this response's stream. Poll it, or send it anew."
            raise RequestError(500, message, code="stream_lost")
        batches = [msgspec.msgpack.decode(fields[name], type=Batch) for name in names[:num_left]]
        return await self._progress(fields, batches, is_latest=num_left <= len(names))

    async def turns(
        self, tenant: Tenant, keys: Sequence[str], *, renew: bool
    ) -> AsyncIterator[tuple[str, StoredTurn | None]]:
        for start in range(0, len(keys), _READ_AHEAD):
            some = keys[start : start + _READ_AHEAD]
            records = await self._read(tenant, some, ["earlier", "input", "output"], renew=renew)
            for key, fields in zip(some, records, strict=True):
                earlier = fields.get("earlier", b"").decode().split()
                yield key, StoredTurn(key, earlier, fields["input"], fields.get("output")) if fields else None

    async def chain(
        self, tenant: Tenant, key: str, *, renew: bool
    ) -> AsyncIterator[tuple[str, StoredTurn | None]]:
        """A response and those before it, latest first. It ends early with None for one that has gone."""
        keys: Sequence[str] = [key]
        while keys:
            async for key, turn in self.turns(tenant, keys, renew=renew):
                yield key, turn
                if turn is None:
                    return
                keys = turn.earlier

    async def delete(self, tenant: Tenant, key: str) -> bool:
        async with self._guard():
            return bool(_ID.fullmatch(key)) and await self._database.delete(_scope(tenant), key)

    async def _progress(
        self, fields: Fields, batches: Sequence[Batch], *, is_latest: bool
    ) -> ResponseProgress:
        owner = fields.get(OWNER, b"")
        is_abandoned = bool(owner) and (
            float(fields["lease"]) < time.time() or not await self._is_alive(owner.decode().split()[0])
        )
        return ResponseProgress(owner, is_abandoned, batches, is_latest)

    async def _is_alive(self, router: str) -> bool:
        if router != self._router and self._live_routers.get(router, 0) < time.time():
            async with self._guard():
                (fields,) = await self._database.read(_ROUTERS, [router], ["lease"])
            leases = self._live_routers | {router: float(fields.get("lease", 0))}
            self._live_routers = {each: end for each, end in leases.items() if end > time.time()}
        return router == self._router or router in self._live_routers

    async def _announce(self) -> None:
        if self._heartbeat is None:
            await self._renew_lease()
            self._heartbeat = self._heartbeat or asyncio.create_task(self._beat())

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_S)
            with contextlib.suppress(RequestError):
                await self._renew_lease()

    async def _renew_lease(self) -> None:
        async with self._guard():
            await self._database.write(_ROUTERS, self._router, _lease(ROUTER_LEASE_S), None)

    async def _write(self, tenant: Tenant, key: str, fields: Fields, if_owner: bytes | None) -> bool:
        async with self._guard():
            return await self._database.write(_scope(tenant), key, fields, if_owner)

    async def _read(
        self, tenant: Tenant, keys: Sequence[str], names: Sequence[str], *, renew: bool = False
    ) -> list[Fields]:
        keys = [key if _ID.fullmatch(key) else "" for key in keys]
        async with self._guard():
            records = await self._database.read(_scope(tenant), keys, ["version", *names], renew=renew)
        for key, fields in itertools.compress(zip(keys, records, strict=True), records):
            if fields.get("version") != _VERSION:
                message = f"A newer kvrelay stored the response {key}. Retry once every router is upgraded."
                raise RequestError(503, message, code="store_unavailable")
        return records

    @contextlib.asynccontextmanager
    async def _guard(self) -> AsyncIterator[None]:
        if self._probe is not None:
            raise _unavailable()
        try:
            async with asyncio.timeout(TIMEOUT_S if self.is_durable else None):
                yield
        except (DatabaseError, TimeoutError) as error:
            if isinstance(error, TimeoutError) and self._probe is None:
                self._probe = asyncio.create_task(self._wait_for_database())
            self._warn(error)
            raise _unavailable() from None

    def _warn(self, error: Exception) -> None:
        if time.monotonic() > self._warned_s + _WARNING_PERIOD_S:
            self._warned_s = time.monotonic()
            cause = str(error) or f"It did not answer within {TIMEOUT_S:g} s."
            logger.warning("The response store failed, so responses are not being kept. %s", cause)

    async def _wait_for_database(self) -> None:
        while True:
            with contextlib.suppress(DatabaseError, TimeoutError):
                async with asyncio.timeout(TIMEOUT_S):
                    await self._database.read("", [""], ["version"], renew=True)
                break
            await asyncio.sleep(_PROBE_PERIOD_S)
        self._probe = None


def _scope(tenant: Tenant) -> str:
    """A tenant's id may be a name with any characters, or the digest by which its key is checked."""
    return hashlib.sha256(f"kvrelay responses:{tenant.id}".encode()).hexdigest()[:32]


def _new_record(turn: StoredTurn, response: bytes) -> Fields:
    earlier = " ".join(turn.earlier).encode()
    fields = {"version": _VERSION, "response": response, "earlier": earlier, "input": turn.input}
    return fields if turn.output is None else fields | {"output": turn.output}


def _encoded(batches: Mapping[int, Batch]) -> Fields:
    fields = {str(number): msgspec.msgpack.encode(batch) for number, batch in batches.items()}
    return fields | {"num_batches": b"%d" % (max(batches) + 1)} if batches else {}


def _lease(duration_s: float) -> Fields:
    # Routers' clocks may differ. That only makes a take-over early or late, which is safe.
    return {"lease": repr(time.time() + duration_s).encode()}


def _unavailable() -> RequestError:
    message = "The response store is not working. Retry shortly, or send the whole conversation in input."
    return RequestError(503, message, code="store_unavailable")
