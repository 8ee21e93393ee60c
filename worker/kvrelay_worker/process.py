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
from kvrelay_engine.distributed.seat import Seat
from kvrelay_engine.startup import start_engine
from kvrelay_kv_transfer import memory_limit_bytes
from kvrelay_rpc.process import open_tracer, run_process
from kvrelay_worker.ranks.crew import Crew
from kvrelay_worker.ranks.follower import Follower
from kvrelay_worker.ranks.interface import confine_nccl
from kvrelay_worker.ranks.leader import Leader, gather_pids
from kvrelay_worker.ranks.node import fork_ranks
from kvrelay_worker.server.probes import Health
from kvrelay_worker.spans import SequenceSpans
from kvrelay_worker.worker import Worker

logger = logging.getLogger(__name__)

# A copy's thread needs the GIL several times a chunk, and by default would wait 5 ms each time.
_SWITCH_INTERVAL_S = 0.0005


def run_worker(config: WorkerConfig, lanes: Sequence[SchedulingPolicy], health: Health) -> None:
    """Exits with 0 after a drain and 1 after a fault. Raises StartupError if it cannot start."""
    if config.engine.num_ranks == 1:
        return _run_rank(config, lanes, health, None, Seat())
    threads = config.engine.cpu_threads or max(1, torch.get_num_threads() // config.ranks_per_node)
    config = replace(config, engine=replace(config.engine, cpu_threads=threads))
    gc.freeze()  # or collections would write to every page that the ranks share
    crew = Crew(config, fork_ranks(config), health)
    try:
        try:
            seat = crew.join()
            confine_nccl(config, seat.address)
            _run_rank(config, lanes, health, crew, seat)
        except StartupError:
            raise
        except Exception:
            crew.abort()  # which raises StartupError if another rank's refusal was the cause
    except StartupError as error:
        crew.refuse(str(error))
        raise


def _run_rank(
    config: WorkerConfig, lanes: Sequence[SchedulingPolicy], health: Health, crew: Crew | None, seat: Seat
) -> None:
    role = "colocated" if len(lanes) > 1 else lanes[0].role
    tracer = open_tracer(config.otlp_traces_endpoint, role) if seat.rank == 0 else None
    pids = gather_pids(seat)
    host_bytes = memory_limit_bytes() // config.ranks_per_node
    engine = start_engine(config.model, config.engine, host_bytes=host_bytes, seat=seat)

    async def serve(drain: asyncio.Event) -> None:
        rank: Worker | Follower
        if crew is not None and crew.rank > 0:
            rank = Follower(config, engine, crew, health)
        else:
            leader = Leader(config, crew, pids) if crew else None
            rank = Worker(config, engine, lanes, health, SequenceSpans(tracer) if tracer else None, leader)
        gc.freeze()  # or a full collection would walk torch's objects, and stall every stream
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        code = 0
        try:
            await rank.serve(drain)
        except StartupError:
            raise
        except Exception:
            if crew is not None:
                crew.abort()
            logger.exception("This worker has failed, and exits. Its sequences continue elsewhere.")
            code = 1
        if crew is not None:
            crew.finish()
        if tracer is not None:
            tracer.close()
        # An orderly exit would wait for threads that may be stuck on the device.
        logging.shutdown()
        os._exit(code)

    run_process(serve)
