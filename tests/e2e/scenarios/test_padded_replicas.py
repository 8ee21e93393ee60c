"""Qwen3-Next with tensor, data and expert parallelism. Graphs need a GPU: see test_gpu_ranks.py."""

import pytest

from testing.checkpoints import random_prompt
from testing.ranks import counted
from testing.servers import serve
from tests.e2e.scenarios.checks import SCALES, Reply, SingleProcess, run_losing_a_rank, run_undisturbed

# Two experts tie within 1e-6 in this prompt. Rounding picks one, which moves the whole reply's logprobs.
TIED_SEED = 156


@pytest.mark.timeout(3600)
@pytest.mark.slow
@pytest.mark.parametrize("full", SCALES)
def test_replicas_with_unequal_batches_are_padded_to_one_shape(checkpoint, full):
    folder = checkpoint("qwen3_next", max_position_embeddings=4096)
    layout = f"-tp={4 if full else 1}", "-dp=2", "-ep"
    long = [Reply(random_prompt(2048 if full else 200, seed), 1024 if full else 30) for seed in range(5)]
    # As long as GSM8K's questions.
    seeds = [seed for seed in range(281 if full else 15) if seed != TIED_SEED]
    many = [Reply(random_prompt(40 + seed * 7 % 160, seed), 4 + seed % 20) for seed in seeds]

    with serve(folder, "--device=cpu", "--colocate", "--kv-cache-size=64MiB", *layout) as server:
        replies = run_undisturbed(server, long + many)
        replies += run_undisturbed(server, [Reply(random_prompt(33), 8)])
        assert counted(server, "decode", "padding_tokens") > 0
        assert counted(server, "decode", "uneven_steps", batches="unequal") > 0
        assert counted(server, "decode", "uneven_steps", batches="empty") > 0

        replies += run_losing_a_rank(
            server, [Reply(random_prompt(70, seed), 60) for seed in range(5)], rank=-1
        )
    SingleProcess(folder).assert_same(replies)
