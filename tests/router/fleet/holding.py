"""Fills a rig's workers with sequences that stand still until they are let go."""

import pytest

from tests.router.fleet.rig import colocated, decode, prefill

LAYOUTS = pytest.mark.parametrize("layout", [[colocated], [prefill, decode]], ids=["colocated", "split"])
HELD_AT = 110  # a sequence of LONG stops here, and the rig's usual request never gets so far
LONG = [1] * 100


async def start_holding(rig, layout, **limits):
    workers = await rig.start(*(kind(**limits) for kind in layout))
    for worker in workers:
        worker.length_limit = HELD_AT
    return workers


async def let_go(rig, *requests):
    for worker in rig.workers:
        worker.length_limit = None
    await rig.completes(*requests)


def num_held(*requests):
    return sum(len(log.token_ids) == HELD_AT - len(LONG) for request in requests for log in request.logs)
