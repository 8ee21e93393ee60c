"""What speculation gains and costs, beside the same model without it.

    python -m benchmarks.speculation tasks [MODEL] [--speculate auto] [--streams 1 8] [--requests 8]
    python -m benchmarks.speculation cost MODEL [--streams 1 8 32 128] [--pool-gib 16]
    python -m benchmarks.speculation steps MODEL [--speculate mtp:3] [--streams 1 8 32] [--pool-gib 16]

`tasks` needs trained weights, since random ones repeat themselves. It times greedy requests from prompt
to last token. `cost` samples so hot that no draft could be right. In both, the real scheduler drives an
engine in this process, in turns with and without drafts, and each turn starts with nothing cached or
remembered. The best turn counts, and on a CPU its processor time. Steps are counted too, since their number
does not depend on what else the machine runs.
`steps` times the single steps of a GPU.
"""

import argparse
import asyncio
import colorsys
import fnmatch
import inspect
import random
import shlex
import statistics
import time
from dataclasses import replace

from kvrelay_cli.hub.resolve import resolve_head, resolve_model
from kvrelay_cli.options.settings import Settings
from kvrelay_core.config import EngineConfig
from kvrelay_core.kv_cache.layout import pages_for
from kvrelay_core.request import SamplingParams
from kvrelay_core.scheduler.output import Admission, SchedulerOutput, TableUpdate
from testing.bare_engine import BareEngine

FUNCTIONS = [colorsys.rgb_to_hls, colorsys.hsv_to_rgb, colorsys.rgb_to_hsv, colorsys.hls_to_rgb]
FUNCTIONS += [shlex.quote, fnmatch.filter, statistics.median, statistics.multimode]
SOURCES = [inspect.getsource(function) for function in FUNCTIONS]
THINGS = ["orders", "users", "flights", "books", "sensors", "invoices", "films", "tickets"]
PEOPLE = ["lighthouse keeper", "baker", "pilot", "tailor", "beekeeper", "judge", "miner", "violinist"]
TASKS = {
    "Repeating a file": [f"```python\n{source}```\nRepeat this code exactly." for source in SOURCES],
    "Editing a file": [f"```python\n{source}```\nRewrite this code with type hints." for source in SOURCES],
    "Like answers": [f"Write a Python script that reads {own}.csv and prints its rows." for own in THINGS],
    "Writing": [f"Write a story about a {person} who finds a map." for person in PEOPLE],
}
MAX_TOKENS, CONTEXT, NUM_STEPS = 160, 2048, 30


class Contest:
    """An engine with drafts and one without. Suffix drafts leave plain steps as they are, so one serves."""

    def __init__(self, model, speculate, **config):
        from kvrelay_engine.startup import start_engine

        settings = resolve_head(Settings({"model": str(model), "speculate": speculate}))
        self.source, speculation = resolve_model(settings, weights=True), settings.get("speculate")
        self.drafting = self.plain = start_engine(self.source, EngineConfig(speculate=speculation, **config))
        if not speculation.traits.on_host:
            self.plain = start_engine(self.source, EngineConfig(speculate=None, **config))
        self._clock = time.perf_counter if self.plain.hardware.is_gpu else time.process_time
        self.title = f"{model} on {self.plain.hardware.name}, --speculate {speculate}"
        for engine in (self.plain, self.drafting):  # or the first turn would pay for what is set up lazily
            self._time(engine, engine.limits.speculation, [[0] * 16], SamplingParams(8, temperature=0), 1)

    def compare(self, prompts, params, num_streams, num_rounds):
        """The cells of a table's row, from its tokens on."""
        sides = (self.plain, None), (self.drafting, self.drafting.limits.speculation)
        rounds = [
            [self._time(*side, prompts, params, num_streams) for side in sides] for _ in range(num_rounds)
        ]
        off_s, on_s = (min(pair[side][0] for pair in rounds) for side in (0, 1))
        (_, expected, plain), (_, outputs, drafting) = rounds[0]
        lane = drafting.scheduler.lanes[-1]
        counts = [sum(len(own.token_ids) for own in side) for side in (expected, outputs)]
        num_equal = sum(own == other for own, other in zip(outputs, expected, strict=True))
        off, on = counts[0] / off_s, counts[1] / on_s
        accepted = f"{lane.accepted_tokens} of {lane.drafted_tokens}"
        steps = f"{len(plain.plans)} | {len(drafting.plans)}"
        speeds = f"{off:.1f} | {on:.1f} | {on / off:.3f}"
        return f"| {counts[1]} | {num_equal} of {len(outputs)} | {accepted} | {steps} | {speeds} |"

    def _time(self, engine, speculation, prompts, params, num_streams):
        limits = replace(engine.limits, speculation=speculation, max_num_seqs=num_streams)
        bare = BareEngine(engine.executor, limits, engine.layout)
        started_s = self._clock()
        outputs = bare.generate(prompts, params)
        return self._clock() - started_s, outputs, bare


