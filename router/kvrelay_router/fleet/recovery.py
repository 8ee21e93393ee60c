"""Continues what a lost worker was doing, and contains the requests that break workers."""

import logging
import secrets
import time
from collections import deque

from kvrelay_protos import worker_pb2 as pb
from kvrelay_router.errors import RequestError
from kvrelay_router.fleet import metrics
from kvrelay_router.fleet.commands import Commands
from kvrelay_router.fleet.dispatcher import Dispatcher
from kvrelay_router.fleet.requests import Requests
from kvrelay_router.fleet.state import DEATHS_TO_SUSPECT, Attempt, Choice
from kvrelay_router.fleet.worker import Worker

logger = logging.getLogger(__name__)

# One death while it runs alone could still be a preempted pod.
_DEATHS_TO_REFUSE = DEATHS_TO_SUSPECT + 2
# A request that breaks workers does so again at the same place. One that gets this far past it did not.
_TOKENS_TO_CLEAR = 8
# Bad KV that outlasts these costs the next request that finds it one retry, and is purged then.
_PURGES_REMEMBERED = 8


class Recovery:
    def __init__(self, commands: Commands, dispatcher: Dispatcher, requests: Requests) -> None:
        self._commands = commands
        self._dispatcher = dispatcher
        self._requests = requests
        self._purges: deque[pb.Purge] = deque(maxlen=_PURGES_REMEMBERED)

    def worker_lost(self, worker: Worker) -> None:
        for choice in list(worker.inbound):
            self._commands.set_target(choice, None)
        interrupted = []
        for attempt in list(worker.attempts.values()):
            if attempt is attempt.choice.attempt:
                interrupted.append(attempt.choice)
                self._note_interruption(attempt)
            self._commands.forget(attempt)
        for choice in interrupted:
            if len(choice.deaths) >= _DEATHS_TO_REFUSE:
                self._refuse(choice)
        for choice in interrupted:
            if choice.is_open:
                metrics.CONTINUATIONS.labels("worker_lost").inc()
                self._dispatcher.place(choice)

    def pardon(self, workers: list[Worker]) -> None:
        """The loss of these workers has another explanation than the sequences that were on them."""
        for choice in self._requests.choices():
            if choice.deaths:
                was_suspect = choice.is_suspect
                choice.deaths = [worker for worker in choice.deaths if worker not in workers]
                if was_suspect and not choice.is_suspect and self._dispatcher.remove(choice):
                    self._dispatcher.place(choice)

    def note_headway(self, attempt: Attempt) -> None:
        choice = attempt.choice
        if choice.interrupted_s is not None:
            metrics.RECOVERY_SECONDS.observe(time.monotonic() - choice.interrupted_s)
            choice.interrupted_s = None
            if (trace := choice.request.generation.trace) is not None:
                trace.end("recovery", choice)
        if choice.length >= choice.cleared_at:
            choice.deaths.clear()
            if attempt.alone:
                self._commands.hand_off(attempt)  # to continue in company

    def retry_non_finite(self, choice: Choice) -> None:
        """Bad KV may be the cause, so none is kept, and the new salt also evades copies still in flight."""
        request_id = choice.request.generation.request.id
        self._purges.append(self._commands.purge(choice))
        if choice.was_non_finite:
            message = (
                "The model's logits for this request were NaN or infinite, also when computed afresh. "
                "Check the checkpoint, or serve it with a --dtype of wider range."
            )
            self._give_up(choice, RequestError(500, message, code="non_finite_logits"))
            return
        logger.warning("Request %s had non-finite logits. Purging its KV and computing it again.", request_id)
        metrics.CONTINUATIONS.labels("non_finite").inc()
        choice.was_non_finite = True
        choice.cache_salt = secrets.token_hex(16)
        choice.holders.clear()
        self._dispatcher.place(choice)

    def repeat_purges(self, worker: Worker) -> None:
        """A worker that joins may have missed the latest, and kept its cache or its disk."""
        worker.outbox.message().purges.extend(self._purges)

    def expire(self, timeout_s: float, problem: str | None) -> None:
        for choice in self._dispatcher.stranded_for(timeout_s):
            reason = problem or "None of the ready workers has the weights and the room to continue it."
            message = f"No worker could take this request for {timeout_s:g} s (--recovery-timeout). {reason}"
            self._give_up(choice, RequestError(503, message, code="no_worker"))

    def _note_interruption(self, attempt: Attempt) -> None:
        choice, worker = attempt.choice, attempt.worker
        choice.holders[worker.boot_id] = attempt.num_computed  # in case it was only cut off
        choice.interrupted_s = choice.interrupted_s or time.monotonic()
        if (trace := choice.request.generation.trace) is not None:
            trace.begin("recovery", choice, lost_worker=worker.address, choice=choice.index)
        if not worker.draining:
            choice.deaths.append(worker)
            choice.cleared_at = choice.length + _TOKENS_TO_CLEAR

    def _refuse(self, choice: Choice) -> None:
        message = (
            f"{len(choice.deaths)} workers in a row failed while running this request, the last ones while "
            "it ran alone. Do not send it again unchanged; the workers' logs have the cause."
        )
        self._give_up(choice, RequestError(422, message, code="request_breaks_workers"))
        self.pardon(choice.deaths)

    def _give_up(self, choice: Choice, error: RequestError) -> None:
        if choice.is_open:
            logger.error("Request %s failed. %s", choice.request.generation.request.id, error.message)
            metrics.GIVEN_UP.labels(error.code).inc()
            self._requests.fail(choice.request, error)
