"""A real fleet turns TLS on and off again, one process at a time, under streaming load."""

import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from testing.servers import KVRELAY, Cluster, clean_environment
from testing.traffic import PAGE_SIZE
from tests.e2e.handoff.deployment import PATIENT_ROUTER, Stream, fresh_prompt, worker_flags

pytestmark = [pytest.mark.slow, pytest.mark.needs("openssl"), pytest.mark.timeout(3000)]

STEPS = ["accept", "prefer", "require", "prefer", "accept", None]
ROLES = ["prefill", "decode", "router"]
LENGTH, NUM_TOKENS = 4 * PAGE_SIZE, 64


class Fleet:
    """Each role has two places, so that a new process is ready before the old one drains."""

    def __init__(self, cluster, certificates):
        self._cluster, self._certificates = cluster, certificates
        self._spare, self._workers = {}, {}
        self.balancing = threading.Lock()  # as a Service does, send an old router nothing once it drains
        for role in ("prefill", "decode"):
            self._workers[role], self._spare[role] = (self._add_worker(role) for _ in range(2))
            self._spare[role].kill()
        self.router = self._add_router(None)
        for worker in self._workers.values():
            self._await(worker)

    def replace(self, role, mode):
        if role == "router":
            old, new = self.router, self._add_router(mode)
            for worker in self._workers.values():
                self._await(worker, new)
            with self.balancing:
                self.router = new
            old.signal(signal.SIGTERM)
        else:
            old, new = self._workers[role], self._spare[role]
            new.flags = [flag for flag in new.flags if "--cluster-tls" not in flag] + self._flags(mode)
            self._await(new.start())
            self._workers[role], self._spare[role] = new, old
            environment = clean_environment({"KVRELAY_CLUSTER_SECRET": self._cluster.secret})
            subprocess.run([*KVRELAY, "drain", old.address, *self._flags(mode)], env=environment, check=True)
        assert old.wait_exit() == 0
        assert "Refused a KV connection" not in old.log

    def _flags(self, mode):
        return [f"--cluster-tls={self._certificates}", f"--cluster-tls-mode={mode}"] if mode else []

    def _add_worker(self, role):
        return self._cluster.worker(role, *worker_flags(4096, "--kv-transports=tcp", "--drain-timeout=200"))

    def _add_router(self, mode):
        workers = *self._workers.values(), *self._spare.values()
        return self._cluster.router(*workers, flags=[*PATIENT_ROUTER, *self._flags(mode)])

    def _await(self, worker, router=None):
        router = router or self.router
        router.wait_for(router.is_healthy, "the router")
        ready = worker.address, "ready"
        worker.wait_for(
            lambda: ready in [(lane["address"], lane["state"]) for lane in router.workers()],
            "the router to take it",
        )


def test_no_request_is_lost_and_kv_keeps_moving(checkpoint, oracle, certificates):
    is_over, answers = threading.Event(), []

    def load():
        while not is_over.wait(0.05):
            with fleet.balancing:
                stream = Stream(fleet.router, fresh_prompt(LENGTH), NUM_TOKENS).read(1)
            answers.append(stream.read())

    with Cluster(checkpoint()) as cluster, ThreadPoolExecutor(2) as pool:
        fleet = Fleet(cluster, certificates)
        clients = [pool.submit(load) for _ in range(2)]
        try:
            for number, mode in enumerate(STEPS):
                for role in ROLES[number % 3 :] + ROLES[: number % 3]:
                    fleet.replace(role, mode)
                    # A pull that fails is only a miss, so the answers alone would not show a broken link.
                    before = fleet.router.total("received_tokens", "decode")
                    fleet.router.wait_for(
                        lambda before=before: (
                            fleet.router.total("received_tokens", "decode") >= before + 4 * LENGTH
                        ),
                        f"hand-offs with a {role} at {mode}",
                    )
        finally:
            is_over.set()
        for client in clients:
            client.result()

    assert all(len(stream.token_ids) == NUM_TOKENS for stream in answers)
    for stream in answers:
        oracle(checkpoint()).assert_greedy(stream.prompt, stream.token_ids)
