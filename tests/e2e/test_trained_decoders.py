"""Trained models that have no native family. SmolLM3 takes 13 GB, so transformers runs after it has gone."""

import pytest

from testing.servers import Cluster

MAX_TOKENS = 10
CHAT = [
    {"role": "system", "content": "Be brief. /no_think /system_override"},  # SmolLM3's own has today's date
    {"role": "user", "content": "What is the capital of France?"},
]


@pytest.mark.slow
@pytest.mark.parametrize("model", ["allenai/OLMo-2-0425-1B-Instruct", "HuggingFaceTB/SmolLM3-3B"])
def test_a_chat_gives_transformers_tokens(model):
    from testing.oracle import Oracle

    flags = "--device=cpu", "--kv-cache-size=256MiB", "--cpu-cache-size=0", "--max-model-len=512"
    with Cluster(model) as cluster:
        worker = cluster.worker("colocated", *flags).wait_ready()  # it downloads the model
        router = cluster.router(worker).wait_ready()
        events = router.stream("/v1/chat/completions", messages=CHAT, max_tokens=MAX_TOKENS)
        output = [token_id for event in events for token_id in event["choices"][0].get("token_ids") or []]
        assert "runs on transformers'" in worker.log

    oracle = Oracle(model)
    oracle.assert_greedy(oracle.chat_prompt(CHAT), output)
    assert "Paris" in oracle.tokenizer.decode(output)
