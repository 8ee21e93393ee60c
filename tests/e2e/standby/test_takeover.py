"""A lone worker with a standby. Whatever is done to it, its streams end with the same tokens."""

import contextlib
import os
import signal
import time

import psutil
import pytest

from kvrelay_cli.supervisor.ports import http_status, reserve_port
from testing import faulting_worker
from testing.checkpoints import random_prompt
from testing.mtp import add_mtp
from testing.nixl import needs_nixl
from testing.ranks import Nodes, sharing_a_card
from testing.servers import Cluster, Process, serve, wait_until

GPU = pytest.param("cuda", marks=pytest.mark.gpu)
SLOW_CPU = pytest.param("cpu", marks=pytest.mark.slow)
PAGE_SIZE, NUM_PROMPT_TOKENS, NUM_STREAMS = 16, 100, 3
FLAGS = [f"--block-size={PAGE_SIZE}", "--kv-cache-size=8MiB", "--cpu-cache-size=8MiB", "--deterministic"]
FLAGS += ["--max-num-seqs=8", "--max-num-batched-tokens=128", "--cpu-threads=1", "--standby"]


class LoneWorker:
    def __init__(self, cluster, model, fault_file, *flags, num_tokens=120, num_nodes=1):
        env = {"KVRELAY_CLUSTER_SECRET": cluster.secret, faulting_worker.FAULT_VARIABLE: str(fault_file)}
        self._fault_file, self._num_tokens, self._lap = fault_file, num_tokens, 0
        if num_nodes > 1:
            self.nodes = Nodes(
                cluster, "colocated", *FLAGS, *flags, count=num_nodes, env_of=sharing_a_card
            ).nodes
            self.owner = self.nodes[0]
        else:
            self.probe_port = reserve_port(cluster.host, cluster)
            flags = *flags, f"--metrics-port={self.probe_port}"
            self.owner = Process(
                "colocated", model, [*FLAGS, *flags], command=faulting_worker.COMMAND, env=env
            )
            cluster.enter_context(self.owner).start()
        self.router = cluster.router(self.owner)
        self.owner.wait_ready()
        self.router.wait_ready()
        self.expected = self.disturbed(lambda pid: None)

    def wait_for_standby(self):
        """The pids of the worker and of its standby."""

        def pids():
            lane, alive = self.router.workers()[0], living_children(self.owner.pid)
            return lane["has_standby"] and lane["pid"] in alive and len(alive) == 2 and lane["pid"]

        pid = self.owner.wait_for(pids, "a standby")
        (standby,) = living_children(self.owner.pid) - {pid}
        return pid, standby

    def disturbed(self, disturb):
        """The tokens of some choices that `disturb(pid)` interrupted. No earlier call's pages help them."""
        pid, _ = self.wait_for_standby()
        self._lap += 1
        events = self.router.stream(
            prompt=[random_prompt(NUM_PROMPT_TOKENS, seed) for seed in range(NUM_STREAMS)],
            **{"max_tokens": self._num_tokens, "ignore_eos": True, "temperature": 1, "seed": 7},
            cache_salt=f"lap {self._lap}",
        )
        token_ids = [[] for _ in range(NUM_STREAMS)]
        for choice in (choice for event in events for choice in event["choices"]):
            token_ids[choice["index"]] += choice["token_ids"]
            if pid and min(map(len, token_ids)) >= self._num_tokens // 4:
                disturb(pid)
                pid = None
        self.router.wait_idle()
        return token_ids

    def survives(self, disturb):
        """Returns the tokens that each stream had computed again."""
        assert self.disturbed(disturb) == self.expected
        self.owner.wait_for(lambda: self.router.total("generated_tokens"), "the new worker's counters")
        assert self.router.total("generated_tokens") < NUM_STREAMS * self._num_tokens, (
            "nothing was interrupted"
        )
        return self.router.total("prefilled_tokens") / NUM_STREAMS

    def inflicting(self, fault):
        return lambda pid: faulting_worker.inflict(pid, self._fault_file, fault)

    def restarting(self, disturb):
        """Today's slow path: the owner ends, and a supervisor starts another."""

        def disturb_and_restart(pid):
            disturb(pid)
            assert self.owner.wait_exit() != 0
            self.owner.start()

        return disturb_and_restart


def living_children(pid):
    children = set()
    for child in psutil.Process(pid).children():
        with contextlib.suppress(psutil.Error):
            if child.status() != psutil.STATUS_ZOMBIE and child.cmdline() == psutil.Process(pid).cmdline():
                children.add(child.pid)
    return children


def kill(pid):
    os.kill(pid, signal.SIGKILL)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture(scope="module", params=["cpu", GPU])
