"""Goodput under --roles auto on real processes, beside colocated workers and a fixed split.

    python -m benchmarks.roles_on_processes MODEL

Two workers get a load that is mostly prefill, and then one that is mostly decode. The targets are multiples
of what a lone request takes, so that they mean the same on any machine.
"""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from testing.servers import KVRELAY, Cluster, clean_environment

LOADS = {"Mostly prefill": (512, 8), "Mostly decode": (32, 64)}  # tokens in and out
LAYOUTS = {
    "1 prefill + 1 decode": ("prefill", "decode", "fixed"),
    "2 colocated": ("colocated", "colocated", "fixed"),
    "auto": ("prefill", "decode", "auto"),
}
TTFT_MULTIPLE, TPOT_MULTIPLE = 5, 5


def bench(url: str, lengths: tuple[int, int], requests: int, concurrency: int, *flags: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "run.json")
        load = [f"--input-tokens={lengths[0]}", f"--output-tokens={lengths[1]}", f"--requests={requests}"]
        command = [*KVRELAY, "bench", url, *load, f"--concurrency={concurrency}", f"--json={path}", *flags]
        subprocess.run(
            [*command, "--completions"], env=clean_environment(), check=True, stdout=subprocess.DEVNULL
        )
        return json.loads(path.read_text())["summary"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=32, help="of each load")
    parser.add_argument("--concurrency", type=int, default=4)
    args = parser.parse_args()
    targets: list[str] = []
    for name, (*roles, mode) in LAYOUTS.items():
        with Cluster(args.model) as cluster:
            workers = [cluster.worker(role, "--device=cpu", "--kv-cache-size=512MiB") for role in roles]
            router = cluster.router(*workers, flags=[f"--roles={mode}", *targets]).wait_ready()
            lone = bench(router.url, LOADS["Mostly prefill"], 3, 1)["latency_ms"]  # it also warms up
            if not targets:
                ttft_ms, tpot_ms = TTFT_MULTIPLE * lone["ttft"]["p50"], TPOT_MULTIPLE * lone["tpot"]["p50"]
                targets = [f"--slo-ttft={ttft_ms:.0f}", f"--slo-tpot={tpot_ms:.1f}"]
                print(
                    *targets,
                    "\n\n| Load | Layout | Goodput | Requests/s | TTFT p50 | TPOT p50 | Roles after |",
                )
                print("|---|---|---:|---:|---:|---:|---|")
            for load, lengths in LOADS.items():
                result = bench(router.url, lengths, args.requests, args.concurrency, *targets)
                after = " ".join(worker["role"] for worker in router.request("/status.json")[1]["workers"])
                ttft, tpot = (result["latency_ms"][each]["p50"] for each in ("ttft", "tpot"))
                rates = f"{result['goodput_per_s']:.3f} | {result['requests_per_s']:.3f}"
                print(f"| {load} | {name} | {rates} | {ttft:.0f} ms | {tpot:.0f} ms | {after} |", flush=True)


if __name__ == "__main__":
    main()
