"""A base model and its fine-tune, which differ only in their weights, in real processes."""

import os
import shutil
import signal
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvrelay
from testing.checkpoints import random_prompt
from testing.servers import Cluster, Server, serve

pytestmark = pytest.mark.slow

PROMPT = random_prompt(20)


@pytest.fixture(scope="module")
def pair(checkpoint):
    base, tuned = checkpoint(), checkpoint(seed=1)
    for name in ("config.json", "tokenizer.json"):
        assert (base / name).read_bytes() == (tuned / name).read_bytes()
    return str(base), str(tuned)


def tokens_of(events):
    return [token_id for event in events for choice in event["choices"] for token_id in choice["token_ids"]]


def stream(server, model, num_tokens):
    return server.stream(model=model, prompt=PROMPT, max_tokens=num_tokens, ignore_eos=True)


def test_serve_keeps_one_model_going_through_a_flood_and_a_kill_of_the_other(pair, oracle):
    base, tuned = pair
    flags = ["--device=cpu", "--colocate", "--for", base, "--max-open-sequences=8", "--max-num-seqs=2"]
    with serve(base, tuned, *flags) as server:
        stop, statuses = threading.Event(), Counter()

        def flood():
            while not stop.wait(0.02):
                body = {"model": base, "prompt": PROMPT, "max_tokens": 50, "ignore_eos": True}
                statuses[server.request("/v1/completions", body)[0]] += 1

        held = stream(server, base, 400)
        begun = [next(held)]
        with ThreadPoolExecutor(16) as pool:
            floods = [pool.submit(flood) for _ in range(16)]
            try:
                server.wait_for(lambda: statuses[429], "the flood to be shed")
                oracle(tuned).assert_greedy(PROMPT, tokens_of(stream(server, tuned, 40)))

                other = stream(server, tuned, 100)
                first = next(other)
                [pid] = {lane["pid"] for lane in server.workers() if lane["model"] == base}
                os.kill(pid, signal.SIGKILL)
                server.wait_for(lambda: server.request(f"/health?model={base}")[0] == 503, "the loss")
                assert server.is_healthy()
                oracle(tuned).assert_greedy(PROMPT, tokens_of([first, *other]))
            finally:
                stop.set()
        assert [each.result() for each in floods] == [None] * 16
        assert statuses.keys() == {200, 429}
        answer = tokens_of([*begun, *held])
        assert len(answer) == 400
        oracle(base).assert_greedy(PROMPT, answer)
        assert f"of {base} has gone" in server.log
        assert server.stop() == 0


def test_a_model_that_cannot_start_leaves_the_other_serving_and_is_tried_again(pair, oracle, tmp_path):
    base, tuned = pair
    broken = shutil.copytree(tuned, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"cut short")
    with serve(broken, base, "--device=cpu", "--colocate") as server:
        assert f"{broken} is down" in server.log
        assert server.request("/v1/completions", {"prompt": PROMPT})[0] == 503
        oracle(base).assert_greedy(PROMPT, server.complete(PROMPT, model=base)["token_ids"])
        shutil.copy(f"{tuned}/model.safetensors", broken)
        server.wait_for(lambda: server.request(f"/health?model={broken}")[0] == 200, "the second try")
        oracle(tuned).assert_greedy(PROMPT, server.complete(PROMPT)["token_ids"])


def test_serve_stops_if_no_model_can_start(pair):
    with serve(*pair, "--device=cpu", "--colocate", "--max-model-len=100M", wait=False) as server:
        assert server.wait_exit() == 1
        assert server.log.count("is down") == 2


def test_a_canarys_stream_keeps_its_weights_through_a_rollback_and_two_kills(pair, oracle, tmp_path):
    base, tuned = pair
    (weights := tmp_path / "weights.yaml").write_text("chat: 0\nchat@v2: 1\n")
    (file := tmp_path / "kvrelay.yaml").write_text(
        f"device: cpu\nserved-model-name: chat\ntraffic-weights: {weights}\n"
        f"models:\n- model: {base}\n- model: {tuned}\n  model-version: v2\n"
    )
    with Cluster(base) as cluster:
        stable, canary = (cluster.worker("colocated", "--config", file, model=model) for model in pair)
        flags = ["--config", file, "--workers", f"{canary.address},{stable.address}"]
        env = {"KVRELAY_CLUSTER_SECRET": cluster.secret}
        doomed, router = (
            cluster.enter_context(Server("router", base, [tuned, *flags], env=env)).start() for _ in range(2)
        )
        for each in (doomed, router):
            each.wait_ready().wait_for(lambda each=each: len(each.workers()) == 4, "both workers")
        with kvrelay.Client([doomed.grpc_address, router.grpc_address]) as client:
            chunks = client.stream(PROMPT, model="chat", max_tokens=400, ignore_eos=True, temperature=0)
            answer = list(next(chunks).token_ids)
            canary.kill()
            weights.write_text("chat: 1\nchat@v2: 0\n")
            router.wait_for(lambda: "chat 1, chat@v2 0" in router.log, "the rollback")
            doomed.kill()
            oracle(base).assert_greedy(PROMPT, router.complete(PROMPT, model="chat")["token_ids"])
            canary.start()
            answer += [token_id for chunk in chunks for token_id in chunk.token_ids]
        assert len(answer) == 400
        oracle(tuned).assert_greedy(PROMPT, answer)
        router.wait_for(lambda: "resumed_tokens" in router.log, "the resumed stream's line")
