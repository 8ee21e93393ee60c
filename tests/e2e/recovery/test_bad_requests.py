"""Requests that break the model or the worker fail alone."""

from concurrent.futures import ThreadPoolExecutor

from testing.checkpoints import TURN_START_ID, random_prompt
from testing.servers import PATIENCE_S, wait_until
from testing.traffic import assert_greedy_at_once, mixed_prompts, undisturbed
from tests.e2e.recovery.deployment import begin, gather
from tests.e2e.recovery.faulty_worker import CRASH_SEED

PROMPT = random_prompt(50)
NEIGHBOUR = {"prompt": PROMPT, "max_tokens": 600, "ignore_eos": True}


def test_non_finite_logits_yield_no_token_and_spoil_nothing(deployment, model, oracle):
    router = deployment.router
    spoilt = {"model": router.model_name, "prompt": [*PROMPT, TURN_START_ID, *PROMPT], "max_tokens": 5}
    with undisturbed(router):
        neighbour = begin(router, **NEIGHBOUR)
        deployment.busy("decode")
        status, reply = router.request("/v1/completions", spoilt)
        assert (status, reply["error"]["code"]) == (500, "non_finite_logits")
        assert deployment.continuations("non_finite") == 1
        # Its KV has left every tier, the healthy pages before the bad token included.
        assert router.complete(PROMPT, max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        oracle(model).assert_greedy(PROMPT, gather(neighbour)[0]["token_ids"])
        assert_greedy_at_once(router, oracle(model), mixed_prompts(12), 20)  # in the pages that held NaN


def test_a_request_that_kills_workers_is_refused_and_its_neighbours_finish(deployment, model, oracle):
    router = deployment.router
    poison = {"model": router.model_name, "prompt": PROMPT, "seed": CRASH_SEED}
    neighbours = [begin(router, **NEIGHBOUR) for _ in range(2)]
    with ThreadPoolExecutor(3) as pool:
        streams = [pool.submit(gather, events) for events in neighbours]
        refusal = pool.submit(router.request, "/v1/completions", poison)

        def all_have_ended():
            deployment.restart_the_dead()
            return all(future.done() for future in (refusal, *streams))

        wait_until(all_have_ended, "the requests to end", PATIENCE_S)
    status, reply = refusal.result()
    assert (status, reply["error"]["code"]) == (422, "request_breaks_workers")
    status, reply = router.request("/v1/completions", poison | {"stream": True})
    assert (status, "refused for another" in reply["error"]["message"]) == (422, True)
    assert sum(worker.log.count("This worker has failed") for worker in deployment.workers) == 4
    for stream in streams:
        assert len(stream.result()[0]["token_ids"]) == NEIGHBOUR["max_tokens"]
        oracle(model).assert_greedy(PROMPT, stream.result()[0]["token_ids"])
