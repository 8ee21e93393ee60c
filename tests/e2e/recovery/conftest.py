import os
import shutil
import sys
from pathlib import Path

import pytest

from testing.checkpoints import TURN_START_ID
from testing.servers import PATIENCE_S, Cluster, Process
from tests.e2e.recovery import faulty_worker
from tests.e2e.recovery.deployment import Deployment


@pytest.fixture(scope="package")
def model(checkpoint, tmp_path_factory):
    """The tiny Llama, but TURN_START's embedding is NaN. Greedy decoding never draws that token."""
    from safetensors.torch import load_file, save_file

    folder = Path(shutil.copytree(checkpoint(), tmp_path_factory.mktemp("recovery") / "model"))
    weights = load_file(checkpoint() / "model.safetensors")
    weights["model.embed_tokens.weight"][TURN_START_ID] = float("nan")
    weights["lm_head.weight"][TURN_START_ID] = 0.0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.fixture(scope="package")
def pipe(tmp_path_factory):
    """Where a test may make the named pipe on which a faulty worker hangs."""
    return tmp_path_factory.mktemp("pipe") / "pipe"


@pytest.fixture(scope="package")
def cluster(model):
    with Cluster(model) as cluster:
        yield cluster


@pytest.fixture(scope="package")
def shared_deployment(cluster, model, pipe):
    flags = ["--device=cpu", "--cpu-threads=1", "--kv-cache-size=8MiB", "--cpu-cache-size=8MiB"]
    flags += [f"--drain-timeout={PATIENCE_S}"]
    options = {
        "command": (sys.executable, "-P", faulty_worker.__file__),
        "env": {"KVRELAY_CLUSTER_SECRET": cluster.secret, faulty_worker.PIPE_VARIABLE: os.fspath(pipe)},
    }
    workers = [
        cluster.enter_context(Process(role, model, flags, **options)).start()
        for role in ("prefill", "decode", "decode")
    ]
    return Deployment(cluster.router(*workers).wait_ready(), workers)


@pytest.fixture
def deployment(shared_deployment):
    """One prefill and two decode workers. Afterwards it serves again, with no page in use."""
    shared_deployment.heal()
    yield shared_deployment
    shared_deployment.heal()
    assert len(shared_deployment.router.complete([5, 6, 7], max_tokens=4, ignore_eos=True)["token_ids"]) == 4
    assert "Traceback" not in shared_deployment.router.log, shared_deployment.router.log_tail()
