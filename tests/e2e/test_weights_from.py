"""--weights-from with real workers, and a slow hub on loopback."""

import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from testing.certificates import issue, make_authority
from testing.checkpoints import random_prompt
from testing.hub import MAIN, Hub
from testing.proxy import Proxy
from testing.servers import Cluster, clean_environment
from testing.traffic import at_once
from tests.e2e.handoff.deployment import PATIENT_ROUTER, Stream

pytestmark = [pytest.mark.slow, pytest.mark.needs("openssl"), pytest.mark.timeout(900)]

MODEL, WEIGHTS = "owner/model", "model.safetensors"
FLAGS = "--device=cpu", "--kv-cache-size=4MiB", "--cpu-cache-size=0"
RESOLVE = """
import logging, sys, psutil, tqdm
from kvrelay_cli.hub.resolve import resolve_model
from kvrelay_cli.options.settings import Settings

tqdm.tqdm.monitor_interval = 0  # or any download from the hub leaves its progress bar's thread
logging.basicConfig(level="INFO")
resolve_model(Settings(dict(zip(["model", "weights-from", "cluster-secret"], sys.argv[1:]))), weights=True)
print(psutil.Process().num_threads(), [name for name in ("grpc", "torch") if name in sys.modules])
"""


@pytest.fixture(scope="module")
def fleet(checkpoint, tmp_path_factory):
    """One ready worker, which takes TLS but does not insist on it."""
    folder, scratch = checkpoint(intermediate_size=8192), tmp_path_factory.mktemp("peer")
    tls = f"--cluster-tls={issue(make_authority(scratch / 'ca'), scratch / 'tls')}"
    with Hub() as hub, Cluster(MODEL) as cluster:
        hub.commits[MAIN] = {file.name: file.read_bytes() for file in folder.iterdir()}
        env = hub.environment(scratch / "cache")
        peer = cluster.worker("colocated", *FLAGS, tls, "--cluster-tls-mode=prefer", env=env).wait_ready()
        yield SimpleNamespace(hub=hub, cluster=cluster, peer=peer, folder=folder, tls=tls, env=env)


@pytest.fixture
def start(fleet, tmp_path):
    """Starts a worker whose cache is this test's."""
    fleet.hub.bytes_per_s, fleet.hub.downloaded, started = 10_000, [], []

    def start(address, *flags):
        env = fleet.hub.environment(tmp_path)
        started.append(
            fleet.cluster.worker("colocated", *FLAGS, f"--weights-from={address}", *flags, env=env)
        )
        return started[-1]

    yield start
    for worker in started:
        worker.kill()


def cached_weights(cache):
    return [path.read_bytes() for path in cache.glob("models--*/snapshots/*/*.safetensors")]


def test_a_worker_that_forks_ranks_starts_from_a_peer_that_is_streaming(fleet, start, oracle):
    cluster, flags, prompt = fleet.cluster, [fleet.tls, *PATIENT_ROUTER], random_prompt(20)
    with cluster.router(fleet.peer, flags=flags, env=fleet.env).wait_ready() as router:
        new = start(f"localhost:{fleet.peer.port}", fleet.tls, "--tensor-parallel-size=2")
        while "Fetched the weights from" not in new.log:
            assert new.popen.poll() is None, new.log
            assert len(Stream(router, prompt, 16).read().token_ids) == 16
        fingerprint = router.workers()[0]["fingerprint"]
    with cluster.router(new.wait_ready(), flags=flags, env=fleet.env).wait_ready() as router:
        assert router.workers()[0]["fingerprint"] == fingerprint
        oracle(fleet.folder).assert_greedy(prompt, Stream(router, prompt, 8).read().token_ids)
    assert WEIGHTS not in fleet.hub.downloaded


def test_of_two_that_share_a_cache_one_fetches_and_neither_is_left_with_threads_or_grpc(fleet, tmp_path):
    fleet.hub.bytes_per_s = 10_000
    command = [sys.executable, "-c", RESOLVE, MODEL, fleet.peer.address, fleet.cluster.secret]
    env = clean_environment(fleet.hub.environment(tmp_path))
    runs = at_once(lambda _: subprocess.run(command, env=env, capture_output=True, text=True), range(2))
    assert [run.stdout for run in runs] == ["1 []\n"] * 2, runs
    assert sum("Fetched the weights" in run.stderr for run in runs) == 1
    assert cached_weights(tmp_path) == [fleet.hub.commits[MAIN][WEIGHTS]]


def test_a_start_that_is_killed_leaves_nothing_that_the_next_one_trusts(fleet, start, tmp_path):
    with Proxy(fleet.peer.address) as link, link.fault("stall", after_bytes=4 << 20) as fault:
        first = start(link.address)
        first.wait_for(fault.struck.is_set, "the copy")
        (fetcher,) = psutil.Process(first.pid).children()
        first.kill()
        fleet.peer.wait_for(
            lambda: not fetcher.is_running() or fetcher.status() == "zombie", "the fetch to end", 4
        )
    assert cached_weights(tmp_path) == []
    start(fleet.peer.address).wait_ready()
    assert cached_weights(tmp_path) == [fleet.hub.commits[MAIN][WEIGHTS]]
    assert not list(tmp_path.glob("*/.from-peers"))


def test_a_peer_gets_another_turn_if_the_hub_fails(fleet, start, tmp_path):
    weights = fleet.hub.commits[MAIN][WEIGHTS]

    def fail_the_hub():
        fleet.hub.commits[MAIN][WEIGHTS] = 403
        raise ConnectionAbortedError

    try:
        with Proxy(fleet.peer.address) as link, link.fault(fail_the_hub, after_bytes=4 << 20):
            assert "Asking the peers again" in start(link.address).wait_ready().log
    finally:
        fleet.hub.commits[MAIN][WEIGHTS] = weights
    assert cached_weights(tmp_path) == [weights]


@pytest.mark.parametrize("mishap", ["damages a byte", "freezes", "dies"])  # the last is for good
def test_the_hub_takes_over_from_a_peer_that(fleet, start, tmp_path, mishap):
    kind = {"freezes": lambda: fleet.peer.signal(signal.SIGSTOP), "dies": fleet.peer.kill}.get(mishap, "flip")
    with Proxy(fleet.peer.address) as link, link.fault(kind, after_bytes=(1 << 20) + 12345) as fault:
        new = start(link.address)
        new.wait_for(fault.struck.is_set, "the copy")
        fleet.hub.bytes_per_s = None
        new.wait_ready()
    fleet.peer.signal(signal.SIGCONT)
    assert "Gave up on the weights" in new.log
    assert fleet.hub.downloaded.count(WEIGHTS) == 1
    assert cached_weights(tmp_path) == [fleet.hub.commits[MAIN][WEIGHTS]]
