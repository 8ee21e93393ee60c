"""What rank 0 does for the other ranks."""

import asyncio
import os
from collections.abc import Sequence

from kvrelay_core.config import WorkerConfig
from kvrelay_engine.distributed.seat import Seat
from kvrelay_engine.executor import Executor
from kvrelay_kv_transfer import RankHub
from kvrelay_worker.ranks.crew import Crew
from kvrelay_worker.ranks.executor import ReplicaExecutor, ranks_of
from kvrelay_worker.ranks.messages import Announce, Drain, Message, StepEnded
from kvrelay_worker.server.probes import Phase

HUB_PORT = "the connector's port"


def gather_pids(seat: Seat) -> list[int]:
    return seat.gather("pid", os.getpid(), int)


class Leader:
    def __init__(self, config: WorkerConfig, crew: Crew, pids: list[int]) -> None:
        self._engine = engine = config.engine
        self._crew = crew
        self._executor_of: dict[int, ReplicaExecutor] = {}  # by rank
        self.pids = pids
        self.hub = RankHub(
            crew.leader_address,
            num_ranks=engine.num_ranks,
            num_replicas=engine.data_parallel_size,
            on_lost=crew.lose,
        )
        crew.board.post(HUB_PORT, str(self.hub.port).encode())

    def executors(self, own: Executor) -> Sequence[Executor]:
        """One for each replica."""
        engine = self._engine
        executors = [
            ReplicaExecutor(engine, ranks_of(engine, replica), self._crew, own)
            for replica in range(engine.data_parallel_size)
        ]
        self._executor_of = {rank: executor for executor in executors for rank in executor.ranks}
        return executors

    def listen(self, drain: asyncio.Event) -> None:
        def handle(rank: int, message: Message) -> None:
            if isinstance(message, StepEnded):
                self._executor_of[rank].step_ended(rank, message)
            elif isinstance(message, Drain):
                drain.set()

        self._crew.listen(handle)

    def announce(self, phase: Phase) -> None:
        self._crew.broadcast(Announce(phase))
