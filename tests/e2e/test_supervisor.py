"""The life of `kvrelay serve` and its children."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from testing.checkpoints import random_prompt
from testing.servers import KVRELAY, clean_environment, ipv6_loopback, serve, wait_until

psutil = pytest.importorskip("psutil")

SECRET = "a secret for this test"


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def has_loaded_torch(pid):
    return "libtorch" in Path(f"/proc/{pid}/maps").read_text()


def drain(address, secret):
    environment = clean_environment({"KVRELAY_CLUSTER_SECRET": secret})
    return subprocess.run([*KVRELAY, "drain", address], env=environment, capture_output=True, text=True)


def test_from_start_through_restarts_to_sigterm(checkpoint, oracle):
    """One test, because each start takes seconds."""
    folder, prompt = checkpoint(), random_prompt(30)
    # As Kubernetes sets them for a Service named kvrelay.
    links = {"KVRELAY_GRPC_PORT": "tcp://127.0.0.1:1", "KVRELAY_PORT": "tcp://127.0.0.1:1"}
    env = links | {"KVRELAY_CLUSTER_SECRET": SECRET, "KVRELAY_DEVICE": "cpu"}
    with serve(folder, host=ipv6_loopback(), env=env, api_key="key-for-this-test") as server:
        assert f"{server.url}/v1/chat/completions" in server.log
        children = psutil.Process(server.pid).children()
        (prefill,), (decode,) = server.workers("prefill"), server.workers("decode")
        assert {child.pid for child in children if has_loaded_torch(child.pid)} == {
            prefill["pid"],
            decode["pid"],
        }
        assert not has_loaded_torch(server.pid)
        visible = server.log + " ".join(part for child in children for part in child.cmdline())
        assert SECRET not in visible
        assert server.api_key not in visible

        refused = drain(prefill["address"], "wrong")
        assert refused.returncode == 1
        assert "KVRELAY_CLUSTER_SECRET" in refused.stderr
        assert drain(prefill["address"], SECRET).returncode == 0
        psutil.Process(decode["pid"]).kill()

        def both_are_back():
            ready = {w["address"]: w["pid"] for w in server.workers() if w["state"] == "ready"}
            return all(ready.get(old["address"], old["pid"]) != old["pid"] for old in (prefill, decode))

        server.wait_for(both_are_back, "new workers on the old ports")

        children = psutil.Process(server.pid).children()
        stream = server.stream(prompt=prompt, max_tokens=300, ignore_eos=True)
        events = [next(stream)]
        server.signal(signal.SIGTERM)
        events += stream
        output = [token_id for event in events for token_id in event["choices"][0].get("token_ids") or []]
        assert len(output) == 300
        oracle(folder).assert_greedy(prompt, output)
        assert server.wait_exit() == 0
        assert all(map(is_gone, children))
        assert "Traceback" not in server.log


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT], ids=lambda number: number.name)
def test_children_go_with_a_supervisor_that_is_still_starting(checkpoint, number):
    with serve(checkpoint(), "--device=cpu", wait=False) as server:
        supervisor = psutil.Process(server.pid)
        server.wait_for(lambda: len(supervisor.children()) == 3, "three children")
        children = supervisor.children()
        server.wait_for(lambda: has_loaded_torch(children[0].pid), "a worker to be loading")
        secrets = {child.environ()["KVRELAY_CLUSTER_SECRET"] for child in children}
        assert [len(secret) >= 32 for secret in secrets] == [True]
        children[0].suspend()  # so that it cannot leave by itself
        server.signal(number)
        assert server.wait_exit() == (0 if number == signal.SIGINT else -number)
        wait_until(lambda: all(map(is_gone, children)), "the children to go")


@pytest.mark.slow
def test_vllms_key_a_drain_without_the_secret_and_a_stop_that_outlasts_a_worker(checkpoint, oracle):
    folder, prompt = checkpoint(), random_prompt(30)
    with serve(folder, "--device=cpu", "--colocate", env={"VLLM_API_KEY": "key-of-vllm"}) as server:
        assert server.request("/v1/models")[0] == 401
        server.api_key = "key-of-vllm"
        old = server.workers()[0]
        assert server.api_key not in psutil.Process(old["pid"]).environ().values()
        assert drain(old["address"], "").returncode == 0

        def new_pid():
            return next(
                (w["pid"] for w in server.workers() if w["state"] == "ready" and w["pid"] != old["pid"]), 0
            )

        worker = psutil.Process(server.wait_for(new_pid, "a new worker"))
        stream = server.stream(prompt=prompt, max_tokens=1000, ignore_eos=True)
        events = [next(stream)]
        worker.suspend()
        server.signal(signal.SIGTERM)
        time.sleep(31)  # past a worker's own drain timeout, and the supervisor's grace
        with contextlib.suppress(psutil.NoSuchProcess):  # the watchdog may have come first
            worker.kill()
        events += stream
        output = [token_id for event in events for token_id in event["choices"][0].get("token_ids") or []]
        assert len(output) == 1000
        oracle(folder).assert_greedy(prompt, output)
        assert server.wait_exit() == 0
        assert server.api_key not in server.log


@pytest.mark.slow
def test_a_frozen_worker_is_replaced_and_its_stream_completes(checkpoint, oracle):
    impatient = (
        "from kvrelay_cli import main; from kvrelay_cli.supervisor import watchdog; "
        "watchdog._PROBE_S = 2; main.main()"
    )
    folder, prompt = checkpoint(), random_prompt(30)
    flags = "--device=cpu", "--colocate", "--served-model-name", "tiny"
    with serve(folder, *flags, command=[sys.executable, "-c", impatient]) as server:
        assert "Loading tiny as float32" in server.log
        frozen = psutil.Process(server.workers()[0]["pid"])
        stream = server.stream(prompt=prompt, max_tokens=1000, ignore_eos=True)
        events = [next(stream)]
        frozen.suspend()
        server.wait_for(lambda: "It was frozen" in server.log, "the worker to be killed")
        events += stream
        output = [token_id for event in events for token_id in event["choices"][0].get("token_ids") or []]
        assert len(output) == 1000
        oracle(folder).assert_greedy(prompt, output)
        assert is_gone(frozen)
        assert server.complete(prompt, max_tokens=8, ignore_eos=True)["token_ids"] == output[:8]
        assert server.log.count("is killed") == 1


def test_a_worker_that_cannot_start_stops_everything(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "awq"}}))
    with serve(folder, "--device=cpu", "--colocate", wait=False) as server:
        assert server.wait_exit() == 1
        assert "awq" in server.log.splitlines()[-1]
        assert "Traceback" not in server.log
