"""What rank 0 makes of the other ranks' reports on a step."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from kvrelay_core.config import EngineConfig
from kvrelay_core.scheduler.output import ModelRunnerOutput, SchedulerOutput
from kvrelay_engine.sampling import GrammarMasks
from kvrelay_worker.ranks import messages
from kvrelay_worker.ranks.leader import RanksDiverged, ReplicaExecutor, ranks_of, report

CONFIG = EngineConfig(tensor_parallel_size=2, pipeline_parallel_size=2, data_parallel_size=2)


def run_step(reports, masks=None):
    """On the second replica: ranks 4 and 5, then the last stage's 6 and 7. Returns what each was sent too."""
    sent = {}

    def send(ranks, message):
        for rank in ranks:
            sent.setdefault(rank, []).append(messages.decode(messages.encode(message)))

    async def run():
        executor = ReplicaExecutor(CONFIG, ranks_of(CONFIG, 1), SimpleNamespace(send=send), own=None)
        executor.forward(SchedulerOutput(decode_rows=[3]))
        future = executor.sample(masks)
        for rank, token_ids in reports.items():
            assert not future.done()
            executor.step_ended(rank, report(CONFIG, rank, ModelRunnerOutput(token_ids)))
        return future.result()

    return asyncio.run(run()), sent


def test_a_step_ends_with_its_last_rank_and_has_the_last_stages_tokens():
    bitmask = np.array([[-1, 5]], np.int32)
    result, sent = run_step({6: [[9]], 7: [[9]], 4: [], 5: []}, GrammarMasks([0], bitmask))
    assert result.token_ids == [[9]]
    assert [sent[rank][0].plan.decode_rows for rank in sorted(sent)] == [[3]] * 4
    assert {rank for rank, (_, sample) in sent.items() if sample.masks} == {6, 7}
    assert np.array_equal(sent[7][1].masks.bitmask, bitmask)


def test_tensor_ranks_that_draw_different_tokens_end_the_worker():
    with pytest.raises(RanksDiverged):
        run_step({4: [], 5: [], 6: [[9]], 7: [[8]]})
