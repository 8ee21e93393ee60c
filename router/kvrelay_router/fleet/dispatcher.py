"""Finds a worker for each choice that has none, and queues those for which there is no room yet."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable
from operator import attrgetter

from kvrelay_core.request import Goal
from kvrelay_router.fleet import metrics
from kvrelay_router.fleet.clock import Clock
from kvrelay_router.fleet.commands import Commands
from kvrelay_router.fleet.registry import Roster
from kvrelay_router.fleet.routing import Routing
from kvrelay_router.fleet.state import Choice, Lease, Request
from kvrelay_router.fleet.table import Subset

_rank = attrgetter("rank")


class Dispatcher:
    """A prompt is sent to prefill only once a decoder has a place for it, so finished KV never piles up."""

    def __init__(self, roster: Roster, routing: Routing, commands: Commands, clock: Clock) -> None:
        self.unstarted: set[Request] = set()
        self._roster = roster
        self._routing = routing
        self._commands = commands
        self._clock = clock
        self._queue: list[Choice] = []  # this and the suspects are in rank order
        self._suspects: list[Choice] = []
        self._stranded: dict[Choice, float] = {}  # since when there has been no worker for each
        self._is_due = False

    def place(self, choice: Choice) -> None:
        """Continue a choice that has no attempt. One whose KV is held for it skips the queue."""
        if choice.lease is not None and not choice.is_suspect and self._collect(choice, choice.lease):
            return
        self._commands.withdraw(choice)
        self._commands.release(choice)
        insort(self._suspects if choice.is_suspect else self._queue, choice, key=_rank)
        self.wake()

    def remove(self, choice: Choice) -> bool:
        """Returns whether it was waiting here."""
        for queue in (self._queue, self._suspects):
            index = bisect_left(queue, choice.rank, key=_rank)
            if index < len(queue) and queue[index] is choice:
                del queue[index]
                return True
        return self._stranded.pop(choice, None) is not None

    def wake(self) -> None:
        """Look at the queue once this turn of the event loop has made all its changes."""
        if not self._is_due and (self._queue or self._suspects):
            self._is_due = True
            self._clock.soon(self._dispatch)

    def roster_changed(self) -> None:
        for choice in [choice for choice in self._stranded if self._roster.candidates(choice).any()]:
            del self._stranded[choice]
            self.place(choice)
        self.wake()

    def stranded_for(self, duration_s: float) -> list[Choice]:
        now_s = self._clock.now_s()
        return [choice for choice, since_s in self._stranded.items() if now_s - since_s >= duration_s]

    def _dispatch(self) -> None:
        self._is_due = False
        self._serve(self._suspects, self._start_alone)
        self._serve(self._queue, self._start)

    def _serve(self, queue: list[Choice], start: Callable[[Choice, Subset], bool]) -> None:
        """Strictly by rank, so that the oldest always gets the next place."""
        while queue:
            choice = queue[0]
            if not (workers := self._roster.candidates(choice)).any():
                self._stranded[choice] = self._clock.now_s()
            elif start(choice, workers):
                self.unstarted.discard(choice.request)
            else:
                return
            del queue[0]

    def _start(self, choice: Choice, workers: Subset) -> bool:
        if (route := self._routing.route(choice, workers)) is None:
            return False
        if not route.prefiller.prefills:
            metrics.PREFILL_SKIPS.inc()
        # Handing off publishes the prompt's last, partial page, which the other choices then share.
        hands_off = route.prefiller is not route.decoder or choice.request.held_back
        if hands_off:
            self._commands.set_target(choice, route.decoder)
        goal = Goal.HAND_OFF if hands_off else Goal.FINISH
        # A replay counts in full until it is admitted, or stale reports would defeat the pacing.
        work_tokens = choice.length if choice.log.token_ids else route.work_tokens
        self._commands.start(choice, route.prefiller, goal, route.holders, work_tokens)
        return True

    def _start_alone(self, choice: Choice, subset: Subset) -> bool:
        """One suspect at a time on a worker, and on the worker whose death would disturb the fewest."""
        workers = self._roster.table.members(subset)
        # Where it has died before, the fault may lie with the machine.
        deaths = Counter(worker.address for worker in choice.deaths)
        fewest = min(deaths[worker.address] for worker in workers)
        free = [worker for worker in workers if deaths[worker.address] == fewest and worker.trial is None]
        if free:
            worker = min(free, key=lambda worker: worker.load.num_sequences)
            self._commands.start(choice, worker, Goal.FINISH, choice.holders, choice.length)
        return bool(free)

    def _collect(self, choice: Choice, lease: Lease) -> bool:
        """Start the choice where it will be decoded, unless its KV is gone or there is no such worker."""
        holder = lease.worker
        if not holder.connected:
            return False
        worker = choice.target
        if worker is None or not worker.is_ready or worker.quiet:
            self._commands.withdraw(choice)
            if (workers := self._roster.candidates(choice)).any():
                worker = self._routing.decoder_for(choice, self._roster.table.decoders_among(workers))
            elif choice.max_length <= holder.max_length:
                worker = holder  # it is draining too, but may have the time
            else:
                return False
        self._commands.set_target(choice, None)
        self._commands.start(
            choice, worker, Goal.FINISH, {holder.boot_id: lease.num_tokens}, choice.length - lease.num_tokens
        )
        return True
