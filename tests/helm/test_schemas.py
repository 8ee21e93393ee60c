"""The chart's custom resources against their schemas. test_install.py has those of the other two kinds."""

import copy
import json
import shutil
from pathlib import Path

import pytest

from testing.kubernetes import CUSTOM_KINDS, render, run

pytestmark = pytest.mark.needs("helm", "node")

CHECKED = CUSTOM_KINDS.keys() - {"InferencePool", "LeaderWorkerSet"}
EVERY_KIND = {
    "keda": {"enabled": True, "prometheusUrl": "http://prometheus:9090", "authenticationRef": {"name": "a"}},
    "workers": {"autoscaling": {"enabled": True}},
    "exposeWithoutKey": True,
    "clusterTls": {"certManager": {"enabled": True}},
    "httpRoute": {"enabled": True, "parentRefs": [{"name": "gateway"}], "hostnames": ["llm.example.com"]},
    "monitoring": {"serviceMonitor": {"enabled": True}, "alerts": {"enabled": True}},
}
THEIR_OTHER_FORMS = {
    "exposeWithoutKey": True,
    "clusterTls": {"certManager": {"enabled": True, "issuerRef": {"kind": "ClusterIssuer", "name": "ours"}}},
    "httpRoute": {"enabled": True, "parentRefs": [{"name": "gateway"}], "timeouts": False},
    "inferencePool": {"enabled": True, "endpointPicker": {"name": "picker"}},
}


@pytest.fixture
def schemas(request):
    folder = Path(shutil.which("helm")).parents[1] / "schemas"
    if not folder.exists():
        stop = pytest.fail if request.config.getoption("--require-tools") else pytest.skip
        stop("needs the schemas that .ci/install-tools puts beside its helm")
    return folder


def problems(objects, folder):
    script = Path(__file__).parent / "schemas" / "validate.mjs"
    return json.loads(run("node", script, folder, stdin=json.dumps(objects))[0])


def test_custom_resources_are_valid_and_spoilt_ones_are_not(schemas):
    objects = [item for values in (EVERY_KIND, THEIR_OTHER_FORMS) for item in render(values).values()]
    objects = [item for item in objects if item["kind"] in CHECKED]
    assert {item["kind"] for item in objects} == CHECKED
    route = next(item for item in objects if item["kind"] == "HTTPRoute")
    misspelt, malformed = copy.deepcopy(route), copy.deepcopy(route)
    misspelt["spec"]["rules"][0]["timeouts"] = {"requests": "0s"}
    malformed["spec"]["rules"][0]["timeouts"] = {"request": "never"}

    *ours, unknown, (invalid,) = problems([*objects, misspelt, malformed], schemas)
    assert [(item["kind"], found) for item, found in zip(objects, ours, strict=True) if found] == []
    assert unknown == ["unknown field /spec/rules/0/timeouts/requests"]
    assert "timeouts/request must match pattern" in invalid
