"""The chart's CPU example, installed by helm and running as processes, and a load to put on it."""

import base64
import contextlib
import http.client
import itertools
import json
import os
import random
import shutil
import threading
import uuid

import pytest

from testing.checkpoints import random_prompt
from testing.kubernetes import CHART, RELEASE, TOOLS, ControlPlane
from testing.servers import PATIENCE_S, wait_until
from tests.helm.deploy.kubelet import Node

NEEDS = pytest.mark.needs(*TOOLS, "kube-controller-manager", "bwrap", "setpriv", "ip")
NAMESPACE, API_KEY = "llm", "the-api-key"
SHARED_MEMORY_BYTES = 1 << 20
NUM_TOKENS = 300
PROMPTS = [random_prompt(length) for length in (5, 70, 200, 500)]

_VALUES = {
    "model": {
        "name": "/models/first",
        "servedName": "tiny",
        "volume": {"persistentVolumeClaim": {"claimName": "models"}},
    },
    "apiKeySecret": {"name": "api"},
    "router": {"preStopSeconds": 2, "minReadySeconds": 0},
    "workers": {
        "minReadySeconds": 1,
        "sharedMemory": f"{SHARED_MEMORY_BYTES >> 20}Mi",
        "options": {"kv-cache-size": "3MiB", "cpu-cache-size": "16MiB"},
    },
}


class Release:
    def __init__(self, node, settings):
        self.node, self._settings = node, settings

    def apply(self, *settings):
        """Each is NAME=VALUE, as for --set. Those of an earlier call are forgotten."""
        flags = [f"--set={setting}" for setting in (*self._settings, *settings)]
        self.node.plane.apply(NAMESPACE, _VALUES, f"--values={CHART}/examples/cpu.yaml", *flags)

    def roll(self, *settings):
        """Applies settings that replace every pod, and waits until they have."""
        before = self.node.running()
        self.apply(*settings)
        self.wait_rolled_out()
        assert [pod.exit_code for pod in before] == [0] * len(before)

    def wait_rolled_out(self):
        def is_done():
            assert not self.node.faults(), "\n".join(self.node.faults())
            deployments = self.node.plane.items("apps/v1", NAMESPACE, "deployments")
            wanted = sum(item["spec"]["replicas"] for item in deployments)
            return len(self.node.running()) == wanted and all(map(_is_rolled_out, deployments))

        wait_until(is_done, "the rollout", 2 * PATIENCE_S)
        wait_until(lambda: self.node.endpoints.get(RELEASE), "the Service's endpoints")

    def metrics(self, pod, port="metrics"):
        secret = self.node.plane.call("GET", f"/api/v1/namespaces/{NAMESPACE}/secrets/kvrelay-cluster")
        key = base64.b64decode(secret["data"]["metrics-key"]).decode()
        status, text = pod.get("http" if pod.role == "router" else port, "/metrics", key=key)
        assert status == 200, text
        return text


def _is_rolled_out(deployment):
    status = deployment["status"]
    counts = {status.get(name) for name in ("replicas", "updatedReplicas", "availableReplicas")}
    is_seen = status.get("observedGeneration") == deployment["metadata"]["generation"]
    return is_seen and counts == {deployment["spec"]["replicas"]}


@contextlib.contextmanager
def installed(folder, image, models, *settings, family="IPv4", secrets=None):
    """`models` names the checkpoints that the pods find under /models."""
    if os.geteuid():
        pytest.skip("needs root, to give each pod its own network, mounts and user")
    for name, checkpoint in models.items():
        shutil.copytree(checkpoint, folder / "models" / name)
    for path in (folder / "models").rglob("*"):
        path.chmod(0o755)
    with ControlPlane(folder) as plane:
        plane.start().start_controllers()
        plane.create_namespace(NAMESPACE)
        for name, data in {"api": {"api-key": API_KEY}, **(secrets or {})}.items():
            secret = {"metadata": {"name": name}, "stringData": data}
            plane.call("POST", f"/api/v1/namespaces/{NAMESPACE}/secrets", secret)
        with Node(plane, NAMESPACE, folder, family, {"models": folder / "models"}, image) as node:
            release = Release(node, [f"ipFamily={family}", *settings])
            release.apply()
            release.wait_rolled_out()
            yield release


class Load:
    """Plain HTTP clients that stream through the Service without a pause, and never retry."""

    def __init__(self, node, num_clients):
        self._node = node
        self.answers, self.failures = [], []  # an answer is a prompt's index and the output's ids
        self._stopping = threading.Event()
        self._threads = [threading.Thread(target=self._run, args=[n]) for n in range(num_clients)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def next_answer(self):
        """One to a request that was sent after this call."""
        index = len(self.answers) + len(self._threads)
        wait_until(lambda: self.failures or len(self.answers) > index, "more answers", PATIENCE_S)
        assert not self.failures
        return self.answers[index]

    def _run(self, first):
        with self._node.network.node.entered():
            for turn in itertools.count(first):
                index = turn % len(PROMPTS)
                try:
                    # Some prompts repeat, so that KV from the other weights would be found if it could be.
                    self.answers.append((index, self._ask(PROMPTS[index], is_fresh=turn % 3 > 0)))
                except Exception as error:
                    self.failures.append(repr(error))
                    return
                if self._stopping.is_set():
                    return

    def _ask(self, prompt, is_fresh):
        body = {"prompt": prompt, "max_tokens": NUM_TOKENS, "temperature": 0, "ignore_eos": True}
        body |= {
            "stream": True,
            "return_token_ids": True,
            "cache_salt": uuid.uuid4().hex if is_fresh else "a",
        }
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {API_KEY}"}
        client = http.client.HTTPConnection(
            random.choice(self._node.endpoints[RELEASE]), 8000, timeout=PATIENCE_S
        )
        with contextlib.closing(client):
            client.request("POST", "/v1/completions", json.dumps(body), headers)
            response = client.getresponse()
            text = response.read().decode()
        assert response.status == 200, text
        *events, last = (line[5:].strip() for line in text.splitlines() if line.startswith("data:"))
        assert last == "[DONE]", last
        token_ids = [i for event in events for i in json.loads(event)["choices"][0].get("token_ids") or ()]
        assert len(token_ids) == NUM_TOKENS
        return tuple(token_ids)


def author(answer, oracles):
    """The name of the one model that gives this answer, from its first token to its last."""
    index, token_ids = answer
    names = []
    for name, oracle in oracles.items():
        with contextlib.suppress(AssertionError):
            oracle.assert_greedy(PROMPTS[index], token_ids)
            names.append(name)
    assert len(names) == 1, f"no one model gives {answer}"
    return names[0]
