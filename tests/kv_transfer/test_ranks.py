"""The tiers of a worker that has several ranks."""

import threading
from dataclasses import replace

import pytest

from kvrelay_core.errors import StartupError
from kvrelay_core.kv_cache.connector import Source
from kvrelay_kv_transfer import metrics
from kvrelay_kv_transfer.memory.limits import cpu_tier_bytes
from kvrelay_kv_transfer.ranks import messages
from kvrelay_kv_transfer.tiers.host import HostCopier
from kvrelay_rpc.credentials import ClusterCredentials
from kvrelay_rpc.tls import ClusterTls
from testing.certificates import issue, make_authority
from testing.kv_nodes import (
    PATIENCE_S,
    make_keys,
    make_snapshot_key,
    metric,
    wait_until,
)
from tests.kv_transfer.teams import DENSE, HYBRID, LATENT, NUM_PAGES, Shape, replica_layouts

KEYS, PAGES, INTO = [*make_keys(3), make_snapshot_key()], [7, 3, 11, NUM_PAGES], [1, 2, 9, NUM_PAGES + 2]
UNEVEN = Shape(2, stages=(2, 1, 3))  # of HYBRID: a stage with only state, one with only tokens, one with both


@pytest.mark.parametrize("source", [Source.CPU, Source.DISK])
def test_every_stage_gets_back_what_it_stored(team, tmp_path, source):
    options = {"cpu_cache_bytes": 1 << 20} if source is Source.CPU else {"disk_cache": tmp_path}
    worker = team(HYBRID, UNEVEN, **options)[0]
    worker.publish(KEYS, PAGES)
    worker.store(KEYS, PAGES)
    worker.wipe()

    assert worker.load(KEYS, INTO) == [source] * 4
    assert all(worker.has(KEYS, INTO))


def test_replicas_have_their_own_cpu_tiers(team):
    first, second = team(HYBRID, Shape(2, data=2), cpu_cache_bytes=1 << 20).replicas
    second.publish(KEYS, PAGES)
    second.store(KEYS, PAGES)

    assert first.load(KEYS, INTO) == [None] * 4
    assert second.load(KEYS, INTO) == [Source.CPU] * 4
    assert first.connector.tier_usage["cpu"]()[0] == 0
    assert second.connector.tier_usage["cpu"]()[0] == 3 * 2 * 2 * 2 * 16 * 48 + 4 * 4 * (2048 + 60)


def test_the_disk_is_warm_after_a_restart_and_a_page_needs_every_ranks_file(team, tmp_path):
    shape, keys = Shape(2, context=2), KEYS[:3]
    first = team(LATENT, shape, disk_cache=tmp_path, cpu_cache_bytes=1 << 20)
    first[0].publish(keys, PAGES[:3])
    first[0].store(keys, PAGES[:3])
    first[0].close()
    assert not first.losses
    assert len(list(tmp_path.iterdir())) == 6
    next(tmp_path.glob(f"*{keys[1].hex()}.kv")).unlink()

    second = team(LATENT, shape, disk_cache=tmp_path)[0]
    assert sorted(second.connector.disk_events.held()) == sorted(keys[::2])
    assert second.load(keys, INTO[:3]) == [Source.DISK, None, Source.DISK]
    assert second.has(keys, INTO[:3]) == [True, False, True]


def test_forgetting_is_at_once_and_covers_a_write_that_is_under_way(team, tmp_path):
    worker = team(HYBRID, UNEVEN, disk_cache=tmp_path)[0]
    worker.connector.disk_events.is_on = True
    worker.publish(KEYS, PAGES)
    worker.answering = False
    copy = worker.call("store", KEYS, PAGES)
    wait_until(lambda: len(list(tmp_path.glob("*.kv"))) == 4 * 4)
    worker.call("forget", KEYS[1:])
    worker.answering = True
    worker.wait(copy)

    assert [worker.call("holds", key) for key in KEYS] == [True, False, False, False]
    assert [key for key, held in worker.connector.disk_events.take().items() if held] == KEYS[:1]
    wait_until(lambda: len(list(tmp_path.glob("*.kv"))) == 4)
    worker.store(KEYS, PAGES)
    assert all(worker.call("holds", key) for key in KEYS)


