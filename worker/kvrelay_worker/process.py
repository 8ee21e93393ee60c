"""A worker's processes, from their start to their exit code."""

import asyncio
import gc
import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import replace

import torch

from kvrelay_core.config import WorkerConfig
from kvrelay_core.errors import StartupError
from kvrelay_core.scheduler.policy import SchedulingPolicy
from kvrelay_engine.distributed.rank_info import RankInfo
from kvrelay_engine.startup import start_engine
from kvrelay_rpc.memory import memory_limit_bytes
from kvrelay_rpc.process import open_tracer, run_process
from kvrelay_worker.ranks.coordinator import RankCoordinator
from kvrelay_worker.ranks.follower import FollowerRank
from kvrelay_worker.ranks.leader import LeaderRank, gather_pids
from kvrelay_worker.ranks.nccl import configure_nccl
from kvrelay_worker.ranks.processes import fork_ranks
from kvrelay_worker.server.probes import Health
from kvrelay_worker.spans import SequenceSpans
from kvrelay_worker.worker import Worker

logger = logging.getLogger(__name__)

# A copy's thread needs the GIL several times a batch of pages, and by default would wait 5 ms each time.
_SWITCH_INTERVAL_S = 0.0005


def run_worker(config: WorkerConfig, policies: Sequence[SchedulingPolicy], health: Health) -> None:
    """Run a worker's ranks. Exits with 0 after a drain and 1 after a fault, or raises StartupError."""
    if config.engine.num_ranks == 1:
        return _run_rank(config, policies, health, None, RankInfo())
    threads = config.engine.cpu_threads or max(1, torch.get_num_threads() // config.ranks_per_node)
    config = replace(config, engine=replace(config.engine, cpu_threads=threads))
    gc.freeze()  # or collections would write to every page that the ranks share
    coordinator = RankCoordinator(config, fork_ranks(config), health)
    try:
        try:
            rank_info = coordinator.join()
            _run_rank(config, policies, health, coordinator, rank_info)
        except StartupError:
            raise
        except Exception:
            coordinator.abort()  # which raises StartupError if another rank's refusal was the cause
    except StartupError as error:
        coordinator.refuse(str(error))
        raise


def _run_rank(
    config: WorkerConfig,
    policies: Sequence[SchedulingPolicy],
    health: Health,
    coordinator: RankCoordinator | None,
    rank_info: RankInfo,
) -> None:
    config = configure_nccl(config, rank_info)
    role = "colocated" if len(policies) > 1 else policies[0].role
    tracer = open_tracer(config.otlp_traces_endpoint, role) if rank_info.rank == 0 else None
    pids = gather_pids(rank_info)
    host_bytes = memory_limit_bytes() // config.ranks_per_node
    engine = start_engine(config.model, config.engine, host_bytes=host_bytes, rank_info=rank_info)

    async def serve(drain: asyncio.Event) -> None:
        rank: Worker | FollowerRank
        if coordinator is not None and coordinator.rank > 0:
            rank = FollowerRank(config, engine, coordinator, health)
        else:
            leader = LeaderRank(config, coordinator, pids) if coordinator else None
            rank = Worker(config, engine, policies, health, SequenceSpans(tracer) if tracer else None, leader)
        gc.freeze()  # or a full collection would walk torch's objects, and stall every stream
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        code = 0
        try:
            await rank.serve(drain)
        except StartupError:
            raise
        except Exception:
            if coordinator is not None:
                coordinator.abort()
            logger.exception("This worker has failed, and exits. Its sequences continue elsewhere.")
            code = 1
        if coordinator is not None:
            coordinator.finish()
        if tracer is not None:
            tracer.close()
        # An orderly exit would wait for threads that may be stuck on the device.
        logging.shutdown()
        os._exit(code)

    run_process(serve)
