"""A few layers of Nemotron at their published widths, through the engine in bfloat16 with graphs on."""

import pytest
import torch

from kvrelay_core.config import AUTO_SPECULATION
from kvrelay_core.request import SamplingParams
from testing.checkpoints import random_prompt, write_checkpoint
from testing.mtp import add_mtp
from testing.oracle import Oracle
from tests.engine.models.test_latent_attention_gpu import free_memory
from tests.engine.speculation.rig import MTP
from tests.engine.speculation.test_gpu import assert_some_accepted, no_host_sync, start, watch_compiler

pytestmark = pytest.mark.gpu

_COMMON = {"vocab_size": 8192, "initializer_range": 0.02, "num_attention_heads": 32, "head_dim": 128}
_COMMON |= {"mamba_head_dim": 64, "ssm_state_size": 128, "n_groups": 8, "n_group": 1}
WIDTHS = {
    "nano": _COMMON  # with a quarter of its experts
    | {"layers_block_type": ["linear_attention", "moe", "linear_attention", "full_attention"]}
    | {"hidden_size": 2688, "mamba_num_heads": 64, "n_routed_experts": 32, "num_experts_per_tok": 6}
    | {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712},
    "super": _COMMON  # with experts a seventh as wide
    | {"layers_block_type": ["linear_attention", "full_attention", "moe"], "num_nextn_predict_layers": 1}
    | {"hidden_size": 4096, "mamba_num_heads": 128, "n_routed_experts": 512, "num_experts_per_tok": 22}
    | {"moe_intermediate_size": 384, "moe_shared_expert_intermediate_size": 5376, "moe_latent_size": 1024},
    "dense-4b": _COMMON
    | {"layers_block_type": ["linear_attention", "mlp", "linear_attention", "full_attention"]}
    | {"hidden_size": 3136, "intermediate_size": 12544, "mamba_num_heads": 96, "mamba_head_dim": 80}
    | {"num_attention_heads": 40, "num_key_value_heads": 8},
}


def write(name, folder):
    free_memory()
    with torch.device("cuda"):
        return write_checkpoint(folder, "nemotron_h", dtype="bfloat16", **WIDTHS[name])


@pytest.mark.parametrize("name", WIDTHS)
def test_logprobs_are_as_close_as_transformers_own(tmp_path, monkeypatch, name):
    """The second time, prompts hit their snapshots, and the first answers serve as drafts."""
    folder = write(name, tmp_path)
    engine, compiled = start(folder, AUTO_SPECULATION), watch_compiler(monkeypatch)
    params, checked = SamplingParams(max_tokens=24, temperature=3.0, logprobs=20), []
    for lengths in ([600], [1, 63, 65], range(5, 140, 3)):
        prompts = [random_prompt(length) for length in lengths]
        with no_host_sync():
            for _ in range(2):
                checked += list(zip(prompts, engine.generate(prompts, params), strict=True))[-2:]
    assert compiled == []
    assert any(plan.state_restores for plan in engine.plans)
    assert engine.scheduler.lanes[-1].accepted_tokens > 0

    entries = [entry for _, output in checked for entry in output.logprobs.values()]
    token_ids = torch.tensor([entry.top_token_ids for entry in entries])

    def logprobs(dtype):
        model = Oracle(folder, dtype=dtype, device="cuda")
        each = (model.logprobs(prompt + output.token_ids[:-1], last=24) for prompt, output in checked)
        return torch.cat(list(each)).gather(1, token_ids)

    # Rounding now and then changes a token's experts, so the worst errors say nothing.
    truth = logprobs("float32")
    ours = (torch.tensor([entry.top_logprobs for entry in entries]) - truth).abs().mean()
    theirs = (logprobs("bfloat16") - truth).abs().mean()
    print(f"mean error {ours:.4f} / {theirs:.4f}")
    assert ours < 1.5 * theirs


def test_neither_drafts_nor_the_batch_change_a_bit_of_a_deterministic_output(tmp_path, monkeypatch):
    folder = add_mtp(write("super", tmp_path / "plain"), tmp_path / "mtp", weight_of_layers=None)
    plain, drafting = (start(folder, own, deterministic=True) for own in (None, MTP))
    compiled, prompts = watch_compiler(monkeypatch), [random_prompt(length) for length in range(1, 400, 9)]
    params = [SamplingParams(30, seed, temperature=3.0, logprobs=2) for seed in range(len(prompts))]
    with no_host_sync():
        drafted = drafting.generate(prompts, params)
    assert drafted[-1:] == plain.generate(prompts[-1:], params[-1:])
    assert drafted == plain.generate(prompts, params)
    assert_some_accepted(drafting)
    assert compiled == []