def test_a_cancelled_copy_ends_only_when_the_last_rank_has_let_go(team, monkeypatch):
    worker = team(DENSE, Shape(2), cpu_cache_bytes=1 << 20)[0]
    first, reached, resume = threading.Lock(), threading.Event(), threading.Event()
    save = HostCopier._save

    def hold_one_rank(self, pages, into, job):
        if first.acquire(blocking=False):
            with job.using_pages():
                reached.set()
                resume.wait()
        save(self, pages, into, job)

    monkeypatch.setattr(HostCopier, "_save", hold_one_rank)
    copy = worker.call("store", KEYS[:1], PAGES[:1])
    assert reached.wait(PATIENCE_S)
    worker.call("cancel", copy)
    worker.store(KEYS[1:2], PAGES[1:2])  # so both ranks have heard of the cancel, and have reported since
    assert worker.connector.num_copies == 1

    resume.set()
    worker.wait(copy)
    assert not worker.call("holds", KEYS[0])


def test_a_lost_rank_is_reported_and_a_closed_one_is_not(team):
    worker = team(DENSE, Shape(4))
    worker.followers[1].close()
    wait_until(lambda: worker.losses)
    worker.close()
    assert worker.losses == ["The KV channel to rank 2 broke: the connection was closed."]


def test_the_counters_of_a_rank_in_another_process_are_added_to_rank_0s(team, monkeypatch):
    counter, registries = "0 cpu out", iter(["one", "another"])
    describe = messages.RankDescription
    monkeypatch.setattr(metrics, "totals", lambda: {counter: total})
    monkeypatch.setattr(messages, "RankDescription", lambda *fields: describe(*fields[:-1], next(registries)))
    before, total = metric("bytes_total", route="cpu", direction="out"), 5.0

    team(DENSE, Shape(2))
    assert metric("bytes_total", route="cpu", direction="out") - before == 2 * 5
    total = 12.0
    wait_until(lambda: metric("bytes_total", route="cpu", direction="out") - before == 2 * 12)


def test_ranks_whose_pools_differ_are_refused_at_start(team):
    first, second = replica_layouts(DENSE, Shape(2))
    with pytest.raises(StartupError, match=r"Rank 0 has 12 pages .* but rank 1 has 9 pages"):
        team(DENSE, Shape(2), layouts=[first, replace(second, num_pages=9)])


def test_one_ranks_failure_to_start_is_named_on_rank_0(team):
    with pytest.raises(StartupError, match=r"Rank 1 cannot open its KV tiers: --cpu-cache-size .* no page"):
        team(DENSE, Shape(stages=(1, 5)), cpu_cache_bytes=20_000)


@pytest.mark.needs("openssl")
def test_ranks_pull_from_each_other_over_tls(team, tmp_path):
    tls = ClusterTls(issue(make_authority(tmp_path / "ca"), tmp_path / "member"))
    holder, puller = (
        team(HYBRID, shape, credentials=ClusterCredentials("s", tls=tls)) for shape in (UNEVEN, Shape(2))
    )
    holder[0].publish(KEYS, PAGES)
    assert puller[0].load(KEYS, INTO, holder.address) == [Source.PEER] * 4
    assert all(puller[0].has(KEYS, INTO))


def test_the_ranks_on_a_machine_share_its_memory():
    gib = 1 << 30
    assert cpu_tier_bytes(None, 512 * gib, pool_bytes_on_host=0, num_ranks=8) == 8 * gib
    with pytest.raises(StartupError, match="8 ranks share"):
        cpu_tier_bytes(100 * gib, 512 * gib, pool_bytes_on_host=0, num_ranks=8)
