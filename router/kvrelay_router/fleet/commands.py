"""What the router tells workers to do with a choice, each with the bookkeeping that goes with it."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

from kvrelay_core.prompt import Prompt
from kvrelay_core.request import Continuation, Goal, Hint, SamplingParams
from kvrelay_protos import worker_pb2 as pb
from kvrelay_router.fleet.registry import Roster
from kvrelay_router.fleet.state import Attempt, Choice
from kvrelay_router.fleet.worker import Worker
from kvrelay_rpc.wire import encode_continuation

_MAX_HINTS = 2


class Commands:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._handles = itertools.count(1)

    def start(
        self, choice: Choice, worker: Worker, goal: Goal, holders: Mapping[str, int], work_tokens: int
    ) -> None:
        """`holders` says, by boot id, how many of the leading tokens have KV on each worker.

        `work_tokens` counts as its backlog until the worker says what it found.
        """
        assert choice.attempt is None
        request = choice.request.generation.request
        params = request.params
        if params.prompt_logprobs is not None and not choice.request.needs_prompt_logprobs:
            params = replace(params, prompt_logprobs=None)  # scoring would bypass the cache
        if choice.lease is not None and choice.lease.worker is worker:
            self.release(choice)  # or its own lease could keep it from the pages that it needs
        continuation = Continuation(
            request_id=request.id,
            prompt=Prompt(request.prompt_ids, choice.cache_salt),
            output_token_ids=choice.log.token_ids,
            params=params,
            goal=goal,
            choice=choice.index,
            priority=request.priority,
            admitted_ns=choice.request.admitted_ns,
            hints=self._hints(worker, holders),
            alone=choice.is_suspect,
        )
        choice.attempt = self._send(choice, worker, continuation, work_tokens)

    def prefetch(self, choice: Choice) -> None:
        """Have the target pull what the attempt has computed so far."""
        attempt, request = choice.attempt, choice.request.generation.request
        assert attempt is not None
        assert choice.target is not None
        num_tokens = attempt.num_computed
        token_ids = choice.token_ids()[: num_tokens + choice.target.info.key_lookahead]
        continuation = Continuation(
            request_id=request.id,
            prompt=Prompt(token_ids, choice.cache_salt),
            params=SamplingParams(max_tokens=1),
            goal=Goal.PREFETCH,
            priority=request.priority,
            admitted_ns=choice.request.admitted_ns,
            hints=(Hint(attempt.worker.kv_address, num_tokens),),
        )
        choice.prefetch = self._send(choice, choice.target, continuation, 0)

    def hand_off(self, attempt: Attempt) -> None:
        if not attempt.handing_off:
            attempt.handing_off = True
            attempt.worker.outbox.message().hand_offs.append(attempt.handle)

    def set_target(self, choice: Choice, worker: Worker | None) -> None:
        if choice.target is not None:
            choice.target.stop_expecting(choice)
        choice.target = worker
        if worker is not None:
            worker.expect(choice)

    def release(self, choice: Choice) -> None:
        if (lease := choice.lease) is not None:
            holder = self._roster.by_boot_id.get(
                lease.worker.boot_id, lease.worker
            )  # it may have reconnected
            holder.outbox.message().releases.append(lease.handle)
            choice.lease = None

    def forget(self, attempt: Attempt) -> None:
        """From now on, whatever arrives under its handle is ignored."""
        attempt.worker.remove(attempt)
        if (trace := attempt.choice.request.generation.trace) is not None:
            trace.end("attempt", attempt, None if attempt.worker.connected else "worker_lost")
        if attempt.goal is Goal.PREFETCH:
            attempt.choice.prefetch = None
        else:
            attempt.choice.attempt = None

    def cancel(self, attempt: Attempt | None) -> None:
        if attempt is not None:
            attempt.worker.outbox.message().cancels.append(attempt.handle)
            self.forget(attempt)

    def withdraw(self, choice: Choice) -> None:
        """Take back all of its work. Its lease stays, for the next attempt to pull from."""
        self.cancel(choice.attempt)
        self.cancel(choice.prefetch)
        self.set_target(choice, None)

    def purge(self, choice: Choice) -> pb.Purge:
        request_id = choice.request.generation.request.id
        purge = pb.Purge(request_id=request_id, cache_salt=choice.cache_salt, token_ids=choice.token_ids())
        for worker in self._roster.connected.values():
            worker.outbox.message().purges.append(purge)
        return purge

    def _send(self, choice: Choice, worker: Worker, continuation: Continuation, backlog: int) -> Attempt:
        length = continuation.num_tokens
        attempt = Attempt(
            handle=next(self._handles),
            worker=worker,
            choice=choice,
            goal=continuation.goal,
            num_tokens=length,
            backlog_tokens=backlog,
            position=length,
            watch_position=length,
            alone=continuation.alone,
        )
        encoded = encode_continuation(continuation)
        if (trace := choice.request.generation.trace) is not None:
            trace.end("queue", choice)
            span = trace.begin("attempt", attempt, worker=worker.address, goal=attempt.goal.value)
            span.note(choice=choice.index, tokens=length)
            encoded.traceparent = span.traceparent()
        # As an argument of add(), it would be serialised and parsed again.
        start = worker.outbox.message().starts.add(handle=attempt.handle)
        start.continuation.CopyFrom(encoded)
        if continuation.params.grammar is not None:
            worker.grammar_slots.attach(start, continuation.params.grammar)
        worker.add(attempt)
        return attempt

    def _hints(self, worker: Worker, holders: Mapping[str, int]) -> tuple[Hint, ...]:
        hints = [
            Hint(peer.kv_address, num_tokens)
            for boot_id, num_tokens in holders.items()
            if num_tokens
            and boot_id != worker.boot_id
            and (peer := self._roster.by_boot_id.get(boot_id)) is not None
            and peer.pairing == worker.pairing
            and not peer.quiet
        ]
        return tuple(sorted(hints, key=lambda hint: -hint.num_tokens)[:_MAX_HINTS])
