"""The path of an undisturbed request."""

import asyncio

import pytest

from kvrelay_core.request import Goal, Hint, SamplingParams
from kvrelay_router.fleet import FleetLimits
from kvrelay_router.request import ChoiceLog
from testing.scripted_worker import expected_tokens, logprobs_at
from tests.router.fleet.rig import colocated, decode, prefill, until


async def test_a_choice_goes_from_prefill_to_decode_with_a_hint(rig):
    first, second = await rig.start(prefill(), decode())
    request = rig.submit(range(20), max_tokens=30)
    await rig.completes(request)
    assert [start.goal for start in first.starts] == [Goal.HAND_OFF]
    (start,) = second.starts
    assert (start.goal, len(start.token_ids)) == (Goal.FINISH, 21)
    assert start.hints == (Hint(first.kv_address, 20),)
    assert start.admitted_ns == first.starts[0].admitted_ns
    assert request.logs[0].finish_reason == "length"
    assert request.cached_tokens == 0  # though the decode worker found all of the prompt


async def test_the_lease_is_held_until_decode_has_the_pages(rig):
    first, second = await rig.start(prefill(), decode(max_num_seqs=1))
    second.length_limit = 25
    requests = [rig.submit(seed=seed) for seed in range(2)]
    await until(lambda: len(second.starts) == 2 and len(requests[0].logs[0].token_ids) == 5)
    await until(lambda: len(first.leases) == 1)
    second.length_limit = None
    await rig.completes(*requests)


async def test_a_colocated_worker_takes_the_whole_request(rig):
    (worker,) = await rig.start(colocated())
    await rig.completes(rig.submit())
    assert [start.goal for start in worker.starts] == [Goal.FINISH]
    assert [entry["role"] for entry in rig.fleet.workers()] == ["prefill", "decode"]


async def test_a_request_that_ends_with_its_first_token_never_reaches_decode(rig):
    _, second = await rig.start(prefill(), decode())
    (token_id,) = expected_tokens(range(20), SamplingParams(max_tokens=1))
    short, stopped = rig.submit(max_tokens=1), rig.submit(stop_token_ids=(token_id,))
    await rig.completes(short, stopped)
    assert (short.logs[0].finish_reason, stopped.logs[0].finish_reason) == ("length", "stop")
    assert not second.starts


async def test_siblings_follow_the_first_choice_to_its_prefill_worker(rig):
    *prefills, _ = await rig.start(prefill(), prefill(), decode())
    for worker in prefills:
        worker.length_limit = 1
    request = rig.submit(n=4, prompt_logprobs=0, logprobs=0)
    await until(lambda: any(worker.sequences for worker in prefills))
    assert sum(len(worker.starts) for worker in prefills) == 1
    for worker in prefills:
        worker.length_limit = None
    await rig.completes(request)
    (starts,) = [worker.starts for worker in prefills if worker.starts]
    assert [start.params.prompt_logprobs for start in starts] == [0, None, None, None]
    assert request.prompt_logprobs == [logprobs_at(position) for position in range(1, 20)]
    for log in request.logs:
        assert log.logprobs == [logprobs_at(position) for position in range(20, 50)]


async def test_a_colocated_first_choice_hands_off_to_itself(rig):
    (worker,) = await rig.start(colocated())
    await rig.completes(rig.submit(n=3))
    assert [start.goal for start in worker.starts] == [Goal.HAND_OFF, *[Goal.FINISH] * 3]
    (message,) = [message for message in worker.messages if message.releases]
    assert message.starts[0].continuation.choice == 0


async def test_a_long_prompt_streams_to_decode_one_prefetch_at_a_time(rig):
    first, second = await rig.start(prefill(chunk_tokens=500), decode())
    first.length_limit, second.holds_prefetches = 501, True
    request = rig.submit([7] * 2000)
    await until(lambda: second.starts)
    first.length_limit = 2000
    await until(lambda: [sequence.num_computed for sequence in first.sequences.values()] == [1500])
    await asyncio.sleep(0.1)
    assert len(second.starts) == 1
    second.holds_prefetches = False
    await until(lambda: len(second.starts[-1].token_ids) == 1500)
    first.length_limit = None
    await rig.completes(request)
    assert second.starts[0].hints == (Hint(first.kv_address, 500),)
    assert all(start.goal is Goal.PREFETCH for start in second.starts[:-1])


async def test_a_second_turn_is_pointed_at_the_worker_that_generated_the_first(rig):
    first, *decodes = await rig.start(prefill(), decode(), decode())
    turn = rig.submit(range(40), max_tokens=60)
    await rig.completes(turn)
    (author,) = [worker for worker in decodes if worker.starts]
    history = [*range(40), *turn.logs[0].token_ids, 1, 2, 3]
    await rig.completes(reply := rig.submit(history))
    assert first.starts[-1].hints == (Hint(author.kv_address, 96),)
    assert reply.cached_tokens == 96

    await rig.completes(rig.submit(history, cache_salt="another tenant"))
    assert first.starts[-1].hints == ()
    await rig.fleet.clear_cache()
    assert all(any(message.clear_cache for message in worker.messages) for worker in rig.workers)
    await rig.completes(rig.submit(history))
    assert first.starts[-1].hints == ()


