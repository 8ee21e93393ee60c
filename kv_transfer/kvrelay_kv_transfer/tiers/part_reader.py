"""Reads the part of each page that one puller takes."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from kvrelay_core.kv_cache.keys import PageKey
from kvrelay_core.kv_cache.layout import CacheLayout
from kvrelay_kernels.pages import WORD_BYTES
from kvrelay_kernels.pages.reference import ReferencePageKernels
from kvrelay_kv_transfer import metrics
from kvrelay_kv_transfer.jobs import ThreadJob
from kvrelay_kv_transfer.memory.mover import CHECKSUM_BASE
from kvrelay_kv_transfer.memory.records import NO_CHECKSUM, Batch, Checksums
from kvrelay_kv_transfer.pieces import Part
from kvrelay_kv_transfer.seams import Spot, Tier
from kvrelay_kv_transfer.tiers.reader import PageReader

logger = logging.getLogger(__name__)


class _Cutter:
    """Room for one whole record, and the kernels that check it and cut a part from it."""

    def __init__(self, layout: CacheLayout, part: Part, snapshots: bool) -> None:
        slabs = [group.page_bytes for group in layout.groups if group.recurrent == snapshots]
        self.record = torch.empty(sum(slabs), dtype=torch.uint8, device="cpu")
        pools, firsts, sizes = part.runs[snapshots].T
        slab_starts = np.cumsum([0, *slabs]) // WORD_BYTES
        runs = np.stack([0 * pools, slab_starts[pools] + firsts, sizes], axis=1)
        self.whole, self.part = (ReferencePageKernels([self.record[None]], each) for each in (None, runs))


class PartReader:
    """Used by one thread.

    The lower tiers keep whole records. One is checked against its checksum before its part is given
    another, so that no damage goes unseen between the two pools.
    """

    def __init__(self, reader: PageReader, layout: CacheLayout, part: Part) -> None:
        self.layout = layout
        self.mover = reader.mover.for_part(part, {})
        self._reader = reader
        self._part = part
        self._cutters: dict[bool, _Cutter] = {}

    def batches(
        self, tier: Tier, snapshots: bool, positions: Sequence[int], max_bytes: int
    ) -> Iterator[Batch]:
        through_host = tier is Tier.DISK or (tier is Tier.HOST and snapshots in self._part.runs)
        limit = min(max_bytes, self._reader.buffer_bytes) if through_host else max_bytes
        return self._part.sizes.split(positions, snapshots, limit)

    def read(
        self,
        job: ThreadJob,
        keys: Sequence[PageKey],
        spots: Sequence[Spot | None],
        batch: Batch,
        into: Tensor,
    ) -> tuple[Batch, Checksums]:
        """As `PageReader.read`."""
        if batch.snapshots not in self._part.runs:
            return self._reader.read(job, keys, spots, batch, into)
        own = [spot for spot in batch.pick(spots) if spot is not None]
        if own[0].tier is Tier.POOL:
            with job.touching():
                pages = [spot.number for spot in own]
                return batch, self.mover.export(pages, batch.records(into), range(len(pages)))
        if into.is_cuda:
            return self._reader.through_host(lambda buffer: self.read(job, keys, spots, batch, buffer), into)
        if batch.snapshots not in self._cutters:
            self._cutters[batch.snapshots] = _Cutter(self.layout, self._part, batch.snapshots)
        cutter, cut = self._cutters[batch.snapshots], dict[int, np.uint64]()
        for position in batch.positions:
            one = Batch([position], batch.snapshots, len(cutter.record))
            found, stored = self._reader.read(job, keys, spots, one, cutter.record)
            if not found.positions:
                continue
            if stored[0] != NO_CHECKSUM and stored[0] != (cutter.whole.checksum([0]) + CHECKSUM_BASE)[0]:
                self._report_damage(keys[position], own[0].tier)
                continue
            cutter.part.gather([0], batch.records(into), [len(cut)])
            cut[position] = (cutter.part.checksum([0]) + CHECKSUM_BASE)[0]
        return replace(batch, positions=list(cut)), np.array(list(cut.values()), np.uint64)

    def _report_damage(self, key: PageKey, tier: Tier) -> None:
        if tier is Tier.DISK:
            self._reader.discard_file(key)
        else:
            logger.warning("A page for a peer came back damaged from the CPU tier.")
            metrics.FAILURES.labels("cpu", "checksum").inc()
