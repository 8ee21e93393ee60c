"""How a step's time grows with batch and context, against the card's limits measured in the same run.

    python benchmarks/step_time.py MODEL_FOLDER [--deterministic] [--eager] [--quick]

The floor counts the weights and KV that a step must read, and the arithmetic that it must do, as if
attention and the matrix products ran one after the other, each at the card's best rate. The host's time
is the least that it spends to launch a step, since whatever disturbs it only adds time. Do not pin the
process to one core: the thread that waits for the card spins. With --eager, each case also runs without its
CUDA graph.
"""

import argparse
import asyncio
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from kvrelay_core.config import EngineConfig, ModelSource
from kvrelay_core.kv_cache.layout import pages_for
from kvrelay_core.request import SamplingParams
from kvrelay_core.scheduler.output import Admission, Chunk, SchedulerOutput, TableUpdate
from kvrelay_engine.models import ModelConfig, read_model_config
from kvrelay_engine.runner.inputs import MAX_STEPS_IN_FLIGHT
from kvrelay_engine.startup import Engine, start_engine

NUM_STEPS = 12
NUM_REPEATS = 3


@dataclass(frozen=True)
class Case:
    num_decoding: int = 0
    context: int = 0
    chunk_tokens: int = 0
    chunk_context: int = 0


CASES = [
    *(Case(batch, context) for batch in (1, 8, 32, 128, 256) for context in (512, 2048, 8192)),
    *(Case(chunk_tokens=tokens) for tokens in (512, 2048, 8192)),
    Case(24, 4096, 488, 2048),
    Case(192, 384, 576),
]
QUICK_CASES = [
    Case(1, 512),
    Case(32, 2048),
    Case(128, 512),
    Case(chunk_tokens=512),
    Case(24, 2048, 488, 2048),
]


def plans_for(case: Case, engine: Engine) -> list[SchedulerOutput] | None:
    """Every step recomputes the same chunk, so that all do the same work. None if the case does not fit."""
    page_size, params = engine.limits.page_size, SamplingParams(max_tokens=1, temperature=0)
    lengths = [case.context + NUM_STEPS + 1] * case.num_decoding + [case.chunk_context + case.chunk_tokens]
    num_tables = engine.layout.num_tables
    if num_tables * sum(pages_for(length, page_size) for length in lengths) >= engine.layout.num_pages:
        return None
    pages = iter((torch.randperm(engine.layout.num_pages - 1) + 1).tolist())
    token_ids = torch.randint(engine.vocab_size, (max(lengths) + 1,)).tolist()
    plans = [SchedulerOutput(decode_rows=list(range(case.num_decoding))) for _ in range(NUM_STEPS + 1)]
    for row, length in enumerate(lengths):
        for table in range(num_tables):
            own = [next(pages) for _ in range(pages_for(length, page_size))]
            plans[0].table_updates.append(TableUpdate(row, 0, own, table))
    for row in range(case.num_decoding):
        plans[0].admissions.append(Admission(row, token_ids[row:] + token_ids, 1, case.context, params, 0))
    for plan in plans if case.chunk_tokens else ():
        plan.admissions.append(Admission(case.num_decoding, token_ids, 1, case.chunk_context, params, 0))
        plan.chunks.append(
            Chunk(case.num_decoding, case.chunk_context, token_ids[: case.chunk_tokens], samples=True)
        )
    return plans


async def time_steps(engine: Engine, plans: list[SchedulerOutput]) -> tuple[float, float]:
    """The seconds from one step's end to the next's, and the fewest that the host takes to launch one."""
    in_flight, ended_s, host_s = deque(), [], []
    for plan in [*plans, *[SchedulerOutput()] * (MAX_STEPS_IN_FLIGHT - 1)]:
        started_s = time.perf_counter()
        engine.executor.forward(plan)
        in_flight.append(engine.executor.sample(None))
        host_s.append(time.perf_counter() - started_s)
        if len(in_flight) == MAX_STEPS_IN_FLIGHT:
            await in_flight.popleft()
            ended_s.append(time.perf_counter())
    await asyncio.gather(*in_flight)
    return (ended_s[-1] - ended_s[0]) / (len(ended_s) - 1), min(host_s[1 : len(plans)])


