"""The gap from a request's first token to its second, which is where its KV changes workers.

Run it from the repository's root, on a GPU: python -m benchmarks.hand_off MODEL_FOLDER
"""

import argparse
import statistics

from testing.checkpoints import random_prompt
from testing.metered_workers import MeteredWorker, gaps_s, transport_flags, warm_up
from testing.servers import Cluster

NUM_PROMPT_TOKENS = 4096
# After three pulls of a size, a worker may find that it computes a small model's KV faster.
NUM_REQUESTS = 3
FLAGS = ("--kv-cache-size", "2GiB", "--cpu-cache-size", 0, "--max-model-len", 8192, "--max-num-seqs", 8)


def measure(server, decode, route):
    warm_up(server, decode, route)
    before, first_gaps_s, later_gaps_s = decode.received_bytes(route), [], []
    for seed in range(NUM_REQUESTS):
        prompt = random_prompt(NUM_PROMPT_TOKENS, seed)
        first, *later = gaps_s(server.stream(prompt=prompt, max_tokens=16, ignore_eos=True, cache_salt=route))
        first_gaps_s.append(first)
        later_gaps_s += later
    each_mb = (decode.received_bytes(route) - before) / NUM_REQUESTS / 1e6
    print(
        f"{route:<5} first to second token {statistics.median(first_gaps_s) * 1e3:6.1f} ms, "
        f"later gaps {statistics.median(later_gaps_s) * 1e3:.1f} ms, {each_mb:.0f} MB a request"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument(
        "--transports", default="ipc,nccl,tcp", help="each takes one more copy of the weights"
    )
    options = parser.parse_args()
    with Cluster(options.model) as cluster:
        prefill = MeteredWorker(cluster, "prefill", *FLAGS)
        decodes = {
            route: MeteredWorker(cluster, "decode", *FLAGS, *transport_flags(route))
            for route in options.transports.split(",")
        }
        servers = [cluster.router(prefill, decode) for decode in decodes.values()]
        for server in servers:
            server.wait_ready()
        for server, (route, decode) in zip(servers, decodes.items(), strict=True):
            measure(server, decode, route)


if __name__ == "__main__":
    main()
