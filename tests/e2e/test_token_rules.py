"""allowed_token_ids, bad_words and thinking_token_budget, through real workers."""

import itertools
import json
import math
import os
import re
import signal

import pytest

from testing.checkpoints import random_prompt
from testing.mtp import add_mtp
from testing.servers import serve
from testing.traffic import at_once
from tests.router.harness import AGENT_TEMPLATE, CHAT


def encode(server, text):
    return server.request("/tokenize", {"prompt": text, "add_special_tokens": False})[1]["tokens"]


def assert_greedy_among(oracle, prompt, output, allowed_after):
    """Each token is the likeliest of those that `allowed_after` gives for the tokens before it."""
    for index, row in enumerate(oracle.logprobs([*prompt, *output[:-1]], last=len(output))):
        allowed = allowed_after(output[:index])
        assert output[index] in allowed
        assert row[allowed].max() - row[output[index]] < 1e-4


def test_the_likeliest_token_is_drawn_of_those_allowed_that_complete_no_bad_word(server, checkpoint, oracle):
    letters, prompt = {letter: encode(server, letter)[0] for letter in "QXZ"}, random_prompt(20)
    request = {"max_tokens": 30, "allowed_token_ids": list(letters.values())}
    free = server.complete(prompt, **request)
    assert_greedy_among(oracle(checkpoint()), prompt, free["token_ids"], lambda _: list(letters.values()))

    words = [free["text"][:2], free["text"][10:13]]  # the first spans the hand-off

    def allowed_after(token_ids):
        text = "".join(letter for t in token_ids for letter in letters if letters[letter] == t)
        return [t for letter, t in letters.items() if not (text + letter).endswith(tuple(words))]

    banned = server.complete(prompt, bad_words=words, **request)
    assert_greedy_among(oracle(checkpoint()), prompt, banned["token_ids"], allowed_after)


@pytest.mark.parametrize("budget", [0, 1, 9])
def test_a_spent_budget_ends_the_reasoning_and_nothing_else(server, checkpoint, oracle, budget):
    prompt, end = encode(server, "Why?<think>"), encode(server, "</think>")
    output = server.complete(prompt, max_tokens=30, ignore_eos=True, thinking_token_budget=budget)[
        "token_ids"
    ]
    assert output[:budget] == oracle(checkpoint()).greedy(prompt, budget)
    assert output[budget : budget + len(end)] == end
    oracle(checkpoint()).assert_greedy(prompt + output[: budget + len(end)], output[budget + len(end) :])


def test_rules_hold_beside_a_grammar_and_a_dead_end_fails_alone(server):
    request = {"prompt": random_prompt(5), "structured_outputs": {"regex": "[QX]{12}"}, "temperature": 1}
    assert server.complete(**request, bad_words=["QQ", "XX"])["text"] in ("QX" * 6, "XQ" * 6)
    status, reply = server.request("/v1/completions", request | {"bad_words": ["Q", "XXX"]})
    assert (status, reply["error"]["message"][:22]) == (400, "No token can come next")


def drawn(parts):
    """Each token's id and logprob, in turn."""
    pairs = (zip(part["token_ids"], part["logprobs"]["content"], strict=True) for part in parts)
    return [value for token_id, entry in itertools.chain(*pairs) for value in (token_id, entry["logprob"])]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("drafts", ["ngram:4", "suffix:3"])
