"""Which worker should take a sequence. Pure functions of load, so that a simulation can drive them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol, TypeVar

# A worker is promised this much more than it can hold, so that it never idles while a prompt is computed.
_RUN_AHEAD_SHARE = 1 / 8
# Replays wait in the router behind this much prefill, so that one crash does not bury the survivors.
_REPLAY_BACKLOG_TOKENS = 8192
# Costs are in units of one computed prompt token. These are rough weights, not measurements.
_COST_PER_SEQUENCE = 128.0
_COST_PER_HELD_TOKEN = 0.05
_COST_PER_FETCHED_TOKEN = 0.1


@dataclass(slots=True)
class Load:
    """A worker's last report, plus what this router has done to it since."""

    capacity_tokens: int
    max_num_seqs: int
    own_sequences: int = 0  # started by this router
    foreign_sequences: int = 0  # started by other routers
    inbound_sequences: int = 0  # will come once another worker hands them off
    inbound_tokens: int = 0
    unadmitted_tokens: int = 0  # of own sequences that have no pages yet
    waiting_tokens: int = 0  # as reported: any router's, and the preempted
    used_tokens: int = 0
    backlog_tokens: int = 0  # of own sequences, still to be prefilled

    @property
    def num_sequences(self) -> int:
        return self.own_sequences + self.foreign_sequences + self.inbound_sequences

    @property
    def promised_tokens(self) -> int:
        return self.used_tokens + self.inbound_tokens + max(self.unadmitted_tokens, self.waiting_tokens)

    @property
    def has_room(self) -> bool:
        """Whether one more sequence may be promised a place here. An idle worker always has room."""
        return self.num_sequences < self.max_num_seqs * (
            1 + _RUN_AHEAD_SHARE
        ) and self.promised_tokens < self.capacity_tokens * (1 + _RUN_AHEAD_SHARE)

    @property
    def takes_replay(self) -> bool:
        return self.backlog_tokens < _REPLAY_BACKLOG_TOKENS


class Candidate(Protocol):
    boot_id: str
    load: Load


C = TypeVar("C", bound=Candidate)


@dataclass(frozen=True, slots=True)
class Demand:
    num_tokens: int
    cached_tokens: Mapping[str, int]  # by boot id: the leading tokens whose KV a worker probably has

    def missing_on(self, worker: Candidate) -> int:
        return self.num_tokens - self.cached_tokens.get(worker.boot_id, 0)


def cheapest_to_prefill(workers: Iterable[C], demand: Demand) -> C:
    return min(workers, key=lambda worker: _prefill_cost(worker, demand))


def cheapest_to_decode(workers: Iterable[C], demand: Demand) -> C:
    return min(workers, key=lambda worker: _decode_cost(worker, demand))


def cheapest_for_both(workers: Iterable[C], demand: Demand) -> C:
    return min(workers, key=lambda worker: _prefill_cost(worker, demand) + _decode_cost(worker, demand))


def _prefill_cost(worker: Candidate, demand: Demand) -> float:
    load = worker.load
    return max(load.backlog_tokens, load.waiting_tokens) + demand.missing_on(worker)


def _decode_cost(worker: Candidate, demand: Demand) -> float:
    return (
        worker.load.num_sequences * _COST_PER_SEQUENCE
        + worker.load.promised_tokens * _COST_PER_HELD_TOKEN
        + demand.missing_on(worker) * _COST_PER_FETCHED_TOKEN
    )
