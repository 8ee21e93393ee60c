"""Chooses what a step computes, among the sequences that have a row and pages."""

from kvrelay_core.drafting import choose_decode_tokens
from kvrelay_core.kv_cache.pool import PagePool
from kvrelay_core.scheduler.config import SchedulerConfig
from kvrelay_core.scheduler.policy import SchedulingPolicy, StepLoad
from kvrelay_core.scheduler.sequence import SequenceState
from kvrelay_core.scheduler.step import Step
from kvrelay_core.snapshots import snapshot_position


class Filler:
    def __init__(self, config: SchedulerConfig, intake: SchedulingPolicy, snapshots: PagePool | None) -> None:
        self._config = config
        self._page_size = config.layout.page_size
        self._spare_tokens = config.spare_tokens
        self._intake = intake
        self._snapshots = snapshots
        self._isolated_last = False

    def fill(self, step: Step, running: list[SequenceState]) -> None:
        sequences, size, spare = self._take_turn(running), self._page_size, self._spare_tokens
        limit = self._config.max_step_tokens
        decodes = [s for s in sequences if s.can_decode and s.num_scheduled + spare < len(s.pages) * size]
        if (num_stages := self._config.num_stages) > 1:
            # Each stage gets a share of the sequences, and a sequence waits for its token to come round.
            share = -(-len(decodes) // num_stages)
            decodes = [sequence for sequence in decodes if sequence.num_unscheduled > 0][:share]
            step.plan.decode_token_ids = [sequence.token_ids[-1] for sequence in decodes]
        if self._config.speculation is not None:
            step.plan.decode_tokens = choose_decode_tokens(self._config.speculation, decodes, limit)
        step.add_decodes(decodes)
        unfinished = [sequence for sequence in sequences if not sequence.decoding]
        if not unfinished:
            return
        load = StepLoad(step.plan.num_tokens, sum(sequence.num_unscheduled for sequence in unfinished), limit)
        budget = max(1, min(self._intake.step_tokens(load), limit) - load.num_decoding)
        for sequence in self._intake.chunk_order(unfinished)[: self._config.max_chunks]:
            budget -= self._add_chunk(sequence, min(budget, sequence.num_unscheduled), step)
            if budget == 0:
                break

    def _take_turn(self, running: list[SequenceState]) -> list[SequenceState]:
        """Every other step goes to the oldest sequence that must run alone, if there is one."""
        suspects = [sequence for sequence in running if sequence.continuation.alone]
        if not suspects:
            return running
        others = [sequence for sequence in running if not sequence.continuation.alone]
        suspects = [sequence for sequence in suspects if self._has_work(sequence)]
        self._isolated_last = bool(suspects) and not (
            self._isolated_last and any(map(self._has_work, others))
        )
        return suspects[:1] if self._isolated_last else others

    def _has_work(self, sequence: SequenceState) -> bool:
        has_room = sequence.num_scheduled + self._spare_tokens < len(sequence.pages) * self._page_size
        return not sequence.decoding or (sequence.can_decode and has_room)

    def _add_chunk(self, sequence: SequenceState, num_tokens: int, step: Step) -> int:
        start, snapshots = sequence.num_scheduled, self._snapshots
        if snapshots is not None and snapshots.num_available:
            interval = self._config.snapshot_interval_tokens
            if end := snapshot_position(sequence, start + num_tokens, self._page_size, interval):
                step.add_chunk(sequence, end - start)
                step.add_snapshot(sequence, snapshots.allocate())
                return end - start
        step.add_chunk(sequence, num_tokens)
        return num_tokens
