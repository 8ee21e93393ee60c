"""A connector with a pool and a stand-in for the scheduler, for tests and benchmarks."""

import hashlib
import multiprocessing
import os
import threading
import time

import torch
from prometheus_client import REGISTRY

from kvrelay_core.config import TransferConfig
from kvrelay_core.kv_cache.connector import PullRequested
from kvrelay_core.kv_cache.keys import KeyScheme, key_of_kind
from kvrelay_core.kv_cache.layout import RECURRENT_STATE, CacheGroup, CacheLayout
from kvrelay_core.memory_owner import CACHE_REGION
from kvrelay_core.prompt import Prompt
from kvrelay_engine.allocator import Allocator, Arena
from kvrelay_kernels.regions import KeptMemory
from kvrelay_kv_transfer import open_connectors
from kvrelay_rpc.addresses import join_address
from kvrelay_rpc.credentials import ClusterCredentials
from testing.local_owner import LocalOwner

# Slabs of unequal sizes, as a sparse-attention model has, and a recurrent state beside them.
UNEQUAL = CacheLayout(
    groups=(
        CacheGroup("indexer", (0, 1), range(1), "uint8", 8_448),
        CacheGroup("latent", (0, 1), range(1), "bfloat16", 73_728),
        CacheGroup("state", (2,), range(4), "float32", 20_004, recurrent=True),
    ),
    page_size=64,
    num_pages=64,
    num_snapshots=8,
)
RECORD_BYTES = 8_448 + 73_728
PATIENCE_S = 60


def qwen3_8b_layout(num_pages):
    """Pages of 64 tokens and 9.4 MB."""
    group = CacheGroup("attention", tuple(range(36)), range(8), "bfloat16", 36 * 2 * 8 * 128 * 2 * 64)
    return CacheLayout((group,), page_size=64, num_pages=num_pages)


def nccl_on_one_card(name):
    """The environment in which NCCL takes a process for another machine, and so shares a card."""
    return {"NCCL_HOSTID": name, "NCCL_SOCKET_IFNAME": "lo"}


def metric(name, **labels):
    return REGISTRY.get_sample_value(f"kvrelay_kv_{name}", labels) or 0


def make_keys(count, start=0):
    return [KeyScheme("", 1).page_keys(Prompt([number])).last(1) for number in range(start, start + count)]


def make_snapshot_key(number=0):
    return key_of_kind(RECURRENT_STATE, *make_keys(1, number))


def wait_until(condition, timeout_s=PATIENCE_S):
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, "timed out"
        time.sleep(0.005)
    return value


def make_pools(layout, device="cpu", kept=None):
    arena = kept and Arena(kept.on_device(CACHE_REGION), is_filled=False, grows_ahead=False)
    allocator = Allocator(torch.device(device), arena)
    counts = [layout.num_snapshots if group.recurrent else layout.num_pages for group in layout.groups]
    return [
        allocator.empty(group.name, (count, group.page_bytes), torch.uint8).zero_()
        for group, count in zip(layout.groups, counts, strict=True)
    ]


def slabs_of(layout, pools, page):
    """Each group that has a slab of this page, with that slab."""
    snapshot = page >= layout.num_pages
    index = page - layout.num_pages * snapshot
    pairs = zip(layout.groups, pools, strict=True)
    return [(group, pool[index]) for group, pool in pairs if group.recurrent == snapshot]


def split_options(options):
    """A transfer config, and the other arguments of `open_connectors`."""
    others = {
        "fingerprint": "model",
        "pairing": {},
        "credentials": ClusterCredentials("s3cret"),
        "compute_s_per_page": lambda: None,
        "host": "127.0.0.1",
        "port": 0,
    }
    others = {name: options.pop(name, default) for name, default in others.items()}
    return TransferConfig(**{"cpu_cache_bytes": 0, "timeout_s": 30, **options}), others


