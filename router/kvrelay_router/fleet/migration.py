"""Moves KV ahead of a sequence, and moves live sequences off the workers where they should not stay."""

from kvrelay_core.request import Goal
from kvrelay_router.fleet import metrics
from kvrelay_router.fleet.commands import Commands
from kvrelay_router.fleet.dispatcher import Dispatcher
from kvrelay_router.fleet.registry import Roster
from kvrelay_router.fleet.routing import Routing
from kvrelay_router.fleet.state import Attempt, Choice
from kvrelay_router.fleet.table import Subset, narrowed
from kvrelay_router.fleet.worker import Worker

# Less than this is left for the hand-off itself to carry.
_MIN_PREFETCH_TOKENS = 256
# Every prefetch sends and hashes the whole prefix, so even the longest prompt goes in this many at most.
_MAX_PREFETCHES = 8
# With this little of a drain left, a sequence is handed off whether or not its KV has gone ahead.
_LAST_CALL_S = 2.0


class Migration:
    """A move is a prefetch on the target while the sequence still runs, and then an ordinary hand-off."""

    def __init__(self, roster: Roster, routing: Routing, commands: Commands, dispatcher: Dispatcher) -> None:
        self._roster = roster
        self._routing = routing
        self._commands = commands
        self._dispatcher = dispatcher

    def review(self) -> None:
        """Drain what is draining, and relieve prefill workers that stood in for the decode tier."""
        workers = self._roster.connected.values()
        with_decoders = {worker.pairing for worker in workers if worker.decodes and worker.is_ready}
        for worker in workers:
            if worker.draining or (not worker.decodes and worker.pairing in with_decoders):
                for attempt in list(worker.attempts.values()):
                    if attempt is attempt.choice.attempt and not attempt.handing_off:
                        self._move(attempt)

    def stream_ahead(self, choice: Choice) -> None:
        """Have the target pull the pages that are ready, if there are enough and it is not pulling yet."""
        attempt, target = choice.attempt, choice.target
        if attempt is None or target is None or target is attempt.worker or choice.prefetch is not None:
            return
        enough = max(
            _MIN_PREFETCH_TOKENS,
            attempt.num_tokens // _MAX_PREFETCHES if attempt.goal is Goal.HAND_OFF else 0,
        )
        if attempt.num_computed - choice.holders.get(target.boot_id, 0) >= enough:
            self._commands.prefetch(choice)

    def prefetch_ended(self, prefetch: Attempt) -> None:
        choice = prefetch.choice
        choice.holders[prefetch.worker.boot_id] = prefetch.num_tokens
        if choice.attempt is None or choice.target is not prefetch.worker:
            return
        if choice.attempt.goal is Goal.HAND_OFF:
            self.stream_ahead(choice)
        else:
            self._hand_off(choice.attempt)

    def _move(self, attempt: Attempt) -> None:
        choice, source = attempt.choice, attempt.worker
        if attempt.goal is Goal.HAND_OFF and (attempt.admitted or not source.draining):
            return  # it is about to leave anyway
        targets = self._targets(choice, source)
        if not targets.any():
            return  # it may yet finish where it is
        if not attempt.admitted:
            self._commands.withdraw(choice)
            self._dispatcher.place(choice)
            return
        if choice.target is None or not choice.target.is_ready:
            self._commands.cancel(choice.prefetch)
            self._commands.set_target(choice, self._routing.decoder_for(choice, targets))
            self.stream_ahead(choice)
        if choice.prefetch is None or (source.draining and source.status.drain_left_s < _LAST_CALL_S):
            self._hand_off(attempt)

    def _targets(self, choice: Choice, source: Worker) -> Subset:
        table = self._roster.table
        group = self._roster.groups.get(source.pairing, table.subset([]))
        workers = table.decoders_among(self._roster.candidates(choice) & group)
        if source.draining:
            return narrowed(workers, table.columns["has_room"])
        roomy: Subset = (
            workers & table.columns["has_room"] & table.columns["decodes"] & (not choice.is_suspect)
        )
        return roomy

    def _hand_off(self, attempt: Attempt) -> None:
        if not attempt.handing_off:
            metrics.CONTINUATIONS.labels("drain" if attempt.worker.draining else "tier_returned").inc()
            self._commands.hand_off(attempt)
