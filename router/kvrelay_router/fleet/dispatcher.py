"""Finds a worker for each choice that has none, and queues those for which there is no room yet."""

import asyncio
import time
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Sequence
from operator import attrgetter

from kvrelay_core.request import Goal, Role
from kvrelay_router.fleet.affinity import AffinityIndex
from kvrelay_router.fleet.commands import Commands
from kvrelay_router.fleet.roster import Roster
from kvrelay_router.fleet.routing import Demand, cheapest_for_both, cheapest_to_decode, cheapest_to_prefill
from kvrelay_router.fleet.state import Choice, Lease, Request
from kvrelay_router.fleet.worker import Worker

_rank = attrgetter("rank")


def decoders_among(workers: Sequence[Worker]) -> Sequence[Worker]:
    """The decode tier, or whoever must stand in for it."""
    return [worker for worker in workers if worker.decodes] or workers


class Dispatcher:
    """A prompt is sent to prefill only once a decoder has a place for it, so finished KV never piles up."""

    def __init__(self, roster: Roster, commands: Commands) -> None:
        self.affinity = AffinityIndex()
        self.unstarted: set[Request] = set()
        self._roster = roster
        self._commands = commands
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
            asyncio.get_running_loop().call_soon(self._dispatch)

    def roster_changed(self) -> None:
        for choice in [choice for choice in self._stranded if self._roster.candidates(choice)]:
            del self._stranded[choice]
            self.place(choice)
        self.wake()

    def stranded_for(self, duration_s: float) -> list[Choice]:
        now_s = time.monotonic()
        return [choice for choice, since_s in self._stranded.items() if now_s - since_s >= duration_s]

    def remember(self, choice: Choice, worker: Worker, role: Role) -> None:
        """Note that the worker has KV for all but the choice's last token, for later requests to find."""
        if len(self._roster.connected) > 1:
            self.affinity.record(role, worker.boot_id, choice.cache_salt, choice.token_ids()[:-1])

    def _dispatch(self) -> None:
        self._is_due = False
        self._serve(self._suspects, self._start_alone)
        self._serve(self._queue, self._start)

    def _serve(self, queue: list[Choice], start: Callable[[Choice, list[Worker]], bool]) -> None:
        """Strictly by rank, so that the oldest always gets the next place."""
        while queue:
            choice = queue[0]
            if not (workers := self._roster.candidates(choice)):
                self._stranded[choice] = time.monotonic()
            elif start(choice, workers):
                self.unstarted.discard(choice.request)
            else:
                return
            del queue[0]

    def _start(self, choice: Choice, workers: list[Worker]) -> bool:
        decoders = [worker for worker in decoders_among(workers) if worker.has_room]
        if not decoders:
            return False
        request, demand = choice.request, self._demand(choice)
        if all(worker.prefills for worker in decoders) or not any(worker.prefills for worker in workers):
            decoder = cheapest_for_both(decoders, demand)
        else:
            decoder = cheapest_to_decode(decoders, demand)
        tier = [worker for worker in workers if worker.prefills and worker.pairing == decoder.pairing]
        prefillers = [
            worker
            for worker in ([decoder] if decoder.prefills or not tier else tier)
            if worker.trial is None and (worker.load.takes_replay or not choice.log.token_ids)
        ]
        if not prefillers:
            return False
        if request.prompt_holder in prefillers and not choice.log.token_ids:
            prefiller = request.prompt_holder
        else:
            prefiller = cheapest_to_prefill(prefillers, demand)
        # Handing off publishes the prompt's last, partial page, which the other choices then share.
        if prefiller is decoder and not request.held_back:
            self._commands.start(choice, decoder, Goal.FINISH, demand.cached_tokens)
        else:
            self._commands.set_target(choice, decoder)
            self._commands.start(choice, prefiller, Goal.HAND_OFF, demand.cached_tokens)
        return True

    def _start_alone(self, choice: Choice, workers: list[Worker]) -> bool:
        """One suspect at a time on a worker, and on the worker whose death would disturb the fewest."""
        # Where it has died before, the fault may lie with the machine.
        deaths = Counter(worker.address for worker in choice.deaths)
        fewest = min(deaths[worker.address] for worker in workers)
        free = [worker for worker in workers if deaths[worker.address] == fewest and worker.trial is None]
        if free:
            worker = min(free, key=lambda worker: worker.load.num_sequences)
            self._commands.start(choice, worker, Goal.FINISH, choice.holders)
        return bool(free)

    def _collect(self, choice: Choice, lease: Lease) -> bool:
        """Start the choice where it will be decoded, unless its KV is gone or there is no such worker."""
        holder = lease.worker
        if not holder.connected:
            return False
        worker = choice.target
        if worker is None or not worker.is_ready or worker.quiet:
            self._commands.withdraw(choice)
            if workers := self._roster.candidates(choice):
                worker = cheapest_to_decode(decoders_among(workers), Demand(choice.length, choice.holders))
            elif choice.max_length <= holder.max_length:
                worker = holder  # it is draining too, but may have the time
            else:
                return False
        self._commands.set_target(choice, None)
        self._commands.start(choice, worker, Goal.FINISH, {holder.boot_id: lease.num_tokens})
        return True

    def _demand(self, choice: Choice) -> Demand:
        connected = self._roster.by_boot_id
        holders = self.affinity.lookup(choice.cache_salt, choice.token_ids()) if len(connected) > 1 else {}
        for boot_id, num_tokens in choice.holders.items():
            holders[boot_id] = max(num_tokens, holders.get(boot_id, 0))
        return Demand(choice.length, {key: count for key, count in holders.items() if key in connected})
