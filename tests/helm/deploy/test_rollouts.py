"""Larger releases, rolled under load."""

import json
import re
import signal
from pathlib import Path

import psutil
import pytest

from testing.certificates import issue, make_authority
from testing.kubernetes import CommandError
from testing.servers import PATIENCE_S, ipv6_loopback, wait_until
from tests.helm.deploy.release import NEEDS, Load, author, installed

pytestmark = [NEEDS, pytest.mark.slow, pytest.mark.timeout(3600)]


def assert_nothing_lost_or_mixed(load, oracles, names):
    assert not load.failures
    assert {author(answer, oracles) for answer in set(load.answers)} == names


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param([], id="split"),
        pytest.param(
            ["workers.rollingUpdate.maxSurge=0", "workers.rollingUpdate.maxUnavailable=1"], id="full"
        ),
        pytest.param(["colocated.enabled=true"], id="colocated"),
    ],
)
def test_two_workers_a_role_roll_to_other_weights_and_back(tmp_path, image, models, oracles, layout):
    with (
        installed(tmp_path, image, models, "workers.replicas=2", *layout) as release,
        Load(release.node, 8) as load,
    ):
        for name in ("second", "first"):
            release.roll(f"model.name=/models/{name}")
            assert author(load.next_answer(), oracles) == name
    assert_nothing_lost_or_mixed(load, oracles, {"first", "second"})


def test_the_secret_rotates_under_load_over_ipv6_and_mutual_tls(tmp_path, image, models, oracles):
    certificates = issue(make_authority(tmp_path / "authority"), tmp_path / "certificates")
    secrets = {"tls": {file.name: file.read_text() for file in certificates.iterdir()}}
    family = "IPv6" if ipv6_loopback() == "::1" else "IPv4"
    with (
        installed(
            tmp_path, image, models, "clusterTls.existingSecret=tls", family=family, secrets=secrets
        ) as release,
        Load(release.node, 4) as load,
    ):
        for key, accepted in (("secret-1", "secret-2"), ("secret-2", "secret-1"), ("secret-2", "")):
            release.roll(f"clusterSecret.key={key}", f"clusterSecret.acceptedKey={accepted}")
            load.next_answer()
        (decode,) = release.node.running("decode")
        assert 'kvrelay_kv_hits_total{source="peer"}' in release.metrics(decode)
    assert_nothing_lost_or_mixed(load, oracles, {"first"})
    assert not any("cluster secret" in pod.container.log for pod in release.node.pods.values())


def test_the_liveness_probe_ends_a_frozen_worker_and_no_request_is_lost(tmp_path, image, models, oracles):
    with installed(tmp_path, image, models) as release, Load(release.node, 4) as load:
        load.next_answer()
        (decode,) = release.node.running("decode")
        decode.signal(signal.SIGSTOP)
        decode.container.popen.wait(120)
        assert "failed its liveness probe" in decode.faults[0]
        load.next_answer()
    assert_nothing_lost_or_mixed(load, oracles, {"first"})


def test_a_combined_pod_restarts_a_worker_and_is_replaced(tmp_path, image, models, oracles):
    layout = ("combined.enabled=true", "combined.decodeWorkers=2")
    with installed(tmp_path, image, models, *layout) as release, Load(release.node, 4) as load:
        load.next_answer()
        (pod,) = release.node.running("combined")

        def workers():
            return {child.pid: child for child in psutil.Process(pod.container.pid).children()}

        before = workers()
        assert len(before) == 3
        victim = next(child for child in before.values() if "decode" in child.cmdline())
        victim.kill()
        wait_until(lambda: pod.container.log.count(" is up after ") == 4, "its restart", PATIENCE_S)
        assert workers().keys() ^ before.keys() > {victim.pid}
        assert (pod.is_ready, pod.faults) == (True, [])

        def decoders_that_pulled():
            load.next_answer()
            texts = [release.metrics(pod, port) for port in ("metrics-1", "metrics-2")]
            return sum('kvrelay_kv_hits_total{source="peer"}' in text for text in texts)

        wait_until(lambda: decoders_that_pulled() == 2, "hand-offs to both", PATIENCE_S)
        release.roll("logLevel=debug")
        load.next_answer()
    assert_nothing_lost_or_mixed(load, oracles, {"first"})


def test_a_running_fleet_switches_to_mutual_tls_and_cannot_skip_a_step(tmp_path, image, models, oracles):
    certificates = issue(make_authority(tmp_path / "authority"), tmp_path / "certificates")
    secrets = {"tls": {file.name: file.read_text() for file in certificates.iterdir()}}
    with (
        installed(tmp_path, image, models, "router.replicas=1", secrets=secrets) as release,
        Load(release.node, 2) as load,
    ):
        with pytest.raises(CommandError, match="one upgrade at a time"):
            release.apply("clusterTls.existingSecret=tls")
        for mode in ("accept", "prefer", "require"):
            release.roll("clusterTls.existingSecret=tls", f"clusterTls.mode={mode}")
            load.next_answer()
        (decode,) = release.node.running("decode")
        assert 'kvrelay_kv_hits_total{source="peer"}' in release.metrics(decode)
    assert_nothing_lost_or_mixed(load, oracles, {"first"})


def test_a_canary_is_added_under_load_and_takes_the_traffic_with_no_restart(tmp_path, image, models, oracles):
    layout = ("colocated.enabled=true", "roles=auto", "router.replicas=1")
    canary = ("extraModels.next.name=/models/second", "extraModels.next.servedName=tiny")
    with installed(tmp_path, image, models, *layout) as release, Load(release.node, 2) as load:
        (first,) = release.node.running("colocated")
        release.apply(*canary)
        release.wait_rolled_out()
        load.next_answer()
        assert_nothing_lost_or_mixed(load, oracles, {"first"})  # its weight is 0
        pods = release.node.running()
        assert first in pods

        release.apply(*canary, "model.trafficWeight=0", "extraModels.next.trafficWeight=1")
        for pod in pods:
            pod.container.refresh_volumes()
        wait_until(lambda: author(load.next_answer(), oracles) == "second", "the canary", PATIENCE_S)
        assert release.node.running() == pods
    assert_nothing_lost_or_mixed(load, oracles, {"first", "second"})


def test_a_standby_takes_over_inside_its_pod(tmp_path, image, models, oracles):
    layout = ("colocated.enabled=true", "workers.standby=true", "router.replicas=1")
    with installed(tmp_path, image, models, *layout) as release, Load(release.node, 2) as load:
        (pod,) = release.node.running("colocated")
        wait_until(lambda: "A standby is ready" in pod.container.log, "the standby", PATIENCE_S)
        load.next_answer()
        (ready,) = (json.loads(line) for line in pod.container.log.splitlines() if "Ready on" in line)
        for process in psutil.Process(pod.container.pid).children(recursive=True):
            status = Path(f"/proc/{process.pid}/status").read_text()
            if re.search(rf"NSpid:.*\t{ready['pid']}\n", status):  # its id inside the pod
                process.kill()
        wait_until(lambda: pod.container.log.count("Ready on") == 2, "the takeover", PATIENCE_S)
        load.next_answer()
        assert (release.node.running("colocated"), pod.faults) == ([pod], [])
        release.apply("colocated.options.kv-lease=20")  # and the pod's first process passes SIGTERM on
        release.wait_rolled_out()
        assert pod.exit_code == 0
        load.next_answer()
    assert_nothing_lost_or_mixed(load, oracles, {"first"})