def lone(request, checkpoint, tmp_path_factory):
    with Cluster(checkpoint()) as cluster:
        num_tokens = 120 if request.param == "cpu" else 1600  # long enough to be caught in the act
        faults = tmp_path_factory.mktemp("faults") / "fault"
        yield LoneWorker(cluster, checkpoint(), faults, f"--device={request.param}", num_tokens=num_tokens)


def test_a_killed_workers_streams_go_on_from_their_pages(lone):
    _, standby = lone.wait_for_standby()
    assert lone.survives(kill) <= PAGE_SIZE
    assert [lane["pid"] for lane in lone.router.workers()] == [standby] * 2


def test_overwritten_pages_are_computed_again(lone):
    assert lone.survives(lone.inflicting(faulting_worker.overwrite_pages)) > PAGE_SIZE


@pytest.mark.slow
def test_an_overwritten_ledger_names_no_page(lone):
    assert lone.survives(lone.inflicting(faulting_worker.overwrite_ledger)) >= NUM_PROMPT_TOKENS


@pytest.mark.slow
@pytest.mark.parametrize("fault", [faulting_worker.illegal_access, faulting_worker.write_to_weights])
def test_a_stray_write_ends_the_worker_and_spares_the_weights(lone, fault):
    assert lone.survives(lone.inflicting(fault)) <= PAGE_SIZE


@pytest.mark.slow
def test_overwritten_weights_are_loaded_again(lone):
    lone.survives(lone.restarting(lone.inflicting(faulting_worker.overwrite_weights)))
    assert "no longer have their checksum" in lone.owner.log


@pytest.mark.slow
def test_a_killed_standby_is_replaced_and_the_worker_goes_on(lone):
    worker, standby = lone.wait_for_standby()
    assert lone.disturbed(lambda _: kill(standby)) == lone.expected
    assert lone.wait_for_standby()[0] == worker


@pytest.mark.slow
def test_with_no_standby_ready_a_new_process_takes_the_memory(lone):
    _, standby = lone.wait_for_standby()
    assert lone.survives(lambda pid: (kill(standby), kill(pid))) <= PAGE_SIZE


@pytest.mark.slow
def test_the_owner_answers_probes_while_a_frozen_successor_cannot(lone):
    worker, standby = lone.wait_for_standby()
    kill(standby)
    while not (others := living_children(lone.owner.pid) - {worker, standby}):
        time.sleep(0.001)  # it is soon ready
    (successor,) = others
    os.kill(successor, signal.SIGSTOP)
    kill(worker)
    wait_until(lambda: not psutil.pid_exists(worker), "the worker to be reaped")
    statuses = [http_status("127.0.0.1", lone.probe_port, path, timeout_s=60) for path in ("/live", "/ready")]
    os.kill(successor, signal.SIGCONT)
    assert statuses == [200, 503]
    assert lone.wait_for_standby()[0] == successor
    assert http_status("127.0.0.1", lone.probe_port, "/ready", timeout_s=60) == 200


@pytest.mark.slow
@pytest.mark.parametrize("delay_s", [0, 0.02])
def test_a_kill_during_the_takeover(lone, delay_s):
    _, standby = lone.wait_for_standby()

    def kill_both(pid):
        num_takeovers = lone.owner.log.count("takes over")
        kill(pid)
        while lone.owner.log.count("takes over") == num_takeovers:
            time.sleep(0.001)
        time.sleep(delay_s)
        kill(standby)

    assert lone.survives(kill_both) <= PAGE_SIZE


@pytest.mark.slow
def test_a_frozen_worker_is_dead_before_the_standby_writes(lone):
    _, standby = lone.wait_for_standby()

    def freeze_and_wake(pid):
        frozen = psutil.Process(pid)
        frozen.suspend()
        wait_until(lambda: lone.router.workers()[0]["pid"] == standby, "the takeover")
        with pytest.raises(psutil.NoSuchProcess):
            frozen.resume()

    assert lone.survives(freeze_and_wake) <= PAGE_SIZE


@pytest.mark.slow
def test_a_worker_that_wakes_in_time_keeps_its_place(lone):
    worker, standby = lone.wait_for_standby()

    def pause(pid):
        os.kill(pid, signal.SIGSTOP)
        time.sleep(1)
        os.kill(pid, signal.SIGCONT)

    assert lone.disturbed(pause) == lone.expected
    assert lone.wait_for_standby() == (worker, standby)


@pytest.mark.slow
def test_a_killed_owner_takes_its_children_with_it(lone):
    children = list(map(psutil.Process, lone.wait_for_standby()))
    lone.survives(lone.restarting(lambda _: lone.owner.signal(signal.SIGKILL)))
    assert all(map(has_ended, children))


