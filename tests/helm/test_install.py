"""The chart against a real API server, which checks every field. No pod runs here: see tests/helm/deploy."""

import base64

import pytest

from testing.kubernetes import EXAMPLES, RELEASE, TOOLS, CommandError, ControlPlane, render
from testing.servers import wait_until

pytestmark = pytest.mark.needs(*TOOLS)

# Other projects' kinds are registered without their schemas, so their fields are not checked.
CUSTOM_KINDS = {
    "ServiceMonitor": ("monitoring.coreos.com", "servicemonitors"),
    "PrometheusRule": ("monitoring.coreos.com", "prometheusrules"),
    "HTTPRoute": ("gateway.networking.k8s.io", "httproutes"),
    "LeaderWorkerSet": ("leaderworkerset.x-k8s.io", "leaderworkersets"),
}
EVERYTHING_ELSE = {
    "ipFamily": "IPv6",
    "image": {"repository": "registry.example.com/kvrelay", "tag": "7", "pullSecrets": ["pull"]},
    "model": {"revision": "main", "hfOverrides": {"rope_theta": 1000000}, "tokenSecret": {"name": "hub"}},
    "adminKeySecret": {"name": "admin"},
    "exposeWithoutKey": True,
    "clusterSecret": {"existingSecret": "ours", "acceptedKey": "next"},
    "clusterTls": {"existingSecret": "tls"},
    "router": {"autoscaling": {"enabled": True}, "priorityClassName": "high", "podLabels": {"a": "b"}},
    "workers": {
        "runtimeClassName": "nvidia",
        "env": [{"name": "A", "value": "b"}],
        "nccl": {"NCCL_IB_GID_INDEX": 3},
        "podAnnotations": {"a": "b"},
        "extraVolumes": [{"name": "extra", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "extra", "mountPath": "/extra"}],
    },
    "colocated": {"enabled": True, "autoscaling": {"enabled": True}},
    "service": {"type": "LoadBalancer", "port": 80, "annotations": {"a": "b"}},
    "networkPolicy": {"clients": [{"podSelector": {"matchLabels": {"a": "b"}}}]},
    "ingress": {"enabled": True},
    "monitoring": {"labels": {"release": "prometheus"}, "serviceMonitor": {"enabled": True}},
}


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("plane")) as plane:
        plane.start()
        for kind, (group, plural) in CUSTOM_KINDS.items():
            schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
            annotations = {"api-approved.kubernetes.io": "unapproved, a stand-in"}
            definition = {
                "metadata": {"name": f"{plural}.{group}", "annotations": annotations},
                "spec": {
                    "group": group,
                    "scope": "Namespaced",
                    "names": {"kind": kind, "plural": plural},
                    "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
                },
            }
            plane.call("POST", "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", definition)
        paths = [f"/apis/{group}/v1/{plural}" for group, plural in CUSTOM_KINDS.values()]
        wait_until(lambda: all(plane.request("GET", path)[0] == 200 for path in paths), "the custom kinds")
        yield plane


def exists(plane, namespace, item):
    root = "/api/v1" if item["apiVersion"] == "v1" else f"/apis/{item['apiVersion']}"
    kind = item["kind"].lower()
    plural = {"networkpolicy": "networkpolicies", "ingress": "ingresses"}.get(kind, f"{kind}s")
    return (
        plane.request("GET", f"{root}/namespaces/{namespace}/{plural}/{item['metadata']['name']}")[0] == 200
    )


def cluster_secrets(plane, namespace):
    secret = plane.call("GET", f"/api/v1/namespaces/{namespace}/secrets/kvrelay-cluster")
    return {key: base64.b64decode(value) for key, value in secret["data"].items()}


def generations(plane, namespace):
    return {item["metadata"]["generation"] for item in plane.items("apps/v1", namespace, "deployments")}


@pytest.mark.parametrize(
    ("name", "values", "flags"),
    [
        ("defaults", {}, []),
        ("everything-else", EVERYTHING_ELSE, []),
        *((example.stem, {}, [f"--values={example}"]) for example in EXAMPLES),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_install_upgrade_and_uninstall(plane, name, values, flags):
    plane.create_namespace(name, "privileged" if name == "one-node" else "restricted")  # it uses hostPath
    objects = render(values, *flags, "--skip-tests").values()

    notes, warnings = plane.apply(name, values, *flags)
    assert not warnings  # such as a breach of the namespace's Pod Security Standard
    assert "port-forward service/kvrelay" in notes
    assert all(exists(plane, name, item) for item in objects)

    plane.apply(name, values, *flags, "--set=image.tag=next")
    for deployment in plane.items("apps/v1", name, "deployments"):
        assert ":next-" in deployment["spec"]["template"]["spec"]["containers"][0]["image"]

    plane.helm(name, "uninstall", RELEASE)
    assert not any(exists(plane, name, item) for item in objects)


def test_the_generated_secret_survives_upgrades_and_rotates_in_three_steps(plane):
    namespace = plane.create_namespace("rotation")

    def apply(key, accepted=""):
        plane.apply(namespace, {"clusterSecret": {"key": key, "acceptedKey": accepted}})
        return cluster_secrets(plane, namespace)

    first = apply("secret-1")
    assert len(first["secret-1"]) >= 32
    assert apply("secret-1") == first
    assert generations(plane, namespace) == {1}  # an upgrade that changes nothing restarts nothing

    with pytest.raises(CommandError, match="Rotate in three upgrades"):
        apply("secret-2", "secret-1")
    both = apply("secret-1", "secret-2")
    assert both["secret-1"] == first["secret-1"] != both["secret-2"]
    with pytest.raises(CommandError, match="Rotate in three upgrades"):
        apply("secret-2")
    assert apply("secret-2", "secret-1") == both
    assert apply("secret-2") == {"secret-2": both["secret-2"], "metrics-key": first["metrics-key"]}
    assert generations(plane, namespace) == {4}
