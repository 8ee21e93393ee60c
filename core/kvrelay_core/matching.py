"""Finds the longest prefix of a sequence whose KV need not be computed."""

from dataclasses import dataclass

from kvrelay_core.kv_cache.connector import Connector
from kvrelay_core.kv_cache.keys import PageKey, pages_for, snapshot_key
from kvrelay_core.kv_cache.layout import PageId
from kvrelay_core.kv_cache.pool import PagePool
from kvrelay_core.request import Hint
from kvrelay_core.scheduler.sequence import SequenceState


@dataclass(frozen=True, slots=True)
class Match:
    """Nothing is pinned yet. A page of None is expected in a lower tier or on a peer."""

    num_tokens: int
    num_shared: int  # the tokens of whole pages that were found. With no snapshot, the hit is shorter.
    keys: list[PageKey]
    pages: list[PageId | None]
    later_keys: list[PageKey]  # from the first page that was wanted and is nowhere
    snapshot_key: PageKey | None
    snapshot: PageId | None
    peers: list[str]

    @property
    def needs_load(self) -> bool:
        return None in self.pages or self.lacks_snapshot

    @property
    def lacks_snapshot(self) -> bool:
        return self.snapshot_key is not None and self.snapshot is None


class Matcher:
    def __init__(
        self, page_size: int, pool: PagePool, snapshots: PagePool | None, connector: Connector
    ) -> None:
        self._page_size = page_size
        self._pool = pool
        self._snapshots = snapshots
        self._connector = connector

    def match(self, sequence: SequenceState, *, may_load: bool) -> Match:
        size = self._page_size
        num_wanted = self._num_wanted(sequence)
        keys = sequence.keys.covering(num_wanted)
        pages = [self._pool.lookup(key) for key in keys]
        num_found = pages.index(None) if None in pages else len(pages)

        hints = self._useful_hints(sequence, num_found, num_wanted) if may_load else []
        num_hinted = max((hint.num_tokens for hint in hints), default=0)
        while may_load and num_found < len(keys):
            hinted = min((num_found + 1) * size, num_wanted) <= num_hinted
            if pages[num_found] is None and not hinted and not self._connector.holds(keys[num_found]):
                break
            num_found += 1

        num_tokens = min(num_found * size, num_wanted)
        state_key = state = None
        if not sequence.is_prefetch:
            # The last token is always computed, for its logits.
            num_tokens = min(num_tokens, len(sequence.token_ids) - 1)
            if self._snapshots is not None:
                num_tokens, state_key = self._latest_snapshot(sequence, num_tokens, hints, may_load)
                state = self._snapshots.lookup(state_key) if state_key else None
        num_pages = pages_for(num_tokens, size)
        return Match(
            num_tokens=num_tokens,
            num_shared=min(num_found, (len(sequence.token_ids) - 1) // size, num_wanted // size) * size,
            keys=keys[:num_pages],
            pages=pages[:num_pages],
            later_keys=keys[num_found:],
            snapshot_key=state_key,
            snapshot=state,
            peers=[hint.kv_address for hint in hints],
        )

    def _num_wanted(self, sequence: SequenceState) -> int:
        """The length under which an earlier attempt would have published this sequence's last page."""
        length = len(sequence.token_ids)
        whole_pages = sequence.num_keyed - sequence.num_keyed % self._page_size
        if sequence.is_prefetch:
            return whole_pages
        if sequence.is_scoring:  # prompt logprobs need the logits, which are not cached
            return sequence.num_scored - sequence.num_scored % self._page_size
        if length > sequence.num_prompt_tokens:
            return length - 1  # the last token drawn has no KV yet
        # A whole prompt gets KV before its first token is drawn, unless that KV depends on the token.
        return whole_pages if sequence.keys.lookahead else length

    def _useful_hints(self, sequence: SequenceState, num_local_pages: int, num_wanted: int) -> list[Hint]:
        def pays(hint: Hint) -> bool:
            gain = pages_for(min(hint.num_tokens, num_wanted), self._page_size) - num_local_pages
            if gain <= 0:
                return self._snapshots is not None  # it may still have the only snapshot
            return self._connector.worth_fetching(hint.kv_address, gain)

        return [hint for hint in sequence.hints if pays(hint)]

    def _latest_snapshot(
        self, sequence: SequenceState, num_tokens: int, hints: list[Hint], may_load: bool
    ) -> tuple[int, PageKey | None]:
        """Recurrent state cannot be cut short, so a hit must end exactly where a snapshot was taken."""
        assert self._snapshots is not None
        hinted = {hint.num_tokens for hint in hints}
        while num_tokens:
            key = snapshot_key(sequence.keys.last(num_tokens))
            if self._snapshots.lookup(key) is not None:
                return num_tokens, key
            if num_tokens in hinted or (may_load and self._connector.holds(key)):
                return num_tokens, key
            num_tokens -= num_tokens % self._page_size or self._page_size
        return 0, None
