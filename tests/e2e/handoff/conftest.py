import pytest

from testing.servers import Cluster
from tests.e2e.handoff.deployment import (
    DECODE_POOL_TOKENS,
    PATIENT_ROUTER,
    PREFILL_POOL_TOKENS,
    Deployment,
    proxied_worker,
    worker_flags,
)


@pytest.fixture(scope="package")
def shared_pair(checkpoint, oracle):
    with Cluster(checkpoint()) as cluster:
        tier = "--cpu-cache-size=64MiB"
        prefill, link = proxied_worker(
            cluster, "prefill", *worker_flags(PREFILL_POOL_TOKENS, tier, "--max-num-batched-tokens=128")
        )
        decode = cluster.worker("decode", *worker_flags(DECODE_POOL_TOKENS, tier))
        server = cluster.router(prefill, decode, flags=PATIENT_ROUTER)
        yield Deployment(server, oracle(checkpoint()), prefill, decode, link)


@pytest.fixture
def mortal_pair(shared_pair):
    """For a test that kills a worker, and makes the final checks itself."""
    for worker in (shared_pair.prefill, shared_pair.decode):
        if worker.popen.returncode is not None:
            worker.start()
    shared_pair.server.wait_ready()
    return shared_pair


@pytest.fixture
def pair(mortal_pair):
    """A prefill and a decode worker, both with a CPU tier."""
    with mortal_pair.checked():
        yield mortal_pair
