"""Pulls between workers whose ranks divide the pages differently."""

import itertools
import random
from collections import Counter

import pytest

from kvrelay_core.kv_cache.connector import Source
from kvrelay_core.kv_cache.layout import MAIN_TABLE
from kvrelay_kv_transfer.sharding import locate_shard, plan_shards
from testing.kv_nodes import make_keys, make_snapshot_key, metric, wait_until
from testing.namespaces import two_hosts
from testing.proxy import Proxy
from tests.kv_transfer.teams import (
    DENSE,
    HYBRID,
    LATENT,
    NUM_LAYERS,
    NUM_PAGES,
    Cache,
    Shape,
    replica_layouts,
)

PEER = Source.PEER
KEYS, PAGES, INTO = make_keys(4), [7, 3, 11, 4], [1, 2, 9, 5]


def draw_shape(draw, model, max_ranks):
    while True:
        tensor = draw.choice([1, 2, 4, 8])
        cuts = sorted(draw.sample(range(1, NUM_LAYERS), draw.choice([0, 0, 1, 2])))
        stages = tuple(stop - start for start, stop in itertools.pairwise([0, *cuts, NUM_LAYERS]))
        num_repeats = tensor // max(cache.num_heads for cache in model if not cache.recurrent)
        context = draw.choice([size for size in (1, 2, 4, 8) if size <= max(1, num_repeats)])
        data = draw.choice([1, 1, 2])
        if tensor * len(stages) * data <= max_ranks:
            return Shape(tensor, stages, context, data)


def check_a_drawn_pair(team, folder, seed, max_ranks, **options):
    """Each page is in one tier of one replica. Every rank must get its slice, and no byte more."""
    draw = random.Random(seed)
    model = (DENSE, LATENT, HYBRID)[seed % 3]
    shapes = [draw_shape(draw, model, max_ranks) for _ in range(2)]
    print(shapes)
    lower_tier = draw.choice([{"cpu_cache_bytes": 4 << 20}, {"disk_cache": folder}])
    holder = team(model, shapes[0], **lower_tier, **options)
    puller = draw.choice(team(model, shapes[1], **options).replicas)
    keys = make_keys(6) + [make_snapshot_key(number) for number in range(2) if model is HYBRID]
    pages, into = (
        [*draw.sample(range(1, NUM_PAGES), 6), *draw.sample(range(NUM_PAGES, NUM_PAGES + 3), len(keys) - 6)]
        for _ in range(2)
    )
    homes = [draw.choice(holder.replicas) for _ in keys]
    for home, key, page in list(zip(homes, keys, pages, strict=True))[::2]:
        home.publish([key], [page])
        home.store([key], [page])
        home.wipe()
    for home, key, page in list(zip(homes, keys, pages, strict=True))[1::2]:
        home.publish([key], [page])
    spare = min(set(range(1, NUM_PAGES)) - set(into))

    def received():
        return sum(metric("bytes_total", route=route, direction="in") for route in ("tcp", "ipc", "nixl"))

    before = received()
    sources = puller.load([*keys, *make_keys(1, start=99)], [*into, spare], holder.address)

    assert sources == [PEER] * len(keys) + [None]
    assert all(puller.has(keys, into))
    needed = sum(
        group.page_bytes * (2 if group.recurrent else 6)
        for layout, _ in puller.ranks
        for group in layout.groups
    )
    # A replica may notice another's files between the pulls of two shards, and then one comes twice.
    assert received() - before == needed or ("disk_cache" in lower_tier and shapes[0].data > 1)
    wait_until(lambda: not any(replica.serving for replica in holder.replicas))


@pytest.mark.parametrize("seed", range(24))
def test_any_layout_pulls_from_any_other(team, tmp_path, seed):
    check_a_drawn_pair(team, tmp_path, seed, max_ranks=8)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24, 124))
def test_any_layout_pulls_from_any_other_with_more_ranks(team, tmp_path, seed):
    check_a_drawn_pair(team, tmp_path, seed, max_ranks=16)


@pytest.mark.parametrize("seed", range(30))
def test_equal_layouts_pair_off_rank_by_rank_and_move_whole_records(seed):
    model = (DENSE, LATENT, HYBRID)[seed % 3]
    layouts = replica_layouts(model, draw_shape(random.Random(seed), model, 48))
    for rank, layout in enumerate(layouts * 2):
        ((holder, shard),) = plan_shards(layout, (layouts * 2)[:rank], layouts).items()
        assert holder == rank % len(layouts)
        assert not locate_shard(shard, layout, layout).runs


