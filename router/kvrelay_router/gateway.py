"""What the HTTP and gRPC APIs share: admission, the way from a body to a reply, and the drain."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kvrelay_core.config import RouterConfig
from kvrelay_router import limits, metrics
from kvrelay_router.accounting import Accounting
from kvrelay_router.backend import ModelBackend
from kvrelay_router.buffers import BufferBudget
from kvrelay_router.call import ApiCall
from kvrelay_router.errors import RequestError
from kvrelay_router.inputs.jobs import Job
from kvrelay_router.inputs.sampling import Room
from kvrelay_router.quotas import Quota
from kvrelay_router.reply import Reply
from kvrelay_router.request import ChoiceLog
from kvrelay_router.request_trace import RequestTrace, traced
from kvrelay_router.structured_output.compiler import GrammarCompiler
from kvrelay_router.tenants import Tenant, TenantRegistry
from kvrelay_router.tenants_file import TenantsFile
from kvrelay_rpc.process import open_tracer

T = TypeVar("T")

_LARGE_BODY_BYTES = 128 << 10
_LIMIT_POLL_S = 0.5
_FINAL_ERROR_S = 1.0  # for the streams that a drain cuts short to send their error


class Gateway:
    def __init__(self, config: RouterConfig, backend: ModelBackend) -> None:
        self.config = config
        self.backend = backend
        self.started_at = int(time.time())
        self.tenants_file = file = TenantsFile(config.tenants) if config.tenants else None
        self.tenants = TenantRegistry(config.api_keys, file.tenants if file else None)
        self.quotas: dict[str, Quota] = defaultdict(Quota)  # by tenant id
        self.receiving = BufferBudget(limits.MAX_RECEIVING_BYTES, config.slow_client_timeout_s)
        self.sending = BufferBudget(limits.MAX_SENDING_BYTES, config.slow_client_timeout_s)
        self.grammars = GrammarCompiler()
        self.accounting = Accounting()
        self.tracer = open_tracer(config.otlp_traces_endpoint, "router")
        self._draining = False
        self._replies: set[Reply] = set()
        self._num_open = 0  # sequences; a request that is still being tokenised counts as one
        self._waiting_bytes = 0
        self._idle = asyncio.Event()
        self._idle.set()
        # Apart, so that ordinary requests never queue behind huge ones.
        self._small_work = ThreadPoolExecutor(4, thread_name_prefix="intake")
        self._large_work = ThreadPoolExecutor(2, thread_name_prefix="intake-large")

    def problem(self) -> str | None:
        """Why a request cannot be served now."""
        return "This router is shutting down." if self._draining else self.backend.fleet.problem()

    @property
    def num_replies(self) -> int:
        return len(self._replies)

    async def intake(self, call: ApiCall, work: Callable[[], T], size_bytes: int) -> T:
        """Work on a request's body. Large ones can arrive far faster than they are tokenised."""
        with self._waiting(size_bytes, may_shed=True):
            return await self._off_loop_in_turn(self.quotas[call.tenant.id], work, size_bytes)

    @contextlib.contextmanager
    def _waiting(self, size_bytes: int, *, may_shed: bool) -> Iterator[None]:
        is_full = self._waiting_bytes + size_bytes > limits.MAX_WAITING_BODY_BYTES
        if is_full and may_shed and size_bytes > _LARGE_BODY_BYTES:
            message = "Too many large requests are waiting to be tokenised. Retry shortly."
            raise RequestError(429, message, code="rate_limit_exceeded")
        self._waiting_bytes += size_bytes
        try:
            yield
        finally:
            self._waiting_bytes -= size_bytes

    async def _off_loop_in_turn(self, quota: Quota, work: Callable[[], T], size_bytes: int) -> T:
        async with quota.large_intake if size_bytes > _LARGE_BODY_BYTES else quota.small_intake:
            return await self.off_loop(work, size_bytes)

    async def off_loop(self, work: Callable[[], T], size_bytes: int) -> T:
        threads = self._large_work if size_bytes > _LARGE_BODY_BYTES else self._small_work
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    @contextlib.asynccontextmanager
    async def trace(self, name: str, headers: Mapping[str, str]) -> AsyncIterator[RequestTrace | None]:
        root = self.tracer.serve(name, headers) if self.tracer else None
        with traced(root) if root else contextlib.nullcontext() as trace:
            yield trace

    @contextlib.asynccontextmanager
    async def reply(
        self,
        call: ApiCall,
        make_job: Callable[[Room], Job],
        size_bytes: int,
        resumed: Sequence[ChoiceLog] = (),
        *,
        trace: RequestTrace | None = None,
    ) -> AsyncIterator[Reply]:
        """A reply that has started, within its tenant's limits. Leaving the block cancels what is left."""
        arrived_s, tenant, may_shed = time.monotonic(), call.tenant, not resumed
        if self._draining:
            raise _shutting_down()
        room, quota = self.backend.room(), self.quotas[tenant.id]
        with call, self._holding(tenant, 1, may_shed=may_shed):
            await self._obey(lambda: quota.refusal(tenant), may_shed=may_shed)
            with quota.serving(tenant):
                with self._waiting(size_bytes, may_shed=may_shed):
                    job = await self._off_loop_in_turn(quota, lambda: make_job(room), size_bytes)
                    call.id = job.id
                    if job.uncompiled is not None:
                        job = job.with_grammar(await self.grammars.compile(job.uncompiled))
                # Its tenant's other requests may have been tokenised meanwhile.
                await self._obey(lambda: quota.token_refusal(tenant), may_shed=may_shed)
                if self.config.max_queue_s is not None and may_shed:
                    priority = job.requests[0].priority
                    self.backend.fleet.refuse_if_overloaded(priority, tenant, self.config.max_queue_s)
                reply = Reply(job, self.backend.fleet, self.grammars, arrived_s, resumed, trace)
                with (
                    self._holding(tenant, reply.num_choices - 1, may_shed=may_shed),
                    self._running(call, reply, trace),
                ):
                    yield reply

    @contextlib.contextmanager
    def _running(self, call: ApiCall, reply: Reply, trace: RequestTrace | None) -> Iterator[None]:
        tenant, requests, tokens = call.tenant, reply.job.requests, self.quotas[call.tenant.id].tokens
        for request in requests:
            request.tenant, request.arrived_s = tenant, reply.arrived_s
        num_resumed = sum(len(log.token_ids) for request in requests for log in request.logs)
        self._replies.add(reply)
        try:
            reply.start()
            tokens.add(num_resumed + sum(len(each.prompt) for each in requests), tenant.tokens_per_minute)
            yield
        finally:
            self._replies.remove(reply)
            reply.close()
            tokens.add(self.accounting.record(call, reply, num_resumed, trace), tenant.tokens_per_minute)

    async def _obey(self, refusal: Callable[[], RequestError | None], *, may_shed: bool) -> None:
        """Applies a limit. A resumed stream must not fail, but anybody can claim to have one, so it waits."""
        while error := refusal():
            if may_shed:
                raise error
            await asyncio.sleep(_LIMIT_POLL_S)
            if self._draining:
                raise _shutting_down()

    async def drain(self, cut_short: asyncio.Event) -> None:
        """Refuses new requests, and waits for the open ones. `cut_short` or the drain timeout fails them."""
        self._draining = True
        waits = [asyncio.create_task(event.wait()) for event in (self._idle, cut_short)]
        await asyncio.wait(waits, timeout=self.config.drain_timeout_s, return_when=asyncio.FIRST_COMPLETED)
        for reply in list(self._replies):
            reply.fail(_shutting_down())
        await asyncio.wait(waits[:1], timeout=_FINAL_ERROR_S)
        for wait in waits:
            wait.cancel()

    @contextlib.contextmanager
    def _holding(self, tenant: Tenant, num_sequences: int, *, may_shed: bool) -> Iterator[None]:
        quota, most = self.quotas[tenant.id], self.config.max_open_sequences
        if may_shed and num_sequences and self._num_open + num_sequences > most:
            # One tenant cannot shut the others out: they may pass the limit, by half of it between them.
            reserve = 0 if tenant.is_alone else most // (2 * max(1, len(self.tenants.all)))
            if quota.num_sequences + num_sequences > reserve:
                message = (
                    f"This router holds at most {most} sequences (--max-open-sequences), and has no room "
                    "for this request's. Retry shortly."
                )
                raise RequestError(429, message, code="rate_limit_exceeded", cause="max_open_sequences")
        self._count(quota, num_sequences)
        try:
            yield
        finally:
            self._count(quota, -num_sequences)

    def _count(self, quota: Quota, change: int) -> None:
        quota.num_sequences += change
        self._num_open += change
        metrics.OPEN_SEQUENCES.set(self._num_open)
        (self._idle.clear if self._num_open else self._idle.set)()


def _shutting_down() -> RequestError:
    return RequestError(503, "This router is shutting down. Send the request to another.", code="shutdown")
