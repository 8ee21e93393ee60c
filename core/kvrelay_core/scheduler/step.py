"""A step in flight: what was sent to the model runner, and the sequences that it belongs to."""

from dataclasses import dataclass, field

from kvrelay_core.kv_cache.layout import PageId
from kvrelay_core.scheduler.output import SchedulerOutput
from kvrelay_core.scheduler.sequence import SequenceState


@dataclass(slots=True)
class Step:
    plan: SchedulerOutput = field(default_factory=SchedulerOutput)
    decodes: list[SequenceState] = field(default_factory=list)  # parallel to plan.decode_rows
    chunks: list[SequenceState] = field(default_factory=list)  # parallel to plan.chunks
    snapshots: list[tuple[SequenceState, PageId]] = field(default_factory=list)
    # Every sequence whose row or pages the plan touches, once for each time that it does.
    users: list[SequenceState] = field(default_factory=list)
    borrowed: list[PageId] = field(default_factory=list)  # pinned so that the plan can copy from them

    @property
    def sampled(self) -> list[SequenceState]:
        """Parallel to plan.sampled_rows."""
        chunks = zip(self.chunks, self.plan.chunks, strict=True)
        return self.decodes + [sequence for sequence, chunk in chunks if chunk.samples]
