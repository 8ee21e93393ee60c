"""How long the router takes to choose a request's workers, beside the time to encode that request.

    python -m benchmarks.routing_decision TRACE [--workers 1000]

The prompts are a sample of the trace's conversations, at full length. Each is then cached on the two workers
that were chosen, in an index that starts with a million other pages. Times are CPU times of this thread.
"""

import argparse
import random
import statistics
import time
from pathlib import Path

from benchmarks.routing_replay import sample_conversations
from kvrelay_core.config import ModelSource, RouterConfig
from kvrelay_core.kv_cache.keys import KeyScheme, tag_of
from kvrelay_core.prompt import Prompt
from kvrelay_core.request import PriorityKey, SamplingParams
from kvrelay_protos import worker_pb2 as pb
from kvrelay_router.fleet.cache_index import CacheIndex
from kvrelay_router.fleet.registry import WorkerRegistry
from kvrelay_router.fleet.routing import Routing
from kvrelay_router.fleet.state import Choice, JobState
from kvrelay_router.fleet.worker import Outbox, RemoteWorker
from kvrelay_router.request import ChoiceLog, RequestState

PAGE_SIZE = 64
FINGERPRINT = "benchmark"


def busy_worker(number, rng):
    info = pb.WorkerInfo(
        boot_id=str(number),
        kv_address=f"worker-{number}:1",
        max_model_len=1 << 18,
        capacity_tokens=800_000,
        page_size=PAGE_SIZE,
        max_num_seqs=1024,
        cache_fingerprint=FINGERPRINT,
    )
    lane = pb.LaneStatus(role=pb.ROLE_DECODE if number % 2 else pb.ROLE_PREFILL, running=rng.randrange(30))
    status = pb.WorkerStatus(
        lanes=[lane], pages_total=100, pages_in_use=rng.randrange(60), backlog_tokens=rng.randrange(20_000)
    )
    return RemoteWorker(info.kv_address, info, status, Outbox())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--workers", type=int, default=1000)
    args = parser.parse_args()
    rng, registry, index, numbers = random.Random(0), WorkerRegistry(None), CacheIndex(), {}

    def report(worker, tags):
        numbers[worker] = numbers.get(worker, -1) + 1
        changes = pb.TierChanges(tier=pb.TIER_DEVICE, added=tags)
        index.apply(worker, pb.CacheReport(number=numbers[worker], tiers=[changes]))

    for number in range(args.workers):
        registry.add(worker := busy_worker(number, rng))
        index.watch([worker])
        report(worker, [rng.getrandbits(64) for _ in range(1_000_000 // args.workers)])
    routing = Routing(RouterConfig(ModelSource("", Path(), ""), ""), registry, index)

    deciding_ms, encoding_ms = [], []
    for arrival in sample_conversations(args.trace, 10):
        prompt, log = arrival.prompt_ids(), ChoiceLog()
        request = RequestState("", Prompt(prompt), SamplingParams(1))
        choice = Choice(JobState(), request, 0, log, request.prompt, frozenset(), PriorityKey(0, 0, 0))
        started_s = time.thread_time()
        route = routing.route(choice, registry.candidates(choice))
        decided_s = time.thread_time()
        pb.Continuation(token_ids=prompt)
        encoding_ms.append((time.thread_time() - decided_s) * 1e3)
        deciding_ms.append((decided_s - started_s) * 1e3)
        keys = KeyScheme(FINGERPRINT, PAGE_SIZE).page_keys(Prompt(prompt)).covering(len(prompt))
        for worker in (route.prefiller, route.decoder):
            report(worker, map(tag_of, keys))

    print(f"{args.workers} workers, {len(deciding_ms)} requests, {index.num_entries:,} pages in the index")
    print("| ms | Mean | p50 | p90 | p99 |\n|---|---:|---:|---:|---:|")
    for name, times in (("Deciding", deciding_ms), ("Encoding the prompt", encoding_ms)):
        cuts = statistics.quantiles(times, n=100)
        print(f"| {name} | {statistics.mean(times):.2f} | {cuts[49]:.2f} | {cuts[89]:.2f} | {cuts[98]:.2f} |")


if __name__ == "__main__":
    main()
