"""The time of a whole step of Qwen3-8B's shape in FP8 and in 4 bits, beside bfloat16 in the same run.

    python benchmarks/quantised.py [--scratch /dev/shm]

It writes each checkpoint with random weights (16 GB at most), and needs 70 GiB on the card for all three.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save
from step_time import Case, plans_for, seconds_per_step
from torch import Tensor

from kvrelay_core.config import EngineConfig, ModelSource
from kvrelay_engine.startup import Engine, start_engine

HIDDEN, INNER, KV, VOCAB, NUM_LAYERS, GROUP = 4096, 12288, 1024, 151936, 36, 128
CONFIG = {
    "model_type": "qwen3", "dtype": "bfloat16", "vocab_size": VOCAB, "hidden_size": HIDDEN,
    "intermediate_size": INNER, "num_hidden_layers": NUM_LAYERS, "num_attention_heads": 32,
    "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096,
}  # fmt: skip
MODULES = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KV, HIDDEN),
    "self_attn.v_proj": (KV, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (INNER, HIDDEN),
    "mlp.up_proj": (INNER, HIDDEN),
    "mlp.down_proj": (HIDDEN, INNER),
}
NORMS = {
    "input_layernorm": HIDDEN,
    "post_attention_layernorm": HIDDEN,
    "self_attn.q_norm": 128,
    "self_attn.k_norm": 128,
}
SCHEMES = {
    "bfloat16": None,
    "FP8": {"quant_method": "fp8", "weight_block_size": [GROUP, GROUP]},
    "4-bit": {"quant_method": "gptq", "bits": 4, "group_size": GROUP},
}
CASES = [
    *(Case(batch, 512) for batch in (1, 4, 16, 64, 128)),
    Case(chunk_tokens=256),
    Case(chunk_tokens=2048),
]
ENGINE = EngineConfig(device="cuda", max_num_seqs=128, max_num_batched_tokens=2048, kv_cache_bytes=11 << 30)
NUM_REPEATS = 3


def normal(*shape: int, std: float) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda").mul_(std)


def random_module(name: str, rows: int, columns: int) -> dict[str, Tensor]:
    if name == "bfloat16":
        return {"weight": normal(rows, columns, std=0.02)}
    if name == "FP8":
        scales = torch.full((rows // GROUP, columns // GROUP), 2e-4)
        return {"weight": normal(rows, columns, std=80).to(torch.float8_e4m3fn), "weight_scale_inv": scales}
    return {
        "qweight": torch.randint(-(2**31), 2**31, (columns // 8, rows), dtype=torch.int32, device="cuda"),
        "qzeros": torch.full((columns // GROUP, rows // 8), 0x76767676, dtype=torch.int32),
        "scales": torch.full((columns // GROUP, rows), 4e-3, dtype=torch.float16),
        "g_idx": torch.arange(columns, dtype=torch.int32) // GROUP,
    }


def write_checkpoint(folder: Path, name: str) -> None:
    """Layers are a file each, and differ only in their names, which makes them quick to write."""
    layer = {f"{norm}.weight": torch.ones(size) for norm, size in NORMS.items()}
    for module, shape in MODULES.items():
        layer |= {f"{module}.{key}": tensor for key, tensor in random_module(name, *shape).items()}
    table = {"weight": normal(VOCAB, HIDDEN, std=0.02)}
    contents = {"model.norm": save({"weight": torch.ones(HIDDEN)})}
    contents |= dict.fromkeys(["model.embed_tokens", "lm_head"], save(table))
    contents |= dict.fromkeys([f"model.layers.{index}" for index in range(NUM_LAYERS)], save(layer))

    def write(prefix: str) -> dict[str, str]:
        stored = memoryview(contents[prefix])
        end = 8 + int.from_bytes(stored[:8], "little")
        entries = {f"{prefix}.{key}": entry for key, entry in json.loads(bytes(stored[8:end])).items()}
        header = json.dumps(entries).encode()
        with (folder / prefix).open("wb") as file:
            file.writelines([len(header).to_bytes(8, "little"), header, stored[end:]])
        return dict.fromkeys(entries, prefix)

    with ThreadPoolExecutor(8) as pool:
        files = {key: file for entries in pool.map(write, contents) for key, file in entries.items()}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(CONFIG | {"quantization_config": SCHEMES[name]}))


def start(name: str, scratch: Path, config: EngineConfig = ENGINE) -> Engine:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        write_checkpoint(Path(folder), name)
        started_s = time.perf_counter()
        engine = start_engine(ModelSource(name, Path(folder), ""), config)
    print(f"{name}: ready in {time.perf_counter() - started_s:.1f} s on {engine.hardware.name}", flush=True)
    for pool in engine.pools:
        pool.normal_()
    return engine


def step_ms(engine: Engine, case: Case) -> float:
    runs = [asyncio.run(seconds_per_step(engine, plans_for(case, engine))) for _ in range(NUM_REPEATS)]
    return statistics.median(runs) * 1e3


def report(engines: dict[str, Engine], cases: list[Case]) -> None:
    print("| Decoding | Prompt tokens | " + " | ".join(f"{name} ms" for name in engines) + " |")
    print("|---:" * (2 + len(engines)) + "|")
    for case in cases:
        plain, *others = (step_ms(engine, case) for engine in engines.values())
        cells = [f"{plain:.2f}", *(f"{other:.2f} ({plain / other:.2f}x)" for other in others)]
        print(f"| {case.num_decoding} | {case.chunk_tokens} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--scratch", type=Path, default=Path("/dev/shm"))
    scratch = parser.parse_args().scratch
    report({name: start(name, scratch) for name in SCHEMES}, CASES)


if __name__ == "__main__":
    main()
