"""Writes a made-up trace of coding agents whose work shifts, for `kvrelay simulate` and `kvrelay bench`.

    python -m benchmarks.agent_trace agents.jsonl

Each agent's prompt is its last one, the reply to that, and a tool's result. First the agents read, which is
mostly prefill. Then they write, which is mostly decode, and then they do some of each.
"""

import argparse
import itertools
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from kvrelay_cli.commands.bench.loads import TRACE_PIECE_TOKENS

SYSTEM_PIECES = 8  # the instructions and tools, which all agents share
MAX_CONTEXT_TOKENS = 40_000  # past this, an agent begins another task
AGENTS_PER_GPU = 20


@dataclass(frozen=True)
class Phase:
    name: str
    result_tokens: int  # this and the next are medians
    reply_tokens: int
    turns_per_gpu_s: float  # about what Qwen3-8B on an H200 can just serve


PHASES = (Phase("read", 6000, 60, 2.4), Phase("write", 200, 600, 1.55), Phase("mixed", 2500, 250, 2.4))


def agent_trace(num_gpus: int, phase_s: float, seed: int) -> Iterator[dict[str, object]]:
    rng, new_ids = random.Random(seed), itertools.count(SYSTEM_PIECES)
    system_tokens = SYSTEM_PIECES * TRACE_PIECE_TOKENS
    # Each has the ids of its last prompt's whole pieces, and its length with the reply.
    agents = [(list(range(SYSTEM_PIECES)), system_tokens)] * (AGENTS_PER_GPU * num_gpus)
    limits = [rng.uniform(0.25, 1) * MAX_CONTEXT_TOKENS for _ in agents]  # so that tasks do not end together
    time_s = 0.0
    for agent in itertools.cycle(range(len(agents))):
        if time_s >= phase_s * len(PHASES):
            return
        phase = PHASES[int(time_s // phase_s)]
        ids, length = agents[agent]
        if length > limits[agent]:
            ids, length, limits[agent] = ids[:SYSTEM_PIECES], system_tokens, MAX_CONTEXT_TOKENS
        length += round(phase.result_tokens * rng.lognormvariate(0, 0.6))
        reply_tokens = max(2, round(phase.reply_tokens * rng.lognormvariate(0, 0.6)))
        ids = ids + list(itertools.islice(new_ids, -(-length // TRACE_PIECE_TOKENS) - len(ids)))
        yield {
            "timestamp": round(time_s * 1e3),
            "input_length": length,
            "output_length": reply_tokens,
            "hash_ids": ids,
        }
        agents[agent] = ids[: length // TRACE_PIECE_TOKENS], length + reply_tokens
        time_s += rng.expovariate(phase.turns_per_gpu_s * num_gpus)


def write_agent_trace(path: Path, num_gpus: int, phase_s: float, seed: int = 0) -> None:
    path.write_text("".join(json.dumps(line) + "\n" for line in agent_trace(num_gpus, phase_s, seed)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--gpus", type=int, default=8, help="that the load is meant for")
    parser.add_argument("--phase-seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    write_agent_trace(args.path, args.gpus, args.phase_seconds, args.seed)
