"""A real mixture of experts. Its two workers need 12 GB, so transformers runs only after they have gone."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from testing.servers import Cluster
from testing.traffic import PAGE_SIZE

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
BYTES_PER_TOKEN = 98_304
MAX_TOKENS = 48
TOPICS = ["the capital of France", "why the sky is blue", "a Python loop", "17 times 23", "tides", "chess"]


def pool(num_tokens):
    size = f"--kv-cache-size={num_tokens * BYTES_PER_TOKEN}"
    return "--device=cpu", f"--block-size={PAGE_SIZE}", size, "--cpu-cache-size=0"


@pytest.mark.slow
def test_streams_that_are_preempted_and_lose_their_worker_give_transformers_tokens():
    from testing.oracle import Oracle

    system = {"role": "system", "content": "Be thorough."}  # the default one holds today's date
    chats = [[system, {"role": "user", "content": f"Tell me about {topic}."}] for topic in TOPICS]
    with Cluster(MODEL) as cluster, ThreadPoolExecutor(len(chats)) as threads:
        prefill = cluster.worker("prefill", *pool(1024)).wait_ready()  # it downloads the model
        decode = cluster.worker("decode", *pool(192))
        router = cluster.router(prefill, decode).wait_ready()

        def answer(chat):
            events = router.stream(
                "/v1/chat/completions", messages=chat, max_tokens=MAX_TOKENS, ignore_eos=True
            )
            return [token_id for event in events for token_id in event["choices"][0].get("token_ids") or []]

        answers = threads.map(answer, chats)
        router.wait_for(lambda: router.total("preemptions", "decode"), "a preemption")
        decode.kill()
        outputs = list(answers)
        router.wait_idle()
        assert router.total("generated_tokens", "prefill") > len(chats), "no stream outlived its worker"

    oracle = Oracle(MODEL)
    for chat, output in zip(chats, outputs, strict=True):
        assert len(output) == MAX_TOKENS
        oracle.assert_greedy(oracle.chat_prompt(chat), output)
    assert "Paris" in oracle.tokenizer.decode(outputs[0])
