"""Shares the fleet among tenants, by the tokens that each has lately had computed for its weight.

The router's queue goes to whoever has had the least. That alone would leave a light tenant waiting for a
flood's sequences to end, so its jobs also get a more urgent priority, for which workers preempt.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from kvrelay_router.fleet.worker import BUSY_BACKLOG_TOKENS, RemoteWorker
from kvrelay_router.request import RequestState
from kvrelay_router.tenants import Tenant

# Also about how long a newcomer that floods goes first, until it has had as much as the others.
_HALF_LIFE_S = 10.0
_LARGEST_PRIORITY = 2**62 - 1  # doubled, it still fits the protocol


class Standing(Enum):
    """What a tenant asks for, against its share of the tokens and of the rows."""

    OVER = auto()
    WITHIN = auto()
    # Also with at most half as much open as the others. Shaping steps costs throughput, so peers go without.
    LIGHT = auto()


@dataclass(eq=False, slots=True)
class Share:
    """What one tenant has had of the fleet, and asks of it."""

    weight: float = 1.0
    used_tokens: float = 0.0  # of prompts that were computed, and of output. It decays
    waiting_tokens: int = 0  # of the prompts that have no first token yet
    num_choices: int = 0  # open ones

    @property
    def usage(self) -> float:
        return self.used_tokens / self.weight

    @property
    def demand_tokens(self) -> float:
        return self.used_tokens + self.waiting_tokens


class FairShares:
    def __init__(self) -> None:
        self._shares: dict[str, Share] = {}  # by tenant id, for those that were active in the last minutes

    @property
    def is_contended(self) -> bool:
        return len(self._shares) > 1

    def of(self, tenant: Tenant) -> Share:
        share = self._shares.setdefault(tenant.id, Share())
        share.weight = tenant.weight
        return share

    def decay(self, elapsed_s: float) -> None:
        for id, share in list(self._shares.items()):
            share.used_tokens *= 0.5 ** (elapsed_s / _HALF_LIFE_S)
            if share.used_tokens < 1 and not share.num_choices:
                del self._shares[id]

    def standing(self, requests: Sequence[RequestState], workers: Sequence[RemoteWorker]) -> Standing:
        """That of a new job's tenant, with the job."""
        if requests[0].tenant.is_alone:
            return Standing.WITHIN
        own = self.of(requests[0].tenant)
        if own.waiting_tokens + sum(len(each.prompt) for each in requests[1:]) > BUSY_BACKLOG_TOKENS:
            return Standing.OVER  # or other tenants would wait behind its prompts
        others = [share for share in self._shares.values() if share.num_choices and share is not own]
        others_weight = sum(share.weight for share in others)
        fraction = own.weight / (own.weight + others_weight)
        num_choices = own.num_choices + sum(len(each.logs) for each in requests)
        num_rows = sum(worker.load.max_num_seqs for worker in workers if worker.decodes)
        if num_choices > max(1, fraction * num_rows):
            return Standing.OVER
        if not others:  # but a flood may be coming through another router
            is_shared = any(worker.load.foreign_sequences for worker in workers if worker.status.routers > 1)
            return Standing.LIGHT if is_shared and not own.num_choices else Standing.OVER
        if own.demand_tokens > fraction * sum(share.demand_tokens for share in (own, *others)):
            return Standing.OVER
        others_choices = sum(share.num_choices for share in others)
        is_light = 2 * num_choices / own.weight <= others_choices / others_weight
        return Standing.LIGHT if is_light else Standing.WITHIN


def worker_priority(request: RequestState, standing: Standing) -> int:
    """Among several tenants: twice the request's own, and one more if its tenant is over its share."""
    if request.tenant.is_alone:
        return request.priority
    return 2 * max(-_LARGEST_PRIORITY, min(request.priority, _LARGEST_PRIORITY)) + (standing is Standing.OVER)
