"""Moves sequences between the queue and the rows. Commands and results go in; plans and events come out."""

from bisect import insort
from collections.abc import Sequence
from itertools import chain

from kvrelay_core.filling import Filler
from kvrelay_core.kv_cache.connector import Connector
from kvrelay_core.kv_cache.keys import KeyChain, PageKey, pages_for, root_key, scoped_salt, snapshot_key
from kvrelay_core.kv_cache.manager import KVCache
from kvrelay_core.placement import Outcome, Placer
from kvrelay_core.recorder import Recorder
from kvrelay_core.request import Continuation, EndReason, Goal
from kvrelay_core.scheduler.config import SchedulerConfig
from kvrelay_core.scheduler.events import Ended, Events, LaneTotals, Progress, SequenceId, Stage
from kvrelay_core.scheduler.output import ModelRunnerOutput
from kvrelay_core.scheduler.policy import SchedulingPolicy
from kvrelay_core.scheduler.sequence import NO_ROW, SequenceState
from kvrelay_core.scheduler.step import Step

_NO_ROOM = (Outcome.SAVING, Outcome.FULL)


def _rank(sequence: SequenceState) -> tuple[int, int, SequenceId]:
    return sequence.rank


class Scheduler:
    """A sequence waits, may load, then runs. It leaves its row and pages only when no step uses them."""

    def __init__(
        self, config: SchedulerConfig, lanes: Sequence[SchedulingPolicy], connector: Connector
    ) -> None:
        self._config = config
        self._page_size = config.layout.page_size
        self._spare_tokens = config.spare_tokens
        self._resident = lanes[-1]
        self.lanes = [LaneTotals(lane.role) for lane in lanes]
        has_lower_tier = config.save_ahead_pages is not None
        self.cache = KVCache(config.layout, connector, has_lower_tier=has_lower_tier, lease_s=config.lease_s)
        self._placer = Placer(self._page_size, self.cache, connector)
        self._filler = Filler(config, lanes[0], self.cache.snapshots)
        self._recorder = Recorder(self._page_size, self.cache, self._placer, self.lanes[-1])
        self._free_rows = list(reversed(range(config.max_num_seqs)))
        self._sequences: dict[SequenceId, SequenceState] = {}
        self.waiting: list[SequenceState] = []  # this and `running` are in rank order
        self._loading: list[SequenceState] = []
        self.running: list[SequenceState] = []
        self._leaving: list[SequenceState] = []
        self._events = Events()
        self._next_step = Step()
        self._has_more_to_try = False

    def __len__(self) -> int:
        return len(self._sequences)

    def __contains__(self, id: SequenceId) -> bool:
        return id in self._sequences

    @property
    def backlog_tokens(self) -> int:
        """Prompt tokens of the running sequences that have yet to be computed."""
        unfinished = (sequence for sequence in self.running if not sequence.decoding)
        return sum(len(sequence.token_ids) - sequence.num_computed for sequence in unfinished)

    def add(self, id: SequenceId, continuation: Continuation) -> None:
        assert id not in self._sequences
        sequence = self._new_sequence(id, continuation)
        if refusal := self._config.refusal(sequence):
            self._events.ended.append(Ended(id, EndReason.FAILED, message=refusal))
        else:
            self._sequences[id] = sequence
            insort(self.waiting, sequence, key=_rank)

    def keys_of(self, continuation: Continuation) -> list[PageKey]:
        """Of the full pages that a sequence would look for."""
        sequence = self._new_sequence(("", 0), continuation)
        return sequence.keys.covering((len(sequence.token_ids) - 1) // self._page_size * self._page_size)

    def end(self, id: SequenceId, reason: EndReason, message: str = "") -> None:
        """With HANDED_OFF the tokens in flight are still emitted; with any other reason they are dropped."""
        sequence = self._sequences.get(id)
        if sequence is None or not sequence.will_continue:
            return
        sequence.end_reason, sequence.end_message = reason, message
        if sequence in self.waiting:
            self.waiting.remove(sequence)
            self._report_end(sequence)
        elif sequence in self._loading:
            self._placer.cancel_load(sequence)
        else:
            self._leave(sequence)
            self._retire_finished()

    def purge(self, request_id: str, cache_salt: str, token_ids: Sequence[int]) -> None:
        lookahead = self._config.key_lookahead
        key_chain = KeyChain(self._root(request_id, cache_salt), token_ids, self._page_size, lookahead)
        # Any length may have been published: as a full page, or as the tail at a preemption or hand-off.
        keys = [key_chain.last(length) for length in range(1, len(token_ids) - lookahead + 1)]
        if self.cache.snapshots is not None:
            keys += [snapshot_key(key) for key in keys]
        self.cache.forget(keys)

    def clear_cache(self) -> None:
        for sequence in self._sequences.values():
            sequence.publishes = False
        self.cache.forget(None)

    def poll(self, now_s: float) -> None:
        """Take in the connector's news, and expire leases."""
        self.cache.poll(now_s)

    def admit_early(self) -> None:
        """Start a newcomer's load now, rather than when the device is ready for the next step."""
        has_room = self.cache.pool.num_available > len(self.running)  # or those might need it to grow
        if has_room and len(self.waiting) == 1 and self.waiting[0].num_cached is None:
            self._admit(self._next_step, blocked=False)

    def schedule(self) -> Step | None:
        """The next step, if there is anything for the device to do. Earlier steps may still be in flight."""
        step, self._next_step = self._next_step, Step()
        while True:
            self._placer.num_pages_awaited, self._has_more_to_try = 0, False
            self._place_loaded(step)
            self._snapshot_leavers(step)
            num_starved = self._grow(step)
            self._admit(step, blocked=num_starved > 0)
            self._filler.fill(step, self.running)
            if self._config.save_ahead_pages is not None:
                awaited = max(num_starved, self._placer.num_pages_awaited)
                self.cache.save_ahead(awaited + self._config.save_ahead_pages)
            if step.users or not self._has_more_to_try:  # without a step, no result would wake the caller
                return step if step.users else None

    def complete(self, step: Step, result: ModelRunnerOutput) -> None:
        """Steps complete in the order in which they were scheduled."""
        for sequence in self._recorder.record(step, result, self._events):
            self._leave(sequence)
            if sequence.end_reason is EndReason.NON_FINITE:
                sequence.publishes = False
                self.purge(
                    sequence.continuation.request_id, sequence.continuation.cache_salt, sequence.token_ids
                )
        self._retire_finished()

    def take_events(self) -> Events:
        events, self._events = self._events, Events()
        return events

    def _new_sequence(self, id: SequenceId, continuation: Continuation) -> SequenceState:
        root = self._root(continuation.request_id, continuation.cache_salt)
        lookahead = self._config.key_lookahead
        return SequenceState(id, continuation, root, self._page_size, self.lanes[0], lookahead)

    def _root(self, request_id: str, cache_salt: str) -> PageKey:
        # Without prefix caching a request shares pages only with itself, so hand-off and swapping still work.
        scope = "" if self._config.prefix_caching else request_id
        return root_key(self._config.fingerprint, scoped_salt(cache_salt, scope))

    def _grow(self, step: Step) -> int:
        """Give pages to the decoding sequences that need them, oldest first. Returns how many are short."""
        pool, size, spare, starved = self.cache.pool, self._page_size, self._spare_tokens, []
        for sequence in self.running:
            while sequence.num_scheduled + spare >= len(sequence.pages) * size and sequence.can_decode:
                if not pool.num_available:
                    starved.append(sequence)
                    break
                self._placer.grow(sequence, step)
                step.use(sequence)
        if len(starved) > pool.num_reclaimable and self._make_room_for(starved[0]):
            return self._grow(step) or 1
        return len(starved)

    def _make_room_for(self, needy: SequenceState) -> bool:
        """The youngest sequence has no victim: it waits, and keeps its pages until they are needed."""
        if self._leaving:  # pages that are on their way back may be enough
            return False
        if candidates := [sequence for sequence in self.running if sequence.rank > needy.rank]:
            victim = self._resident.victim(candidates)
            victim.lane.preemptions += 1
            self._leave(victim)
            self._retire_finished()
        elif not self.cache.revoke_lease_for(chain([needy], self.waiting)):  # they all wait behind it
            return False
        self._has_more_to_try = True
        return True

    def _admit(self, step: Step, *, blocked: bool) -> None:
        """Strictly by rank, so that a long sequence is not starved by short ones."""
        budget = self._config.max_matched_tokens
        for sequence in list(self.waiting):
            blocked = blocked or not (self._free_rows or sequence.is_prefetch)
            if blocked:
                outcome = Outcome.FULL
            elif self._placer.is_sharing(sequence):
                continue
            elif budget <= 0:
                self._has_more_to_try = True
                return
            elif (outcome := self._place(sequence, step)) not in _NO_ROOM:
                budget -= len(sequence.token_ids)

            if sequence.is_prefetch:
                if outcome in (Outcome.PLACED, Outcome.FULL):  # a prefetch is not worth waiting for room
                    self.end(sequence.id, EndReason.PREFETCHED)
            elif not blocked:
                blocked = outcome in _NO_ROOM
                while outcome is Outcome.FULL and self._make_room_for(sequence):
                    outcome = self._place(sequence, step)

    def _place(self, sequence: SequenceState, step: Step, *, just_loaded: bool = False) -> Outcome:
        headroom = 0 if just_loaded else self._resident.headroom_tokens(len(self.running))
        if not sequence.is_prefetch:
            sequence.row = self._free_rows.pop()
        outcome = self._placer.place(
            sequence,
            step,
            headroom_pages=pages_for(headroom, self._page_size),
            may_load=sequence.may_load and not just_loaded,
        )
        if outcome is Outcome.LOADING:
            self.waiting.remove(sequence)
            self._loading.append(sequence)
            sequence.report_stage(Stage.LOAD, self._events)
        elif outcome is Outcome.PLACED and not sequence.is_prefetch:
            self.waiting.remove(sequence)
            insort(self.running, sequence, key=_rank)
            decodes = sequence.decoding and sequence.continuation.goal is Goal.FINISH
            sequence.report_stage(Stage.DECODE if decodes else Stage.PREFILL, self._events)
            if sequence.num_cached is None:
                sequence.num_cached = sequence.num_computed
                self._events.progress.append(Progress(sequence.id, sequence.num_cached, sequence.num_cached))
        else:
            self._free_row(sequence)
        return outcome

    def _place_loaded(self, step: Step) -> None:
        for sequence in [s for s in self._loading if self._placer.load_has_ended(s)]:
            self._loading.remove(sequence)
            tries_again = self._placer.finish_load(sequence)
            self._free_row(sequence)
            if sequence.is_prefetch and sequence.end_reason is None:
                sequence.end_reason = EndReason.PREFETCHED
            if sequence.end_reason is None:
                insort(self.waiting, sequence, key=_rank)
                if self._place(sequence, step, just_loaded=not tries_again) is not Outcome.PLACED:
                    sequence.report_stage(Stage.QUEUE, self._events)
            else:
                sequence.report_stage(None, self._events)
                self._report_end(sequence)

    def _owes_snapshot(self, sequence: SequenceState) -> bool:
        recurrent = self.cache.snapshots is not None
        return recurrent and sequence.will_continue and sequence.num_snapshotted < sequence.num_scheduled

    def _snapshot_leavers(self, step: Step) -> None:
        """One that finds no snapshot free waits in its row, since its pages are of no use without one."""
        snapshots = self.cache.snapshots
        for sequence in sorted(filter(self._owes_snapshot, self._leaving), key=_rank):
            assert snapshots is not None
            while not (snapshots.num_available or snapshots.num_reclaimable):
                if not self.cache.revoke_lease_for(self._sequences.values()):
                    break
            if snapshots.num_available:
                step.add_snapshot(sequence, snapshots.allocate())
        self._retire_finished()

    def _leave(self, sequence: SequenceState) -> None:
        if not sequence.leaving:
            sequence.leaving = True
            self.running.remove(sequence)
            self._leaving.append(sequence)

    def _retire_finished(self) -> None:
        for sequence in [s for s in self._leaving if not s.steps_in_flight and not self._owes_snapshot(s)]:
            self._leaving.remove(sequence)
            sequence.leaving = False
            if sequence.will_continue or sequence.num_computed == sequence.num_prompt_tokens:
                self._placer.publish_tail(sequence)
            num_held = 0
            if sequence.end_reason is EndReason.HANDED_OFF and sequence.publishes:
                num_held = sequence.num_computed
                self.cache.lease(sequence, self._placer.keys_of(sequence, num_held))
            self._placer.vacate(sequence)
            self._free_row(sequence)
            if sequence.end_reason is None:
                insort(self.waiting, sequence, key=_rank)
                sequence.report_stage(Stage.SWAP, self._events)
            else:
                self._report_end(sequence, num_held)

    def _free_row(self, sequence: SequenceState) -> None:
        if sequence.row != NO_ROW:
            self._free_rows.append(sequence.row)
            sequence.row = NO_ROW

    def _report_end(self, sequence: SequenceState, num_held: int = 0) -> None:
        assert sequence.end_reason is not None
        del self._sequences[sequence.id]
        self._events.ended.append(Ended(sequence.id, sequence.end_reason, num_held, sequence.end_message))
