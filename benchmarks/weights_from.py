"""How fast a worker gives its weights to peers, and what that does to a stream that it is serving.

The model is tiny, so that steps are short and any stall shows. A tensor that it ignores makes its file large.
Run it from the repository's root: python -m benchmarks.weights_from
"""

import argparse
import asyncio
import itertools
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from kvrelay_cli.hub.peers.peer import find_peers
from kvrelay_core.model_files import SINGLE_FILE
from kvrelay_rpc.credentials import ClusterCredentials
from testing.checkpoints import write_checkpoint
from testing.kv_nodes import Remote
from testing.servers import Cluster

SNAPSHOT = "models--owner--model/snapshots/" + "a" * 40
FILE_BYTES = 512 << 20


class Reader:
    """Reads as a starting worker does, but keeps nothing."""

    def bytes_per_s(self, address, secret, num_streams, duration_s):
        async def read(peer):
            nonlocal num_bytes
            while True:
                async for data in peer.read(SINGLE_FILE):
                    num_bytes += len(data)

        async def run():
            (peer,) = await find_peers([address], SNAPSHOT, ClusterCredentials(secret))
            done, _ = await asyncio.wait(
                [asyncio.create_task(read(peer)) for _ in range(num_streams)], timeout=duration_s
            )
            assert not done, done

        num_bytes = 0
        asyncio.run(run())
        return num_bytes / duration_s


def gaps_s(router, is_over):
    gaps = []
    while not is_over():
        times_s = [
            time.perf_counter() for _ in router.stream(prompt=[5, 6, 7], max_tokens=64, ignore_eos=True)
        ]
        gaps += [later - earlier for earlier, later in itertools.pairwise(times_s)]
    return gaps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seconds", type=float, default=3)
    arguments = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(Remote(Reader)) as reader,
        ThreadPoolExecutor(1) as pool,
    ):
        folder = write_checkpoint(Path(scratch, SNAPSHOT))
        ballast = {"vision_tower.weight": torch.ones(FILE_BYTES, dtype=torch.uint8)}
        save_file(load_file(folder / SINGLE_FILE) | ballast, folder / SINGLE_FILE)
        with Cluster(folder) as cluster:
            flags = (
                f"--device={arguments.device}",
                "--speculate=off",
                "--kv-cache-size=16MiB",
                "--cpu-cache-size=0",
            )
            worker = cluster.worker("colocated", *flags)
            router = cluster.router(worker).wait_ready()
            given = worker.address, cluster.secret
            print(f"An idle worker gives {reader.bytes_per_s(*given, 4, arguments.seconds) / 1e9:.2f} GB/s")
            for num_peers in (0, 1, 8):
                if num_peers:
                    reading = pool.submit(reader.bytes_per_s, *given, 4 * num_peers, arguments.seconds)
                else:
                    reading = pool.submit(time.sleep, arguments.seconds)
                gaps = sorted(gaps_s(router, reading.done))
                print(
                    f"With {num_peers} peers: {(reading.result() or 0) / 1e9:.2f} GB/s; between tokens, mean "
                    f"{statistics.mean(gaps) * 1e3:.1f} ms, "
                    f"99th percentile {gaps[len(gaps) * 99 // 100] * 1e3:.1f}, longest {gaps[-1] * 1e3:.1f}"
                )


if __name__ == "__main__":
    main()
