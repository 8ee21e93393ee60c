"""Random mixtures of everything, in which every request must still end with the right tokens."""

import asyncio
import random

import pytest

from tests.router.fleet.rig import colocated, decode, prefill


@pytest.mark.parametrize("seed", range(3))
async def test_nothing_is_lost_or_leaked(rig, seed):
    rng = random.Random(seed)
    layout = [[prefill, prefill, decode, decode], [colocated] * 2, [prefill, decode, colocated]][seed % 3]
    workers = await rig.start(*(kind(max_num_seqs=8, chunk_tokens=300, step_s=0.003) for kind in layout))
    requests = []
    for _ in range(12):
        for _ in range(15):
            await asyncio.sleep(rng.uniform(0, 0.01))
            prompt_ids = [rng.randrange(3)] * rng.choice([1, 16, 100, 1000])
            params = {
                "max_tokens": rng.choice([1, 2, 40]),
                "stop_token_ids": (7,),
                "seed": rng.getrandbits(64),
            }
            requests.append(rig.submit(prompt_ids, n=rng.choice([1, 1, 3]), **params))
            if rng.random() < 0.1:
                rig.fleet.cancel(requests.pop(rng.randrange(len(requests))))
        worker = rng.choice(workers)
        if rng.random() < 0.5:
            worker.draining = True
            await asyncio.sleep(rng.uniform(0, 0.1))
        await worker.restart()
        await rig.until_state("ready", worker)
    await rig.completes(*requests)
