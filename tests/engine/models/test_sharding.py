import pytest
import torch

from kvrelay_core.errors import StartupError
from testing.checkpoints import random_prompt
from testing.meshes import on_ranks
from testing.model_steps import Steps, load


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("yarn", {"tensor_parallel_size": 2}),
        ("qwen3", {"tensor_parallel_size": 4}),  # more ranks than KV heads
        ("llama3", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        ("gpt_oss", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),  # shares of 64 and 96 features
        ("gpt_oss", {"tensor_parallel_size": 4, "context_parallel_size": 2, "expert_parallel": True}),
        ("minimax_m2", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        ("minimax_m2", {"tensor_parallel_size": 4, "expert_parallel": True}),  # two ranks hold each key head
        ("glm4_moe", {"tensor_parallel_size": 4, "expert_parallel": True}),
        ("kimi_k25", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "expert_parallel": True}),
        # An even split would part layer 3 from the indexer that it shares.
        (
            "glm_shared_indexer",
            {"tensor_parallel_size": 2, "context_parallel_size": 2, "pipeline_parallel_size": 2},
        ),
    ],
)
def test_ranks_give_transformers_logits(checkpoint, oracle, family, layout):
    folder, prompts = checkpoint(family), [random_prompt(40), random_prompt(9)]
    results = on_ranks(
        lambda mesh: Steps(load(folder, mesh=mesh), prompts, mesh=mesh).run([17, 1], 3), **layout
    )
    for prompt, logits in zip(prompts, results[-1], strict=True):
        torch.testing.assert_close(logits, oracle(folder).logits(prompt), atol=2e-4, rtol=0)


def test_heads_that_do_not_divide_are_refused(checkpoint):
    folder = checkpoint("llama")
    with pytest.raises(StartupError, match="--tensor-parallel-size that divides 4"):
        on_ranks(lambda mesh: load(folder, mesh=mesh), tensor_parallel_size=3)
