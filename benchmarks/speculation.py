"""What speculation gains and costs, beside the same model without it.

    python -m benchmarks.speculation tasks [MODEL] [--speculate ngram:4] [FLAGS OF SERVE, as --name=value]
    python -m benchmarks.speculation steps MODEL_FOLDER [--speculate mtp:3]

`tasks` has two servers take turns at copying a text and at writing one, greedily, from prompt to last
token. It reports their CPU time too, which on a CPU is the figure to trust if the machine is busy.
`steps` times the steps of a GPU.
"""

import argparse
import asyncio
import statistics
import time
from pathlib import Path

from kvrelay_cli.options.speculation import speculation
from kvrelay_core.config import EngineConfig, ModelSource
from kvrelay_core.kv_cache.keys import pages_for
from kvrelay_core.request import SamplingParams
from kvrelay_core.scheduler.output import Admission, SchedulerOutput, TableUpdate
from testing.servers import serve

TEXT = (
    "The lighthouse at Karn Point was built in 1864 from granite that was shipped along the coast. Its first "
    "keeper, Edith Marlow, climbed the hundred and twelve steps twice each night to trim the wicks. In the "
    "great storm of 1891 a schooner carrying timber struck the reef, and she rowed out alone to bring back "
    "four sailors and a dog. The lamp was converted to electricity after the war, and the last keeper left "
    "in 1978. Today the cottage is a small museum, open on weekends from April until the end of October."
)
TASKS = {
    "copying": f"Repeat the following text exactly, word for word.\n\n{TEXT}",
    "writing": "Write a story about a lighthouse keeper who finds a map.",
}
MAX_TOKENS = 112
BATCHES, CONTEXT, NUM_STEPS = (1, 8, 32, 128), 2048, 30


def time_task(server, task, salt):
    """Seconds on the clock and on the server's processors, and the tokens."""
    import psutil

    def cpu_s():
        supervisor = psutil.Process(server.pid)
        return sum(sum(own.cpu_times()[:2]) for own in (supervisor, *supervisor.children(recursive=True)))

    messages, started = [{"role": "user", "content": task}], (time.perf_counter(), cpu_s())
    reply = server.post("/v1/chat/completions", messages=messages, max_tokens=MAX_TOKENS, cache_salt=salt)
    return time.perf_counter() - started[0], cpu_s() - started[1], reply["choices"][0]["token_ids"]


def report_tasks(args, flags):
    flags = "--colocate", "--failure-timeout=600", *flags
    with (
        serve(args.model, *flags) as plain,
        serve(args.model, *flags, "--speculate", args.speculate) as drafting,
    ):
        print(f"{args.model} with {args.speculate}, median of {args.rounds} rounds")
        print("| Task | Tokens | Equal | Accepted | Seconds without | With | Ratio | By CPU time |")
        print("|---|---:|---|---:|---:|---:|---:|---:|")
        generated = 0
        for name, task in TASKS.items():
            before = [drafting.total(total) for total in ("accepted_tokens", "drafted_tokens")]
            rounds = [[time_task(own, task, str(n)) for own in (plain, drafting)] for n in range(args.rounds)]
            generated += sum(len(tokens) for _, (_, _, tokens) in rounds)
            drafting.wait_for(lambda n=generated: drafting.total("generated_tokens") == n, "its totals")
            accepted = drafting.total("accepted_tokens") - before[0]
            drafted = drafting.total("drafted_tokens") - before[1]
            off_s, on_s = (statistics.median(pair[side][0] for pair in rounds) for side in (0, 1))
            by_cpu = statistics.median(off[1] / on[1] for off, on in rounds)
            print(
                f"| {name} | {len(rounds[0][0][2])} | {all(off[2] == on[2] for off, on in rounds)} "
                f"| {accepted} of {drafted} | {off_s:.2f} | {on_s:.2f} | {off_s / on_s:.2f} | {by_cpu:.2f} |",
                flush=True,
            )


def step_ms(engine, batch, decode_tokens):
    from benchmarks.step_time import seconds_per_step

    plans = [
        SchedulerOutput(decode_rows=list(range(batch)), decode_tokens=decode_tokens) for _ in range(NUM_STEPS)
    ]
    each = pages_for(CONTEXT + (NUM_STEPS + 2) * decode_tokens + 16, engine.limits.page_size)
    assert batch * each < engine.layout.num_pages
    token_ids = [index * index % engine.vocab_size for index in range(CONTEXT + batch)]
    for row in range(batch):
        params = SamplingParams(max_tokens=1, temperature=0)
        plans[0].admissions.append(Admission(row, token_ids[row:][: CONTEXT + 1], 1, CONTEXT, params, 0))
        plans[0].table_updates.append(TableUpdate(row, 0, range(1 + row * each, 1 + (row + 1) * each)))
    return 1e3 * asyncio.run(seconds_per_step(engine, plans))


def start_engines(folder, setting, pool_bytes):
    from kvrelay_engine.startup import start_engine

    source, settings = (
        ModelSource(str(folder), folder, ""),
        {"max_num_seqs": 128, "kv_cache_bytes": pool_bytes},
    )
    return [start_engine(source, EngineConfig("cuda", speculate=own, **settings)) for own in (None, setting)]


def report_steps(plain, drafting, batches=BATCHES):
    width = 1 + drafting.limits.speculation.num_drafts
    print(f"{plain.hardware.name}, after {CONTEXT} tokens, in ms; {drafting.limits.speculation}")
    print("| Sequences | Without | Only drafting | Verifying and drafting | Ratio |")
    print("|---:|---:|---:|---:|---:|")
    for batch in batches:
        cases = (plain, batch, 1), (drafting, batch, 1), (drafting, batch, width)
        off, idle, on = (min(step_ms(*case) for _ in range(2)) for case in cases)
        print(f"| {batch} | {off:.2f} | {idle:.2f} | {on:.2f} | {on / off:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["tasks", "steps"])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--speculate", default="ngram:4")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--pool-gib", type=int, default=40, help="for each of the two engines of `steps`")
    args, flags = parser.parse_known_args()
    if args.what == "tasks":
        report_tasks(args, flags)
    else:
        report_steps(*start_engines(Path(args.model), speculation(args.speculate), args.pool_gib << 30))


if __name__ == "__main__":
    main()
