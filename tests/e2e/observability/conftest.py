from types import SimpleNamespace

import pytest

from testing.servers import Cluster
from tests.e2e.handoff.deployment import PATIENT_ROUTER, worker_flags
from tests.e2e.observability.collector import Collector


@pytest.fixture(scope="package")
def shared_roles(checkpoint, tmp_path_factory):
    with Collector() as collector, Cluster(checkpoint()) as cluster:
        traced, env = f"--otlp-traces-endpoint={collector.url}", {"OTEL_BSP_SCHEDULE_DELAY": "50"}
        tier, disk = "--cpu-cache-size=4MiB", f"--disk-cache={tmp_path_factory.mktemp('disk')}"
        prefill = cluster.worker("prefill", *worker_flags(4096, traced, tier, disk), env=env)
        decode = cluster.worker("decode", *worker_flags(1024, traced, tier), env=env)
        flags = [traced, "--served-model-name", "<img src=x onerror=alert(1)>\x1b[31m", *PATIENT_ROUTER]
        router = cluster.router(prefill, decode, flags=flags, env=env)
        yield SimpleNamespace(
            collector=collector, cluster=cluster, router=router, prefill=prefill, decode=decode
        )


@pytest.fixture
def roles(shared_roles):
    """A router, a prefill and a decode worker, all traced. The model's name is markup."""
    if shared_roles.decode.popen.returncode is not None:
        shared_roles.decode.start().wait_ready()
    shared_roles.router.wait_ready()
    return shared_roles
