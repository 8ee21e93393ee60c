"""Which real workers share KV."""

import pytest

from testing.checkpoints import random_prompt
from testing.traffic import PAGE_SIZE, counting


def test_a_second_turn_reuses_what_decode_generated(deployment, model, oracle):
    router, question = deployment.router, random_prompt(45, seed=2)
    answer = router.complete(question, max_tokens=100, ignore_eos=True)["token_ids"]
    history = [*question, *answer, *random_prompt(10)]
    with counting(router) as growth:
        reply = router.complete(history, max_tokens=10, ignore_eos=True)
    num_reused = (len(question) + len(answer) - 1) // PAGE_SIZE * PAGE_SIZE
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == num_reused
    assert growth["prefill", "prefilled_tokens"] == len(history) - num_reused
    oracle(model).assert_greedy(history, reply["token_ids"])


@pytest.mark.slow
def test_tiers_with_other_weights_or_another_kv_type_are_refused(deployment, cluster, checkpoint):
    other = cluster.worker("decode", "--device=cpu", "--dtype=bfloat16", model=checkpoint(seed=1))
    router = cluster.router(*deployment.with_role("prefill"), other)
    router.wait_for(lambda: "Refusing to pair" in router.log, "the refusal")
    status, reply = router.request("/health")
    assert status == 503
    assert "Start both with the same --dtype and weights." in reply["error"]["message"]
    assert (router.stop(), other.stop()) == (0, 0)
