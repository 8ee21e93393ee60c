"""What KEDA and its HorizontalPodAutoscaler do with the queries of docs/guides/autoscaling.md."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from statistics import fmean

from kvrelay_cli.commands.simulate.clock import VirtualClock
from kvrelay_cli.commands.simulate.scenario import ScalingRule
from kvrelay_core.request import Role
from kvrelay_router.fleet import Fleet

_PERIOD_S = 15.0  # of scrapes, and of the autoscaler's decisions
_AVERAGED_S = 60.0
_CLEAR_BACKLOG_S = 60.0
_TOLERANCE = 0.1
_DOWN_PERIOD_S = 60.0  # for one pod


class Autoscaler:
    """Scales the workers that start with these roles. The rule does not know how many of them are ready."""

    def __init__(
        self,
        rule: ScalingRule,
        works: Sequence[Role],
        num_pods: int,
        fleet: Fleet,
        clock: VirtualClock,
        scale: Callable[[int], None],  # by so many pods
    ) -> None:
        self._rule = rule
        self._works = works
        self._num_pods = num_pods
        self._fleet = fleet
        self._clock = clock
        self._scale = scale
        self._samples: deque[float] = deque(maxlen=round(_AVERAGED_S / _PERIOD_S))
        self._wishes = deque([num_pods], maxlen=1 + int(rule.down_window_s / _PERIOD_S))
        self._shrunk_s = -math.inf

    def start(self) -> None:
        self._clock.after(_PERIOD_S, self._decide)

    def _decide(self) -> None:
        self.start()
        load, pods, now_s = self._fleet.load(), self._num_pods, self._clock.now_s()
        needed = {
            Role.PREFILL: load.prefill_workers + load.backlog_s / _CLEAR_BACKLOG_S,
            Role.DECODE: load.decode_workers,
        }
        self._samples.append(sum(needed[work] for work in self._works))
        wish = fmean(self._samples) / self._rule.threshold
        self._wishes.append(pods if abs(wish / pods - 1) <= _TOLERANCE else max(1, math.ceil(wish)))
        if self._wishes[-1] > pods:
            self._num_pods = max(pods, min(self._wishes[-1], max(2 * pods, pods + 4), self._rule.max_workers))
        elif max(self._wishes) < pods and now_s - self._shrunk_s >= _DOWN_PERIOD_S:
            self._num_pods, self._shrunk_s = pods - 1, now_s
        self._scale(self._num_pods - pods)
