import shutil

import pytest
import torch
from safetensors.torch import save_file

from kvrelay_core.errors import StartupError
from kvrelay_kernels.mode import KernelMode
from testing.checkpoints import random_prompt
from testing.meshes import on_ranks
from testing.model_steps import Steps, load

PROMPTS = [random_prompt(40), random_prompt(9)]
SPLIT_EXPERTS = {"tensor_parallel_size": 2}
WHOLE_EXPERTS = {"tensor_parallel_size": 2, "expert_parallel": True}
REPLICAS = {"tensor_parallel_size": 2, "data_parallel_size": 2, "expert_parallel": True}


def assert_matches(results, oracle, prompts=PROMPTS):
    for prompt, logits in zip(prompts, results, strict=True):
        torch.testing.assert_close(logits, oracle.logits(prompt), atol=2e-4, rtol=0)


@pytest.mark.parametrize("layout", [SPLIT_EXPERTS, WHOLE_EXPERTS], ids=["split", "whole"])
@pytest.mark.parametrize("family", ["granitemoe", "qwen3_next"])
def test_tensor_ranks_give_transformers_logits(checkpoint, oracle, family, layout):
    folder = checkpoint(family)
    results = on_ranks(lambda mesh: Steps(load(folder, mesh=mesh), PROMPTS).run([17, 1], 3), **layout)
    assert_matches(results[-1], oracle(folder))


@torch.inference_mode()
def run_replica(model, prompt, chunk, num_steps, step_tokens):
    """Every replica's steps have one shape, however little it has to do. Padding tokens are NaN."""
    steps, logits = Steps(model, [prompt]), []
    for _ in range(num_steps):
        count = min(chunk, len(prompt) - steps.lengths[0])
        batch, _ = steps.next_batch([count], step_tokens - count)
        hidden = model.model.embed_tokens(batch.token_ids).hidden
        hidden[count:] = torch.nan
        logits.append(model.logits(model(batch, steps.cache, hidden))[:count])
    return torch.cat(logits)


@pytest.mark.parametrize("family", ["granitemoe", "deepseek_v3", "qwen3_next"])
def test_replicas_with_unequal_and_empty_steps_give_transformers_logits(checkpoint, oracle, family):
    folder = checkpoint(family)

    def work(mesh):
        replica = mesh.data.rank
        return run_replica(load(folder, mesh=mesh), PROMPTS[replica], (11, 5)[replica], 4, step_tokens=11)

    assert_matches(on_ranks(work, **REPLICAS)[1::2], oracle(folder))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_triton_kernels_give_transformers_logits(checkpoint, oracle):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    folder, prompts = checkpoint("qwen3_moe"), [random_prompt(7)]
    model = load(folder, mode=KernelMode.FAST, device=device)
    assert_matches(Steps(model, prompts, device).run([6], padding=1), oracle(folder), prompts)


def test_deterministic_logits_ignore_the_replica_and_the_step(checkpoint):
    folder = checkpoint("qwen3_moe")

    def work(mesh):
        model = load(folder, mesh=mesh, mode=KernelMode.REFERENCE_DETERMINISTIC)
        chunk = (7, 3)[mesh.data.rank]
        return [run_replica(model, PROMPTS[1], chunk, 3, step_tokens) for step_tokens in (7, 40)]

    first, *others = (logits for rank in on_ranks(work, **REPLICAS, deterministic=True) for logits in rank)
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("family", ["qwen3_moe", "granitemoe"])
def test_tensors_load_under_the_names_that_transformers_keeps_in_memory(checkpoint, oracle, tmp_path, family):
    folder = checkpoint(family)
    shutil.copy(folder / "config.json", tmp_path)
    tensors = oracle(folder).model.state_dict()
    assert any(name.endswith("experts.gate_up_proj") for name in tensors)
    save_file(tensors, tmp_path / "model.safetensors")
    assert_matches(Steps(load(tmp_path), PROMPTS).run([40, 9]), oracle(folder))


def test_dense_layers_and_weights_that_are_not_normalised(checkpoint, oracle):
    options = {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
    folder = checkpoint("qwen3_moe", norm_topk_prob=False, **options)
    assert_matches(Steps(load(folder), PROMPTS).run([40, 9]), oracle(folder))


def test_experts_that_do_not_divide_are_refused(checkpoint):
    folder = checkpoint("qwen3_moe")
    with pytest.raises(StartupError, match="8 experts cannot be shared equally among 3"):
        on_ranks(lambda mesh: load(folder, mesh=mesh), data_parallel_size=3, expert_parallel=True)


def test_more_choices_than_experts_are_refused(checkpoint):
    with pytest.raises(StartupError, match="num_experts_per_tok is 9"):
        load(checkpoint("qwen3_moe"), num_experts_per_tok=9)
