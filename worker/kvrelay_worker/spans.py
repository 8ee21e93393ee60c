"""Turns the scheduler's reports on traced sequences into spans."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvrelay_core.request import Continuation, EndReason, SequenceId
from kvrelay_core.scheduler.events import Events, Stage

if TYPE_CHECKING:
    from kvrelay_rpc.tracing import Span, Tracer

_ERRORS = (EndReason.FAILED, EndReason.NON_FINITE)


@dataclass(slots=True)
class _Open:
    whole: Span
    stage: Span


class SequenceSpans:
    """A span for each sequence, and under it one for each stage, end to end."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._open: dict[SequenceId, _Open] = {}

    def begin(self, id: SequenceId, continuation: Continuation) -> None:
        if whole := self._tracer.serve("sequence", {"traceparent": continuation.traceparent}):
            whole.note(goal=continuation.goal.value, tokens=continuation.num_tokens)
            self._open[id] = _Open(whole, whole.child(Stage.QUEUE.value))

    def observe(self, events: Events) -> None:
        for change in events.stages:
            if (spans := self._open.get(change.id)) is None:
                continue
            if change.received_tokens or change.restored_tokens:
                spans.stage.note(
                    received_tokens=change.received_tokens, restored_tokens=change.restored_tokens
                )
                spans.stage.rename("transfer" if change.received_tokens else "restore")
            spans.stage.end()
            if change.stage is not None:
                spans.stage = spans.whole.child(change.stage.value, tokens_with_kv=change.num_computed)
        for ended in events.ended:
            if (spans := self._open.pop(ended.id, None)) is not None:
                spans.stage.end()
                spans.whole.note(end_reason=ended.reason.value)
                spans.whole.end(ended.reason.value if ended.reason in _ERRORS else None)
