"""A worker on two hosts, started with the very command lines that the chart gives its pods."""

import os
import signal

import pytest

from kvrelay_cli.supervisor.ports import http_status
from testing.kubernetes import render
from testing.namespaces import two_hosts
from testing.servers import Cluster, Process
from testing.traffic import assert_greedy_at_once, counting, mixed_prompts

pytestmark = [pytest.mark.slow, pytest.mark.needs("helm")]


@pytest.mark.parametrize(("role", "other"), [("prefill", "decode"), ("decode", "prefill")])
def test_a_leader_worker_sets_pods_hand_off_and_drain(checkpoint, oracle, role, other):
    folder = checkpoint()
    options = {"tensor-parallel-size": 2, "pipeline-layers": [1, 1], "cpu-threads": 1}
    values = {"model": {"name": str(folder)}, role: {"gpus": 0, "nodes": 2, "options": options}}
    group = render(values)["LeaderWorkerSet", f"kvrelay-{role}"]["spec"]["leaderWorkerTemplate"]

    with two_hosts() as hosts, hosts[0].entered(), Cluster(folder, host=hosts[0].ip) as cluster:
        pods = []
        for index, template in enumerate(("leaderTemplate", "workerTemplate")):
            model, *flags = (
                word.replace("$(LWS_WORKER_INDEX)", str(index)).replace("$(LWS_LEADER_ADDRESS)", hosts[0].ip)
                for word in group[template]["spec"]["containers"][0]["args"]
            )
            assert "--host=0.0.0.0" in flags
            with hosts[index].entered():  # these flags come last, so they replace the host and port
                pod = Process(role, model, flags, env={"KVRELAY_CLUSTER_SECRET": cluster.secret})
                pods.append(cluster.enter_context(pod).start())
        peer = cluster.worker(other, "--device=cpu")
        server = cluster.router(f"{hosts[0].ip}:50061", peer, env={"KVRELAY_ADMIN_KEY": "key"})
        server.api_key = "key"
        pods[0].wait_for(lambda: "Ready on" in pods[0].log, "the group to be ready")
        peer.wait_ready()
        server.wait_for(lambda: server.is_healthy() and len(server.workers()) == 2, "both tiers")
        server.wait_ready()
        assert [http_status(host.ip, 9400, "/ready", timeout_s=60) for host in hosts] == [200, 200]

        with counting(server) as growth:
            assert_greedy_at_once(server, oracle(folder), mixed_prompts(6), 8)
        assert growth["decode", "received_tokens"] > 0
        assert growth["decode", "prefilled_tokens"] == 0

        os.kill(pods[1].pid, signal.SIGTERM)  # as when only its node is drained
        assert [pod.wait_exit() for pod in pods] == [0, 0]
