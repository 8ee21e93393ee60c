"""A prefill worker's entry point."""

from kvrelay_core.config import WorkerConfig
from kvrelay_prefill.policy import PrefillPolicy
from kvrelay_worker.process import run_worker
from kvrelay_worker.server.probes import Probes


def run(config: WorkerConfig, probes: Probes) -> None:
    run_worker(config, [PrefillPolicy()], probes)
