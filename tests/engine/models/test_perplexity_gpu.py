"""A trained model on the GPU, against transformers in float32 on the CPU.

pytest -s tests/engine/models/test_perplexity_gpu.py --trained-model FOLDER [--gsm8k FILE]
"""

from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from torch.nn.functional import cross_entropy

from kvrelay_kernels.mode import KernelMode
from testing.model_steps import Steps, load

pytestmark = pytest.mark.gpu

NUM_PROMPTS, PROMPT_TOKENS = 8, 1024
STEP_TOKENS = (PROMPT_TOKENS, 64)  # large and small steps run different kernels


@pytest.fixture(scope="module")
def folder(request):
    if (path := request.config.getoption("--trained-model")) is None:
        pytest.skip("needs --trained-model=FOLDER")
    return Path(path)


@pytest.fixture(scope="module", params=["Python's documentation", "GSM8K"])
def scored(request, folder, oracle):
    """Prompts from a text, and its perplexity on the CPU."""
    if request.param == "GSM8K":
        problems = request.getfixturevalue("gsm8k")[:200]
        parts = [f"Question: {problem['question']}\nAnswer: {problem['answer']}" for problem in problems]
    else:
        parts = [topics[name] for name in sorted(topics)]
    token_ids = oracle(folder).tokenizer("\n\n".join(parts), verbose=False)["input_ids"]
    stride = len(token_ids) // NUM_PROMPTS
    prompts = [token_ids[index * stride :][:PROMPT_TOKENS] for index in range(NUM_PROMPTS)]
    return prompts, perplexity(prompts, oracle(folder).logits)


def perplexity(prompts, logits_of):
    losses = [cross_entropy(logits_of(ids)[:-1], torch.tensor(ids[1:])) for ids in prompts]
    return torch.stack(losses).mean().exp().item()


@pytest.mark.parametrize(("quantization", "allowed"), [(None, 0.005), ("fp8", 0.02)], ids=["bfloat16", "fp8"])
def test_perplexity_stays_near_that_of_float32(folder, scored, quantization, allowed):
    prompts, exact = scored
    model = load(folder, mode=KernelMode.FAST, dtype=torch.bfloat16, device="cuda", quantization=quantization)
    changes = []
    for count in STEP_TOKENS:
        ours = perplexity(prompts, lambda ids, count=count: Steps(model, [ids], "cuda").run([count])[0])
        changes.append(ours / exact - 1)
        print(f"steps of {count}: perplexity {ours:.4f}, against {exact:.4f} ({changes[-1]:+.2%})")
    assert max(map(abs, changes)) < allowed
