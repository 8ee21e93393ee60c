"""GLM-5.1 in FP8, with tensor parallelism, three MTP drafts and CPU offload."""

import pytest

from kvrelay_engine.pool_memory import describe
from testing.checkpoints import random_prompt
from testing.model_steps import load
from testing.mtp import add_mtp
from testing.quantised import quantise
from testing.servers import serve
from tests.e2e.scenarios.checks import SCALES, Reply, SingleProcess, run_losing_a_rank, run_undisturbed

SHAPE = {
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "index_head_dim": 64,
    "max_position_embeddings": 202_752,
}


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("full", SCALES)
def test_unequal_pages_are_offloaded_and_restored_during_preemptions(checkpoint, tmp_path, full):
    plain = add_mtp(checkpoint("glm_moe_dsa", **SHAPE), tmp_path / "mtp")
    folder, _ = quantise(plain, tmp_path, "fp8", size=16, keep="eh_proj|lm_head|weights_proj")
    assert len({describe(spec, 16).page_bytes for spec in load(folder).cache_specs}) == 2
    flags = f"-tp={8 if full else 2}", "--speculate=mtp:3", "--kv-cache-size=512KiB", "--cpu-cache-size=16MiB"

    with serve(folder, "--device=cpu", "--colocate", *flags) as server:
        replies = run_undisturbed(server, [Reply(random_prompt(40, seed), 100) for seed in range(6)])
        assert server.total("preemptions") > 0
        assert server.total("restored_tokens") > 0
        assert 0 < server.total("accepted_tokens") < server.total("drafted_tokens")

        replies += run_losing_a_rank(
            server, [Reply(random_prompt(41, seed), 40) for seed in range(3)], rank=1
        )
    # The model's output leans only a little on its KV, so that drafts can be right.
    SingleProcess(folder, tolerance=1e-4).assert_same(replies)
