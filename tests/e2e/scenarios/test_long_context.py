"""DeepSeek-V3 in FP8, with tensor, context and expert parallelism over two nodes, traced."""

import contextlib

import pytest

from kvrelay_kernels import latent
from kvrelay_kernels.batch import ChunkSpan
from kvrelay_kernels.mode import KernelMode
from testing.checkpoints import random_prompt
from testing.namespaces import two_hosts
from testing.quantised import quantise
from testing.ranks import Nodes, counted
from testing.servers import Cluster, wait_until
from tests.e2e.observability.collector import Collector
from tests.e2e.scenarios.checks import SCALES, Reply, SingleProcess, run_losing_a_rank, run_undisturbed

CONTEXT = 128 * 1024
# A head for each of 16 ranks. One layer, with experts, since each takes minutes over 120k tokens.
WIDE = {
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "num_hidden_layers": 1,
    "first_k_dense_replace": 0,
}


@pytest.mark.timeout(7200)
@pytest.mark.slow
@pytest.mark.parametrize("full", SCALES)
def test_a_long_prompts_context_is_gathered_from_unequal_ranks(checkpoint, tmp_path, full):
    ranks, length, step_tokens = (16, 120_001, 16384) if full else (4, 3301, 1024)
    plain = checkpoint("deepseek_v3", max_position_embeddings=CONTEXT, **(WIDE if full else {}))
    folder, _ = quantise(plain, tmp_path, "fp8", size=16)
    prompt = random_prompt(length)

    with contextlib.ExitStack() as stack:
        hosts = stack.enter_context(two_hosts()) if full else None
        if hosts:
            stack.enter_context(hosts[0].entered())
        collector = stack.enter_context(Collector())
        traced = f"--otlp-traces-endpoint={collector.url}"
        cluster = stack.enter_context(Cluster(folder, host=hosts[0].ip if hosts else "127.0.0.1"))
        layout = f"-tp={ranks}", f"-dcp={ranks}", "-ep", f"--max-num-batched-tokens={step_tokens}"
        sizes = "--kv-cache-size=32MiB", "--cpu-cache-size=0"
        worker = Nodes(cluster, "colocated", "--device=cpu", traced, *layout, *sizes, hosts=hosts)
        server = cluster.router(worker, flags=[traced], env={"KVRELAY_ADMIN_KEY": "key"})
        server.api_key = "key"
        assert len(server.wait_ready().workers()[0]["ranks"]) == ranks

        replies = run_undisturbed(server, [Reply(prompt, 8, echo=True)])
        assert counted(server, "prefill", "steps", kind="prefill") > length // step_tokens >= 3
        last_chunk = ChunkSpan(0, 0, length % step_tokens, length)
        assert (
            len(latent.cut_contexts([last_chunk], 16, latent.select(KernelMode.REFERENCE).piece_tokens)) >= 3
        )
        wait_until(lambda: {span.service for span in collector.spans()} == {"router", "colocated"}, "spans")

        cut = [Reply(prompt, 60), Reply(random_prompt(3), 60)]
        replies += run_losing_a_rank(server, cut, rank=ranks - 1, nodes=worker)
    SingleProcess(folder, max_num_batched_tokens=4096).assert_same(replies)
