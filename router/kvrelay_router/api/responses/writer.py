"""Copies a background response's reply to the store, as it grows."""

import asyncio
import contextlib
import functools
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence

from msgspec.json import encode

from kvrelay_router.api.grpc.resume import job_digest
from kvrelay_router.api.responses.encoder import ResponseEncoder
from kvrelay_router.api.responses.request import ResponseRequest
from kvrelay_router.errors import RequestError
from kvrelay_router.gateway import Gateway
from kvrelay_router.reply import Reply
from kvrelay_router.response_store.store import RESPONSE_LEASE_S, Batch, ResponseStore
from kvrelay_router.tenants import Tenant

STREAM_PERIOD_S = 0.05  # between the writes of a stream, and between a reader's polls
SLOW_PERIOD_S = 0.25  # for a response that was not asked for as a stream, and between retries
_MAX_CALLS_PER_S = 1000


class Pace:
    """Spaces the calls to the store. With many streams each gets larger batches, and the load stays level.

    Tenants share the calls equally, so that one's thousands of streams do not slow another's few.
    """

    def __init__(self) -> None:
        self._num_waiting: Counter[str] = Counter()  # by tenant

    async def wait(self, tenant: Tenant, period_s: float) -> None:
        waiting = self._num_waiting
        waiting[tenant.id] += 1
        try:
            await asyncio.sleep(max(period_s, waiting[tenant.id] * len(waiting) / _MAX_CALLS_PER_S))
        finally:
            waiting[tenant.id] -= 1
            if not waiting[tenant.id]:
                del waiting[tenant.id]


class ReplyWriter:
    """Writes a background reply to the store, until it ends or the record is no longer this router's."""

    def __init__(
        self,
        gateway: Gateway,
        store: ResponseStore,
        request: ResponseRequest,
        owner: bytes,
        reply: Reply,
        encoder: ResponseEncoder,
        written: Sequence[Batch] = (),
    ) -> None:
        self._store = store
        self._tenant = request.tenant
        self._record = (request.tenant, request.id, owner)
        self._reply = reply
        self._encoder = encoder
        self._num_batches = len(written)
        self._room_bytes = gateway.config.response_store_bytes // 2 - sum(each.size_bytes for each in written)
        self._period_s = STREAM_PERIOD_S if request.body.stream else SLOW_PERIOD_S
        self._renewal_s = min(RESPONSE_LEASE_S, gateway.config.response_ttl_s) / 4
        self._patience_s = gateway.config.recovery_timeout_s
        self._digest = job_digest(reply.job, request.backend.config.model.digest)

    async def run(self, pace: Pace) -> None:
        reply, encoder, store = self._reply, self._encoder, self._store
        news = asyncio.Event()
        reply.on_update = news.set
        while True:
            news.clear()
            status_before, batches = encoder.status, self._next_batches()
            is_left_open = reply.error is not None and reply.error.code == "shutdown" and store.is_durable
            if reply.ended and not is_left_open:
                break
            response = None if encoder.status == status_before else self._begun_response()
            if not await self._insist(functools.partial(store.extend, *self._record, batches, response)):
                return
            if reply.ended:
                return await store.release(*self._record)
            if not reply.behind:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(news.wait(), self._renewal_s)
                await pace.wait(self._tenant, self._period_s)
        if reply.error:
            encoder.fail(reply.error)
        response, output = encode(encoder.response()), encoder.stored_output()
        self._take_room(len(response) + len(output))
        await self._insist(functools.partial(store.end, *self._record, batches, response, output))

    def _begun_response(self) -> bytes:
        return encode(self._encoder.response() | {"output": []})

    def _next_batches(self) -> dict[int, Batch]:
        deltas = self._reply.take()
        for delta in deltas:
            self._encoder.apply(delta)
        if not (events := self._encoder.take_events()) and not deltas:
            return {}
        self._num_batches += 1
        batch = Batch(
            events,
            [token_id for delta in deltas for token_id in delta.token_ids],
            [entry for delta in deltas for entry in delta.logprobs],
            f"{self._digest}:{self._reply.job.requests[0].fingerprint}",
        )
        self._take_room(batch.size_bytes)
        return {self._num_batches - 1: batch}

    def _take_room(self, size_bytes: int) -> None:
        """A response that outgrew the store would push out its tenant's others, and then be lost itself."""
        self._room_bytes -= size_bytes
        if self._room_bytes < 0:
            message = (
                "The response and its events take over half of --response-store-size. Raise that, ask for "
                "fewer tokens or logprobs, or leave background out."
            )
            self._reply.fail(error := RequestError(400, message, cause="response_too_large"))
            raise error

    async def _insist(self, write: Callable[[], Awaitable[bool]]) -> bool:
        """Waits for a store that is down. The workers go on meanwhile."""
        deadline_s = time.monotonic() + self._patience_s
        while True:
            try:
                return await write()
            except RequestError:
                if time.monotonic() > deadline_s:
                    raise
            await asyncio.sleep(SLOW_PERIOD_S)
