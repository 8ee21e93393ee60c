"""Speculation in real processes, beside a worker that does without."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from testing.checkpoints import random_prompt
from testing.mtp import PaperMtp
from testing.servers import Cluster, serve
from tests.e2e import test_families

PAGE_BYTES = 16 * 3 * (32 + 16) * 4  # of the tiny DeepSeek-V3 with its MTP layer
COMMON = ("--device=cpu", "--block-size=16", "--cpu-cache-size=64MiB")
PATIENT = ["--failure-timeout=600"]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 30},
        "pets": {"type": "array", "items": {"enum": ["cat", "dog"]}, "minItems": 8, "maxItems": 12},
    },
    "required": ["name", "pets"],
    "additionalProperties": False,
}
AS_JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "owner", "schema": SCHEMA}}}


@pytest.fixture(scope="module")
def folder(with_mtp):
    return with_mtp("deepseek_v3")


@pytest.fixture(scope="module")
def servers(folder):
    """One that hands off to a small pool and drafts with MTP, and a plain one."""
    with Cluster(folder) as cluster:
        prefill = cluster.worker("prefill", *COMMON, "--speculate=mtp:1")
        decode = cluster.worker("decode", *COMMON, "--speculate=mtp:3", f"--kv-cache-size={14 * PAGE_BYTES}")
        plain = cluster.router(cluster.worker("colocated", *COMMON, "--speculate=off"), flags=PATIENT)
        yield cluster.router(prefill, decode, flags=PATIENT).wait_ready(), plain.wait_ready()


def outputs_of(server, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        replies = list(pool.map(lambda request: server.complete(**request), requests))
    server.wait_idle()
    return [(reply["token_ids"], reply["text"], reply["finish_reason"]) for reply in replies]


def settled_totals(server, num_generated):
    server.wait_for(lambda: server.total("generated_tokens") >= num_generated, "its totals")
    return [server.total(name) for name in ("drafted_tokens", "accepted_tokens")]


@pytest.mark.slow
def test_a_hand_off_and_a_prefix_hit_accept_what_the_paper_would(servers, folder, oracle):
    (server, _), prompt, paper = servers, random_prompt(50), PaperMtp(folder)
    generated = server.total("generated_tokens")
    for num_cached in (0, 48):
        before = settled_totals(server, generated)
        reply = server.complete(prompt, max_tokens=30, ignore_eos=True)
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == num_cached
        generated += 30

        # Drafts begin after the first token that the decode worker draws, and may run past the end.
        token_ids, length, counts = prompt + oracle(folder).greedy(prompt, 33), len(prompt) + 2, []
        assert reply["token_ids"] == token_ids[len(prompt) : -3]
        while length < len(prompt) + 30:
            counts.append(paper.num_accepted(token_ids, length, 3))
            length += counts[-1] + 1
        assert settled_totals(server, generated) == [before[0] + 3 * len(counts), before[1] + sum(counts)]
    assert server.total("prefilled_tokens", "decode") == 0


def test_grammars_and_swaps_change_nothing(servers):
    requests = [{"max_tokens": 130, "temperature": 0.7, **AS_JSON} for _ in range(4)]
    requests += [{"max_tokens": 130, "temperature": 0.4, "ignore_eos": True} for _ in range(3)]
    requests = [own | {"prompt": random_prompt(9, seed), "seed": seed} for seed, own in enumerate(requests)]
    drafting, plain = (outputs_of(server, requests) for server in servers)
    assert drafting == plain
    assert any(reason == "stop" and json.loads(text)["pets"] for _, text, reason in drafting[:4])
    servers[0].wait_for(lambda: servers[0].total("restored_tokens", "decode") > 0, "a swap to be counted", 10)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--speculate=ngram:4",
        "--speculate=mtp:3 --tensor-parallel-size=2 --decode-context-parallel-size=2",
        "--speculate=mtp:3 --data-parallel-size=2 --enable-expert-parallel",
        "--speculate=ngram:4 --data-parallel-size=2 --enable-expert-parallel",
        "--speculate=suffix:4 --data-parallel-size=2 --enable-expert-parallel",
        "--speculate=suffix:3 --no-async-scheduling",
        "--speculate=auto",
        "--speculate=auto --pipeline-parallel-size=2",
        "--speculate=ngram:4 --pipeline-parallel-size=2",
        "--speculate=mtp:3 --pipeline-parallel-size=2 --tensor-parallel-size=2",
    ],
)
def test_other_deployments_give_the_same_output(servers, folder, flags):
    requests = [{"max_tokens": 90, **AS_JSON}, {"max_tokens": 50}, {"max_tokens": 9}, {"max_tokens": 70}]
    requests[3] |= {
        "allowed_token_ids": [*range(70, 75)],
        "bad_words": ["cd", "gg"],
        "temperature": 1,
        "seed": 0,
    }
    requests = [own | {"prompt": random_prompt(30, seed)} for seed, own in enumerate(requests)]
    with serve(folder, "--colocate", *COMMON, *PATIENT, *flags.split()) as server:
        outputs = outputs_of(server, requests)
        assert outputs == outputs_of(servers[1], requests)
        # Replicas verify only if all would, which depends on timing unless a request is alone. Of three
        # tokens, runs soon recur and go on otherwise. The second time, the whole answer has been seen.
        few = {"prompt": random_prompt(9), "temperature": 1, "logit_bias": dict.fromkeys("789", 100)}
        for request in (
            few | {"seed": 0, "max_tokens": 80},
            few | {"seed": 0, "max_tokens": 80},
            requests[0],
            requests[3],
        ):
            outputs += outputs_of(server, [request])
            assert outputs[-1:] == outputs_of(servers[1], [request])
        drafted, accepted = settled_totals(server, sum(len(token_ids) for token_ids, *_ in outputs))
        assert 0 < accepted < drafted


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "setting"),
    [("qwen3_next", "mtp:3"), ("glm_moe_dsa", "mtp:3"), ("qwen3_5", "ngram:4"), ("qwen3_next", "suffix:4")],
)
def test_drafting_sequences_survive_a_swap_a_drain_and_a_crash(
    with_mtp, oracle, monkeypatch, family, setting
):
    flags = test_families.worker_flags
    monkeypatch.setattr(test_families, "worker_flags", lambda *own: (*flags(*own), f"--speculate={setting}"))
    test_families.test_a_family_survives_every_move_of_its_cache(family, with_mtp(family), oracle)
