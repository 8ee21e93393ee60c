"""The GPU image, with no GPU: pytest -m slow tests/helm/deploy/test_cuda_image.py --image NAME"""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from testing.kubernetes import render
from tests.helm.deploy.container import Container
from tests.helm.deploy.network import PodNetwork

pytestmark = [pytest.mark.slow, pytest.mark.needs("helm", "bwrap", "ip"), pytest.mark.timeout(1200)]


def test_a_gpu_workers_container_can_compile_and_load_its_libraries(tmp_path, image, request):
    if not (request.config.getoption("--image") or "").endswith("-cuda"):
        pytest.skip("needs --image=NAME-cuda")
    pod = render({"workers": {"sharedMemory": "64Mi"}})["Deployment", "kvrelay-decode"]["spec"]["template"]
    pod["metadata"]["name"] = "pod"
    scripts = tmp_path / "scripts"
    scripts.mkdir(0o755)
    shutil.copy(Path(__file__).with_name("cuda_image_check.py"), scripts)
    pod["spec"]["volumes"].append({"name": "scripts", "persistentVolumeClaim": {"claimName": "scripts"}})
    (spec,) = pod["spec"]["containers"]
    spec["volumeMounts"].append({"name": "scripts", "mountPath": "/scripts", "readOnly": True})
    spec.update(command=["python", "/scripts/cuda_image_check.py"], args=[])
    spec["env"] = [entry for entry in spec["env"] if "value" in entry]

    node = SimpleNamespace(folder=tmp_path, image=image, etc=image.etc, claims={"scripts": scripts})
    container = Container(pod, node)
    with PodNetwork("IPv4") as network, network.pod() as host:
        container.start(host)
        assert container.popen.wait() == 0, container.log
    print(container.log)
    assert "Works: torch" in container.log
