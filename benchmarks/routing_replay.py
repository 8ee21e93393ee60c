"""A scaled-down trace on real processes, under each routing policy.

    python -m benchmarks.routing_replay MODEL TRACE

It keeps a sample of the trace's conversations, and each 512 tokens of a prompt become 16. A first pass finds
the rate that round-robin can just serve. Every policy then gets 80% of that rate, and starts with cold caches
that are large enough to evict nothing. Run it on an idle machine.
"""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from kvrelay_cli.commands.bench import loads
from kvrelay_cli.commands.simulate.scenario import PAGE_SIZE
from kvrelay_cli.commands.simulate.trace import arrivals_of, pooled_hit_rate
from testing.servers import Cluster

POLICIES = ("round-robin", "least-loaded", "cost")
ROLES = ("prefill", "prefill", "prefill", "prefill", "decode")
SMALL_PAGE = 16
OUTPUT_TOKENS = 2
LOAD = 0.8


@dataclass(frozen=True)
class Result:
    hit_rate: float
    ttft_p50_s: float
    ttft_p90_s: float
    elapsed_s: float


def sample_conversations(trace, one_in):
    """The first page is a system prompt that all share, so the second names the conversation."""
    arrivals = arrivals_of(loads.trace(trace, 1, 0))
    return [each for each in arrivals if random.Random(each.pages[:2][-1]).randrange(one_in) == 0]


def small_prompt(arrival):
    token_ids = [
        t for page in arrival.pages for t in random.Random(page).choices(range(4, 400), k=SMALL_PAGE)
    ]
    return token_ids[: -(-arrival.prompt_tokens * SMALL_PAGE // PAGE_SIZE)]


def replay(router, arrivals, duration_s, concurrency):
    def send(prompt):
        sent_s, ttft_s = time.monotonic(), None
        options = {"max_tokens": OUTPUT_TOKENS, "ignore_eos": True, "stream_options": {"include_usage": True}}
        for event in router.stream(prompt=prompt, **options):
            ttft_s = ttft_s or time.monotonic() - sent_s
            usage = event.get("usage")
        return ttft_s, usage["prompt_tokens_details"]["cached_tokens"]

    assert router.request("/admin/clear_cache", {})[0] == 200
    prompts, replies = [small_prompt(arrival) for arrival in arrivals], []
    started_s = time.monotonic()
    with ThreadPoolExecutor(concurrency) as threads:
        for arrival, prompt in zip(arrivals, prompts, strict=True):
            time.sleep(max(0, started_s + arrival.due_s / arrivals[-1].due_s * duration_s - time.monotonic()))
            replies.append(threads.submit(send, prompt))
    ttfts_s, cached = zip(*(reply.result() for reply in replies), strict=True)
    deciles = statistics.quantiles(ttfts_s, n=10)
    return Result(sum(cached) / sum(map(len, prompts)), deciles[4], deciles[8], time.monotonic() - started_s)


def compare(model, arrivals):
    with Cluster(model) as cluster:
        workers = [cluster.worker(role, "--block-size", SMALL_PAGE, "--cpu-cache-size", 0) for role in ROLES]
        routers = {policy: cluster.router(*workers, flags=["--routing", policy]) for policy in POLICIES}
        for router in routers.values():
            router.wait_ready().wait_for(
                lambda each=router: len(each.workers()) == len(ROLES), "every worker"
            )
        duration_s = replay(routers["round-robin"], arrivals, 0, 4 * len(ROLES)).elapsed_s / LOAD
        return {policy: replay(routers[policy], arrivals, duration_s, len(arrivals)) for policy in POLICIES}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("trace", type=Path)
    parser.add_argument("--one-in", type=int, default=50, help="of the conversations is kept")
    args = parser.parse_args()
    arrivals = sample_conversations(args.trace, args.one_in)
    print(f"{len(arrivals)} requests; one pooled cache would hit {pooled_hit_rate(arrivals, 1 << 40):.1%}.")
    print("| Routing | Hit rate | TTFT p50 | TTFT p90 | Took |\n|---|---:|---:|---:|---:|")
    for policy, result in compare(args.model, arrivals).items():
        print(
            f"| {policy} | {result.hit_rate:.1%} | {result.ttft_p50_s:.2f} s | {result.ttft_p90_s:.2f} s "
            f"| {result.elapsed_s:.0f} s |"
        )


if __name__ == "__main__":
    main()
