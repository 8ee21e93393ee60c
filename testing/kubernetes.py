"""A real etcd and kube-apiserver on loopback, and helm pointed at them and at nothing else."""

import contextlib
import http.client
import json
import secrets
import ssl
import subprocess

import yaml

from kvrelay_cli.supervisor.ports import reserve_port
from testing import REPOSITORY
from testing.servers import PATIENCE_S, clean_environment, wait_until

CHART = REPOSITORY / "helm"
EXAMPLES = sorted((CHART / "examples").glob("*.yaml"))
RELEASE = "kvrelay"
TOOLS = ("helm", "etcd", "kube-apiserver", "openssl")
# The other projects' kinds that the chart renders, and their API versions.
CUSTOM_KINDS = {
    "Certificate": "cert-manager.io/v1",
    "HTTPRoute": "gateway.networking.k8s.io/v1",
    "InferencePool": "inference.networking.k8s.io/v1",
    "Issuer": "cert-manager.io/v1",
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
    "PrometheusRule": "monitoring.coreos.com/v1",
    "ScaledObject": "keda.sh/v1alpha1",
    "ServiceMonitor": "monitoring.coreos.com/v1",
}


class CommandError(AssertionError):
    pass


def run(*command, stdin=""):
    """Its output and its warnings. Helm's and Kubernetes' variables could name a real cluster."""
    env = {name: text for name, text in clean_environment().items() if not name.startswith(("HELM_", "KUBE"))}
    done = subprocess.run([*map(str, command)], input=stdin, env=env, capture_output=True, text=True)
    if done.returncode:
        raise CommandError(f"{command[:2]} failed:\n{done.stdout}\n{done.stderr}")
    return done.stdout, done.stderr


def render(values=None, *flags):
    """The chart's objects, by kind and name."""
    flags = ["--kubeconfig=/dev/null", "--namespace=llm", *flags, "--values=-"]
    text, _ = run("helm", "template", RELEASE, CHART, *flags, stdin=json.dumps(values or {}))
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(text) if item}


class ControlPlane(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder, self._token = folder, secrets.token_hex(16)
        self._port = reserve_port("127.0.0.1", self)
        self._kubeconfig = folder / "kubeconfig"
        self._certificate = folder / "apiserver.crt"
        self._key = folder / "accounts.key"

    def start(self, *server_flags):
        folder = self._folder
        etcd, peer = (f"http://127.0.0.1:{reserve_port('127.0.0.1', self)}" for _ in range(2))
        self._spawn(
            "etcd",
            *(f"--data-dir={folder}/etcd", f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
            *(f"--initial-cluster=default={peer}", "--heartbeat-interval=20", "--election-timeout=100"),
        )
        run("openssl", "genrsa", "-out", self._key, 2048)
        (folder / "tokens").write_text(f"{self._token},admin,1,system:masters\n")
        server = self._spawn(
            "kube-apiserver",
            *(f"--etcd-servers={etcd}", f"--cert-dir={folder}", f"--token-auth-file={folder}/tokens"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={self._port}"),
            "--endpoint-reconciler-type=none",
            "--service-account-issuer=kvrelay-tests",
            f"--service-account-key-file={self._key}",
            f"--service-account-signing-key-file={self._key}",
            "--service-cluster-ip-range=10.96.0.0/24,fd00:96::/112",
            *server_flags,
        )

        def is_ready():
            assert server.poll() is None, (folder / "kube-apiserver.log").read_text()[-3000:]
            with contextlib.suppress(OSError):
                self._tls = ssl.create_default_context(cafile=self._certificate)
                return self.request("GET", "/readyz")[0] == 200

        wait_until(is_ready, "the API server", PATIENCE_S)
        cluster = {
            "server": f"https://127.0.0.1:{self._port}",
            "certificate-authority": str(self._certificate),
        }
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": self._token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._kubeconfig.touch(0o600)
        self._kubeconfig.write_text(json.dumps(config))
        return self

    def start_controllers(self):
        """Those that turn Deployments into pods, and pods into a Service's endpoints."""
        self._spawn(
            "kube-controller-manager",
            *(f"--kubeconfig={self._kubeconfig}", "--leader-elect=false", "--secure-port=0"),
            "--controllers=deployment,replicaset,endpointslice,disruption",
            f"--flex-volume-plugin-dir={self._folder}",
        )

    def request(self, method, path, body=None):
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": kind}
        client = http.client.HTTPSConnection("127.0.0.1", self._port, timeout=PATIENCE_S, context=self._tls)
        with contextlib.closing(client):
            client.request(method, path, body and json.dumps(body), headers)
            response = client.getresponse()
            return response.status, response.read().decode()

    def call(self, method, path, body=None):
        status, text = self.request(method, path, body)
        assert status < 300, f"{method} {path}: {text}"
        return json.loads(text)

    def items(self, group, namespace, kind):
        root = "/api/v1" if group == "v1" else f"/apis/{group}"
        return self.call("GET", f"{root}/namespaces/{namespace}/{kind}")["items"]

    def create_namespace(self, name, pod_security="restricted"):
        labels = {f"pod-security.kubernetes.io/{mode}": pod_security for mode in ("enforce", "warn")}
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        return name

    def helm(self, namespace, *arguments, stdin=""):
        flags = (f"--kubeconfig={self._kubeconfig}", f"--namespace={namespace}")
        return run("env", f"KUBECACHEDIR={self._folder}/cache", "helm", *arguments, *flags, stdin=stdin)

    def apply(self, namespace, values, *flags):
        """Installs the chart, or upgrades it."""
        arguments = ("upgrade", "--install", RELEASE, CHART, *flags, "--values=-")
        return self.helm(namespace, *arguments, stdin=json.dumps(values))

    def _spawn(self, program, *flags):
        with (self._folder / f"{program}.log").open("wb") as log:
            process = self.enter_context(subprocess.Popen([program, *flags], stdout=log, stderr=log))
        self.callback(process.kill)
        return process
