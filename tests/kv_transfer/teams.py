"""Workers of several ranks in one process, with real connectors and the caches of a made-up model."""

import contextlib
import hashlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch

from kvrelay_core.kv_cache.layout import CacheGroup, CacheLayout
from kvrelay_core.rank_channel import LocalChannel
from kvrelay_kv_transfer import FollowerChannels, follow, open_connectors
from kvrelay_rpc.addresses import join_address
from testing.kv_nodes import Driver, make_pools, settle, slabs_of, split_options, wait_until

PAGE_SIZE, NUM_PAGES, NUM_SNAPSHOTS, NUM_LAYERS = 16, 12, 3, 6


class Cache(NamedTuple):
    name: str
    layers: tuple[int, ...]
    num_heads: int
    planes: int
    entry_bytes: int
    recurrent: bool = False


DENSE = (Cache("attention", tuple(range(6)), 4, 2, 64),)
LATENT = (Cache("latent", tuple(range(6)), 1, 1, 1152), Cache("indexer", (0, 3), 1, 1, 132))
HYBRID = (
    Cache("state", (0, 1, 3, 4), 4, 1, 2048, recurrent=True),
    Cache("convolution", (0, 1, 3, 4), 4, 1, 60, recurrent=True),
    Cache("attention", (2, 5), 2, 2, 48),
)


class Shape(NamedTuple):
    tensor: int = 1
    stages: tuple[int, ...] = (NUM_LAYERS,)  # the layers of each
    context: int = 1
    data: int = 1


def replica_layouts(model, shape):
    ends = list(itertools.accumulate(shape.stages, initial=0))
    layouts = []
    for (start, stop), rank in itertools.product(itertools.pairwise(ends), range(shape.tensor)):
        groups = []
        for cache in model:
            if layers := tuple(layer for layer in cache.layers if start <= layer < stop):
                first = rank * cache.num_heads // shape.tensor
                heads = range(first, first + max(1, cache.num_heads // shape.tensor))
                stride = 1 if cache.recurrent else shape.context
                num_tokens = 1 if cache.recurrent else PAGE_SIZE // stride
                size = len(layers) * cache.planes * len(heads) * num_tokens * cache.entry_bytes
                described = (cache.recurrent, cache.planes, rank % stride, stride)
                groups.append(CacheGroup(cache.name, layers, heads, "uint8", size, *described))
        num_snapshots = NUM_SNAPSHOTS * any(cache.recurrent for cache in model)
        layouts.append(CacheLayout(tuple(groups), PAGE_SIZE, NUM_PAGES, num_snapshots))
    return layouts


class Replica(Driver):
    def __init__(self, connector, news, model, ranks):
        super().__init__(connector, news)
        self.ranks = ranks  # each one's layout and pools
        self._model = {cache.name: cache for cache in model}

    def has_cpu_slots(self):
        """Of every kind that it will have. On a GPU the tier grows from nothing."""
        layout = self.ranks[0][0]
        indexes = [index for kind, index in self.connector.host_indexes.items() if layout.ids_of(kind)]
        return "cpu" not in self.connector.tier_usage or all(index.num_slots for index in indexes)

    def publish(self, keys, pages):
        for key, page in zip(keys, pages, strict=True):
            for slab, content in self._slabs(key, page):
                slab.copy_(content)
        settle(self.ranks[0][1])
        self.published.update(zip(keys, pages, strict=True))

    def has(self, keys, pages):
        return [
            all(torch.equal(slab.cpu(), content) for slab, content in self._slabs(key, page))
            for key, page in zip(keys, pages, strict=True)
        ]

    def wipe(self):
        self.published.clear()
        for _, pools in self.ranks:
            for pool in pools:
                pool.zero_()
        settle(self.ranks[0][1])

    def _slabs(self, key, page):
        """Every rank's slabs of a page, each with its slice of what the whole model keeps for that key."""
        for layout, pools in self.ranks:
            for group, slab in slabs_of(layout, pools, page):
                cache = self._model[group.name]
                random = np.random.default_rng(list(hashlib.sha256(key + cache.name.encode()).digest()[:4]))
                num_tokens = 1 if cache.recurrent else PAGE_SIZE
                shape = NUM_LAYERS, cache.planes, cache.num_heads, num_tokens, cache.entry_bytes
                whole = random.integers(256, size=shape, dtype=np.uint8)
                own = whole[list(group.layers)][:, :, group.heads][
                    :, :, :, group.first_token :: group.token_stride
                ]
                yield slab, torch.from_numpy(own.flatten())


class Team:
    """Its replicas are `team[0]`, `team[1]` and so on."""

    def __init__(self, model, shape, *, device="cpu", layouts=None, places=(), **options):
        """`places` has the network namespace of each rank that is not in this thread's."""
        config, others = split_options({"transports": ("tcp",), **options})
        layouts = layouts or replica_layouts(model, shape) * shape.data
        ranks = [(layout, make_pools(layout, device)) for layout in layouts]
        settle(ranks[0][1])
        events, self.losses = [threading.Event() for _ in range(shape.data)], []
        pairs = [LocalChannel.pair() for _ in ranks[1:]]
        followers = FollowerChannels([ours for ours, _ in pairs], shape.data, self.losses.append)

        def join(rank):
            own = {"rank": rank, "channel": pairs[rank - 1][1], "credentials": others["credentials"]}
            with places[rank].entered() if rank in places else contextlib.nullcontext():
                return follow(config, *ranks[rank], host=places[rank].ip if rank in places else "", **own)

        def wake():
            for event in events:
                event.set()

        with ThreadPoolExecutor(len(ranks)) as pool:
            joining = pool.map(join, range(1, len(ranks)))
            connectors = open_connectors(
                config, *ranks[0], followers=followers if pairs else None, wake=wake, **others
            )
            self.followers = list(joining)
        size = len(ranks) // shape.data
        self.replicas = [
            Replica(connector, event, model, ranks[i * size : (i + 1) * size])
            for i, (connector, event) in enumerate(zip(connectors, events, strict=True))
        ]
        self.port = connectors[0].port
        self.address = join_address("127.0.0.1", self.port)

    def __getitem__(self, replica):
        return self.replicas[replica]

    def wait_for_cpu_tiers(self):
        for replica in self.replicas:
            wait_until(replica.has_cpu_slots)

    def call(self, replica, method, *arguments):
        """For a team in another process."""
        return getattr(self[replica], method)(*arguments)

    def close(self):
        for replica in self.replicas:
            replica.close(1)
        for follower in self.followers:
            follower.close()
