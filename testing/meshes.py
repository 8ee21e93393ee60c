"""A worker's ranks as threads of this process, over real gloo sockets. They start sooner than processes."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch.distributed as dist

from kvrelay_core.config import EngineConfig
from kvrelay_engine.distributed.mesh import connect_mesh


def on_ranks(work, **layout):
    """`work(mesh)` on each rank of a layout such as `tensor_parallel_size=2`. Returns their results."""
    config, store = EngineConfig(**layout), dist.HashStore()

    def connect(name, rank, size):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=120)
        return dist.ProcessGroupGloo(dist.PrefixStore(name, store), rank, size, options)

    def run(rank):
        return work(connect_mesh(config, rank, connect))

    with ThreadPoolExecutor(config.num_ranks) as pool:
        return list(pool.map(run, range(config.num_ranks)))
