"""Trained models that have no native family. SmolLM3 takes 13 GB, so transformers runs after it has gone."""

import json

import openai
import pytest

from testing.servers import Cluster

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "The weather in a city.", "parameters": CITY}


def answer(model, question, max_tokens, tools=None):
    """The service's choice, once transformers has confirmed its prompt and each of its tokens."""
    from testing.oracle import Oracle

    messages = [{"role": "user", "content": question}]
    flags = "--device=cpu", "--kv-cache-size=256MiB", "--cpu-cache-size=0", "--max-model-len=512"
    with Cluster(model) as cluster:
        worker = cluster.worker("colocated", *flags).wait_ready()  # it downloads the model
        router = cluster.router(worker).wait_ready()
        reply = openai.OpenAI(base_url=f"{router.url}/v1", api_key="none").chat.completions.create(
            model=model,
            messages=messages,
            tools=tools or openai.omit,
            temperature=0,
            max_tokens=max_tokens,
            extra_body={"enable_thinking": False, "return_token_ids": True},
        )
        assert "runs on transformers'" in worker.log

    oracle = Oracle(model)
    assert reply.prompt_token_ids == oracle.tokenizer.apply_chat_template(
        messages, tools=tools, enable_thinking=False, add_generation_prompt=True, return_dict=False
    )
    oracle.assert_greedy(reply.prompt_token_ids, reply.choices[0].token_ids)
    return reply.choices[0]


def test_olmo_2_answers_with_transformers_tokens():
    choice = answer("allenai/OLMo-2-0425-1B-Instruct", "What is the capital of France?", 10)
    assert "Paris" in choice.message.content


def test_smollm3_calls_a_tool_with_transformers_tokens():
    tools = [{"type": "function", "function": WEATHER}]
    choice = answer("HuggingFaceTB/SmolLM3-3B", "What is the weather in Oslo?", 40, tools)
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
