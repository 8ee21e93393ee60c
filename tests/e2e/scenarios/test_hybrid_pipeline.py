"""A Qwen3.5 hybrid in GPTQ, with FP8 KV, the prefix cache, three uneven stages and CPU offload."""

import pytest

from testing.checkpoints import build_tokenizer, random_prompt
from testing.quantised import quantise
from testing.ranks import counted
from testing.servers import serve
from tests.e2e.scenarios.checks import SCALES, Reply, SingleProcess, run_losing_a_rank, run_undisturbed

FLAGS = (
    "--device=cpu",
    "--colocate",
    "--pipeline-layers=3,3,2",
    "--kv-cache-dtype=fp8",
    "--cpu-cache-size=64MiB",
)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("full", SCALES)
def test_a_step_that_only_moves_kv_passes_through_every_stage(checkpoint, tmp_path, full):
    plain = checkpoint("qwen3_5", num_hidden_layers=8, max_position_embeddings=16384)
    folder, _ = quantise(plain, tmp_path, "gptq-qwen", keep=r"in_proj_[ab]$|visual")
    prompt = build_tokenizer().encode("x " * (6000 if full else 400))
    single = SingleProcess(folder, tolerance=0.15, kv_cache_dtype="fp8")

    with serve(folder, *FLAGS, f"--kv-cache-size={2560 if full else 400}KiB") as server:
        replies = run_undisturbed(server, [Reply(prompt, 16)])
        # These push the first prompt out of the pool, and it returns from the CPU tier.
        replies += run_undisturbed(
            server, [Reply(random_prompt(len(prompt) // 4 + 99 * i), 24) for i in range(5)]
        )
        replies += run_undisturbed(server, [Reply(prompt, 16)])
        assert replies[-1].cached_tokens > len(prompt) - 32
        assert server.total("restored_tokens") > 0
        assert counted(server, "decode", "steps", kind="kv_only") > 0

        replies += run_losing_a_rank(server, [Reply(prompt, 80), Reply(random_prompt(50), 80)], rank=2)
    single.assert_same(replies)
