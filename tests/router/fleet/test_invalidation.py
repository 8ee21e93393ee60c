"""Clearing and purging reach the workers that were away, and never claim more than happened."""

import asyncio

import pytest

from kvrelay_core.request import EndReason
from kvrelay_router.errors import RequestError
from tests.router.fleet.rig import colocated, until


def spoil(worker, sequences):
    for sequence in sequences:
        if sequence.continuation.prompt.cache_salt == "tenant":
            worker.end(sequence, EndReason.NON_FINITE)


def purges_of(worker):
    return [(purge.cache_salt, purge.token_ids) for message in worker.messages for purge in message.purges]


def num_clearings(worker):
    return sum(message.clear_cache for message in worker.messages)


@pytest.mark.parametrize("when", ["before", "during"])
async def test_a_clearing_that_misses_a_worker_fails_and_is_made_up_for(rig, when):
    present, absent = await rig.start(colocated(), colocated())
    absent.frozen = True
    if when == "before":
        await absent.stop()
        await rig.until_state("down", absent)
    clearing = asyncio.create_task(rig.fleet.clear_cache())
    await until(lambda: num_clearings(present))
    await absent.stop()
    with pytest.raises(RequestError, match=f"at {absent.address}. ") as failure:
        await clearing
    assert failure.value.status == 503

    absent.messages.clear()
    await absent.start()
    await until(lambda: num_clearings(absent))
    await rig.fleet.clear_cache()

    await absent.restart()  # it owes nothing now
    absent.messages.clear()
    await rig.until_state("ready", absent)
    await rig.fleet.clear_cache()
    assert num_clearings(absent) == 1


async def test_clearings_that_overlap_all_return(rig):
    """A worker that reads two before it writes gives one answer."""
    (worker,) = await rig.start(colocated(), failure_timeout_s=60)
    worker.frozen, clearings = True, []
    for _ in range(5):
        clearings.append(asyncio.create_task(rig.fleet.clear_cache()))
        await asyncio.sleep(0.02)
    worker.frozen = False
    await until(lambda: all(clearing.done() for clearing in clearings))
    await asyncio.gather(*clearings)
    assert num_clearings(worker) == 2


@pytest.mark.parametrize("kept", ["its process", "a disk", "its memory, by a standby"])
async def test_a_worker_that_was_away_hears_of_a_purge(rig, kept):
    _, absent = await rig.start(colocated(before_step=spoil), colocated(), failure_timeout_s=0.5)
    absent.frozen, absent.has_disk = True, kept == "a disk"
    await rig.until_state("down", absent)
    await rig.completes(rig.submit(cache_salt="tenant"))
    if kept == "its process":
        absent.frozen = False
    else:
        await absent.restart()
    await rig.until_state("ready", absent)
    await rig.fleet.clear_cache()  # it follows any purges
    assert purges_of(absent) == [("tenant", list(range(20)))]


async def test_a_new_worker_replays_no_purge(rig):
    first, new = colocated(before_step=spoil), colocated()
    new.has_disk = True
    await rig.start(first, new, absent=[new])
    await rig.completes(rig.submit(cache_salt="tenant"))
    await new.start()
    await rig.until_state("ready", new)
    await rig.fleet.clear_cache()
    assert (len(purges_of(first)), purges_of(new)) == (1, [])