def test_drafts_preemptions_and_a_kill_change_no_token(checkpoint, drafts):
    common = ["--device=cpu", "--block-size=16", f"--chat-template={AGENT_TEMPLATE}"]
    common += ["--max-logprobs", "-1", "--logprobs-mode", "processed_logprobs"]
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}

    def requests(server):
        letters = [encode(server, letter)[0] for letter in "QXZ"]
        common = {"messages": CHAT, "enable_thinking": True, "max_tokens": 260, "temperature": 0.3}
        common |= {"logprobs": True, "top_logprobs": 24}
        few = {"allowed_token_ids": letters, "bad_words": ["QQQ", "XXXX", "ZZZ", "XZX"]}
        shaped = {"structured_outputs": {"json": schema | {"additionalProperties": False}}}
        return [
            common | rules | {"seed": seed, "thinking_token_budget": 200 + seed}
            for seed, rules in enumerate([few, few, few, few, shaped | {"bad_words": ["false"]}, shaped])
        ]

    with serve(checkpoint(), *common, "--colocate", "--speculate=off") as server:
        ends = (server.post("/v1/chat/completions", **body)["choices"][0] for body in requests(server))
        expected = list(ends)
    for seed, choice in enumerate(expected[:4]):
        assert len(choice["message"]["reasoning"]) == 200 + seed - 1  # the prompt holds a line break of it
    first = expected[0]["logprobs"]["content"][0]["top_logprobs"]
    assert sum(math.exp(each["logprob"]) for each in first[:3]) == pytest.approx(1, abs=1e-4)
    assert all(json.loads(choice["message"]["content"]).keys() == {"ok"} for choice in expected[4:])

    tight = ["--prefill=1", "--decode=1", f"--speculate={drafts}", "--kv-cache-size=512KiB"]
    with serve(checkpoint(), *common, *tight) as server:

        def tokens(body, kills=False):
            events = server.stream("/v1/chat/completions", **body)
            seen = list(itertools.islice(events, 20))
            if kills:
                os.kill(server.workers("decode")[0]["pid"], signal.SIGKILL)
            return drawn([event["choices"][0] for event in (*seen, *events)])

        bodies = requests(server)
        outputs = [pytest.approx(drawn([choice]), abs=1e-3) for choice in expected]
        assert at_once(tokens, bodies) == outputs
        server.wait_idle()
        assert min(server.total("accepted_tokens"), server.total("preemptions")) > 0
        assert at_once(lambda body: tokens(body, kills=body is bodies[0]), bodies) == outputs
        assert "Lost the decode worker" in server.log


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("drafts", [[], ["--speculate=mtp:2"]], ids=["default", "mtp"])
def test_vllms_other_fields_outlive_a_worker(checkpoint, tmp_path, drafts):
    folder = add_mtp(checkpoint("deepseek_v3"), tmp_path / "mtp")
    tag = {"type": "tag", "begin": "<a>", "content": {"type": "regex", "pattern": "[QXZ]{150}"}, "end": "END"}
    fields = [
        {"truncate_prompt_tokens": 9, "allowed_token_ids": list(range(40, 60)), "bad_words": ["KK", "LML"]},
        {"prompt": "Why?<think>", "thinking_token_budget": 120},
        {"structured_outputs": {"grammar": 'root ::= ("Q" | "XZ"){150} "!"'}, "stop": "!"},
        {"structured_outputs": {"structural_tag": {"format": tag}}},
    ]
    common = {"prompt": random_prompt(40), "max_tokens": 320, "ignore_eos": True, "logprobs": 1}
    common |= {"logprob_token_ids": [7, 50], "return_tokens_as_token_ids": True}

    def answer(server, body, kills=False):
        events = server.stream(**common | body)
        seen = list(itertools.islice(events, 5))
        if kills:
            os.kill(server.workers("decode")[0]["pid"], signal.SIGKILL)
        parts = [event["choices"][0] for event in (*seen, *events)]
        tops = [top for part in parts for top in part["logprobs"]["top_logprobs"]]
        scores = {(index, name): top[name] for index, top in enumerate(tops) for name in top}
        return "".join(part["text"] for part in parts), parts[-1]["stop_reason"], scores

    with serve(folder, "--device=cpu", "--colocate", "--speculate=off") as server:
        expected = at_once(lambda body: answer(server, body), fields)
    assert "</think>" in expected[1][0]
    assert [reason for _, reason, _ in expected] == [None, None, "!", None]
    assert re.fullmatch("<a>[QXZ]{150}END", expected[3][0])
    with serve(folder, "--device=cpu", "--prefill=1", "--decode=1", *drafts) as server:
        found = at_once(lambda body: answer(server, body, kills=body is fields[3]), fields)
        assert found == [(text, reason, pytest.approx(scores, abs=1e-3)) for text, reason, scores in expected]
        assert "Lost the decode worker" in server.log