async def seconds_per_step(engine: Engine, plans: list[SchedulerOutput]) -> float:
    return (await time_steps(engine, plans))[0]


def best_times(engine: Engine, plans: list[SchedulerOutput]) -> list[float]:
    runs = [asyncio.run(time_steps(engine, plans)) for _ in range(NUM_REPEATS)]
    return [min(times) for times in zip(*runs, strict=True)]


def sustained_seconds(work: Callable[[], object], repeats: int) -> float:
    work()
    torch.cuda.synchronize()
    started_s = time.perf_counter()
    for _ in range(repeats):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - started_s) / repeats


def card_limits() -> tuple[float, float]:
    """Bytes read per second, and bfloat16 operations per second."""
    matrix = torch.randn(65536, 8192, dtype=torch.bfloat16, device="cuda")
    read_s = sustained_seconds(lambda: matrix[:1] @ matrix.T, 50)
    multiply_s = sustained_seconds(lambda: matrix[:8192] @ matrix[8192:16384].T, 200)
    return matrix.nbytes / read_s, 2 * 8192**3 / multiply_s


def floor_s(case: Case, shape: ModelConfig, bytes_per_s: float, operations_per_s: float) -> float:
    heads = shape.attention
    query_size, kv_size = heads.num_heads * heads.head_dim, heads.num_kv_heads * heads.head_dim
    per_layer = shape.hidden_size * (2 * query_size + 2 * kv_size + 3 * shape.intermediate_size)

    def product_s(num_weights: int, num_tokens: int) -> float:
        return 2 * num_weights * max(1 / bytes_per_s, num_tokens / operations_per_s)

    kv_bytes = 4 * kv_size * case.num_decoding * case.context
    chunk_operations = 4 * query_size * case.chunk_tokens * (case.chunk_context + case.chunk_tokens / 2)
    attention_s = kv_bytes / bytes_per_s + chunk_operations / operations_per_s
    layer_s = product_s(per_layer, case.num_decoding + case.chunk_tokens) + attention_s
    return shape.num_layers * layer_s + product_s(shape.vocab_size * shape.hidden_size, case.num_decoding)


def report(
    engine: Engine, shape: ModelConfig, limits: tuple[float, float], cases: list[Case], *, eager: bool
) -> None:
    print(
        f"{engine.hardware.name}: reads {limits[0] / 1e9:.0f} GB/s, multiplies {limits[1] / 1e12:.0f} TFLOP/s"
    )
    columns = [
        "Decoding",
        "Context",
        "Prompt tokens",
        "After",
        "Step ms",
        "Floor ms",
        "Of the limit",
        "Host ms",
    ]
    columns += ["Eager step ms", "Eager host ms"] * eager
    print(f"| {' | '.join(columns)} |\n{'|---:' * len(columns)}|")
    for case in cases:
        if plans := plans_for(case, engine):
            (step_s, *more_s), least_s = best_times(engine, plans), floor_s(case, shape, *limits)
            if eager:
                more_s += best_times(engine, [replace(plan, skips_graph=True) for plan in plans])
            print(
                f"| {case.num_decoding} | {case.context} | {case.chunk_tokens} | {case.chunk_context} "
                f"| {step_s * 1e3:.2f} | {least_s * 1e3:.2f} | {least_s / step_s:.0%} |",
                *(f"{seconds * 1e3:.3f} |" for seconds in more_s),
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--eager", action="store_true")
    parser.add_argument("--quick", action="store_true", help="five cases, on a small engine")
    args = parser.parse_args()
    source = ModelSource(str(args.folder), args.folder, "")
    limits = card_limits()
    config = EngineConfig(device="cuda", deterministic=args.deterministic)
    if args.quick:
        config = replace(config, max_num_seqs=160, max_num_batched_tokens=512, kv_cache_bytes=16 << 30)
    started_s = time.perf_counter()
    engine = start_engine(source, config)
    print(f"Ready in {time.perf_counter() - started_s:.2f} s")
    for pool in engine.pools:
        pool.normal_()  # the card draws less power on zeros, and so runs faster
    report(engine, read_model_config(source), limits, QUICK_CASES if args.quick else CASES, eager=args.eager)


if __name__ == "__main__":
    main()
