"""What kinds of step a worker has run, and what they wasted."""

from collections.abc import Mapping, Sequence

from kvrelay_core.scheduler.output import SchedulerOutput
from kvrelay_engine.runner.cuda_graphs import EagerReason
from kvrelay_engine.runner.shapes import Padding


class StepCounts:
    def __init__(self, padding: Padding | None, eager: Mapping[EagerReason, int] | None = None) -> None:
        self.eager = eager or {}  # the runner counts these
        self._padding = padding
        self.by_kind = dict.fromkeys(("decode", "prefill", "mixed", "kv_only", "idle"), 0)
        self.padding_tokens = 0
        self.uneven = dict.fromkeys(("unequal", "empty"), 0)

    def count(self, plans: Sequence[SchedulerOutput]) -> None:
        """The plans of replicas that step together."""
        for plan in plans:
            self.by_kind[_kind(plan)] += 1
            if (shape := plan.shape or plan.own_shape).num_tokens:
                padded = shape if self._padding is None else self._padding.pad(shape)
                self.padding_tokens += padded.num_tokens - plan.num_tokens
        if plans[0].shape is not None:
            sizes = {plan.num_tokens for plan in plans}
            self.uneven["empty"] += 0 in sizes
            self.uneven["unequal"] += len(sizes - {0}) > 1


def _kind(plan: SchedulerOutput) -> str:
    if plan.chunks:
        return "mixed" if plan.decode_rows else "prefill"
    if plan.decode_rows:
        return "decode"
    return "kv_only" if plan.shape is None else "idle"
