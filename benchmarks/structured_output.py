"""What an ordinary schema costs: today's `kvrelay serve` beside release 0.1.0's, over HTTP, on the CPU.

    python -m benchmarks.structured_output [--tokenizer MODEL]

The model is tiny and random, with a real vocabulary, so that the grammar's share of the time is as large as
it can be. The two servers take turns. The last table times the worker's masks alone, with no model: from the
tokens of one step to the masks of the next, which must fit inside a GPU's step. Run it on an idle machine.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import uvloop
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, LlamaConfig, LlamaForCausalLM

from kvrelay_core.config import ModelSource
from kvrelay_core.engine_core import EngineCore
from kvrelay_core.kv_cache.layout import CacheLayout
from kvrelay_core.prompt import Prompt
from kvrelay_core.request import Continuation, SamplingParams
from kvrelay_core.scheduler.config import SchedulerConfig
from kvrelay_core.scheduler.output import ModelRunnerOutput
from kvrelay_decode.policy import DecodePolicy
from kvrelay_prefill.policy import PrefillPolicy
from kvrelay_router.structured_output.builder import json_expression
from kvrelay_worker.structured_output.manager import StructuredOutputManager
from testing.bare_engine import NoConnector
from testing.release import unpack_release
from testing.servers import serve
from testing.traffic import at_once


def people(max_age=120):
    person = {"name": {"type": "string", "maxLength": 24}, "age": {"type": "integer", "maximum": max_age}}
    person["age"]["minimum"] = 0
    item = {"type": "object", "properties": person, "required": list(person), "additionalProperties": False}
    return {"type": "array", "minItems": 200, "items": item}


def write_model(tokenizer, folder):
    source = AutoConfig.from_pretrained(tokenizer)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=source.vocab_size, eos_token_id=source.eos_token_id, **shape)
    LlamaForCausalLM(config).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hf_hub_download(tokenizer, name), folder / name)
    return config.vocab_size


def first_token_ms(server, schema):
    started = time.perf_counter()
    with contextlib.closing(
        server.stream(prompt="Hi", max_tokens=1, structured_outputs={"json": schema})
    ) as events:
        next(events)
        return 1e3 * (time.perf_counter() - started)


def tokens_per_s(server, num_streams, length):
    def stream(index):
        events = server.stream(prompt=str(index), max_tokens=length, structured_outputs={"json": people()})
        return sum(len(event["choices"][0].get("token_ids") or ()) for event in events)

    started = time.perf_counter()
    assert sum(at_once(stream, range(num_streams))) == num_streams * length
    return num_streams * length / (time.perf_counter() - started)


def compare_servers(folder, released, rounds):
    ages = itertools.count(121)
    cases = {
        "first token, ms: the first schema of all": (1, lambda server: first_token_ms(server, people())),
        "first token, ms: a known schema": (5 * rounds, lambda server: first_token_ms(server, people())),
        "first token, ms: a new schema": (
            5 * rounds,
            lambda server: first_token_ms(server, people(next(ages))),
        ),
        "tokens/s: 1 stream": (rounds, lambda server: tokens_per_s(server, 1, 150)),
        "tokens/s: 32 streams": (rounds, lambda server: tokens_per_s(server, 32, 30)),
    }
    flags = "--device=cpu", "--colocate", "--cpu-threads=1", "--kv-cache-size=64MiB"
    with serve(folder, *flags, env=released) as old, serve(folder, *flags) as new:
        print(f"{'':<42}{'median':>28}{'best':>28}\n{'':<42}" + f"{'0.1.0':>10}{'today':>10}{'ratio':>8}" * 2)
        for name, (count, measure) in cases.items():
            figures = {old: [], new: []}
            for server in (old, new) * count:
                figures[server].append(measure(server))
                time.sleep(0.05)
            best = max if name.startswith("tokens/s") else min
            pairs = [[pick(each) for each in figures.values()] for pick in (statistics.median, best)]
            print(f"{name:<42}" + "".join(f"{a:>10.1f}{b:>10.1f}{b / a:>8.2f}" for a, b in pairs), flush=True)


async def time_masks(folder, vocab_size, num_streams, num_schemas, num_steps=60):
    config = SchedulerConfig(CacheLayout((), 16, 4096), "", 4096, num_streams, 8192, num_streams, 30)
    core = EngineCore(config, [PrefillPolicy(), DecodePolicy()], [NoConnector()])
    manager = StructuredOutputManager(ModelSource("m", folder, ""), vocab_size, 0, core, asyncio.Event())
    for index in range(num_streams):
        grammar = f"start: {json_expression(people(120 + index % num_schemas), {})}"
        continuation = Continuation(str(index), Prompt([index]), SamplingParams(1000, grammar=grammar))
        await manager.begin(("", index), continuation)
        core.add(("", index), continuation)
    rng, tokens, times = np.random.default_rng(0), [], []
    for _ in range(num_steps):
        (step,) = next(core.schedule()).values()
        started, started_cpu = time.perf_counter(), time.thread_time()
        manager.consume(tokens)
        masks = await manager.masks(step)
        times.append((time.perf_counter() - started, time.thread_time() - started_cpu))
        allowed = np.unpackbits(masks.bitmask.view(np.uint8), axis=1, bitorder="little").view(bool)
        drawn = {
            index: [int(rng.choice(np.flatnonzero(row)))]
            for index, row in zip(masks.indices, allowed, strict=True)
        }
        core.update_from_output(0, ModelRunnerOutput([drawn[index] for index in range(len(drawn))]))
        tokens = core.take_events().tokens
    manager.close()
    return 1e3 * np.mean(times, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--rounds", type=int, default=7, help="0 times only the masks")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        folder = Path(directory) / "model"
        vocab_size = write_model(args.tokenizer, folder)
        print(f"{vocab_size} tokens, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}\n")
        if args.rounds:
            released = unpack_release(Path(directory) / "release")
            assert released, "this needs a clone with the release's commit"
            compare_servers(folder, released, args.rounds)
        print(f"\n{'masks of a step, mean ms':<42}{'in all':>10}{'on the loop':>14}")
        for num_schemas in (1, 128):
            wall_ms, loop_ms = uvloop.run(time_masks(folder, vocab_size, 128, num_schemas))
            print(f"{f'128 streams, {num_schemas} schemas':<42}{wall_ms:>10.1f}{loop_ms:>14.1f}")


if __name__ == "__main__":
    main()
