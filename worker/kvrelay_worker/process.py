"""A worker process, from its start to its exit code."""

import asyncio
import gc
import logging
import os
import sys
from collections.abc import Sequence

from kvrelay_core.config import WorkerConfig
from kvrelay_core.errors import StartupError
from kvrelay_core.policy import LanePolicy
from kvrelay_engine.engine import start_engine
from kvrelay_kv_transfer import memory_limit_bytes
from kvrelay_rpc.process import open_tracer, run_process
from kvrelay_worker.probes import Health
from kvrelay_worker.spans import SequenceSpans
from kvrelay_worker.worker import Worker

logger = logging.getLogger(__name__)

# A copy's thread needs the GIL several times a chunk, and by default would wait 5 ms each time.
_SWITCH_INTERVAL_S = 0.0005


def run_worker(config: WorkerConfig, lanes: Sequence[LanePolicy], health: Health) -> None:
    """Exits with 0 after a drain and 1 after a fault. Raises StartupError if it cannot start."""
    tracer = open_tracer(config.otlp_traces_endpoint, "colocated" if len(lanes) > 1 else lanes[0].role)
    engine = start_engine(config.model, config.engine, host_bytes=memory_limit_bytes())

    async def serve(drain: asyncio.Event) -> None:
        worker = Worker(config, engine, lanes, health, SequenceSpans(tracer) if tracer else None)
        gc.freeze()  # or a full collection would walk torch's objects, and stall every stream
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        code = 0
        try:
            await worker.serve(drain)
        except StartupError:
            raise
        except Exception:
            logger.exception("This worker has failed, and exits. Its sequences continue elsewhere.")
            code = 1
        if tracer is not None:
            tracer.close()
        # An orderly exit would wait for threads that may be stuck on the device.
        logging.shutdown()
        os._exit(code)

    run_process(serve)
