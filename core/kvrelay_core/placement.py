"""Gives a sequence its pages, loading what exists elsewhere, and takes them back."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import takewhile

from kvrelay_core.kv_cache.connector import Connector, CopyId, Source
from kvrelay_core.kv_cache.keys import PageKey, is_snapshot, pages_for, snapshot_key
from kvrelay_core.kv_cache.layout import PageId
from kvrelay_core.kv_cache.manager import KVCache
from kvrelay_core.matching import Match, Matcher
from kvrelay_core.scheduler.events import SequenceId
from kvrelay_core.scheduler.output import Admission, TableUpdate
from kvrelay_core.scheduler.sequence import SequenceState
from kvrelay_core.scheduler.step import Step


class Outcome(Enum):
    PLACED = auto()
    LOADING = auto()
    SHARING = auto()  # another sequence is loading or computing its next page, so it waits for that
    SAVING = auto()  # there is room, once idle pages have been saved
    FULL = auto()


@dataclass(slots=True)
class _Load:
    copy: CopyId
    held: list[PageId]  # its hits, the pages being filled, and spares for the tokens after them
    ended: bool = False
    tries_again: bool = False


class Placer:
    """A load only fills the cache. The sequence is then matched again, so a failed load is just a miss."""

    def __init__(self, page_size: int, cache: KVCache, connector: Connector) -> None:
        self._page_size = page_size
        self._cache = cache
        self._pool = cache.pool
        self._connector = connector
        self._matcher = Matcher(page_size, cache.pool, cache.snapshots, connector)
        self._loads: dict[SequenceId, _Load] = {}
        self._promised_by: dict[PageKey, SequenceId] = {}  # pages that will soon be published
        self._promises: dict[SequenceId, list[PageKey]] = {}
        self.num_pages_awaited = 0  # by the latest sequence that was told SAVING

    def place(self, sequence: SequenceState, step: Step, *, headroom_pages: int, may_load: bool) -> Outcome:
        """The sequence has a row, unless it is a prefetch, which is PLACED when there is nothing to load."""
        snapshots = self._cache.snapshots
        if self._cache.are_all_snapshots_leased:
            may_load = may_load and sequence.is_prefetch  # room for its snapshot would depend on a peer
        match = self._matcher.match(sequence, may_load=may_load)
        absent = [key for key, page in zip(match.keys, match.pages, strict=True) if page is None]
        promised = list(takewhile(self._promised_by.__contains__, absent or match.later_keys))
        if not promised and match.num_shared > match.num_tokens:
            # Whoever recomputes these pages for want of a snapshot will leave one.
            promised = [*filter(self._promised_by.__contains__, [sequence.keys.last(match.num_shared)])]
        sequence.awaited_key = promised[-1] if promised else None
        if promised:
            return Outcome.SHARING
        if sequence.is_prefetch and not absent:
            return Outcome.PLACED

        pool = self._pool
        hits = [page for page in match.pages if page is not None]
        length = match.num_tokens if sequence.is_prefetch else len(sequence.token_ids)
        num_new = pages_for(length, self._page_size) - len(hits)
        tail = match.pages[-1] if match.num_tokens % self._page_size else None
        tail_is_shared = tail is not None and pool.is_pinned(tail)
        num_new += tail_is_shared
        num_idle_hits = sum(not pool.is_pinned(page) for page in hits)
        if pool.num_available + pool.num_reclaimable - num_idle_hits < num_new + headroom_pages:
            return Outcome.FULL
        num_awaited = num_new + sum(pool.is_evictable(page) for page in hits)
        awaits_snapshot = match.lacks_snapshot and snapshots is not None and not snapshots.num_available
        if pool.num_available < num_awaited or awaits_snapshot:
            self.num_pages_awaited = num_awaited
            return Outcome.SAVING

        for page in hits:
            pool.pin(page)
        if match.snapshot is not None:
            self._cache.pin(match.snapshot)
        new_pages = [pool.allocate() for _ in range(num_new)]
        if match.needs_load:
            self._begin_load(sequence, match, absent, hits, new_pages)
            return Outcome.LOADING
        self._activate(sequence, match, hits, new_pages, tail_is_shared, step)
        return Outcome.PLACED

    def is_sharing(self, sequence: SequenceState) -> bool:
        """Whether it was told SHARING, and still has to wait. Far cheaper than placing it again."""
        return sequence.awaited_key in self._promised_by

    def load_has_ended(self, sequence: SequenceState) -> bool:
        return self._loads[sequence.id].ended

    def cancel_load(self, sequence: SequenceState) -> None:
        load = self._loads[sequence.id]
        if not load.ended:
            self._connector.cancel(load.copy)

    def finish_load(self, sequence: SequenceState) -> bool:
        """Let go of what the load held. Placing the sequence straight away gets the same pages back.

        Returns whether another load is worth trying.
        """
        load = self._loads.pop(sequence.id)
        self._cache.unpin(load.held)
        self._withdraw_promises(sequence)
        return load.tries_again

    def grow(self, sequence: SequenceState, step: Step) -> None:
        page = self._pool.allocate()
        step.plan.table_updates.append(TableUpdate(sequence.row, len(sequence.pages), [page]))
        sequence.pages.append(page)

    def publish_full_pages(self, sequence: SequenceState) -> None:
        num_full = sequence.num_computed // self._page_size
        for index in range(sequence.num_published, num_full):
            key = sequence.keys.last((index + 1) * self._page_size)
            if sequence.publishes:
                self._pool.publish(sequence.pages[index], key)
            self._promised_by.pop(key, None)
        sequence.num_published = num_full

    def publish_tail(self, sequence: SequenceState) -> None:
        """Only for a sequence that is leaving: it would write to this page."""
        index, rest = divmod(sequence.num_computed, self._page_size)
        if rest and sequence.publishes:
            self._pool.publish(sequence.pages[index], sequence.keys.last(sequence.num_computed))

    def vacate(self, sequence: SequenceState) -> None:
        self._cache.unpin(sequence.pages)
        sequence.pages = []
        self._withdraw_promises(sequence)

    def keys_of(self, sequence: SequenceState, num_tokens: int) -> list[PageKey]:
        keys = sequence.keys.covering(num_tokens)
        if keys and self._cache.snapshots is not None:
            keys.append(snapshot_key(keys[-1]))
        return keys

    def _activate(
        self,
        sequence: SequenceState,
        match: Match,
        hits: list[PageId],
        new_pages: list[PageId],
        tail_is_shared: bool,
        step: Step,
    ) -> None:
        if match.num_tokens % self._page_size:
            # It will write to its last hit. A copy leaves that page cached for the request's other choices.
            if tail_is_shared or self._pool.num_available:
                copy = new_pages.pop() if tail_is_shared else self._pool.allocate()
                step.plan.page_copies.append((hits[-1], copy))
                step.borrowed.append(hits[-1])
                hits[-1] = copy
            else:
                self._pool.take_over(hits[-1])
        if match.snapshot is not None:
            step.plan.state_restores.append((sequence.row, match.snapshot))
            step.borrowed.append(match.snapshot)

        length, continuation = len(sequence.token_ids), sequence.continuation
        sequence.pages = hits + new_pages
        sequence.num_computed = sequence.num_scheduled = sequence.num_snapshotted = match.num_tokens
        sequence.num_shared = match.num_shared
        sequence.num_published = match.num_tokens // self._page_size
        sequence.decoding = match.num_tokens == length - 1
        sequence.publishes = sequence.may_load = True
        sequence.hints = sequence.drafts = ()
        keyed = sequence.num_keyed
        self._promise(sequence, sequence.keys.covering(keyed)[len(hits) : keyed // self._page_size])
        step.use(sequence)
        step.plan.table_updates.append(TableUpdate(sequence.row, 0, list(sequence.pages)))
        step.plan.admissions.append(
            Admission(
                row=sequence.row,
                token_ids=list(sequence.token_ids),
                num_prompt_tokens=sequence.num_prompt_tokens,
                num_computed=match.num_tokens,
                params=continuation.params,
                choice=continuation.choice,
            )
        )

    def _begin_load(
        self,
        sequence: SequenceState,
        match: Match,
        keys: list[PageKey],
        hits: list[PageId],
        new_pages: list[PageId],
    ) -> None:
        into, held = new_pages[: len(keys)], hits + new_pages
        snapshots = self._cache.snapshots
        if match.snapshot is not None:
            held.append(match.snapshot)
        elif match.snapshot_key is not None and snapshots is not None:
            keys.append(match.snapshot_key)
            into.append(snapshots.allocate())
            held.append(into[-1])
        tail_tokens = match.num_tokens - (len(match.keys) - 1) * self._page_size

        def on_end(sources: Sequence[Source | None]) -> None:
            load.ended = True
            # A hint vouches for pages only. Without a snapshot at their end, an earlier one may still be had.
            hinted = match.lacks_snapshot and any(h.num_tokens == match.num_tokens for h in sequence.hints)
            load.tries_again = hinted and sources[-1] is None and None not in sources[:-1]
            shorter = [hint for hint in sequence.hints if hint.num_tokens < match.num_tokens]
            sequence.hints = tuple(shorter) if load.tries_again else ()
            sequence.may_load = load.tries_again or None not in sources
            for key, source in zip(keys, sources, strict=True):
                if source is not None and not is_snapshot(key):
                    num_tokens = tail_tokens if key == match.keys[-1] else self._page_size
                    if source is Source.PEER:
                        sequence.lane.received_tokens += num_tokens
                        sequence.num_received += num_tokens
                    else:
                        sequence.lane.restored_tokens += num_tokens
                        sequence.num_restored += num_tokens

        load = self._loads[sequence.id] = _Load(self._cache.load(keys, into, match.peers, on_end), held)
        self._promise(sequence, keys)

    def _promise(self, sequence: SequenceState, keys: list[PageKey]) -> None:
        self._promises[sequence.id] = keys
        for key in keys:
            self._promised_by.setdefault(key, sequence.id)

    def _withdraw_promises(self, sequence: SequenceState) -> None:
        for key in self._promises.pop(sequence.id, ()):
            if self._promised_by.get(key) == sequence.id:
                del self._promised_by[key]
