"""A real model, fetched by name, as the README serves it."""

import pytest

import kvrelay
from testing.servers import serve
from testing.traffic import LAYOUTS, at_once, undisturbed

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module", params=["split", pytest.param("colocated", marks=pytest.mark.slow)])
def smollm2(request):
    with serve(MODEL, "--device=cpu", *LAYOUTS[request.param]) as server, undisturbed(server):
        yield server


@pytest.mark.parametrize("count", [4, pytest.param(32, marks=pytest.mark.slow)])
def test_gsm8k_problems_at_once(gsm8k, smollm2, oracle, count):
    chats = [[{"role": "user", "content": problem["question"]}] for problem in gsm8k[:count]]
    replies = at_once(lambda chat: smollm2.post("/v1/chat/completions", messages=chat, max_tokens=16), chats)
    reference = oracle(MODEL)
    for chat, reply in zip(chats, replies, strict=True):
        prompt, choice = reference.chat_prompt(chat), reply["choices"][0]
        assert reply["usage"]["prompt_tokens"] == len(prompt)
        reference.assert_greedy(prompt, choice["token_ids"])
        text = reference.tokenizer.decode(choice["token_ids"], skip_special_tokens=True)
        assert choice["message"]["content"] == text


def test_both_clients_stream_the_answer_to_its_end(smollm2, oracle):
    openai = pytest.importorskip("openai")
    assert f"Loading {MODEL} as" in smollm2.log  # by the name as typed, not by its folder in the cache
    reference = oracle(MODEL)
    end = reference.tokenizer.eos_token_id
    expected_ids = reference.greedy(reference.chat_prompt(QUESTION), 32, stop_ids=[end])
    expected = reference.tokenizer.decode(expected_ids, skip_special_tokens=True)
    assert "Paris" in expected

    with openai.OpenAI(base_url=f"{smollm2.url}/v1", api_key="unused") as client:
        chunks = list(
            client.chat.completions.create(model=MODEL, messages=QUESTION, temperature=0, stream=True)
        )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert chunks[-1].choices[0].finish_reason == "stop"

    with kvrelay.Client(smollm2.grpc_address) as client:
        pieces = [chunk.text for chunk in client.stream(reference.chat_prompt(QUESTION), temperature=0)]
    assert len(pieces) > 1
    assert "".join(pieces) == expected
