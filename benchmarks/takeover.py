"""What a crash costs a lone worker that has a standby, and what the standby costs while nothing fails.

    python -m benchmarks.takeover MODEL [OPTIONS] [-- FLAGS OF THE WORKER]

Each load runs without a standby and with one. Then its worker is killed, or makes an illegal memory access,
while the streams flow. Last, `kvrelay serve` is started from nothing. Run it on an idle machine.
"""

import argparse
import itertools
import os
import random
import signal
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from testing import faulting_worker
from testing.servers import Cluster, Process, serve, wait_until

SAMPLED = {"temperature": 1, "ignore_eos": True}  # so that random weights do not repeat themselves
FLOWING_TOKENS, STREAM_TOKENS = 40, 6000
PATIENCE_S = 600


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--loads", default="32x2000,8x30000", help="STREAMSxTOKENS,...")
    parser.add_argument("--output-tokens", type=int, default=512, help="of each stream, for the throughput")
    parser.add_argument("--rounds", type=int, default=3, help="of the first load; the others get one")
    parser.add_argument("--faults", type=int, default=1, help="of each kind, under each load")
    parser.add_argument("--starts", type=int, default=3)
    args = parser.parse_args()

    rng = random.Random(0)
    loads = {}
    for name in args.loads.split(","):
        num_streams, num_tokens = map(int, name.split("x"))
        loads[name] = [rng.choices(range(4, 500), k=num_tokens) for _ in range(num_streams)]

    with lone_worker(args.model, "--no-standby", *args.flags) as (router, _):
        plain_pages, plain = router.workers()[0]["pages_total"], throughputs(router, loads, args)
    with lone_worker(args.model, "--standby", *args.flags) as (router, fault_file):
        wait_for_standby(router)
        pages, kept = router.workers()[0]["pages_total"], throughputs(router, loads, args)
        print(f"Pool: {pages} pages against {plain_pages}, {1 - pages / plain_pages:.2%} given up")
        for name in loads:
            print(
                f"{name}: {kept[name]:.1f} tokens/s against {plain[name]:.1f}, {kept[name] / plain[name]:.4f}"
            )
        faults = {
            "SIGKILL": lambda pid: os.kill(pid, signal.SIGKILL),
            "illegal access": lambda pid: faulting_worker.inflict(
                pid, fault_file, faulting_worker.illegal_access
            ),
        }
        for (name, prompts), (fault, inflict), _ in itertools.product(
            loads.items(), faults.items(), range(args.faults)
        ):
            print(f"{name}, {fault}: {crash(router, prompts, inflict, rng)}", flush=True)
    for _ in range(args.starts):
        started_s = time.monotonic()
        with serve(args.model, "--standby", "--colocate", *args.flags) as server:
            server.complete([5, 6, 7], max_tokens=1)
            print(f"From nothing to a first token: {time.monotonic() - started_s:.2f} s", flush=True)
            server.stop()


@contextmanager
def lone_worker(model, *flags):
    with Cluster(model) as cluster, tempfile.NamedTemporaryFile() as faults:
        env = {"KVRELAY_CLUSTER_SECRET": cluster.secret, faulting_worker.FAULT_VARIABLE: faults.name}
        worker = Process("colocated", model, flags, command=faulting_worker.COMMAND, env=env)
        router = cluster.router(cluster.enter_context(worker).start())
        worker.wait_ready()
        yield router.wait_ready(), faults.name
        worker.stop()


def wait_for_standby(router):
    """Returns the pid that computes."""
    return router.wait_for(lambda: (lane := router.workers()[0])["has_standby"] and lane["pid"], "a standby")


def throughputs(router, loads, args):
    """Output tokens a second, prompts included. Each load's last round leaves its prompts cached."""

    def run(prompts, salt):
        started_s = time.monotonic()
        body = {"prompt": prompts, "max_tokens": args.output_tokens, "seed": 0, "cache_salt": salt, **SAMPLED}
        return router.post("/v1/completions", **body)["usage"]["completion_tokens"] / (
            time.monotonic() - started_s
        )

    first, *_ = loads
    run(loads[first], "warm-up")
    rounds = {name: range(args.rounds if name == first else 1)[::-1] for name in loads}
    return {name: statistics.median(run(loads[name], str(i)) for i in rounds[name]) for name in loads}


def crash(router, prompts, inflict, rng):
    """Lets the streams flow, inflicts a fault, and follows them until another standby is ready."""
    arrivals = [[] for _ in prompts]  # (when, tokens so far)
    done = threading.Event()

    def follow(prompt, arrived):
        num_tokens = len(prompt)
        for event in router.stream(prompt=prompt, max_tokens=STREAM_TOKENS, cache_salt="0", **SAMPLED):
            num_tokens += len(event["choices"][0]["token_ids"])
            arrived.append((time.monotonic(), num_tokens))
            if done.is_set():
                return
        raise SystemExit("A stream ended before it was measured.")

    def wait(condition, what):
        return wait_until(
            lambda: any(f.done() and f.result() for f in followers) or condition(), what, PATIENCE_S
        )

    pid = wait_for_standby(router)
    with ThreadPoolExecutor(len(prompts)) as pool:
        followers = [pool.submit(follow, *pair) for pair in zip(prompts, arrivals, strict=True)]
        try:
            wait(lambda: all(len(arrived) > FLOWING_TOKENS for arrived in arrivals), "every stream to flow")
            time.sleep(rng.uniform(0, 0.5))  # anywhere in a page
            num_tokens, failed_s = sum(arrived[-1][1] for arrived in arrivals), time.monotonic()
            inflict(pid)
            wait(lambda: (lane := router.workers()[0])["pid"] != pid and lane["has_standby"], "a new standby")
            standby_s, recomputed = time.monotonic() - failed_s, router.total("prefilled_tokens")
        finally:
            done.set()
    router.wait_idle()
    gaps = [sorted(b - a for (a, _), (b, _) in itertools.pairwise(own) if b > failed_s) for own in arrivals]
    usual_s = statistics.median(b - a for own in arrivals for (a, _), (b, _) in itertools.pairwise(own))
    return (
        f"longest pause {max(own[-1] for own in gaps):.3f} s, {recomputed / num_tokens:.2%} computed again "
        f"({recomputed / len(prompts):.0f} tokens a stream). A new standby after {standby_s:.1f} s, "
        f"with gaps of up to {max(own[-2] for own in gaps) * 1e3:.0f} ms (usually {usual_s * 1e3:.1f})"
    )


if __name__ == "__main__":
    main()
