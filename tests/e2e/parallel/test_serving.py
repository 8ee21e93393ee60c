"""`kvrelay serve` with a process for each rank, against transformers."""

import json
import os
import signal

import pytest

from testing.ranks import counted, is_running, losing_a_rank
from testing.servers import ipv6_loopback, serve, wait_until
from testing.traffic import assert_greedy_at_once, at_once, counting, mixed_prompts, undisturbed
from tests.e2e.handoff.deployment import Stream, fresh_prompt

SMALL_STEPS = "--device=cpu", "--max-num-batched-tokens=64", "--max-num-seqs=16"


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint("qwen3", num_hidden_layers=3)


@pytest.fixture(scope="module")
def server(folder):
    """Prefill has two tensor ranks. Decode has two uneven stages of two."""
    layout = "-tp=2", "--pipeline-layers=1,2", "--prefill-pipeline-parallel-size=1"
    with serve(folder, *SMALL_STEPS, *layout, host=ipv6_loopback()) as server:
        yield server


def test_every_rank_is_a_process(server):
    pids = [server.workers(role)[0]["ranks"] for role in ("prefill", "decode")]
    assert [len(set(ranks)) for ranks in pids] == [2, 4]
    assert [ranks[0] for ranks in pids] == [server.workers(role)[0]["pid"] for role in ("prefill", "decode")]
    assert all(map(is_running, pids[0] + pids[1]))


def test_hand_off_between_layouts(server, folder, oracle):
    prompts = mixed_prompts(12)
    with undisturbed(server), counting(server) as growth:
        assert_greedy_at_once(server, oracle(folder), prompts, 12)
    assert growth["decode", "prefilled_tokens"] == 0
    assert growth["decode", "received_tokens"] > 0


def test_grammars_mask_the_last_stage(server):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    format_ = {
        "type": "json_schema",
        "json_schema": {"name": "x", "schema": schema | {"additionalProperties": False}},
    }

    def ask(seed):
        return server.complete(
            fresh_prompt(9), max_tokens=200, temperature=1, seed=seed, response_format=format_
        )

    with undisturbed(server):
        replies = at_once(ask, range(4))
    assert all(json.loads(reply["text"]).keys() == {"ok"} for reply in replies)


@pytest.mark.parametrize(
    ("rank", "how"),
    [
        (3, signal.SIGKILL),
        pytest.param(0, signal.SIGKILL, marks=pytest.mark.slow),
        pytest.param(2, signal.SIGSTOP, marks=pytest.mark.slow),
        pytest.param(0, signal.SIGSTOP, marks=pytest.mark.slow),
    ],
)
def test_a_lost_rank_ends_its_group_and_the_stream_goes_on(server, folder, oracle, rank, how):
    stream = Stream(server, fresh_prompt(30), 150).read(5)
    with losing_a_rank(server, "decode", rank, how):
        assert len(stream.read().token_ids) == 150
    oracle(folder).assert_greedy(stream.prompt, stream.token_ids)
    server.wait_idle()


def test_no_rank_outlives_the_supervisor(server):
    pids = [pid for lane in server.workers() for pid in lane["ranks"]]
    os.kill(pids[-1], signal.SIGSTOP)
    server.kill()
    wait_until(lambda: not any(map(is_running, pids)), "every rank to end")


def test_replicas_share_experts(checkpoint, oracle):
    folder = checkpoint("qwen3_moe")
    with serve(folder, *SMALL_STEPS, "-dp=2", "-ep") as server, undisturbed(server):
        with counting(server) as growth:
            assert_greedy_at_once(server, oracle(folder), mixed_prompts(9), 12)
            assert_greedy_at_once(server, oracle(folder), [fresh_prompt(100)], 4)
        assert growth["decode", "prefilled_tokens"] == 0
        for batches in ("unequal", "empty"):
            assert counted(server, None, "uneven_steps", batches=batches) > 0
        assert counted(server, "decode", "padding_tokens") > 0
        assert counted(server, "decode", "eager_steps", reason="no_graphs") > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("llama", "-dp=3 --prefill-data-parallel-size=2"),
        ("qwen3_moe", "-dp=2 -ep -pp=2 -tp=2 --no-async-scheduling --prefill-data-parallel-size=1"),
        ("qwen3_next", "--pipeline-layers=2,1,1 -dp=2 -ep"),  # two stages have no attention
        # From two tensor ranks to two stages, of which the first has no attention.
        ("nemotron_h", "--prefill-tensor-parallel-size=2 -pp=2 --prefill-pipeline-parallel-size=1"),
        ("llama", "-tp=2 -dp=2 --speculate=ngram:3"),
    ],
)
def test_layouts_under_memory_pressure(checkpoint, oracle, family, layout):
    folder = checkpoint(family)
    pool = {"llama": 128, "qwen3_moe": 64, "qwen3_next": 320, "nemotron_h": 160}[family]
    with serve(folder, *SMALL_STEPS, f"--kv-cache-size={pool}KiB", *layout.split()) as server:
        with undisturbed(server), counting(server) as growth:
            assert_greedy_at_once(server, oracle(folder), [fresh_prompt(20 + n) for n in range(16)], 100)
        assert growth["decode", "received_tokens"] > 0
        assert growth["decode", "preemptions"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["-tp=2", "-pp=2"])
def test_sigterm_to_every_rank_moves_the_streams_to_a_peer(folder, oracle, layout):
    with serve(folder, *SMALL_STEPS, layout, "-dp=2", "--decode=2") as server:
        streams = [Stream(server, fresh_prompt(40), 300).read(2) for _ in range(4)]
        leaving = server.wait_for(lambda: [w for w in server.workers("decode") if w["running"]], "work")[0]
        for pid in reversed(leaving["ranks"]):
            os.kill(pid, signal.SIGTERM)
        for stream in streams:
            oracle(folder).assert_greedy(stream.prompt, stream.read().token_ids)
        server.wait_for(lambda: "It exited with code 0" in server.log, "the worker to exit")
        assert not any(map(is_running, leaving["ranks"]))
        assert "ERROR" not in server.log
        assert server.total("prefilled_tokens", "decode") == 0


@pytest.mark.slow
def test_deterministic_ranks_give_the_same_bits_alone_and_in_a_crowd(checkpoint):
    layout = "-tp=2", "-dcp=2", "-dp=2", "-ep", "--deterministic", "--no-enable-prefix-caching", "--colocate"
    prompts = mixed_prompts(6)
    with serve(checkpoint("qwen3_moe", num_key_value_heads=1), *SMALL_STEPS, *layout) as server:

        def logprobs(prompt):
            return server.complete(prompt, max_tokens=6, logprobs=0)["logprobs"]["token_logprobs"]

        assert at_once(logprobs, prompts) == [logprobs(prompt) for prompt in prompts]
