"""The connector's seams for a replica of several ranks, each of which has a slice of every page."""

import itertools
import time
from collections.abc import Sequence
from typing import Any

from kvrelay_core.kv_cache.connector import PullId, PullRequested
from kvrelay_core.kv_cache.events import KVEventQueue
from kvrelay_core.kv_cache.keys import PageKey, is_snapshot
from kvrelay_core.kv_cache.layout import PageId
from kvrelay_kv_transfer.connector_worker import CLOSE_GRACE_S
from kvrelay_kv_transfer.interfaces import PageLocation, Slot
from kvrelay_kv_transfer.ranks.link import encode_keys
from kvrelay_kv_transfer.ranks.remote import RemoteJob, RemoteRank
from kvrelay_kv_transfer.records import RecordSizes


class JointJob:
    """It ends when every rank has let go. A page has arrived if it has on every rank that it was given to."""

    def __init__(self, num_pages: int, shares: Sequence[tuple[RemoteJob, Sequence[int]]]) -> None:
        self._num_pages = num_pages
        self._shares = shares  # each with the positions of its pages

    @property
    def progress(self) -> int:
        return sum(job.progress for job, _ in self._shares)

    @property
    def busy_s(self) -> float:
        return max(job.busy_s for job, _ in self._shares)

    def result(self) -> Sequence[bool] | None:
        if any(job.missed is None for job, _ in self._shares):
            return None
        missed = {positions[i] for job, positions in self._shares for i in job.missed or ()}
        return [position not in missed for position in range(self._num_pages)]

    def cancel(self) -> None:
        for job, _ in self._shares:
            if job.missed is None:
                job.cancel()


class Replica:
    """It is the CPU tier, the disk tier, the puller and the server at once."""

    def __init__(self, ranks: Sequence[RemoteRank]) -> None:
        self.host = self if ranks[0].slots else None
        self.disk = self if ranks[0].has_disk else None
        self.puller = self.server = self
        self.sizes = RecordSizes(*(sum(rank.sizes.of(kind) for rank in ranks) for kind in (False, True)))
        self.journal = KVEventQueue(self._files)
        self._ranks = ranks
        # Those that have a slice of token pages, and of snapshots.
        self._holders = [[rank for rank in ranks if rank.sizes.of(kind)] for kind in (False, True)]
        self._first_snapshot = ranks[0].layout.num_pages
        self._pull_ids = itertools.count()
        self._unanswered: dict[PullId, tuple[RemoteRank, PullId]] = {}

    @property
    def disk_bytes(self) -> int:
        """Of the fullest node's folder."""
        return max(rank.disk_bytes for rank in self._ranks)

    def slots(self, snapshots: bool) -> range:
        return min((rank.slots[snapshots] for rank in self._ranks), key=len)

    def save(self, pages: Sequence[PageId], into: Sequence[Slot]) -> JointJob:
        return self._fan_out({"do": "save"}, self._kinds(pages), pages=pages, slots=into)

    def restore(self, slots: Sequence[Slot], into: Sequence[PageId]) -> JointJob:
        return self._fan_out({"do": "restore"}, self._kinds(into), pages=into, slots=slots)

    def holds(self, key: PageKey) -> bool:
        return self._has_files(key) and not any(rank.disk_is_hung for rank in self._ranks)

    def write(self, keys: Sequence[PageKey], locations: Sequence[PageLocation]) -> JointJob:
        return self._fan_out({"do": "write"}, list(map(is_snapshot, keys)), keys=keys, locations=locations)

    def read(self, keys: Sequence[PageKey], into: Sequence[PageId]) -> JointJob:
        return self._fan_out({"do": "read"}, self._kinds(into), keys=keys, pages=into)

    def forget(self, keys: Sequence[PageKey] | None) -> None:
        for key in self._files() if keys is None else keys:
            self.journal.note(key, held=False)
        for rank in self._ranks:
            rank.forget(keys)

    def pull(self, peer: str, keys: Sequence[PageKey], into: Sequence[PageId]) -> JointJob:
        return self._fan_out({"do": "pull", "peer": peer}, self._kinds(into), keys=keys, pages=into)

    def requests(self) -> list[PullRequested]:
        """The connector asks first in every poll, so this is also where the ranks' reports are taken in."""
        requests = []
        for rank in self._ranks:
            news = rank.catch_up()
            for request in news.requests:
                pull = next(self._pull_ids)
                self._unanswered[pull] = rank, request.pull
                requests.append(PullRequested(pull, request.keys))
            for key in news.changed_files if self.journal.is_on else ():
                self.journal.note(key, held=self._has_files(key))
        return requests

    def answer(self, pull: PullId, locations: Sequence[PageLocation | None]) -> JointJob:
        """A pull is between two ranks, so only the one that was asked takes part."""
        rank, own_id = self._unanswered.pop(pull)
        job = rank.begin({"do": "answer", "pull": own_id, "locations": list(locations)})
        return JointJob(len(locations), [(job, range(len(locations)))])

    def stop_serving(self) -> None:
        for rank in self._ranks:
            rank.is_closing = True
            rank.tell({"do": "stop serving"})

    def close(self, timeout_s: float) -> None:
        deadline_s = time.monotonic() + timeout_s + 2 * CLOSE_GRACE_S
        for rank in self._ranks:
            rank.tell({"do": "close", "timeout_s": timeout_s})
        for rank in self._ranks:
            rank.wait_closed(max(0.0, deadline_s - time.monotonic()))

    def _fan_out(self, command: dict[str, str], kinds: Sequence[bool], **columns: Sequence[Any]) -> JointJob:
        """Give each rank the pages of the kinds that it has a slice of. A column has a value a page."""
        shares = []
        prepared: dict[tuple[bool, bool], tuple[list[int], dict[str, Any]]] = {}
        for rank in self._ranks:
            has = bool(rank.sizes.token_bytes), bool(rank.sizes.snapshot_bytes)
            if has not in prepared:
                positions = [position for position, kind in enumerate(kinds) if has[kind]]
                own: dict[str, Any] = {
                    name: [column[i] for i in positions] for name, column in columns.items()
                }
                if "keys" in own:
                    own["keys"] = encode_keys(own["keys"])
                prepared[has] = positions, command | own
            positions, note = prepared[has]
            if positions:
                shares.append((rank.begin(note), positions))
        return JointJob(len(kinds), shares)

    def _kinds(self, pages: Sequence[PageId]) -> list[bool]:
        return [page >= self._first_snapshot for page in pages]

    def _has_files(self, key: PageKey) -> bool:
        holders = self._holders[is_snapshot(key)]
        return bool(holders) and all(key in rank.files for rank in holders)

    def _files(self) -> list[PageKey]:
        some = set[PageKey]().union(*(holders[0].files for holders in self._holders if holders))
        return list(filter(self._has_files, some))
