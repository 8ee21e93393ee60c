"""Stands in for the scheduler, the kubelet and DNS, so that the real controllers roll real processes."""

import contextlib
import datetime
import http.client
import os
import shutil
import signal
import subprocess
import threading
import time

from tests.helm.deploy.container import Container
from tests.helm.deploy.network import PodNetwork

_TICK_S = 0.2
_NODE = "node"


class Pod:
    """Its container is never restarted: `faults` says why a kubelet would have."""

    def __init__(self, manifest, node):
        self.name = manifest["metadata"]["name"]
        self.role = manifest["metadata"]["labels"]["app.kubernetes.io/component"]
        self.container = Container(manifest, node)
        self.ip = self.exit_code = None
        self.is_ready = False
        self.faults = []
        self.deleted = threading.Event()
        self._spec, self._node = manifest["spec"], node
        self._path = f"/api/v1/namespaces/{node.namespace}/pods/{self.name}"
        self.thread = threading.Thread(target=self._run, daemon=True)

    def port(self, name):
        return next(port["containerPort"] for port in self.container.spec["ports"] if port["name"] == name)

    def get(self, port_name, path, timeout_s=60, key=None):
        """The status and the body; the status is 0 if there was no answer."""
        client = http.client.HTTPConnection(self.ip, self.port(port_name), timeout=timeout_s)
        with self._node.network.node.entered(), contextlib.closing(client):
            try:
                client.request("GET", path, headers={"Authorization": f"Bearer {key}"} if key else {})
                response = client.getresponse()
                return response.status, response.read().decode()
            except (OSError, http.client.HTTPException) as error:
                return 0, repr(error)

    def signal(self, number):
        if self.container.pid and self.container.popen.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.container.pid, number)

    def _run(self):
        plane = self._node.plane
        try:
            plane.call(
                "POST", f"{self._path}/binding", {"metadata": {"name": self.name}, "target": {"name": _NODE}}
            )
            with self._node.network.pod() as host:
                self.ip = host.ip
                self.container.start(host)
                self._report("Running")
                self._probe_until_the_end()
                self.exit_code = self._stop()
            self.is_ready = False
            if self._spec["restartPolicy"] == "Never":
                self._report("Failed" if self.exit_code else "Succeeded")
            elif not self.deleted.is_set():
                self.faults.append(f"exited by itself with {self.exit_code}")
                self._report("Running")
            elif self.exit_code:
                self.faults.append(f"stopped with {self.exit_code}")
            self.deleted.wait()
            plane.request("DELETE", f"{self._path}?gracePeriodSeconds=0")
        except Exception as error:
            self.faults.append(f"could not be run: {error!r}")
            self.signal(signal.SIGKILL)

    def _probe_until_the_end(self):
        probes = {
            kind: self.container.spec.get(f"{kind}Probe") for kind in ("startup", "readiness", "liveness")
        }
        due_s, failures = dict.fromkeys(probes, 0.0), dict.fromkeys(probes, 0)
        active = ["startup"] if probes["startup"] else []
        while self.container.popen.poll() is None and not self.deleted.wait(_TICK_S):
            for kind in [kind for kind in active if time.monotonic() >= due_s[kind]]:
                probe, target = probes[kind], probes[kind]["httpGet"]
                due_s[kind] = time.monotonic() + probe["periodSeconds"]
                status, body = self.get(target["port"], target["path"], probe["timeoutSeconds"])
                failures[kind] = 0 if status == 200 else failures[kind] + 1
                has_failed = failures[kind] >= probe["failureThreshold"]
                if kind == "readiness":
                    if (is_ready := status == 200 or (self.is_ready and not has_failed)) != self.is_ready:
                        self.is_ready = is_ready
                        self._report("Running")
                elif has_failed:
                    self.faults.append(f"failed its {kind} probe: {body}")
                    self.signal(signal.SIGKILL)
                elif kind == "startup" and status == 200:
                    active = ["readiness", "liveness"]

    def _stop(self):
        deadline_s = time.monotonic() + self._spec["terminationGracePeriodSeconds"]
        if self.container.popen.poll() is None and (hooks := self.container.spec.get("lifecycle")):
            subprocess.run(hooks["preStop"]["exec"]["command"], check=True)
        self.signal(signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.container.popen.wait(deadline_s - time.monotonic())
        self.signal(signal.SIGKILL)
        return self.container.popen.wait()

    def _report(self, phase):
        now = datetime.datetime.now(datetime.UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        ready = {"type": "Ready", "status": str(self.is_ready), "lastTransitionTime": now}
        status = {"phase": phase, "podIP": self.ip, "podIPs": [{"ip": self.ip}], "conditions": [ready]}
        self._node.plane.call("PATCH", f"{self._path}/status", {"status": status})


class Node(contextlib.ExitStack):
    """Runs every pod of a namespace. `claims` gives the folder behind each PersistentVolumeClaim."""

    def __init__(self, plane, namespace, folder, family, claims, image):
        super().__init__()
        self.plane, self.namespace, self.folder, self.claims = plane, namespace, folder, claims
        self.image = image
        self.network = self.enter_context(PodNetwork(family))
        self.pods = {}  # by uid, with those that have gone
        self.endpoints = {}  # a Service's name -> the addresses that it sends to
        self.etc = folder / "etc"
        if image.etc:
            shutil.copytree(image.etc, self.etc, symlinks=True)
        self.etc.mkdir(exist_ok=True)
        (self.etc / "nsswitch.conf").write_text("hosts: files\n")
        (self.etc / "host.conf").write_text("multi on\n")
        plane.call("POST", "/api/v1/nodes", {"metadata": {"name": _NODE}})
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._thread.start()
        self.callback(self._close)

    def secret(self, name):
        return self.plane.call("GET", f"/api/v1/namespaces/{self.namespace}/secrets/{name}")["data"]

    def config_map(self, name):
        return self.plane.call("GET", f"/api/v1/namespaces/{self.namespace}/configmaps/{name}")["data"]

    def running(self, role=None):
        pods = [pod for pod in list(self.pods.values()) if pod.exit_code is None]
        return [pod for pod in pods if role in (None, pod.role)]

    def faults(self):
        pods = list(self.pods.values())
        return [f"{pod.name} {fault}\n{pod.container.log[-3000:]}" for pod in pods for fault in pod.faults]

    def _watch(self):
        while not self._closing.wait(_TICK_S):
            for manifest in self.plane.items("v1", self.namespace, "pods"):
                uid = manifest["metadata"]["uid"]
                if uid not in self.pods:
                    self.pods[uid] = Pod(manifest, self)
                    self.pods[uid].thread.start()
                if "deletionTimestamp" in manifest["metadata"]:
                    self.pods[uid].deleted.set()
            self._publish_endpoints()

    def _publish_endpoints(self):
        endpoints = {}
        for piece in self.plane.items("discovery.k8s.io/v1", self.namespace, "endpointslices"):
            ips = endpoints.setdefault(piece["metadata"]["labels"]["kubernetes.io/service-name"], [])
            ips += [
                entry["addresses"][0] for entry in piece["endpoints"] or () if entry["conditions"]["ready"]
            ]
        lines = [f"{ip} {name}.{self.namespace}.svc\n" for name, ips in endpoints.items() for ip in ips]
        (self.etc / "hosts.new").write_text("127.0.0.1 localhost\n" + "".join(lines))
        (self.etc / "hosts.new").replace(self.etc / "hosts")
        self.endpoints = endpoints

    def _close(self):
        self._closing.set()
        self._thread.join()
        for pod in self.pods.values():
            pod.signal(signal.SIGKILL)
            pod.deleted.set()
        for pod in self.pods.values():
            pod.thread.join()
