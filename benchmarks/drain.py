"""What it costs a stream when its decode worker leaves: a drain, beside a replay.

    python -m benchmarks.drain [OPTIONS] [MODEL] [-- FLAGS OF THE WORKERS]

One prefill and two decode workers serve streams with long contexts, and then one decode worker goes:

    drain         SIGTERM: the KV moves to the other decode worker
    replay        SIGKILL, with no copy of the KV left anywhere
    warm replay   SIGKILL, while the prefill worker still has the prompts cached

A kill is noticed at once here, because the connection closes. Run it on an idle machine.
"""

import argparse
import itertools
import random
import signal
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from testing.servers import Cluster, wait_until

WAYS = ("drain", "replay", "warm replay")
SETTLED_CHUNKS = 16
PATIENCE_S = 1800


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--context-tokens", type=int, default=4096)
    parser.add_argument("--streams", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    rng = random.Random(0)
    results = {way: [] for way in WAYS}
    with Cluster(args.model) as cluster:
        workers = [cluster.worker(role, *args.flags) for role in ("prefill", "decode", "decode")]
        router = cluster.router(*workers)
        for _, way in itertools.product(range(args.rounds), WAYS):
            if workers[-1].popen.poll() is not None:
                workers[-1].start()
            router.wait_ready().wait_for(lambda: len(router.workers()) == len(workers), "every worker")
            router.wait_idle()
            prompts = [rng.choices(range(4, 500), k=args.context_tokens) for _ in range(args.streams)]
            results[way].append(measure(router, workers[-1], way, prompts))
            print(f"{way}: pause {results[way][-1][0]:.3f} s", flush=True)

    medians = {way: [statistics.median(column) for column in zip(*results[way], strict=True)] for way in WAYS}
    print(f"\n{args.model}, {args.streams} streams of {args.context_tokens} tokens, median of {args.rounds}")
    print(f"{'':<12}{'longest pause':>15}{'of a replay':>13}{'usual gap':>12}{'recomputed':>12}")
    for way, (pause_s, gap_s, share) in medians.items():
        ratio = pause_s / medians["replay"][0]
        print(f"{way:<12}{pause_s * 1e3:>12.0f} ms{ratio:>13.3f}{gap_s * 1e3:>9.1f} ms{share:>12.1%}")


def measure(router, victim, way, prompts):
    """The longest pause, the usual gap between chunks, and the share of the moved tokens computed again."""
    arrivals = [[] for _ in prompts]  # (when, tokens so far)
    done = threading.Event()

    def follow(prompt, arrived):
        num_tokens = len(prompt)
        for event in router.stream(prompt=prompt, max_tokens=len(prompt) - 1, ignore_eos=True):
            num_tokens += len(event["choices"][0]["token_ids"])
            arrived.append((time.monotonic(), num_tokens))
            if done.is_set():
                return
        raise SystemExit("A stream ended before it was measured. Raise --context-tokens.")

    def settle():
        goals = [len(arrived) + SETTLED_CHUNKS for arrived in arrivals]
        wait_until(
            lambda: (
                any(f.done() and f.result() for f in followers)
                or all(len(arrived) >= goal for arrived, goal in zip(arrivals, goals, strict=True))
            ),
            "every stream to flow",
            PATIENCE_S,
        )
        time.sleep(0.5)  # for the workers' counters to reach the router

    with ThreadPoolExecutor(len(prompts)) as pool:
        followers = [pool.submit(follow, *pair) for pair in zip(prompts, arrivals, strict=True)]
        try:
            settle()
            if way == "replay":
                assert router.request("/admin/clear_cache", {})[0] == 200
            (num_moved,) = [lane["running"] for lane in router.workers() if lane["pid"] == victim.pid]
            assert num_moved, "the worker that is to leave has no stream; raise --streams"
            moved_tokens = num_moved * statistics.mean(arrived[-1][1] for arrived in arrivals)
            prefilled, signalled_s = router.total("prefilled_tokens"), time.monotonic()
            victim.signal(signal.SIGTERM if way == "drain" else signal.SIGKILL)
            victim.wait_exit()
            settle()
            recomputed = router.total("prefilled_tokens") - prefilled
        finally:
            done.set()
    gaps = [
        (end, end - start) for arrived in arrivals for (start, _), (end, _) in itertools.pairwise(arrived)
    ]
    pause_s = max(gap_s for end_s, gap_s in gaps if end_s > signalled_s)
    return pause_s, statistics.median(gap_s for _, gap_s in gaps), recomputed / moved_tokens


if __name__ == "__main__":
    main()