class Driver:
    """A thread polls a connector as a worker's loop would, and answers pulls from `published`."""

    def __init__(self, connector, news):
        self.connector = connector
        self.published = {}
        self.serving = set()
        self.answering = True
        self._ended = {}
        self._news = news
        self._changed = threading.Condition()
        self._closed = False
        self._thread = threading.Thread(target=self._loop, daemon=True)
        self._thread.start()

    def call(self, method, *arguments):
        with self._changed:
            return getattr(self.connector, method)(*arguments)

    def wait(self, copy):
        with self._changed:
            assert self._changed.wait_for(lambda: copy in self._ended, PATIENCE_S), "the copy never ended"
            return list(self._ended.pop(copy))

    def load(self, keys, into, *peers):
        return self.wait(self.call("load", keys, into, peers))

    def store(self, keys, pages):
        self.wait(self.call("store", keys, pages))

    def is_pinning(self):
        return any(thread.name == "kv-pin" for thread in threading.enumerate())

    def wait_idle(self):
        wait_until(lambda: self.call("__getattribute__", "num_copies") == 0)

    def close(self, timeout_s=PATIENCE_S):
        if not self._closed:
            self._closed = True
            self._news.set()
            self._thread.join()
            self.connector.close(timeout_s)

    def _loop(self):
        while not self._closed:
            self._news.wait(0.05)
            self._news.clear()
            with self._changed:
                for event in self.connector.poll() if self.answering else ():
                    if isinstance(event, PullRequested):
                        pages = [self.published.get(key) for key in event.keys]
                        self.serving.add(self.connector.serve(event.pull, pages))
                    elif event.copy in self.serving:
                        self.serving.remove(event.copy)
                    else:
                        assert event.copy not in self._ended
                        self._ended[event.copy] = event.sources
                self._changed.notify_all()


class Node(Driver):
    """A worker of one rank."""

    def __init__(self, layout=UNEQUAL, *, device="cpu", owner=None, **options):
        """With an `owner`, or True for one of its own, its memory is kept as for a standby."""
        self.layout, here = layout, torch.zeros(1, device=device).device
        self.kept = kept = owner and KeptMemory(LocalOwner() if owner is True else owner, here)
        self.pools = make_pools(layout, device, kept)
        settle(self.pools)
        (config, others), news = split_options(options), threading.Event()
        (connector,) = open_connectors(config, layout, self.pools, wake=news.set, kept=kept, **others)
        super().__init__(connector, news)
        self.port = self.connector.port
        self.address = join_address(others["host"], self.port)

    def publish(self, keys, pages):
        """Give each page the bytes that belong to its key."""
        for key, page in zip(keys, pages, strict=True):
            for slab, content in zip(self.slabs(page), self._contents(key, page), strict=True):
                slab.copy_(content)
        settle(self.pools)
        self.published.update(zip(keys, pages, strict=True))

    def has(self, keys, pages):
        """Whether each page holds the bytes that belong to its key."""
        return [
            all(map(torch.equal, self.slabs(page), self._contents(key, page)))
            for key, page in zip(keys, pages, strict=True)
        ]

    def wipe(self):
        self.published.clear()
        for pool in self.pools:
            pool.zero_()
        settle(self.pools)

    def slabs(self, page):
        return [slab for _, slab in slabs_of(self.layout, self.pools, page)]

    def _contents(self, key, page):
        device = self.pools[0].device
        generator = torch.Generator(device).manual_seed(int.from_bytes(hashlib.sha256(key).digest()[:7]))
        return [
            torch.randint(256, slab.shape, dtype=torch.uint8, device=device, generator=generator)
            for slab in self.slabs(page)
        ]


def settle(pools):
    if pools[0].is_cuda:
        torch.cuda.current_stream().synchronize()


class Remote:
    """An object in a process of its own, which can be killed or frozen. Method calls are passed on."""

    def __init__(self, make, *arguments, env=(), **options):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_host, args=(theirs, dict(env), make, arguments, options))
        self.process.start()
        theirs.close()

    def __getattr__(self, name):
        def call(*arguments):
            self._pipe.send((name, arguments))
            return self._pipe.recv()

        return call

    def close(self):
        self.process.kill()
        self.process.join()


def _host(pipe, env, make, arguments, options):
    os.environ.update(env)
    target = make(*arguments, **options)
    while True:
        name, arguments = pipe.recv()
        member = getattr(target, name)
        pipe.send(member(*arguments) if callable(member) else member)
