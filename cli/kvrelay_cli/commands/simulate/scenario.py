"""What is simulated."""

from dataclasses import dataclass

from kvrelay_cli.commands.bench.loads import TRACE_PIECE_TOKENS
from kvrelay_cli.commands.simulate.step_costs import StepCosts
from kvrelay_core.config import RolesMode, RoutingName

PAGE_SIZE = TRACE_PIECE_TOKENS  # a trace says nothing finer about prefixes


@dataclass(frozen=True, slots=True)
class Layout:
    """Workers of one GPU each."""

    prefill: int = 0
    decode: int = 0
    colocated: int = 0

    @property
    def num_gpus(self) -> int:
        return self.prefill + self.decode + self.colocated

    def __str__(self) -> str:
        return (
            f"{self.colocated} colocated"
            if self.colocated
            else f"{self.prefill} prefill + {self.decode} decode"
        )


@dataclass(frozen=True, slots=True)
class Slo:
    ttft_s: float
    tpot_s: float
    share: float  # of the requests, which must meet both


@dataclass(frozen=True, slots=True)
class ScalingRule:
    """A ScaledObject for each kind of worker. The defaults are those of docs/guides/autoscaling.md."""

    max_workers: int
    threshold: float = 0.7  # the needed workers for each pod
    down_window_s: float = 300.0


@dataclass(frozen=True, slots=True)
class Scenario:
    costs: StepCosts
    slo: Slo
    gpu_tokens: int
    cpu_tokens: int
    kv_bytes_per_token: int
    link_bytes_per_s: float  # for each worker, in each direction
    routing: RoutingName = "cost"
    roles: RolesMode = "fixed"
    skip_prefill_below: int = 0
    reclaims_per_hour: float = 0.0  # for each worker
    notice_s: float = 25.0
    replacement_s: float = 120.0
    scaling: ScalingRule | None = None  # its new workers take replacement_s too
    seed: int = 0