def print_head(contest):
    print(contest.title)
    counts = "| Task | Streams | Tokens | Equal answers | Accepted | Steps without | With"
    print(counts, "| Tokens/s without | With | Ratio |")
    print("|---" + "|---:" * 9 + "|")


def report_tasks(contest, streams=(1, 8), num_requests=8, num_rounds=3):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(contest.source.folder / "tokenizer.json"))
    params = SamplingParams(MAX_TOKENS, temperature=0, stop_token_ids=(tokenizer.token_to_id("<|im_end|>"),))
    print_head(contest)
    for num_streams in streams:
        for name, texts in TASKS.items():
            chats = [f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n" for text in texts]
            prompts = [tokenizer.encode(chat).ids for chat in chats[:num_requests]]
            print(
                f"| {name} | {num_streams}",
                contest.compare(prompts, params, num_streams, num_rounds),
                flush=True,
            )


def report_cost(contest, streams=(1, 8, 32, 128), num_rounds=3, context=256, max_tokens=MAX_TOKENS):
    print_head(contest)
    for count in streams:
        prompts = [
            random.Random(seed).choices(range(contest.plain.vocab_size), k=context) for seed in range(count)
        ]
        params = [SamplingParams(max_tokens, seed, temperature=100.0) for seed in range(count)]
        print(
            f"| Noise after {context} | {count}",
            contest.compare(prompts, params, count, num_rounds),
            flush=True,
        )


def step_ms(engine, batch, width):
    from benchmarks.step_time import seconds_per_step

    rows, rng = list(range(batch)), random.Random(0)
    plans = [SchedulerOutput(decode_rows=rows, decode_tokens=width) for _ in range(NUM_STEPS)]
    if width > 1 and engine.limits.speculation.traits.on_host:
        for plan in plans:
            plan.drafts = [rng.choices(range(engine.vocab_size), k=width - 1) for _ in rows]
    each = pages_for(CONTEXT + (NUM_STEPS + 2) * width + 16, engine.limits.page_size)
    assert batch * each < engine.layout.num_pages
    token_ids = [index * index % engine.vocab_size for index in range(CONTEXT + batch)]
    for row in rows:
        params = SamplingParams(max_tokens=1, temperature=0)
        plans[0].admissions.append(Admission(row, token_ids[row:][: CONTEXT + 1], 1, CONTEXT, params, 0))
        plans[0].table_updates.append(TableUpdate(row, 0, range(1 + row * each, 1 + (row + 1) * each)))
    return 1e3 * asyncio.run(seconds_per_step(engine, plans))


def report_steps(contest, streams=(1, 8, 32)):
    speculation = contest.drafting.limits.speculation
    width, budget = 1 + speculation.num_drafts, speculation.budget
    print(f"{contest.title}, after {CONTEXT} tokens, in ms")
    print("| Sequences | Without | Only drafting | Verifying and drafting | Ratio | As `auto` expects |")
    print("|---:|---:|---:|---:|---:|---:|")
    for batch in (count for count in streams if not budget or count <= budget.max_rows):
        cases = (contest.plain, batch, 1), (contest.drafting, batch, 1), (contest.drafting, batch, width)
        off, idle, on = (step_ms(*case) for case in cases)
        expected = f"{1 + budget.break_even(batch, width, batch * CONTEXT) / batch:.2f}" if budget else ""
        print(f"| {batch} | {off:.2f} | {idle:.2f} | {on:.2f} | {on / off:.2f} | {expected} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["tasks", "cost", "steps"])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--speculate", default="auto")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--requests", type=int, default=8, help="for each task, up to 8")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--pool-gib", type=int, default=1, help="for each engine")
    parser.add_argument("--cpu-threads", type=int, default=1)
    args = parser.parse_args()
    config = {"kv_cache_bytes": args.pool_gib << 30, "cpu_threads": args.cpu_threads}
    contest = Contest(args.model, args.speculate, **config)
    if args.what == "tasks":
        report_tasks(contest, args.streams, args.requests, args.rounds)
    elif args.what == "cost":
        report_cost(contest, args.streams, args.rounds)
    else:
        report_steps(contest, args.streams)


if __name__ == "__main__":
    main()