def test_a_repeated_head_is_taken_from_one_holder_and_the_holders_take_turns():
    holders, pullers = replica_layouts(LATENT, Shape(4)), replica_layouts(LATENT, Shape(8))
    taken = [list(plan_shards(layout, pullers[:rank], holders)) for rank, layout in enumerate(pullers)]
    assert Counter(map(tuple, taken)) == {(holder,): 2 for holder in range(4)}


@pytest.mark.parametrize("tier", ["cpu", "disk"])
def test_damage_in_a_lower_tier_is_not_hidden_by_cutting_the_page(team, tmp_path, tier):
    options = {"cpu_cache_bytes": 1 << 20} if tier == "cpu" else {"disk_cache": tmp_path}
    holder, puller = team(DENSE, Shape(), **options), team(DENSE, Shape(2))[0]
    holder[0].publish(KEYS, PAGES)
    holder[0].store(KEYS, PAGES)
    holder[0].wipe()
    if tier == "cpu":
        slot = holder[0].connector.host_indexes[MAIN_TABLE]._slot_of[KEYS[1]]
        holder[0].connector._host._memory.locate([slot], MAIN_TABLE)[0][slot, -1] ^= 1
    else:
        (file,) = tmp_path.glob(f"*{KEYS[1].hex()}.kv")
        data = bytearray(file.read_bytes())
        data[-1] ^= 1
        file.write_bytes(data)

    assert puller.load(KEYS, INTO, holder.address) == [PEER, None, PEER, PEER]


def test_a_shard_that_is_damaged_on_the_link_comes_again(team, opened):
    holder, puller = team(DENSE, Shape(2)), team(DENSE, Shape(stages=(4, 2)))[0]
    holder[0].publish(KEYS, PAGES)
    link = opened(Proxy(holder.address))  # as with --advertised-kv-address, it leads only to rank 0
    before = metric("failures_total", route="tcp", reason="checksum")

    with link.fault("flip", after_bytes=30_000):
        assert puller.load(KEYS, INTO, link.address) == [PEER] * 4

    assert all(puller.has(KEYS, INTO))
    assert metric("failures_total", route="tcp", reason="checksum") == before + 1


def test_a_page_that_lacks_one_shard_is_a_miss_by_the_deadline(team, opened):
    holder, puller = team(DENSE, Shape(2)), team(DENSE, Shape(), timeout_s=2)[0]
    holder[0].publish(KEYS, PAGES)
    link = opened(Proxy(holder.address))
    with link.fault("stall", after_bytes=10_000, times=3):
        assert puller.load(KEYS, INTO, link.address) == [None] * 4


def test_ranks_on_two_hosts_are_reached_though_they_listen_on_a_wildcard(team):
    with two_hosts() as (first, second):
        with first.entered():
            holder = team(DENSE, Shape(4), host="0.0.0.0", places={2: second, 3: second})
        holder[0].publish(KEYS, PAGES)
        for host in (first, second):
            with host.entered():
                puller = team(DENSE, Shape(stages=(2, 4)))[0]
                assert puller.load(KEYS, INTO, f"{first.ip}:{holder.port}") == [PEER] * 4
                assert all(puller.has(KEYS, INTO))


def test_a_worker_restarted_with_another_layout_is_pulled_from_at_once(team):
    puller, port = team(DENSE, Shape(2))[0], 0
    for shape in (Shape(4), Shape(stages=(1, 5))):
        holder = team(DENSE, shape, port=port)
        holder[0].publish(KEYS, PAGES)
        puller.wipe()
        assert puller.load(KEYS, INTO, holder.address) == [PEER] * 4
        assert all(puller.has(KEYS, INTO))
        port = holder.port
        holder.close()


@pytest.mark.parametrize(
    ("theirs", "own", "named"),
    [
        (LATENT[:1], LATENT, "keeps no indexer for layer 0"),
        (DENSE, [DENSE[0]._replace(entry_bytes=32)], "KV layout is 2 x 32 bytes of attention"),
        ([Cache("odd", (0,), 1, 1, 130)],) * 2 + ("cannot be resharded",),
    ],
)
def test_pages_that_cannot_be_made_from_the_others_are_refused(team, caplog, theirs, own, named):
    holder, puller = team(theirs, Shape()), team(own, Shape(2, context=2 if own is theirs else 1))[0]
    holder[0].publish(KEYS, PAGES)
    assert puller.load(KEYS, INTO, holder.address) == [None] * 4
    assert named in caplog.text
