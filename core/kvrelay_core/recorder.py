"""Applies a step's result to its sequences."""

from collections.abc import Sequence

from kvrelay_core.kv_cache.keys import snapshot_key
from kvrelay_core.kv_cache.manager import KVCache
from kvrelay_core.placement import Placer
from kvrelay_core.request import EndReason, TokenLogprobs
from kvrelay_core.scheduler.events import Events, LaneTotals, Progress, Stage
from kvrelay_core.scheduler.output import Chunk, ModelRunnerOutput
from kvrelay_core.scheduler.sequence import SequenceState
from kvrelay_core.scheduler.step import Step


class Recorder:
    """Work done for a sequence that has ended in the meantime is dropped here."""

    def __init__(self, page_size: int, cache: KVCache, placer: Placer, decode_lane: LaneTotals) -> None:
        self._page_size = page_size
        self._cache = cache
        self._placer = placer
        self._decode_lane = decode_lane

    def record(self, step: Step, result: ModelRunnerOutput, events: Events) -> list[SequenceState]:
        """Returns the sequences that the step has ended."""
        for sequence, chunk in zip(step.chunks, step.plan.chunks, strict=True):
            if sequence.will_continue:
                self._record_chunk(sequence, chunk, result.prompt_logprobs.get(chunk.row, ()), events)
        for sequence in step.decodes:
            if sequence.will_continue:
                sequence.lane.prefilled_tokens += sequence.num_computed < sequence.num_prompt_tokens
                sequence.num_computed += 1
        if result.drafts:
            self._record_drafts(step, result)

        ended = [
            sequence
            for sequence, token_ids in zip(step.sampled, result.token_ids, strict=True)
            if sequence.will_continue
            and self._record_tokens(sequence, token_ids, result.logprobs.get(sequence.row, ()), events)
        ]

        for sequence, snapshot in step.snapshots:
            assert self._cache.snapshots is not None
            if sequence.will_continue and sequence.publishes:
                self._cache.snapshots.publish(
                    snapshot, snapshot_key(sequence.keys.last(sequence.num_computed))
                )
            self._cache.unpin([snapshot])
        self._cache.unpin(step.borrowed)
        for sequence in step.users:
            sequence.steps_in_flight -= 1
        return ended

    def _record_chunk(
        self, sequence: SequenceState, chunk: Chunk, scores: Sequence[TokenLogprobs], events: Events
    ) -> None:
        for position, logprobs in enumerate(scores, start=sequence.num_computed + 1):
            if position > sequence.num_scored:  # after a preemption, some were reported already
                events.logprobs.append((sequence.id, position, logprobs))
                sequence.num_scored = position
        sequence.num_computed += len(chunk.token_ids)
        sequence.lane.prefilled_tokens += len(chunk.token_ids)
        if not chunk.samples:
            self._placer.publish_full_pages(sequence)
            events.progress.append(Progress(sequence.id, sequence.num_cached or 0, sequence.num_computed))
        elif len(sequence.token_ids) + 1 < sequence.final_length:
            sequence.report_stage(Stage.DECODE, events)

    def _record_drafts(self, step: Step, result: ModelRunnerOutput) -> None:
        lane, decode_tokens = self._decode_lane, step.plan.decode_tokens
        for sequence, token_ids, drafts in zip(step.decodes, result.token_ids, result.drafts, strict=False):
            if sequence.will_continue and token_ids and decode_tokens > 1:
                sequence.num_scheduled -= decode_tokens - len(token_ids)
                lane.drafted_tokens += len(sequence.drafts)
                lane.accepted_tokens += len(token_ids) - 1
            sequence.drafts = drafts

    def _record_tokens(
        self,
        sequence: SequenceState,
        token_ids: Sequence[int],
        logprobs: Sequence[TokenLogprobs],
        events: Events,
    ) -> bool:
        """Returns whether the sequence is over."""
        if not token_ids:
            sequence.end_reason = EndReason.NON_FINITE
            return True
        lane, sequence.lane = sequence.lane, self._decode_lane
        is_over = True
        for index, token_id in enumerate(token_ids):
            position = len(sequence.token_ids)
            sequence.token_ids.append(token_id)
            lane.generated_tokens += 1
            events.tokens.append((sequence.id, position, token_id))
            if logprobs:
                events.logprobs.append((sequence.id, position, logprobs[index]))
            if token_id in sequence.stop_token_ids:
                sequence.end_reason = EndReason.STOP
                break
            if position + 1 == sequence.final_length:
                finished = sequence.final_length == sequence.max_length
                sequence.end_reason = EndReason.LENGTH if finished else EndReason.HANDED_OFF
                break
        else:
            is_over = False
        # Accepted drafts have their KV already. Those that came after the end are not counted.
        sequence.num_computed = position
        if position // self._page_size > sequence.num_published:
            self._placer.publish_full_pages(sequence)
        return is_over
