"""How many drafts a step accepts is a fact about the sequence, wherever its KV has been."""

import asyncio
import functools
from dataclasses import replace

import pytest

from kvrelay_core.prompt import Prompt
from kvrelay_core.request import Continuation, Goal, SamplingParams
from kvrelay_decode.policy import DecodePolicy
from testing.checkpoints import random_prompt
from testing.mtp import PaperMtp
from tests.core.rig import ManualConnector
from tests.engine.speculation.rig import MTP, Rig

NUM_TOKENS = 40
PROMPTS = [random_prompt(length) for length in (37, 21)]


class EagerDecodePolicy(DecodePolicy):
    def headroom_tokens(self, num_running):
        return 0


class Worker(Rig):
    """It saves every idle page to `tier`, which other workers may share."""

    def __init__(self, folder, tier, **options):
        super().__init__(folder, MTP, **options)
        self._connector = ManualConnector(self)
        self._connector.saved = tier
        config = replace(self.scheduler._config, save_ahead_pages=1000)
        self.start_core(config, [EagerDecodePolicy()], self._connector)

    def read(self, page):
        return [slab.clone() for slab in self._slabs(page)]

    def write(self, page, saved):
        for slab, values in zip(self._slabs(page), saved, strict=True):
            slab.copy_(values)

    def run(self, sequences, goal=Goal.FINISH):
        """Extends the sequences. Returns {(prompt's index, length): drafts accepted} for every step."""
        scheduler, accepted = self.scheduler, {}
        for index, token_ids in enumerate(sequences):
            params = SamplingParams(NUM_TOKENS, temperature=0)
            scheduler.add(
                ("", index),
                Continuation(
                    "",
                    Prompt(PROMPTS[index]),
                    params,
                    goal,
                    output_token_ids=token_ids[len(PROMPTS[index]) :],
                ),
            )

        async def compute(step):
            self._executor.forward(step.plan)
            return await self._executor.sample(None)

        while step := self._next_step():
            result = asyncio.run(compute(step))
            for sequence, run in zip(step.decodes, result.token_ids, strict=False):
                if sequence.drafts and len(sequence.token_ids) + MTP.num_drafts <= sequence.max_length:
                    accepted[sequence.id[1], len(sequence.token_ids)] = len(run) - 1
            scheduler.update_from_output(step, result)
            events = scheduler.take_events()
            for (_, index), _, token_id in events.tokens:
                sequences[index].append(token_id)
            for ended in events.ended:
                scheduler.cache.release(ended.id)
        assert not len(scheduler)
        return accepted

    def _next_step(self):
        while not (step := self.scheduler.schedule()) and self._connector.pending:
            self._connector.finish_copies()
            self.scheduler.cache.poll(0.0)
        return step

    def _slabs(self, page):
        layout = self.scheduler._config.layout
        is_snapshot = page >= layout.num_pages
        pools = zip(self.runner.memory.pools, layout.groups, strict=True)
        return [
            pool[page - is_snapshot * layout.num_pages]
            for pool, kind in pools
            if kind.recurrent == is_snapshot
        ]


@pytest.mark.parametrize("family", [pytest.param("glm_moe_dsa", marks=pytest.mark.slow), "qwen3_5"])
def test_every_count_occurs_and_survives_a_prefix_hit_a_hand_off_and_a_swap(with_mtp, oracle, family):
    folder = with_mtp(family)
    paper, worker, expected = PaperMtp(folder), Worker(folder, {}), [list(prompt) for prompt in PROMPTS]

    @functools.cache
    def in_the_paper(index, length):
        return paper.num_accepted(expected[index], length, MTP.num_drafts)

    def check(worker, sequences):
        accepted = worker.run(sequences)
        assert sequences == expected
        assert accepted == {step: in_the_paper(*step) for step in accepted}
        assert set(accepted.values()) == {0, 1, 2, 3}
        return accepted

    cold = check(worker, expected)
    for prompt, token_ids in zip(PROMPTS, expected, strict=True):
        oracle(folder).assert_greedy(prompt, token_ids[len(prompt) :])

    computed = worker.total("prefilled_tokens")
    assert check(worker, [list(prompt) for prompt in PROMPTS]) == cold
    assert worker.total("prefilled_tokens") - computed < computed

    tier, handed_off = {}, [list(prompt) for prompt in PROMPTS]
    Worker(folder, tier).run(handed_off, Goal.HAND_OFF)
    decoder = Worker(folder, tier)
    assert check(decoder, handed_off) == cold
    assert decoder.total("prefilled_tokens") == 0

    tight = Worker(folder, {}, num_pages=7)
    check(tight, [list(prompt) for prompt in PROMPTS])
    assert tight.total("preemptions") > 0
    assert tight.total("restored_tokens") > 0
    assert tight.total("prefilled_tokens") == computed
