"""Background responses, which run with no client and write their streams to the store.

The tokens go there too. If the router dies, the next one that is asked about the response continues it.
"""

import asyncio
import contextlib
import functools
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping
from typing import Any

import msgspec
from msgspec.json import encode

from kvrelay_router.api.grpc.resume import check_resumed, job_digest, require_same_model
from kvrelay_router.api.responses.bodies import ResponsesBody
from kvrelay_router.api.responses.encoder import (
    ResponseEncoder,
    amended,
    event_of,
    failure,
    field_of,
    last_event,
)
from kvrelay_router.api.responses.request import ResponseRequest
from kvrelay_router.call import ApiCall
from kvrelay_router.errors import RequestError, internal_error
from kvrelay_router.gateway import Gateway
from kvrelay_router.inputs.jobs import Job
from kvrelay_router.inputs.sampling import Room
from kvrelay_router.reply import Reply
from kvrelay_router.request import ChoiceLog
from kvrelay_router.response_store.store import LEASE_S, Batch, Progress, ResponseStore, new_owner
from kvrelay_router.tenants import Tenant

logger = logging.getLogger(__name__)

_STREAM_PERIOD_S = 0.05  # between the writes of a stream, and between a reader's polls
_WRITE_PERIOD_S = 0.25  # for a response that was not asked for as a stream
_HEARTBEAT_S = LEASE_S / 5
_CLOSE_S = 2.0


