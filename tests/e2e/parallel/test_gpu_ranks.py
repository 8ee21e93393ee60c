"""NCCL ranks that share one card, with CUDA graphs on. They take turns on it, so all is tiny."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch

from kvrelay_core.config import EngineConfig, ModelSource
from kvrelay_core.request import SamplingParams
from kvrelay_engine.startup import start_engine
from testing.bare_engine import BareEngine
from testing.ranks import Nodes, counted, sharing_a_card
from testing.servers import Cluster
from testing.traffic import at_once
from tests.e2e.handoff.deployment import Stream, fresh_prompt

pytestmark = pytest.mark.gpu

DEVICE = "cuda"
WIDTHS = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 512, "initializer_range": 0.06}
# Every expert is chosen, or rounding would now and then choose another and outweigh all other error.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 128}
FLAGS = (
    *("--max-model-len=512", "--max-num-seqs=4", "--max-num-batched-tokens=32"),
    *("--kv-cache-size=64MiB", "--cpu-cache-size=0", "--kv-transports=tcp"),
)
FORKED = {"count": 1, "command": (sys.executable, str(Path(__file__).with_name("one_card.py")))}
A_NODE_EACH = {"count": 2}
LAYOUTS = {
    "tensor": ("qwen3", {}, "-tp=2", A_NODE_EACH),
    "pipeline": ("qwen3", {}, "-pp=2", A_NODE_EACH),
    "experts": ("qwen3_moe", EXPERTS, "-dp=2 -ep", FORKED),
    "context": ("qwen3", {"num_key_value_heads": 1}, "-tp=2 -dcp=2", FORKED),
    "hybrid": ("qwen3_next", EXPERTS, "-dp=2 -ep --speculate=ngram:2", FORKED),
    "latent": ("deepseek_v3", {"head_dim": 16, "first_k_dense_replace": 2}, "-tp=2 -dcp=2", FORKED),
}


def one_rank(folder):
    limits = {"max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 32}
    config = EngineConfig(DEVICE, "bfloat16", kv_cache_bytes=64 << 20, **limits)
    engine = start_engine(ModelSource("tiny", folder, ""), config)
    return BareEngine(engine.executor, engine.limits, engine.layout)


@pytest.mark.parametrize("kind", LAYOUTS)
def test_ranks_give_one_ranks_logprobs_and_end_together(checkpoint, oracle, kind):
    family, fields, layout, nodes = LAYOUTS[kind]
    folder = checkpoint(family, dtype="bfloat16", **WIDTHS | fields)
    with Cluster(folder) as cluster:
        flags = f"--device={DEVICE}", "--dtype=bfloat16", *FLAGS, *layout.split()
        worker = Nodes(cluster, "colocated", *flags, env_of=sharing_a_card, **nodes)
        server = cluster.router(worker, flags=["--failure-timeout=60"])
        lone = one_rank(folder)
        worker.nodes[0].wait_ready()
        server.wait_ready()

        prompts = [fresh_prompt(length) for length in (3, 20, 75)]
        replies = at_once(lambda p: server.complete(p, max_tokens=8, logprobs=0, ignore_eos=True), prompts)
        ours = torch.tensor([reply["logprobs"]["token_logprobs"] for reply in replies])
        texts = [prompt + reply["token_ids"] for prompt, reply in zip(prompts, replies, strict=True)]
        scored = lone.generate(texts, SamplingParams(max_tokens=1, prompt_logprobs=0))
        single = torch.tensor([[entry.logprob for entry in out.logprobs.values()][-8:] for out in scored])
        exact = torch.tensor([oracle(folder).token_logprobs(text)[-8:] for text in texts])
        difference, rounding = (ours - single).abs().mean(), (single - exact).abs().mean()
        print(f"{kind}: {difference:.4f} from one rank, which is {rounding:.4f} from float32")
        assert difference < 2 * rounding
        assert counted(server, "decode", "padding_tokens") > 0, "only graphs and shared experts pad"

        # With rank 1 stopped, rank 0 waits on the device. Experts' collectives are all inside replays.
        stream = Stream(server, fresh_prompt(5), 500).read(2)
        os.kill(pid := server.workers()[0]["ranks"][1], signal.SIGSTOP)
        server.wait_for(lambda: counted(server, "decode", "stalled_seconds") > 0, "a step to be stuck")
        os.kill(pid, signal.SIGKILL)
        assert worker.nodes[0].wait_exit(timeout_s=20) == 1
        assert "ends with all its ranks" in worker.nodes[0].log
        stream.hang_up()
