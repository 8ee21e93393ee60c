"""Models with sliding windows, through real workers: what they hold, move and store."""

import pytest

from testing.checkpoints import SLIDING_WINDOW, random_prompt
from testing.metered_workers import MeteredWorker, transport_flags
from testing.servers import Cluster, serve
from testing.traffic import assert_greedy_at_once, at_once, counting, undisturbed
from tests.e2e.handoff.deployment import fresh_prompt

PAGE_SIZE = 16
ON_THE_CPU = "--device=cpu", f"--block-size={PAGE_SIZE}", "--max-num-batched-tokens=64", "--max-num-seqs=16"
LAYER_PAGE_BYTES = PAGE_SIZE * 2 * 2 * 32 * 4  # of the tiny Gemma 3, which has two windows and a full layer


def test_a_pool_and_a_hand_off_hold_one_layer_of_a_long_prompt_and_the_windows(checkpoint, oracle):
    folder, prompt = checkpoint("gemma3_text"), random_prompt(60 * PAGE_SIZE)
    window_pages = -(-SLIDING_WINDOW // PAGE_SIZE)
    flags = *ON_THE_CPU, f"--kv-cache-size={72 * LAYER_PAGE_BYTES}"  # all three layers would take 180
    with Cluster(folder) as cluster:
        prefill, decode = (MeteredWorker(cluster, role, *flags) for role in ("prefill", "decode"))
        server = cluster.router(prefill, decode).wait_ready()
        with undisturbed(server), counting(server) as growth:
            assert_greedy_at_once(server, oracle(folder), [prompt], 40)
        assert growth["decode", "prefilled_tokens"] == 0
        assert decode.received_bytes("tcp") == (60 + 2 * window_pages) * LAYER_PAGE_BYTES


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "-tp=2 --prefill-tensor-parallel-size=1",
        "--pipeline-layers=1,2 --prefill-pipeline-parallel-size=1 --prefill-tensor-parallel-size=2",
    ],
)
def test_windows_are_resharded_swapped_and_read_from_disk(checkpoint, oracle, tmp_path, layout):
    """Gemma 4's two kinds of layer differ in their heads, and a stage may have no full attention."""
    folder, prompts = checkpoint("gemma4_moe"), [fresh_prompt(60 + length) for length in range(12)]
    flags = *ON_THE_CPU, "--kv-cache-size=192KiB", "--cpu-cache-size=256KiB", f"--disk-cache={tmp_path}"
    with serve(folder, *flags, *layout.split()) as server:
        with undisturbed(server), counting(server) as growth:
            assert_greedy_at_once(server, oracle(folder), prompts, 150)
        assert growth["decode", "preemptions"] > 0
        assert growth["decode", "prefilled_tokens"] == 0
        for prompt in prompts:
            reply = server.complete(prompt := prompt + fresh_prompt(5), max_tokens=8)
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 48
            oracle(folder).assert_greedy(prompt, reply["token_ids"])


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["ipc", "tcp"])
def test_windows_keep_every_bit_through_a_hand_off_and_a_swap_on_a_gpu(checkpoint, oracle, route):
    folder = checkpoint("gemma3_text", dtype="bfloat16", hidden_size=256, head_dim=128, sliding_window=200)
    flags = "--deterministic", "--max-num-seqs=8", "--max-num-batched-tokens=256", *transport_flags(route)
    prompts = [random_prompt(500 + 37 * seed) for seed in range(8)]

    def generate(prompt, salt="alone"):
        return server.complete(prompt, max_tokens=1000, ignore_eos=True, cache_salt=salt)["token_ids"]

    with Cluster(folder) as cluster:
        prefill, decode = (
            MeteredWorker(cluster, role, *flags, "--kv-cache-size=8MiB", "--cpu-cache-size=64MiB")
            for role in ("prefill", "decode")
        )
        server = cluster.router(prefill, decode).wait_ready()
        with undisturbed(server), counting(server) as growth:
            expected = list(map(generate, prompts))
            assert at_once(lambda prompt: generate(prompt, "together"), prompts) == expected
        assert decode.received_bytes(route) > 0
        assert growth["decode", "restored_tokens"] > 0
        assert growth["decode", "prefilled_tokens"] == 0
    # bfloat16 picks a near runner-up at times, while a lost context picks tokens many nats down.
    oracle(folder).assert_greedy(prompts[0], expected[0], tie=1.5)