@pytest.mark.parametrize("limit", [{"max_num_seqs": 8}, {"capacity_tokens": 1024}], ids=["rows", "pages"])
async def test_prefill_does_not_run_far_ahead_of_decode(rig, limit):
    first, second = await rig.start(prefill(), decode(**limit))
    second.length_limit = 128
    requests = [rig.submit([seed] * 125, max_tokens=10) for seed in range(40)]
    await until(lambda: len(second.starts) >= 9)
    await asyncio.sleep(0.3)
    assert len(first.starts) <= 10
    assert rig.fleet.num_waiting == 40 - len(first.starts)

    await rig.completes(rig.submit(priority=-1))
    second.length_limit = None
    await rig.completes(*requests)


async def test_load_is_spread_and_a_burst_is_one_message(rig):
    workers = await rig.start(prefill(), prefill(), decode(), decode())
    await rig.completes(*(rig.submit([seed] * 20) for seed in range(20)))
    assert [len(worker.starts) for worker in workers] == [10] * 4
    # A heartbeat that is already due leaves before the last request has been dispatched.
    assert [len(message.starts) for message in workers[0].messages if message.starts] in ([10], [9, 1])


@pytest.mark.parametrize("stage", ["queued", "prefill", "leased", "decode"])
async def test_cancelling_frees_everything(rig, stage):
    first, second = await rig.start(prefill(), decode())
    first.length_limit = 1 if stage == "prefill" else None
    second.length_limit = 25
    second.stalled_s = 0.1 if stage == "leased" else 0
    request = rig.submit(n=2)
    await until(
        {
            "queued": lambda: True,
            "prefill": lambda: first.sequences,
            "leased": lambda: len(second.sequences) == 2,
            "decode": lambda: all(len(log.token_ids) == 5 for log in request.logs),
        }[stage]
    )
    lengths = [len(log.token_ids) for log in request.logs]
    rig.fleet.cancel(request)
    rig.fleet.cancel(request)
    await until(lambda: first.is_idle and second.is_idle)
    assert [len(log.token_ids) for log in request.logs] == lengths


async def test_a_hand_off_that_crosses_a_cancel_is_released(rig):
    first, _ = await rig.start(prefill(before_step=lambda *_: rig.fleet.cancel(request)), decode())
    request = rig.submit()
    await until(lambda: any(message.releases for message in first.messages))
    assert not request.logs[0].token_ids


async def test_stopping_one_choice_leaves_the_others(rig):
    (worker,) = await rig.start(colocated())
    worker.length_limit = 25
    request = rig.submit(n=2)
    await until(lambda: all(len(log.token_ids) == 5 for log in request.logs))
    rig.fleet.stop_choice(request, 0)
    worker.length_limit = None
    await rig.ended(request)
    assert [len(log.token_ids) for log in request.logs] == [5, 30]


async def test_a_resumed_request_continues_only_what_is_unfinished(rig):
    (worker,) = await rig.start(colocated())
    whole = [expected_tokens(range(20), SamplingParams(max_tokens=30), index) for index in range(3)]
    await rig.completes(rig.submit(logs=[ChoiceLog(whole[0]), ChoiceLog(whole[1][:9]), ChoiceLog()]))
    assert {start.choice for start in worker.starts} == {1, 2}
    await rig.completes(rig.submit(logs=[ChoiceLog(whole[0])]))


async def test_a_request_that_a_worker_refuses_fails_alone(rig):
    await rig.start(prefill(capacity_tokens=256), decode(capacity_tokens=128), max_model_len=1000)
    assert rig.fleet.limits() == FleetLimits(max_model_len=1000, capacity_tokens=128)
    too_long, fine = rig.submit([1] * 300), rig.submit()
    await rig.completes(fine)
    await rig.ended(too_long)
    assert too_long.error.status == 400
    assert "--kv-cache-size" in too_long.error.message


async def test_messages_of_any_size_pass_in_both_directions(rig):
    (worker,) = await rig.start(
        colocated(max_model_len=1 << 17, capacity_tokens=1 << 18, chunk_tokens=1 << 17)
    )
    requests = [rig.submit(max_tokens=1, grammar="g" * 600_000) for _ in range(4)]
    scored = rig.submit([7] * 90_000, max_tokens=1, prompt_logprobs=0)
    await rig.completes(*requests, scored)
    # This worker keeps no grammars, so each start carries its own.
    assert [len(start.params.grammar) for start in worker.starts[:4]] == [600_000] * 4
    assert max(message.ByteSize() for message in worker.messages) < 1 << 20
    assert scored.prompt_logprobs == [logprobs_at(position) for position in range(1, 90_000)]
