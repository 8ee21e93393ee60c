"""Checks new sequences and passes them to the EngineCore."""

import asyncio
import logging
from collections.abc import Callable

from kvrelay_core.engine_core import EngineCore
from kvrelay_core.request import Continuation, EndReason, Goal, SequenceId
from kvrelay_core.scheduler.events import Ended, Events
from kvrelay_rpc.logs import traceback_without_messages
from kvrelay_worker.rule_masks import RuleMasks
from kvrelay_worker.spans import SequenceSpans
from kvrelay_worker.structured_output.manager import GrammarError, StructuredOutputManager

logger = logging.getLogger(__name__)


class Intake:
    """Starts and ends sequences for routers. One with a grammar is scheduled once that has compiled."""

    def __init__(
        self,
        core: EngineCore,
        structured_output: StructuredOutputManager,
        rules: RuleMasks,
        vocab_size: int,
        wake: asyncio.Event,
        publish: Callable[[Events], None],
        spans: SequenceSpans | None = None,
    ) -> None:
        self._core = core
        self._structured_output = structured_output
        self._rules = rules
        self._vocab_size = vocab_size
        self._wake = wake
        self._publish = publish
        self._spans = spans
        self._compiling: dict[SequenceId, asyncio.Task[None]] = {}

    def __len__(self) -> int:
        return len(self._compiling) + len(self._core)

    def start(self, id: SequenceId, continuation: Continuation) -> None:
        if self._spans is not None and continuation.traceparent:
            self._spans.begin(id, continuation)
        # On a GPU, reading past the embedding would be a fault that takes every sequence with it.
        if (largest := max(continuation.token_ids, default=0)) >= self._vocab_size:
            message = f"Token id {largest} is outside the vocabulary. Use ids below {self._vocab_size}."
            self._end_unstarted(id, EndReason.FAILED, message)
        elif continuation.params.grammar is None or continuation.goal is Goal.PREFETCH:
            self._add(id, continuation)
        else:
            self._compiling[id] = asyncio.create_task(self._start_constrained(id, continuation))

    def end(self, id: SequenceId, reason: EndReason) -> None:
        if id in self._compiling:
            self._compiling[id].cancel()
            self._end_unstarted(id, reason)
        else:
            self._core.end(id, reason)

    async def _start_constrained(self, id: SequenceId, continuation: Continuation) -> None:
        try:
            continues = await self._structured_output.begin(id, continuation)
        except GrammarError as error:
            self._end_unstarted(id, EndReason.FAILED, str(error))
        except Exception as error:
            where = traceback_without_messages(error)
            logger.error("The grammar of request %s broke its compiler:\n%s", continuation.request_id, where)
            message = f"The grammar could not be compiled ({error}). Simplify it."
            self._end_unstarted(id, EndReason.FAILED, message)
        else:
            if continues:
                del self._compiling[id]
                self._add(id, continuation)
                self._wake.set()
            else:
                self._end_unstarted(id, EndReason.STOP)

    def _add(self, id: SequenceId, continuation: Continuation) -> None:
        self._rules.begin(id, continuation)
        self._core.add(id, continuation)

    def _end_unstarted(self, id: SequenceId, reason: EndReason, message: str = "") -> None:
        self._compiling.pop(id, None)
        self._publish(Events(ended=[Ended(id, reason, message=message)]))
