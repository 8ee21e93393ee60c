"""Costly and huge grammars, among other streams, on real routers and workers."""

import json
import re
import threading

import psutil
import pytest

from testing.grammars import chain_of_definitions
from testing.servers import Cluster, serve
from testing.traffic import at_once, undisturbed

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 6}, "age": {"enum": [1, 20, 300]}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
COSTLY = {
    "a chain of references": {"json": chain_of_definitions(608)},
    "a longer chain": {"json": chain_of_definitions(3000)},
    "a large enum": {"json": {"enum": [f"value-{index}" for index in range(50_000)]}},
    "slow masks": {"regex": "a?" * 1500 + "b"},
    "a slow mask late in the output": {"regex": "[0-9]{5}" + "a?" * 3000 + "b"},
    "a slow compile": {"regex": "a?" * 12_000 + "b"},
    "many properties": {"json": {"properties": {f"p{index}": {"type": "string"} for index in range(10_000)}}},
}


def assert_person(server, **params):
    choice = server.complete("Who?", max_tokens=80, structured_outputs={"json": PERSON}, **params)
    assert (list(json.loads(choice["text"])), choice["finish_reason"]) == (["name", "age"], "stop")
    return choice["text"]


@pytest.mark.slow
def test_a_large_enum_is_served(server):
    choice = server.complete("Which?", max_tokens=30, structured_outputs=COSTLY["a large enum"])
    assert re.fullmatch(r'"value-\d+"', choice["text"])


def test_a_stream_is_unchanged_by_the_death_of_its_grammars_process(server):
    request = {"prompt": "Count:", "max_tokens": 400, "structured_outputs": {"regex": "[0-9]{150}"}}
    expected, text = server.complete(**request)["text"], ""
    children = psutil.Process(server.workers("decode")[0]["pid"]).children()
    (fork_server,) = (child for child in children if "kvrelay_rpc.helpers" in " ".join(child.cmdline()))
    for number, event in enumerate(server.stream(**request)):
        text += event["choices"][0]["text"]
        if number == 3:
            fork_server.kill()
    assert text == expected


@pytest.mark.slow
def test_costly_grammars_are_served_or_refused_while_other_streams_go_on(checkpoint):
    with serve(checkpoint(), "--device=cpu", "--max-num-seqs=1024") as server, undisturbed(server):
        expected, is_over, answers = assert_person(server), threading.Event(), []

        def keep_asking():
            while not is_over.is_set():
                answers.append(assert_person(server))

        def send(constraint):
            body = {"prompt": "a", "max_tokens": 12, "structured_outputs": constraint}
            return server.request("/v1/completions", body)

        (bystander := threading.Thread(target=keep_asking)).start()
        try:
            for status, reply in at_once(send, list(COSTLY.values())):
                assert status == 200 or (status, reply["error"]["code"]) == (400, "invalid_schema"), reply
            words = [f"{index:07}" * 8 for index in range(16_000)]
            huge = {"json": {"enum": words}}
            reply = server.post("/v1/completions", prompt=["a"] * 300, max_tokens=2, structured_outputs=huge)
            assert [choice["text"][0] for choice in reply["choices"]] == ['"'] * 300
            assert bystander.is_alive()
        finally:
            is_over.set()
            bystander.join()
        assert set(answers) == {expected}
        assert "Lost the" not in server.log


@pytest.mark.slow
@pytest.mark.needs("git")
def test_routers_and_workers_of_the_release_keep_constraining_beside_todays(checkpoint, released):
    with Cluster(checkpoint()) as cluster:
        old, new = (cluster.worker("colocated", env=env) for env in (released, None))
        routers = [cluster.router(old), cluster.router(new, env=released)]
        texts = {assert_person(router.wait_ready()) for router in routers * 2}
        assert len(texts) == 1
        many = routers[0].complete(["a"] * 40, max_tokens=2, structured_outputs=COSTLY["a large enum"])
        assert many["text"].startswith('"')


@pytest.mark.slow
def test_a_sequence_that_sits_out_steps_gives_the_same_tokens_with_drafts_and_recurrent_state(checkpoint):
    flags = "--device=cpu", "--colocate", "--speculate=ngram:3"
    with serve(checkpoint("qwen3_5"), *flags) as server, undisturbed(server):

        def complete(regex):
            constraint = {"structured_outputs": {"regex": regex}} if regex else {"ignore_eos": True}
            return server.complete("0101010", max_tokens=40 if regex else 300, **constraint)["token_ids"]

        # The second is slow to compile, so it starts out slow. Within 40 tokens it allows the same.
        quick, slow, _ = at_once(complete, ["[01]{200}", "[01]{200}" + "a?" * 4000 + "b", None])
        assert quick == slow
