"""One run: a trace's requests, given to the real fleet in front of simulated workers."""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from kvrelay_cli.commands.simulate.autoscaler import Autoscaler
from kvrelay_cli.commands.simulate.clock import VirtualClock
from kvrelay_cli.commands.simulate.connector import SimulatedConnector
from kvrelay_cli.commands.simulate.scenario import Layout, Scenario
from kvrelay_cli.commands.simulate.trace import Arrival
from kvrelay_cli.commands.simulate.worker import SimulatedWorker
from kvrelay_core.config import ModelSource, RouterConfig
from kvrelay_core.prompt import Prompt
from kvrelay_core.request import Role, SamplingParams
from kvrelay_core.scheduler.policy import SchedulingPolicy
from kvrelay_decode.policy import DecodePolicy
from kvrelay_prefill.policy import PrefillPolicy
from kvrelay_router.fleet import Fleet
from kvrelay_router.request import ChoiceLog, RequestState

_TICK_S = 0.2


@dataclass(frozen=True, slots=True)
class Outcome:
    layout: Layout
    meets_slo: bool
    share_in_slo: float
    ttft_p50_s: float
    ttft_p90_s: float
    ttft_p99_s: float
    tpot_p90_s: float
    hit_rate: float  # prompt tokens whose KV was found, on the worker or on a peer
    prefill_busy: float  # the share of the time until the last arrival that those workers spent in steps
    num_failed: int
    num_reclaims: int
    num_role_changes: int
    mean_gpus: float  # until the last arrival, with those that are starting


def simulate(arrivals: Sequence[Arrival], layout: Layout, scenario: Scenario) -> Outcome:
    world = World(arrivals, layout, scenario)
    world.clock.run_until(world.is_over)
    return world.outcome()


def simulate_while_hopeful(arrivals: Sequence[Arrival], layout: Layout, scenario: Scenario) -> Outcome | None:
    """Simulates, but returns None as soon as too many requests have missed the SLO."""
    world = World(arrivals, layout, scenario)
    world.clock.run_until(lambda: world.is_over() or not world.meets_slo())
    return world.outcome() if world.meets_slo() else None