class BackgroundResponses:
    def __init__(self, gateway: Gateway, store: ResponseStore) -> None:
        self._gateway = gateway
        self._store = store
        self._tasks: dict[bytes, asyncio.Task[None]] = {}  # by owner

    async def start(self, call: ApiCall, request: ResponseRequest, headers: Mapping[str, str]) -> bytes:
        """The queued response, once it has been admitted and stored."""
        if request.body.seed is None:
            request.body.seed = secrets.randbits(63)
        owner, stored = new_owner(), asyncio.get_running_loop().create_future()
        task = self._spawn(owner, self._run(call, request, headers, owner, stored))
        try:
            return await stored
        except asyncio.CancelledError:  # the client has gone, and never learns the id
            task.cancel()
            raise

    def revive(self, tenant: Tenant, key: str, progress: Progress) -> None:
        """Continues the response here, if no router is running it."""
        is_running = progress.owner in self._tasks
        if progress.is_abandoned and not is_running and self._gateway.problem() is None:
            owner = new_owner()
            self._spawn(owner, self._take_over(tenant, key, progress.owner, owner))

    async def cancel(self, tenant: Tenant, key: str) -> bytes | None:
        """The response as it ended, or None if there is none. Its router stops at its next write."""
        while found := await self._store.response(tenant, key):
            response, progress = found
            if not progress.owner:
                return response
            response = amended(response, status="cancelled")
            if await self._store.end(tenant, key, progress.owner, {}, response):
                return response
            await asyncio.sleep(_STREAM_PERIOD_S)
        return None

    async def follow(self, tenant: Tenant, key: str, starting_after: int) -> AsyncIterator[bytes]:
        """The events after that number, to the last. It yields nothing, often, while there is no news."""
        num_batches = num_events = 0
        read_s = time.monotonic()
        while True:
            try:
                progress = await self._store.progress(tenant, key, num_batches)
                has_ended = progress is not None and progress.is_latest and not progress.owner
                found = await self._store.response(tenant, key) if has_ended else None
                if progress is None or (has_ended and found is None):
                    raise RequestError(404, "The response was deleted, or has expired.", code="not_found")
            except RequestError as error:
                if (
                    error.status == 503
                    and time.monotonic() < read_s + self._gateway.config.recovery_timeout_s
                ):
                    yield b""
                    await asyncio.sleep(_WRITE_PERIOD_S)
                    continue
                details = {"code": error.code, "message": error.message, "param": None}
                yield event_of("error", num_events, details | {"error": details})  # where clients look
                return
            read_s = time.monotonic()
            events = [event for batch in progress.batches for event in batch.events]
            if found is not None:
                events.append(last_event(found[0], num_events + len(events)))
            yield b"".join(events[max(0, starting_after + 1 - num_events) :])
            if found is not None:
                return
            num_batches, num_events = num_batches + len(progress.batches), num_events + len(events)
            self.revive(tenant, key, progress)
            await asyncio.sleep(_STREAM_PERIOD_S if progress.is_latest else 0)

    async def close(self) -> None:
        """Call it after the drain, which has ended every reply. Their last writes may be under way."""
        if self._tasks:
            _, late = await asyncio.wait(self._tasks.values(), timeout=_CLOSE_S)
            for task in late:
                task.cancel()
            await asyncio.gather(*late, return_exceptions=True)

    def _spawn(self, owner: bytes, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._tasks[owner] = asyncio.create_task(work)
        task.add_done_callback(lambda _: self._tasks.pop(owner))
        return task

    async def _run(
        self,
        call: ApiCall,
        request: ResponseRequest,
        headers: Mapping[str, str],
        owner: bytes,
        stored: asyncio.Future[bytes],
    ) -> None:
        gateway, model = self._gateway, self._gateway.backend.model
        prepare = functools.partial(request.make_job, model)
        try:
            async with (
                gateway.trace(call.route, headers) as trace,
                gateway.reply(call, prepare, request.size_bytes, trace=trace) as reply,
            ):
                encoder = ResponseEncoder(reply, model, request)
                response, body = encode(encoder.response()), encode(request.body)
                if not await self._store.begin(request.tenant, request.turn(None), response, body, owner):
                    message = "The response is too large to store. Raise --response-store-size."
                    raise RequestError(413, message, param="background")
                stored.set_result(response)
                await _Writer(gateway, self._store, request, owner, reply, encoder, 0).run()
        except Exception as error:
            if stored.done():
                await self._give_up(request.tenant, request.id, owner, error)
            else:
                stored.set_exception(error)

    async def _take_over(self, tenant: Tenant, key: str, old_owner: bytes, owner: bytes) -> None:
        try:
            if raw := await self._store.take_over(tenant, key, old_owner, owner):
                # Tokenising, and a wait for the tenant's limits, can outlast the lease.
                heartbeat = asyncio.create_task(self._keep_lease(tenant, key, owner))
                try:
                    await self._resume(tenant, key, owner, raw, on_start=heartbeat.cancel)
                finally:
                    heartbeat.cancel()
        except Exception as error:
            await self._give_up(tenant, key, owner, error)

    async def _keep_lease(self, tenant: Tenant, key: str, owner: bytes) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_S)
            with contextlib.suppress(RequestError):
                await self._store.extend(tenant, key, owner, {}, None)

    async def _resume(
        self, tenant: Tenant, key: str, owner: bytes, raw: bytes, on_start: Callable[[], object]
    ) -> None:
        gateway, store, model = self._gateway, self._store, self._gateway.backend.model
        request = ResponseRequest(key, tenant, msgspec.json.decode(raw, type=ResponsesBody), len(raw))
        request.is_stored = True
        await request.load(store)
        batches: list[Batch] = []
        while (progress := await store.progress(tenant, key, len(batches))) and progress.batches:
            batches += progress.batches
        if (found := await store.response(tenant, key)) is None:
            return
        log = ChoiceLog(
            [token_id for batch in batches for token_id in batch.token_ids],
            [entry for batch in batches for entry in batch.logprobs],
        )

        def prepare(room: Room) -> Job:
            job = request.make_job(model, room)
            check_resumed([log], job, model)
            if log.token_ids:
                require_same_model(
                    job, job_digest(job, gateway.config.model.digest), batches[-1].model_digest
                )
            return job

        call = ApiCall("resume /v1/responses")
        call.tenant, call.status = tenant, 200
        async with gateway.reply(call, prepare, request.size_bytes, [log]) as reply:
            on_start()
            encoder = ResponseEncoder(reply, model, request, field_of(found[0], "created_at"))
            # With no await, so that exactly the stored tokens are replayed.
            while deltas := reply.take():
                encoder.apply(deltas[0])
            if batches:
                encoder.take_events()
                encoder.num_events = sum(len(batch.events) for batch in batches)
            await _Writer(gateway, store, request, owner, reply, encoder, len(batches)).run()

    async def _give_up(self, tenant: Tenant, key: str, owner: bytes, cause: Exception) -> None:
        """Fails the response, unless a later try may succeed."""
        if not isinstance(cause, RequestError):
            logger.error("The background response %s failed.", key, exc_info=cause)
            cause = internal_error()
        with contextlib.suppress(RequestError):
            if cause.status != 503 and (found := await self._store.response(tenant, key)):
                response = amended(found[0], status="failed", error=failure(cause))
                await self._store.end(tenant, key, owner, {}, response)


class _Writer:
    """Copies a reply to the store until it ends, or until the record is no longer this router's."""

    def __init__(
        self,
        gateway: Gateway,
        store: ResponseStore,
        request: ResponseRequest,
        owner: bytes,
        reply: Reply,
        encoder: ResponseEncoder,
        num_batches: int,
    ) -> None:
        self._store = store
        self._record = (request.tenant, request.id, owner)
        self._reply = reply
        self._encoder = encoder
        self._num_batches = num_batches
        self._period_s = _STREAM_PERIOD_S if request.body.stream else _WRITE_PERIOD_S
        self._patience_s = gateway.config.recovery_timeout_s
        self._digest = job_digest(reply.job, gateway.config.model.digest)

    async def run(self) -> None:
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
                await asyncio.sleep(self._period_s)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(news.wait(), _HEARTBEAT_S)
        if reply.error:
            encoder.fail(reply.error)
        response, output = encode(encoder.response()), encoder.stored_output()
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
        return {self._num_batches - 1: batch}

    async def _insist(self, write: Callable[[], Awaitable[bool]]) -> bool:
        """Waits for a store that is down. The workers go on meanwhile."""
        deadline_s = time.monotonic() + self._patience_s
        while True:
            try:
                return await write()
            except RequestError:
                if time.monotonic() > deadline_s:
                    raise
            await asyncio.sleep(_WRITE_PERIOD_S)
