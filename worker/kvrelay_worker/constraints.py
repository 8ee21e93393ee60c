"""Keeps the grammar of each constrained sequence in step with its tokens."""

import asyncio
from collections.abc import Sequence

import numpy as np

from kvrelay_core.engine_core import EngineCore
from kvrelay_core.request import Continuation, EndReason, SequenceId
from kvrelay_core.scheduler.step import Step
from kvrelay_engine.sampling import GrammarMasks
from kvrelay_worker.grammar import Grammars, Matcher


class Constraints:
    def __init__(self, grammars: Grammars, core: EngineCore) -> None:
        self._grammars = grammars
        self._core = core
        self._matchers: dict[SequenceId, Matcher] = {}

    async def begin(self, id: SequenceId, continuation: Continuation) -> bool:
        """Rebuild the grammar's state from the emitted tokens. Returns whether more of them can follow."""
        assert continuation.params.grammar is not None
        emitted = continuation.output_token_ids
        matcher = await self._grammars.compile(continuation.params.grammar, emitted)
        if not matcher.finished:
            self._matchers[id] = matcher
        return not matcher.finished

    def forget(self, id: SequenceId) -> None:
        self._matchers.pop(id, None)

    def apply_to(self, step: Step) -> bool:
        return bool(self._matchers) and any(sequence.id in self._matchers for sequence in step.sampled)

    async def masks(self, step: Step) -> GrammarMasks | None:
        """Every earlier step's tokens must have been consumed."""
        constrained = {
            index: sequence
            for index, sequence in enumerate(step.sampled)
            if sequence.will_continue and sequence.id in self._matchers
        }
        if not constrained:
            return None
        sequences, width, num_decodes = constrained.values(), step.plan.decode_tokens, len(step.decodes)
        matchers = [self._matchers[sequence.id] for sequence in sequences]
        drafts = [sequence.drafts for sequence in sequences]
        masks = await asyncio.to_thread(self._grammars.masks_along, matchers, drafts, width)
        for sequence, matcher in zip(sequences, matchers, strict=True):
            self._end_if_over(sequence.id, matcher)

        # A decoding sequence draws after each of its tokens, and a chunk only once.
        indices = np.array(list(constrained))[:, None]
        draws = indices + np.minimum(indices, num_decodes) * (width - 1) + np.arange(width)
        is_drawn = (indices < num_decodes) | (np.arange(width) == 0)
        return GrammarMasks(draws[is_drawn].tolist(), masks[is_drawn])

    def consume(self, tokens: Sequence[tuple[SequenceId, int, int]]) -> None:
        if not self._matchers:
            return
        for id, _, token_id in tokens:
            if matcher := self._matchers.get(id):
                matcher.advance(token_id)
                self._end_if_over(id, matcher)

    def _end_if_over(self, id: SequenceId, matcher: Matcher) -> None:
        if matcher.error is not None:
            self._core.end(id, EndReason.FAILED, matcher.error)
        elif matcher.finished:
            self._core.end(id, EndReason.STOP)
