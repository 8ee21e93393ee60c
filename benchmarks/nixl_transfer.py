"""How fast the connector pulls scattered Qwen3-8B pages over NIXL, beside NIXL's own rate on the same path.

NIXL's own rate is that of one request that reads the same pages from pool to pool, with the same UCX settings
and a loop that spins until it ends. It has no staging, checksum or lease.

Run it from the repository's root: python -m benchmarks.nixl_transfer
"""

import argparse
import random
import statistics
import time
from contextlib import closing

import torch

from kvrelay_kv_transfer.transports.nixl_agent import load_nixl, ucx_settings
from testing.kv_nodes import Node, Remote, make_keys, metric, qwen3_8b_layout, settle

# Each path's device, and the transports that UCX may use.
PATHS = {
    "cpu": ("cpu", "^tcp"),
    "cpu-tcp": ("cpu", "^sm,ib"),
    "gpu": ("cuda", "^tcp"),
    "gpu-tcp": ("cuda", "^sm,ib,cuda_ipc"),
}


class End(Node):
    """A connector, and beside it a bare agent that has registered the whole pool."""

    def __init__(self, name, num_pages, device):
        super().__init__(qwen3_8b_layout(2 * num_pages), device=device, transports=("nixl",))
        self.keys = make_keys(num_pages)
        self.pages = random.Random(name).sample(range(1, 2 * num_pages), num_pages)
        self.nixl = nixl = load_nixl()
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = name == "holder", 10_000
        self.agent = nixl.nixlAgent(name, config)
        settings = ucx_settings("lo", emulation=True)
        self.agent.createBackend("UCX", {"engine_config": ",".join(map("=".join, settings.items()))})
        self.kind, (pool,) = nixl.VRAM_SEG if device == "cuda" else nixl.DRAM_SEG, self.pools
        self.agent.registerMem(nixl.nixlRegDList(self.kind, [(pool.data_ptr(), pool.nbytes, 0, "")]))
        self.places = [(pool[page].data_ptr(), pool[page].nbytes, 0) for page in self.pages]
        self.words = [pool[page].view(torch.int64) for page in self.pages]

    def offer(self):
        for number, words in enumerate(self.words, start=1):
            words.fill_(number)
        settle(self.pools)
        self.published.update(zip(self.keys, self.pages, strict=True))
        return self.address, self.agent.getLocalMD(), self.places

    def measure(self, address, metadata, places, repeats):
        """The bytes of a pull, and the median time of ours and of NIXL's, which take turns."""
        nixl, agent = self.nixl, self.agent
        lists = [nixl.nixlXferDList(self.kind, each) for each in (self.places, places)]
        request = agent.createXferReq(nixl.NIXL_READ, *lists, agent.loadRemoteMD(metadata))

        def ours():
            assert None not in self.load(self.keys, self.pages, address)

        def bare():
            status = agent.postXferReq(request)
            while status == nixl.NIXL_IN_PROG:
                status = agent.getXferStatus(request)

        for pull in (bare, ours):
            self.wipe()
            pull()
            assert all((words == number).all() for number, words in enumerate(self.words, start=1))
        size_bytes = metric("bytes_total", route="nixl", direction="in")
        rounds = [[seconds(ours), seconds(bare)] for _ in range(repeats)]
        return size_bytes, *map(statistics.median, zip(*rounds, strict=True))


def seconds(action):
    started_s = time.perf_counter()
    action()
    return time.perf_counter() - started_s


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["cpu", "cpu-tcp", *["gpu"] * torch.cuda.is_available()]
    parser.add_argument("--paths", nargs="+", choices=PATHS, default=usual)
    parser.add_argument("--pages", type=int, default=64, help="of 64 tokens and 9.4 MB")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    for path in options.paths:
        device, lanes = PATHS[path]
        holder, puller = (
            Remote(End, name, options.pages, device, env={"UCX_TLS": lanes}) for name in ("holder", "puller")
        )
        with closing(holder), closing(puller):
            size_bytes, ours_s, bare_s = puller.measure(*holder.offer(), options.repeats)
        ours, bare = size_bytes / ours_s / 1e9, size_bytes / bare_s / 1e9
        print(
            f"{path:<8} {ours_s * 1e3:7.1f} ms, {ours:6.2f} GB/s, {ours / bare:4.0%} of NIXL's own "
            f"({bare:.2f} GB/s)",
            flush=True,
        )


if __name__ == "__main__":
    main()
