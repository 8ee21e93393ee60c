"""The decode tier's entry point."""

from kvrelay_core.config import WorkerConfig
from kvrelay_decode.policy import DecodePolicy
from kvrelay_worker.probes import Health
from kvrelay_worker.process import run_worker


def run(config: WorkerConfig, health: Health) -> None:
    run_worker(config, [DecodePolicy()], health)
