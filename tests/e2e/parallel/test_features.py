"""What a request can ask for, all at once and under memory pressure, against a worker of one rank."""

import os
import signal

import pytest

from testing.checkpoints import random_prompt
from testing.mtp import add_mtp
from testing.servers import serve
from testing.traffic import at_once, undisturbed
from tests.e2e.handoff.deployment import Stream, fresh_prompt

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

FLAGS = "--device=cpu", "--max-num-batched-tokens=64", "--max-num-seqs=8"
SCHEMA = {"type": "array", "items": {"type": "boolean"}, "minItems": 8}
KINDS = [
    {"n": 3, "temperature": 1, "top_k": 20, "ignore_eos": True},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}, "n": 2},
    {"echo": True, "ignore_eos": True},
    {"presence_penalty": 1, "repetition_penalty": 1.3, "logit_bias": {"9": 2}, "min_tokens": 50},
    {"temperature": 0.7, "top_p": 0.9, "min_p": 0.01, "stop_token_ids": [11, 12]},
    {"logit_bias": {"20": 100, "21": 100, "22": 100}},  # soon repeats a pair, so that n-grams draft
]
REQUESTS = [
    {"prompt": random_prompt(3 + 11 * index, index), "max_tokens": 60, "seed": index, "logprobs": 2, **kind}
    for index, kind in enumerate(KINDS * 2)
]


def answers(server):
    return at_once(lambda request: server.post("/v1/completions", **request)["choices"], REQUESTS)


@pytest.fixture(scope="module")
def folder(checkpoint, tmp_path_factory):
    return add_mtp(checkpoint("qwen3_next"), tmp_path_factory.mktemp("mtp"))


@pytest.fixture(scope="module")
def expected(folder):
    with serve(folder, *FLAGS, "--colocate") as server:
        return answers(server)


@pytest.mark.parametrize(
    "layout",
    [
        "-dp=2 -pp=2 --prefill-pipeline-parallel-size=1",
        "-dp=2 -ep --speculate=mtp:2 --colocate",
        "-dp=2 -ep --speculate=ngram:2 --colocate",
        "-pp=2 --speculate=suffix:3 --colocate",
        "-pp=2 --speculate=mtp:2 --prefill-pipeline-parallel-size=1",
    ],
)
def test_every_kind_of_request_gets_one_ranks_answer(folder, expected, layout):
    with serve(folder, *FLAGS, "--kv-cache-size=320KiB", *layout.split()) as server, undisturbed(server):
        abandoned = [Stream(server, fresh_prompt(20), 180).read(2) for _ in range(2)]
        for stream in abandoned:
            stream.hang_up()
        for choices, references in zip(answers(server), expected, strict=True):
            for choice, reference in zip(choices, references, strict=True):
                assert choice["token_ids"] == reference["token_ids"]
                ours, theirs = (each["logprobs"]["token_logprobs"][1:] for each in (choice, reference))
                assert ours == pytest.approx(theirs, abs=1e-3)
        # Replicas verify drafts only when all that decode would, which is certain for a request alone.
        (alone,) = server.post("/v1/completions", **REQUESTS[-1])["choices"]
        assert alone["token_ids"] == expected[-1][0]["token_ids"]
        server.wait_idle()
        assert server.total("preemptions") > 0
        assert server.total("drafted_tokens") > 0 or "speculate" not in layout


def test_a_drained_group_leaves_every_ranks_pages_on_disk(checkpoint, oracle, tmp_path):
    folder, prompts = checkpoint("qwen3_next"), [fresh_prompt(150) for _ in range(4)]
    with serve(folder, *FLAGS, "--colocate", "-dp=2", "-pp=2", f"--disk-cache={tmp_path}") as server:
        at_once(lambda prompt: server.complete(prompt, max_tokens=2), prompts)
        old = server.workers()[0]
        os.kill(old["ranks"][-1], signal.SIGTERM)
        server.wait_for(lambda: "It exited with code 0" in server.log, "the worker to exit")
        server.wait_ready()
        for prompt in reversed(prompts):
            reply = server.complete(prompt, max_tokens=8)
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] >= 128
            oracle(folder).assert_greedy(prompt, reply["token_ids"])
        assert "ERROR" not in server.log
