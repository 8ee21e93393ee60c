"""The real engine, scheduler and CPU tier in this process, since nothing outside it can hold up a swap."""

import asyncio
import threading
import time
from collections import defaultdict

import pytest

from kvrelay_core.config import EngineConfig, ModelSource, TransferConfig
from kvrelay_core.prompt import Prompt
from kvrelay_core.request import Continuation, EndReason, SamplingParams
from kvrelay_core.scheduler.config import SchedulerConfig
from kvrelay_core.scheduler.scheduler import Scheduler
from kvrelay_decode.policy import DecodePolicy
from kvrelay_engine.startup import start_engine
from kvrelay_kv_transfer import open_connectors
from kvrelay_kv_transfer.memory.mover import CpuMover
from kvrelay_rpc.credentials import ClusterCredentials
from testing.traffic import PAGE_SIZE
from tests.e2e.handoff.deployment import PAGE_BYTES, fresh_prompt


class SlowSwaps:
    def __init__(self, folder):
        config = EngineConfig(device="cpu", page_size=PAGE_SIZE, kv_cache_bytes=9 * PAGE_BYTES)
        self._engine = engine = start_engine(ModelSource("tiny", folder, ""), config)
        (self.connector,) = open_connectors(
            TransferConfig(cpu_cache_bytes=1 << 20, timeout_s=600),
            engine.layout,
            engine.pools,
            fingerprint="",
            pairing={},
            credentials=ClusterCredentials(),
            host="127.0.0.1",
            port=0,
            wake=lambda: None,
            compute_s_per_page=lambda: None,
        )
        settings = SchedulerConfig(engine.layout, "", 256, 4, 256, 4, lease_s=30, save_ahead_pages=0)
        self.scheduler = Scheduler(settings, [DecodePolicy()], self.connector)
        self.tokens = defaultdict(list)

    def add(self, name, prompt, max_tokens, priority=0):
        params = SamplingParams(max_tokens, temperature=0)
        self.scheduler.add((name, 0), Continuation(name, Prompt(prompt), params, priority=priority))

    def run_until(self, condition):
        async def run():
            while not condition():
                self.scheduler.cache.poll(time.monotonic())
                if step := self.scheduler.schedule():
                    self._engine.executor.forward(step.plan)
                    self.scheduler.update_from_output(step, await self._engine.executor.sample(None))
                else:
                    await asyncio.sleep(0.001)
                for (name, _), _, token_id in self.scheduler.take_events().tokens:
                    self.tokens[name].append(token_id)

        asyncio.run(asyncio.wait_for(run(), 120))

    def finish(self):
        self.run_until(lambda: not len(self.scheduler) and not self.scheduler.cache.num_pinned)


@pytest.fixture
def gate(monkeypatch):
    """Copies out of the pool begin, but read nothing until `opened` is set."""
    reached, opened, export = threading.Event(), threading.Event(), CpuMover.gather

    def slow_export(*arguments):
        reached.set()
        opened.wait()
        return export(*arguments)

    monkeypatch.setattr(CpuMover, "gather", slow_export)
    yield reached, opened
    opened.set()


def test_a_sequence_is_readmitted_while_its_copy_to_the_cpu_still_runs(checkpoint, oracle, gate):
    reached, opened = gate
    worker, prompt = SlowSwaps(checkpoint()), fresh_prompt(3 * PAGE_SIZE + 3)
    scheduler, (totals,) = worker.scheduler, worker.scheduler.lanes
    whole_pool = len(scheduler.cache.pool.pages) * PAGE_SIZE
    try:
        worker.add("victim", prompt, 40)
        worker.run_until(lambda: len(worker.tokens["victim"]) == 3)
        worker.add("urgent", fresh_prompt(whole_pool), 1, priority=-1)
        worker.run_until(reached.is_set)
        scheduler.end(("urgent", 0), EndReason.CANCELLED)
        worker.run_until(lambda: len(worker.tokens["victim"]) == 40)
        assert (totals.preemptions, totals.prefilled_tokens, scheduler.cache.num_copies) == (
            1,
            len(prompt),
            1,
        )
        oracle(checkpoint()).assert_greedy(prompt, worker.tokens["victim"])

        # What the late copy saved is good too, down to the partial page on which the victim was preempted.
        opened.set()
        worker.add("evictor", fresh_prompt(whole_pool), 1)
        worker.finish()
        worker.add("again", prompt + worker.tokens["victim"][:2], 38)
        worker.finish()
        assert totals.restored_tokens == len(prompt) + 1
        assert worker.tokens["again"] == worker.tokens["victim"][2:]
    finally:
        worker.connector.close(0)
