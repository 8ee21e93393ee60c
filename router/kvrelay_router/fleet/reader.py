"""Applies a worker's message to the requests. This is the only place where a token is committed."""

from kvrelay_core.request import Goal
from kvrelay_protos import worker_pb2 as pb
from kvrelay_router.errors import RequestError
from kvrelay_router.fleet.commands import Commands
from kvrelay_router.fleet.dispatcher import Dispatcher
from kvrelay_router.fleet.migration import Migration
from kvrelay_router.fleet.recovery import Recovery
from kvrelay_router.fleet.requests import Requests
from kvrelay_router.fleet.state import Attempt, Lease
from kvrelay_router.fleet.worker import Worker
from kvrelay_router.request import FinishReason, Generation
from kvrelay_rpc.wire import decode_logprobs

_NO_POSITION = -1


class ProtocolError(Exception):
    """A worker broke the protocol, so nothing more that it says on this session can be trusted."""


class Reader:
    def __init__(
        self,
        commands: Commands,
        dispatcher: Dispatcher,
        requests: Requests,
        recovery: Recovery,
        migration: Migration,
    ) -> None:
        self._commands = commands
        self._dispatcher = dispatcher
        self._requests = requests
        self._recovery = recovery
        self._migration = migration

    def apply(self, worker: Worker, response: pb.SessionResponse) -> None:
        updated: set[Generation] = set()
        try:
            for progress in response.progress:
                self._note_progress(worker, progress)
            self._commit(worker, response.tokens, updated)
            for ended in response.ended:
                self._note_end(worker, ended, updated)
        finally:
            for generation in updated:
                generation.on_update()

    def _note_progress(self, worker: Worker, progress: pb.Progress) -> None:
        attempt = worker.attempts.get(progress.handle)
        if attempt is None or attempt.goal is Goal.PREFETCH:
            return
        choice, request = attempt.choice, attempt.choice.request
        worker.advance(attempt, progress.num_computed_tokens)
        self._commands.release(choice)
        if progress.num_computed_tokens > progress.num_cached_tokens:
            self._requests.overload.discard(request)
        if not request.cache_was_counted:
            request.cache_was_counted = True
            request.generation.cached_tokens = min(progress.num_cached_tokens, request.num_prompt_tokens)
        if attempt.goal is Goal.HAND_OFF:
            self._migration.stream_ahead(choice)

    def _commit(self, worker: Worker, tokens: pb.Tokens, updated: set[Generation]) -> None:
        """The loop runs for every token that the router serves, so all that is rare happens after it."""
        attempts = worker.attempts
        notable: dict[Attempt, None] = {}
        misplaced = None
        for handle, position, token_id in zip(
            tokens.handles, tokens.positions, tokens.token_ids, strict=True
        ):
            attempt = attempts.get(handle)
            if attempt is None:
                continue
            if position != attempt.position:
                misplaced = f"Got a token for position {position}, but expected {attempt.position}."
                continue
            choice = attempt.choice
            choice.log.token_ids.append(token_id)
            attempt.position = position + 1
            request = choice.request
            updated.add(request.generation)
            if position >= attempt.watch_position or token_id in request.stop_token_ids:
                notable[attempt] = None
                if choice.finish_reason():
                    attempt.position = _NO_POSITION
        for logprobs in tokens.logprobs:
            if (attempt := attempts.get(logprobs.handle)) is not None:
                self._commit_logprobs(attempt, logprobs)
        for attempt in notable:
            self._note_token(attempt)
        if misplaced:
            raise ProtocolError(misplaced)

    def _commit_logprobs(self, attempt: Attempt, message: pb.PositionLogprobs) -> None:
        request, log = attempt.choice.request, attempt.choice.log
        index = message.position - request.num_prompt_tokens
        if index >= 0:
            if index == len(log.logprobs) < len(log.token_ids):
                log.logprobs.append(decode_logprobs(message))
        elif message.position == len(request.generation.prompt_logprobs) + 1:  # a replay repeats some
            request.pairing = attempt.worker.pairing
            request.generation.prompt_logprobs.append(decode_logprobs(message))

    def _note_token(self, attempt: Attempt) -> None:
        choice, request, worker = attempt.choice, attempt.choice.request, attempt.worker
        if not attempt.emitted:
            attempt.emitted = True
            request.pairing = worker.pairing
            self._requests.overload.discard(request)
            worker.advance(attempt, attempt.num_tokens)
            if request.prompt_holder is None:
                self._requests.prompt_was_computed(request, worker)
            self._dispatcher.wake()
        self._recovery.note_headway(attempt)
        if reason := choice.finish_reason():
            self._finish(attempt, reason)
        elif choice.length >= choice.cleared_at:
            attempt.watch_position = choice.max_length - 1

    def _finish(self, attempt: Attempt, reason: FinishReason) -> None:
        self._commands.forget(attempt)  # the worker ends it unasked
        self._requests.finish(attempt.choice, reason)

    def _note_end(self, worker: Worker, ended: pb.Ended, updated: set[Generation]) -> None:
        attempt = worker.attempts.get(ended.handle)
        if attempt is None:
            if ended.reason == pb.END_REASON_HANDED_OFF:  # it crossed with a cancel
                worker.outbox.message().releases.append(ended.handle)
            return
        choice = attempt.choice
        if attempt.goal is Goal.PREFETCH:
            self._commands.forget(attempt)
            self._migration.prefetch_ended(attempt)
        elif ended.reason == pb.END_REASON_STOP:  # its grammar is complete
            updated.add(choice.request.generation)
            self._finish(attempt, "stop")
        elif ended.reason == pb.END_REASON_HANDED_OFF:
            self._commands.forget(attempt)
            self._commands.release(choice)
            choice.lease = Lease(worker, attempt.handle, ended.num_held_tokens)
            choice.holders[worker.boot_id] = ended.num_held_tokens
            self._dispatcher.place(choice)
        elif ended.reason == pb.END_REASON_NON_FINITE:
            self._commands.forget(attempt)
            self._commands.release(choice)
            self._recovery.retry_non_finite(choice)
        elif ended.reason == pb.END_REASON_FAILED:
            self._commands.forget(attempt)
            status = 500 if attempt.admitted else 400
            self._requests.fail(choice.request, RequestError(status, ended.message))
        elif ended.reason == pb.END_REASON_CANCELLED:  # by a worker that is shutting down
            self._commands.forget(attempt)
            self._dispatcher.place(choice)
        else:
            reason = pb.EndReason.Name(ended.reason)
            raise ProtocolError(f"A sequence ended with {reason} at {choice.length} of {choice.max_length}.")
