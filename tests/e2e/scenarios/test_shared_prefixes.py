"""DeepSeek-R1 in w4a16, with tensor and context parallelism, the prefix cache and overlapped steps."""

import pytest

from testing.checkpoints import random_prompt
from testing.quantised import quantise
from testing.servers import serve
from tests.e2e.scenarios.checks import SCALES, Reply, SingleProcess, run_losing_a_rank, run_undisturbed

PREFIXES = [random_prompt(length, seed=7) for length in (0, 37, 64, 131)]


def burst(count, max_tokens):
    prompts = (PREFIXES[index % 4] + random_prompt(1 + index % 23, count + index) for index in range(count))
    return [Reply(prompt, max_tokens + index % 5) for index, prompt in enumerate(prompts)]


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("full", SCALES)
def test_requests_that_share_prefixes_keep_their_own_context(checkpoint, tmp_path, full):
    folder, _ = quantise(checkpoint("deepseek_v3"), tmp_path, "w4a16")
    # The small deployment also reshards, from one prefill rank.
    layout = ("-tp=4", "-dcp=4") if full else ("-tp=2", "-dcp=2", "--prefill-tensor-parallel-size=1")

    with serve(folder, "--device=cpu", "--kv-cache-size=16MiB", "--cpu-cache-size=16MiB", *layout) as server:
        replies = run_undisturbed(server, burst(50, 8))
        if full:
            replies += run_undisturbed(server, burst(129, 24))
        assert sum(reply.cached_tokens >= 32 for reply in replies) >= len(replies) // 2
        assert server.total("received_tokens", "decode") > 0

        replies += run_losing_a_rank(server, burst(128 if full else 12, 60), rank=1)
    SingleProcess(folder).assert_same(replies)
