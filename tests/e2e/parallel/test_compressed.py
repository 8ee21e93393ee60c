"""DeepSeek-V4's pages and rings move between workers that are sharded differently."""

import pytest

from testing.deepseek_v4 import as_published
from testing.servers import serve
from testing.traffic import assert_greedy_at_once, counting, mixed_prompts, undisturbed


@pytest.mark.slow
@pytest.mark.parametrize("speculation", ["auto", "mtp:2"])
def test_hand_off_from_tensor_ranks_to_pipeline_stages(checkpoint, oracle, tmp_path, speculation):
    saved = checkpoint("deepseek_v4")
    flags = "--device=cpu", "--max-num-batched-tokens=64", "--max-num-seqs=8", f"--speculate={speculation}"
    # The first stage has only a window, and so no pages.
    layout = "--pipeline-layers=1,2", "--prefill-pipeline-parallel-size=1", "--prefill-tensor-parallel-size=2"
    with (
        serve(as_published(saved, tmp_path), *flags, *layout) as server,
        undisturbed(server),
        counting(server) as growth,
    ):
        assert_greedy_at_once(server, oracle(saved), mixed_prompts(6), 36)
    assert growth["decode", "prefilled_tokens"] == 0
    assert growth["decode", "received_tokens"] > 0
