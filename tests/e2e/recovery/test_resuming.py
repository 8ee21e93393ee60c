"""An SDK stream whose router is killed, in the middle of a change of weights."""

import pytest

import kvrelay
from testing.checkpoints import random_prompt
from testing.servers import Cluster


@pytest.mark.slow
def test_a_stream_continues_on_the_same_weights_or_fails(checkpoint, oracle):
    prompt, params = random_prompt(20), {"max_tokens": 600, "temperature": 0, "ignore_eos": True}
    with Cluster(checkpoint()) as cluster:
        old = cluster.worker("colocated", "--device=cpu")
        new = cluster.worker("colocated", "--device=cpu", model=checkpoint(seed=1))
        routers = [cluster.router(worker) for worker in (old, new, old)]
        addresses = [router.wait_ready().grpc_address for router in routers]
        with kvrelay.Client(addresses) as client, kvrelay.Client(addresses[:2], retry_timeout=1) as unlucky:
            kept, lost = client.stream(prompt, **params), unlucky.stream(prompt, **params)
            first, _ = next(kept), next(lost)
            routers[0].kill()
            token_ids = [token_id for chunk in (first, *kept) for token_id in chunk.token_ids]
            with pytest.raises(kvrelay.InvalidRequestError, match="other weights"):
                list(lost)
        assert len(token_ids) == params["max_tokens"]
        oracle(checkpoint()).assert_greedy(prompt, token_ids)
        assert routers[1].total("generated_tokens") == 0
        routers[2].wait_idle()


@pytest.mark.slow
def test_a_stream_of_the_release_continues_on_a_new_router(checkpoint, oracle, released):
    prompt, params = random_prompt(20), {"max_tokens": 600, "temperature": 0, "ignore_eos": True}
    with Cluster(checkpoint()) as cluster:
        worker = cluster.worker("colocated", "--device=cpu")
        old, new = cluster.router(worker, env=released), cluster.router(worker)
        with kvrelay.Client([router.wait_ready().grpc_address for router in (old, new)]) as client:
            stream = client.stream(prompt, **params)
            chunks = [next(stream) for _ in range(5)]
            old.kill()
            token_ids = [token_id for chunk in (*chunks, *stream) for token_id in chunk.token_ids]
        assert len(token_ids) == params["max_tokens"]
        oracle(checkpoint()).assert_greedy(prompt, token_ids)
        assert new.total("generated_tokens") > params["max_tokens"]  # it did resume, from the start
        new.wait_idle()