class World:
    def __init__(self, arrivals: Sequence[Arrival], layout: Layout, scenario: Scenario) -> None:
        self.clock = VirtualClock()
        self._arrivals = arrivals
        self._layout = layout
        self._scenario = scenario
        config = RouterConfig(
            ModelSource("simulated", Path(), ""),
            "simulated",
            routing=scenario.routing,
            roles=scenario.roles,
            slo_ttft_ms=scenario.slo.ttft_s * 1e3,
            slo_tpot_ms=scenario.slo.tpot_s * 1e3,
            skip_prefill_below=scenario.skip_prefill_below,
        )
        self._fleet = Fleet(config, clock=self.clock)
        self._network: dict[str, SimulatedConnector] = {}
        self._names = map(str, itertools.count())
        self._random = random.Random(scenario.seed)
        self._prefillers: list[SimulatedWorker] = []
        self._starting: dict[object, Sequence[SchedulingPolicy]] = {}
        self._open: dict[int, RequestState] = {}
        self._ttfts_s = [math.inf] * len(arrivals)
        self.tpots_s: dict[int, float] = {}  # by request, as is the next
        self.missed: set[int] = set()
        self._num_left, self._num_failed, self._num_reclaims, self._cached_tokens = len(arrivals), 0, 0, 0
        self._prefill_busy = self._gpu_s = 0.0
        self._roles: dict[SimulatedWorker, str] = {}  # of those that serve, as last seen
        self._num_gpus, self.num_role_changes = layout.num_gpus, 0

        prefill, decode = PrefillPolicy(), DecodePolicy()
        roles: list[list[SchedulingPolicy]] = [[prefill], [decode], [prefill, decode]]
        for policies, count in zip(roles, (layout.prefill, layout.decode, layout.colocated), strict=True):
            for _ in range(count):
                self._add_worker(policies)
            if count and scenario.scaling:
                works, scale = [policy.role for policy in policies], partial(self._scale, policies)
                Autoscaler(scenario.scaling, works, count, self._fleet, self.clock, scale).start()
        self.clock.soon(self._tick)
        self.clock.soon(partial(self._arrive, 0))

    def is_over(self) -> bool:
        return not self._num_left

    def meets_slo(self) -> bool:
        return (len(self._arrivals) - len(self.missed)) / len(self._arrivals) >= self._scenario.slo.share

    def outcome(self) -> Outcome:
        p50, p90, p99 = np.percentile(self._ttfts_s, (50, 90, 99), method="inverted_cdf").tolist()
        return Outcome(
            layout=self._layout,
            meets_slo=self.meets_slo(),
            share_in_slo=1 - len(self.missed) / len(self._arrivals),
            ttft_p50_s=p50,
            ttft_p90_s=p90,
            ttft_p99_s=p99,
            tpot_p90_s=float(np.percentile([*self.tpots_s.values()] or [0.0], 90)),
            hit_rate=self._cached_tokens / sum(arrival.prompt_tokens for arrival in self._arrivals),
            prefill_busy=self._prefill_busy,
            num_failed=self._num_failed,
            num_reclaims=self._num_reclaims,
            num_role_changes=self.num_role_changes,
            mean_gpus=self._gpu_s / self._arrivals[-1].due_s if self._gpu_s else self._num_gpus,
        )

    def _tick(self) -> None:
        self._fleet.tick(_TICK_S)
        self._gpu_s += self._num_gpus * max(0, min(_TICK_S, self._arrivals[-1].due_s - self.clock.now_s()))
        if self._scenario.roles == "auto":
            roles = {worker: worker.role for worker in self._roles}
            self.num_role_changes += len(roles.items() - self._roles.items())
            self._roles = roles
        self.clock.after(_TICK_S, self._tick)

    def _add_worker(self, policies: Sequence[SchedulingPolicy]) -> None:
        worker = SimulatedWorker(
            next(self._names), policies, self._scenario, self.clock, self._fleet, self._network
        )
        self._roles[worker] = worker.role
        if policies[0].role is Role.PREFILL:
            self._prefillers.append(worker)
        if rate := self._scenario.reclaims_per_hour:
            self.clock.after(self._random.expovariate(rate / 3600), partial(self._reclaim, worker))

    def _reclaim(self, worker: SimulatedWorker) -> None:
        if self._roles.pop(worker, None):  # or it has been scaled away
            self._num_reclaims += 1
            worker.reclaim(self._scenario.notice_s)
            self._start_pod(worker.policies)

    def _start_pod(self, policies: Sequence[SchedulingPolicy]) -> None:
        def become_ready() -> None:
            if self._starting.pop(pod, None):
                self._add_worker(policies)

        self._starting[pod := object()] = policies
        self.clock.after(self._scenario.replacement_s, become_ready)

    def _scale(self, policies: Sequence[SchedulingPolicy], change: int) -> None:
        """As a ReplicaSet does, it removes pods that are not ready first, and then the youngest."""
        self._num_gpus += max(0, change)
        for _ in range(change):
            self._start_pod(policies)
        for _ in range(-change):
            if starting := [pod for pod, theirs in self._starting.items() if theirs is policies]:
                del self._starting[starting[-1]]
            else:
                del self._roles[worker := [each for each in self._roles if each.policies is policies][-1]]
                worker.reclaim(self._scenario.notice_s)
            self._num_gpus -= 1

    def _arrive(self, number: int) -> None:
        arrival = self._arrivals[number]
        request = self._open[number] = RequestState(
            str(number),
            Prompt(arrival.prompt_ids()),
            SamplingParams(arrival.output_tokens),
            logs=[ChoiceLog()],
            on_update=partial(self._update, number),
        )
        self._fleet.submit([request])
        self.clock.after(self._scenario.slo.ttft_s, partial(self._check_first_token, number))
        if number + 1 < len(self._arrivals):
            self.clock.at(self._arrivals[number + 1].due_s, partial(self._arrive, number + 1))
        elif arrival.due_s:
            busy_s = sum(worker.device.busy_s for worker in self._prefillers)
            self._prefill_busy = busy_s / arrival.due_s / (self._layout.prefill + self._layout.colocated)

    def _check_first_token(self, number: int) -> None:
        if self._ttfts_s[number] == math.inf:
            self.missed.add(number)

    def _update(self, number: int) -> None:
        if (request := self._open.get(number)) is None:
            return
        (log,), elapsed_s = request.logs, self.clock.now_s() - self._arrivals[number].due_s
        if log.token_ids and self._ttfts_s[number] == math.inf:
            self._ttfts_s[number] = elapsed_s
            self._cached_tokens += request.cached_tokens or 0
        if request.error is not None:
            self._num_failed += 1
            self.missed.add(number)
        elif not log.finish_reason:
            return
        elif len(log.token_ids) > 1:
            self.tpots_s[number] = (elapsed_s - self._ttfts_s[number]) / (len(log.token_ids) - 1)
            if self.tpots_s[number] > self._scenario.slo.tpot_s:
                self.missed.add(number)
        del self._open[number]
        self._num_left -= 1
