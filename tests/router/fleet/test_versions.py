"""A worker of an earlier release would ignore the sampling settings that it does not know."""

import pytest

from kvrelay_router.errors import RequestError
from tests.router.fleet.rig import colocated, decode, prefill, until


def earlier(worker):
    worker.sampling_version = 0
    return worker


async def test_it_gets_only_the_sequences_that_it_understands(rig):
    old_prefill, old_decode, *_ = await rig.start(earlier(prefill()), earlier(decode()), prefill(), decode())
    await rig.completes(*(rig.submit(seed=seed, bad_words=((1, 2),)) for seed in range(6)))
    assert old_prefill.starts + old_decode.starts == []
    await rig.completes(*(rig.submit(range(seed, 40)) for seed in range(6)))
    assert old_decode.starts


async def test_a_request_that_none_understands_is_refused_at_once(rig):
    await rig.start(earlier(colocated()))
    with pytest.raises(RequestError, match="earlier release"):
        rig.submit(token_mask=b"\1")


async def test_it_takes_over_no_such_sequence_from_a_dead_worker(rig):
    old, new = await rig.start(earlier(colocated()), colocated(), recovery_timeout_s=0.3)
    new.length_limit = 25
    request = rig.submit(token_mask=b"\1")
    await until(lambda: request.logs[0].token_ids)
    new.crash()
    await until(lambda: request.error)
    assert ("earlier release" in request.error.message, old.starts) == (True, [])
