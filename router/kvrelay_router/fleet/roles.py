"""Decides the workers' roles, under --roles auto.

Colocated workers waste least, since a prompt shares a step's fixed cost with streams. But where the target
leaves prompts little of each step, some workers take only prompts, and the others become decode workers.
"""

import logging
import uuid
from dataclasses import dataclass, field

from kvrelay_core.config import RouterConfig
from kvrelay_protos import worker_pb2 as pb
from kvrelay_router.fleet.load import FleetLoad, load_of
from kvrelay_router.fleet.registry import WorkerRegistry
from kvrelay_router.fleet.worker import Pairing, RemoteWorker

logger = logging.getLogger(__name__)

_INTERVAL_S = 1.0
_PATIENCE_S = 10.0  # for which the load must ask for a change, after the last one too
# The shares of a colocated step that are left for prompts, at which a prefill tier opens and closes.
_SPLIT_BELOW, _JOIN_ABOVE = 0.3, 0.4
# An idle prefill worker is of no use to streams, whereas decode workers take the prompts that overflow.
_TIER_SHARE = 0.85
_TARGETS_TO_CLEAR_BACKLOG = 10
# The tier is left alone while it is within this many workers, or this share, of what is wanted.
_SLACK_WORKERS, _SLACK_SHARE = 0.75, 0.1


@dataclass(slots=True)
class _Plan:
    """For one group's workers that follow this router."""

    is_prefill: dict[RemoteWorker, bool] = field(default_factory=dict)
    direction: int = 0  # in which the load asks the prefill tier to change
    asked_s: float = 0.0  # for how long it has


class RolePlanner:
    """Every router offers to lead. Each worker follows one, and the others learn its role from its status."""

    def __init__(self, config: RouterConfig, registry: WorkerRegistry) -> None:
        self._id = uuid.uuid4().hex
        self._registry = registry
        self._ttft_s, self._tpot_s = config.slo_ttft_ms / 1e3, config.slo_tpot_ms / 1e3
        self._plans: dict[Pairing, _Plan] = {}
        self._elapsed_s = _INTERVAL_S

    def tick(self, elapsed_s: float) -> None:
        self._elapsed_s += elapsed_s
        if self._elapsed_s < _INTERVAL_S:
            return
        groups: dict[Pairing, list[RemoteWorker]] = {}
        for worker in self._registry.serving:
            groups.setdefault(worker.pairing, []).append(worker)
        self._plans = {pairing: self._plans.get(pairing, _Plan()) for pairing in groups}
        for pairing, workers in groups.items():
            self._steer(self._plans[pairing], workers)
        self._elapsed_s = 0.0

    def _steer(self, plan: _Plan, workers: list[RemoteWorker]) -> None:
        is_split = any(not worker.prefills for worker in workers)
        tier = plan.is_prefill = {
            worker: plan.is_prefill.get(worker, is_split and not worker.decodes)
            for worker in workers
            if worker.status.leader_id == self._id
        }
        others = [worker for worker in workers if worker not in tier]
        num_other_prefill = sum(not worker.decodes for worker in others)
        size = wanted = sum(tier.values()) + num_other_prefill
        # A partition can leave a group with two leaders. Both would make the same change, and then undo it.
        led = (worker for worker in workers if worker.status.leader_id)
        if min(led, key=lambda worker: worker.boot_id, default=None) in tier:
            wanted = self._reconsider(plan, load_of(workers, self._tpot_s), size, len(workers))
        _resize(tier, min(wanted, len(workers) - 1) - size)

        rest = (
            [pb.ROLE_DECODE] if num_other_prefill or any(tier.values()) else [pb.ROLE_PREFILL, pb.ROLE_DECODE]
        )
        for worker in workers:
            roles = [] if worker not in tier else [pb.ROLE_PREFILL] if tier[worker] else rest
            assignment = pb.RoleAssignment(
                router_id=self._id, roles=roles, ttft_s=self._ttft_s, tpot_s=self._tpot_s
            )
            worker.outbox.message().assignment.CopyFrom(assignment)

    def _reconsider(self, plan: _Plan, load: FleetLoad, size: int, num_workers: int) -> int:
        """The prefill tier's next size."""
        wanted = 0.0
        if load.prompt_share < (_JOIN_ABOVE if size else _SPLIT_BELOW) and load.prefill_workers:
            prefill = load.prefill_workers + load.backlog_s / (_TARGETS_TO_CLEAR_BACKLOG * self._ttft_s)
            # In an overload, each kind of work gets its part.
            wanted = _TIER_SHARE * prefill * min(1, num_workers / (prefill + load.decode_workers))
        wanted = min(wanted, num_workers - 1)
        slack = max(_SLACK_WORKERS, _SLACK_SHARE * size)
        direction = (wanted > size + slack) - (wanted < size - slack)
        plan.asked_s = plan.asked_s + self._elapsed_s if direction and direction == plan.direction else 0.0
        plan.direction = direction
        if plan.asked_s < _PATIENCE_S:
            return size
        plan.asked_s = 0.0
        if any(is_prefill == (direction < 0) for is_prefill in plan.is_prefill.values()):
            logger.info(
                "Resizing the prefill tier from %d to %d of %d workers. Prompts need %.1f and streams %.1f, "
                "and beside streams a prompt would get %.0f%% of --slo-tpot.",
                *(size, round(wanted), num_workers, load.prefill_workers, load.decode_workers),
                100 * max(0, load.prompt_share),
            )
        return round(wanted)


def _resize(is_prefill: dict[RemoteWorker, bool], change: int) -> None:
    """Those with the fewest tokens change, since a new prefill worker's streams have to move."""
    candidates = [worker for worker in is_prefill if is_prefill[worker] == (change < 0)]
    for worker in sorted(candidates, key=lambda worker: worker.load.promised_tokens)[: abs(change)]:
        is_prefill[worker] = change > 0
