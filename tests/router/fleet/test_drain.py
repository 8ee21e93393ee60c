"""Workers that leave with notice."""

import asyncio

from kvrelay_core.request import Goal, Hint
from tests.router.fleet.rig import colocated, decode, prefill, until


async def test_kv_goes_ahead_while_the_stream_still_runs(rig):
    first, *decodes = await rig.start(prefill(chunk_tokens=2000), decode(), decode())
    request, source = await rig.pause_at(1010, prompt_ids=[5] * 1000)
    (target,) = [worker for worker in decodes if worker is not source]
    target.holds_prefetches, source.draining = True, True
    await until(lambda: target.starts)
    source.length_limit = 1020
    await until(lambda: len(request.logs[0].token_ids) == 20)
    assert not any(message.hand_offs for message in source.messages)

    target.holds_prefetches = False
    await rig.completes(request)
    await until(lambda: not source.is_up)  # it leaves only once its lease was released
    assert [(start.goal, start.hints) for start in target.starts] == [
        (Goal.PREFETCH, (Hint(source.kv_address, 1009),)),
        (Goal.FINISH, (Hint(source.kv_address, 1019),)),
    ]
    assert len(first.starts) == 1


async def test_a_slow_prefetch_does_not_outlast_the_drain(rig):
    workers = await rig.start(colocated(), colocated())
    request, source = await rig.pause_at(1010, prompt_ids=[5] * 1000)
    (target,) = [worker for worker in workers if worker is not source]
    target.holds_prefetches, source.draining = True, True
    await until(lambda: target.starts)
    source.drain_left_s = 1.0
    await rig.completes(request)


async def test_a_move_whose_target_dies_finds_another(rig):
    workers = await rig.start(colocated(), colocated(), colocated())
    request, source = await rig.pause_at(1010, prompt_ids=[5] * 1000)
    others = [worker for worker in workers if worker is not source]
    for worker in others:
        worker.holds_prefetches = True
    source.draining = True
    await until(lambda: any(worker.starts for worker in others))
    victim, survivor = sorted(others, key=lambda worker: not worker.starts)
    victim.crash()
    survivor.holds_prefetches = False
    await rig.completes(request)
    assert survivor.starts[-1].hints == (Hint(source.kv_address, 1009),)


async def test_the_last_worker_finishes_its_streams_but_takes_no_more(rig):
    (worker,) = await rig.start(colocated())
    request, _ = await rig.pause_at(30)
    worker.draining = True
    await rig.until_state("draining", worker)
    assert not rig.fleet.ready
    late = rig.submit()
    await asyncio.sleep(0.3)
    worker.length_limit = None
    await rig.completes(request)
    assert len(worker.starts) == 1
    await until(lambda: not worker.is_up)
    await worker.restart()
    await rig.completes(late)


async def test_what_has_not_begun_on_a_draining_worker_begins_elsewhere(rig):
    *prefills, _ = await rig.start(prefill(), prefill(), decode())
    for worker in prefills:
        worker.stalled_s = 0.1
    request = rig.submit()
    await until(lambda: any(worker.starts for worker in prefills))
    source, other = sorted(prefills, key=lambda worker: not worker.starts)
    source.draining, other.stalled_s = True, 0.0
    await rig.completes(request)
    assert source.generated_tokens == 0


async def test_when_both_roles_drain_a_prompt_under_way_is_still_answered(rig):
    workers = await rig.start(prefill(), decode())
    workers[0].length_limit = 1
    request = rig.submit()
    await until(lambda: any(entry["running"] for entry in rig.fleet.workers()))
    for worker in workers:
        worker.draining = True
    await until(lambda: not rig.fleet.ready)
    workers[0].length_limit = None
    await rig.completes(request)


async def test_the_last_worker_of_the_old_weights_takes_the_rest_of_its_calls(rig):
    old, new = colocated(max_num_seqs=2), colocated(pairing={"weights": "new"})
    await rig.start(old, new, absent=[new], recovery_timeout_s=0.1)
    old.length_limit = 25
    requests = rig.submit_job([[number] * 20 for number in range(4)], n=2)
    await until(lambda: len(requests[0].logs[0].token_ids) == 5)
    await new.start()
    await rig.until_state("ready", new)
    old.draining = True
    await rig.until_state("draining", old)
    old.length_limit = None
    await rig.completes(*requests)
    assert not new.starts
