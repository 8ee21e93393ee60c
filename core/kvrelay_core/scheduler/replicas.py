"""A worker's data-parallel replicas, each a scheduler with its own pool, seen as one."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import takewhile

from kvrelay_core.kv_cache.connector import Connector
from kvrelay_core.kv_cache.keys import PageKey
from kvrelay_core.request import Continuation, EndReason
from kvrelay_core.scheduler.events import Events, SequenceId
from kvrelay_core.scheduler.output import StepShape
from kvrelay_core.scheduler.scheduler import Scheduler
from kvrelay_core.scheduler.step import Step

_REMEMBERED_REQUESTS = 1 << 15
# A prefix draws sequences to a replica only until it is this much fuller than the emptiest. Otherwise one
# system prompt would draw them all.
_SPARE_SEQUENCES, _SPARE_SHARE = 4, 1 / 8


class Replicas:
    def __init__(self, schedulers: Sequence[Scheduler], connectors: Sequence[Connector]) -> None:
        self.schedulers = schedulers
        self._connectors = connectors
        self._homes: OrderedDict[str, int] = OrderedDict()  # by request, the least recent first

    def __len__(self) -> int:
        return sum(map(len, self.schedulers))

    def __contains__(self, id: SequenceId) -> bool:
        return any(id in scheduler for scheduler in self.schedulers)

    def add(self, id: SequenceId, continuation: Continuation) -> None:
        self.schedulers[self._place(continuation) if len(self.schedulers) > 1 else 0].add(id, continuation)

    def end(self, id: SequenceId, reason: EndReason, message: str = "") -> None:
        for scheduler in self.schedulers:
            scheduler.end(id, reason, message)

    def release(self, id: SequenceId) -> None:
        for scheduler in self.schedulers:
            scheduler.cache.release(id)

    def purge(self, request_id: str, cache_salt: str, token_ids: Sequence[int]) -> None:
        for scheduler in self.schedulers:
            scheduler.purge(request_id, cache_salt, token_ids)

    def clear_cache(self) -> None:
        for scheduler in self.schedulers:
            scheduler.clear_cache()

    def poll(self, now_s: float) -> None:
        for scheduler in self.schedulers:
            scheduler.poll(now_s)

    def take_events(self) -> Events | None:
        """One replica's, if any has some."""
        for scheduler in self.schedulers:
            if events := scheduler.take_events():
                return events
        return None

    def _place(self, continuation: Continuation) -> int:
        if continuation.alone:  # suspects take turns only within a scheduler, and a fault ends every replica
            return 0
        home = self._homes.pop(continuation.request_id, None)
        if home is None:
            home = self._choose(continuation)
        self._homes[continuation.request_id] = home
        if len(self._homes) > _REMEMBERED_REQUESTS:
            self._homes.popitem(last=False)
        return home

    def _choose(self, continuation: Continuation) -> int:
        schedulers, keys = self.schedulers, self.schedulers[0].keys_of(continuation)
        most = min(map(len, schedulers)) * (1 + _SPARE_SHARE) + _SPARE_SEQUENCES

        def cost(replica: int) -> tuple[int, int, int]:
            scheduler = schedulers[replica]
            return -self._num_held(replica, keys), len(scheduler), scheduler.cache.num_pinned

        return min((index for index, scheduler in enumerate(schedulers) if len(scheduler) <= most), key=cost)

    def _num_held(self, replica: int, keys: Sequence[PageKey]) -> int:
        pool, connector = self.schedulers[replica].cache.pool, self._connectors[replica]
        return len(list(takewhile(lambda key: pool.lookup(key) is not None or connector.holds(key), keys)))


def schedule_together(schedulers: Sequence[Scheduler]) -> list[Step | None]:
    """For replicas that share experts: if any computes, all do, and all launch the same.

    NCCL needs the ranks of a collective to replay graphs that were captured together, or none to replay one.
    """
    own = [scheduler.schedule() for scheduler in schedulers]
    if not any(step is not None and step.plan.num_tokens for step in own):
        return own
    steps = [step or Step() for step in own]
    decode_tokens = min((step.plan.decode_tokens for step in steps if step.decodes), default=1)
    for step in steps:
        step.set_decode_tokens(decode_tokens)
    plans = [step.plan for step in steps]
    shape = StepShape(max(plan.num_tokens for plan in plans), any(plan.chunks for plan in plans))
    skips_graph = any(plan.scores_prompts for plan in plans)
    for plan in plans:
        plan.shape, plan.skips_graph = shape, skips_graph
    return list(steps)