@pytest.mark.slow
def test_a_cleared_cache_stays_cleared_and_another_outlives_the_worker(lone):
    cleared, kept = (random_prompt(4 * PAGE_SIZE + 1, seed) for seed in (10, 11))
    lone.router.complete(cleared, max_tokens=1)
    assert lone.router.request("/admin/clear_cache", {})[0] == 200
    lone.router.complete(kept, max_tokens=1)
    lone.survives(kill)
    usages = [lone.router.complete(prompt, max_tokens=1)["usage"] for prompt in (cleared, kept)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 4 * PAGE_SIZE]


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize(
    ("family", "flags", "most_recomputed"),
    [
        ("qwen3_next", [], 128 + PAGE_SIZE),
        ("qwen3_next", ["--speculate=mtp:2"], 128 + PAGE_SIZE),
        ("gemma3_text", [], PAGE_SIZE),
        ("deepseek_v3", ["--speculate=mtp:2"], PAGE_SIZE),
    ],
)
def test_each_kind_of_cache_is_taken_over(checkpoint, tmp_path, device, family, flags, most_recomputed):
    model = add_mtp(checkpoint(family), tmp_path / "mtp") if flags else checkpoint(family)
    with Cluster(model) as cluster:
        num_tokens = (
            (560 if family == "qwen3_next" else 120) if device == "cpu" else 1600
        )  # the kill comes after a snapshot or two
        lone = LoneWorker(
            cluster, model, tmp_path / "fault", f"--device={device}", *flags, num_tokens=num_tokens
        )
        assert lone.survives(kill) <= most_recomputed
        lone.survives(lone.inflicting(faulting_worker.overwrite_pages))


@pytest.mark.slow
@needs_nixl
@pytest.mark.parametrize("device", ["cpu", GPU])
def test_a_standby_has_loaded_nixl_before_it_takes_over(checkpoint, tmp_path, device):
    with Cluster(checkpoint()) as cluster:
        flags = f"--device={device}", "--kv-transports=nixl,tcp"
        lone = LoneWorker(
            cluster, checkpoint(), tmp_path / "fault", *flags, num_tokens=120 if device == "cpu" else 1600
        )
        _, standby = lone.wait_for_standby()
        assert any("libplugin_UCX" in each.path for each in psutil.Process(standby).memory_maps())
        assert lone.survives(kill) <= PAGE_SIZE


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tensor", "pipeline", "data"])
def test_ranks_take_over_as_one(checkpoint, tmp_path, layout):
    with Cluster(checkpoint()) as cluster:
        lone = LoneWorker(
            cluster, checkpoint(), tmp_path / "fault", "--device=cpu", f"--{layout}-parallel-size=2"
        )
        ranks = list(map(psutil.Process, lone.router.workers()[0]["ranks"]))
        assert lone.survives(lambda _: ranks[1].kill()) <= PAGE_SIZE
        assert not any(rank.is_running() for rank in ranks)
        damage = lone.inflicting(faulting_worker.overwrite_pages)
        lone.survives(lambda _: damage(lone.router.workers()[0]["ranks"][1]))


@pytest.mark.parametrize("device", [SLOW_CPU, GPU])
def test_nodes_take_over_as_one(checkpoint, tmp_path, device):
    with Cluster(checkpoint()) as cluster:
        flags = f"--device={device}", "--pipeline-parallel-size=2"
        lone = LoneWorker(cluster, checkpoint(), tmp_path / "fault", *flags, num_tokens=200, num_nodes=2)
        for node in (1, 0):
            assert (
                lone.survives(lambda _, node=node: kill(lone.router.workers()[0]["ranks"][node])) <= PAGE_SIZE
            )
        assert all(node.popen.poll() is None for node in lone.nodes)


@pytest.mark.parametrize("device", [SLOW_CPU, GPU])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_however_serve_ends_no_process_is_left_to_hold_memory(checkpoint, device, number):
    """The memory has no name and no file, so it goes with the last process."""
    flags = FLAGS if device == "cpu" else FLAGS[:-1]  # on a GPU, a lone worker has a standby by default
    with serve(checkpoint(), f"--device={device}", "--colocate", *flags) as server:
        server.wait_for(lambda: server.workers()[0]["has_standby"], "a standby")
        processes = psutil.Process(server.pid).children(recursive=True)
        if number == signal.SIGKILL:  # even a frozen one
            psutil.Process(server.workers()[0]["pid"]).suspend()
        server.signal(number)
        assert server.wait_exit() == (0 if number == signal.SIGTERM else -number)
        assert len(processes) >= 4
        wait_until(lambda: all(map(has_ended, processes)), "every process to end")
