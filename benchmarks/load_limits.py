"""The best that a card could do on each load of docs/reference/performance.md. It computes, and runs nothing.

    python benchmarks/load_limits.py [--gb-per-s 4260] [--tflop-per-s 815]

Every step is full, and prompts ride in steps that read the weights anyway. Products and attention take
turns, each at the card's best rate. Tokens are spread evenly over experts, and the pool is never short.
"""

import argparse
from dataclasses import dataclass, replace

VOCAB_SIZE = 151_936


@dataclass(frozen=True)
class Model:
    """Sizes over all layers."""

    hidden_size: int
    dense_weights: int
    kv_bytes: int  # of a token
    pair_operations: int  # for one query and one key
    expert_weights: int = 0  # of one routed expert
    num_experts: int = 1
    top_k: int = 1
    state_bytes: int = 0  # of a sequence
    weight_bytes: float = 2
    fp8: bool = False


@dataclass(frozen=True)
class Load:
    concurrency: int
    prompt_tokens: float  # computed for a request
    output_tokens: int
    cached_tokens: float = 0  # before those
    shared_tokens: int = 0  # of the context, read once for all sequences


DENSE = Model(4096, 36 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 12288), 36 * 4 * 1024, 36 * 4 * 4096)
DENSE_FP8 = replace(DENSE, weight_bytes=1, fp8=True)
MOE = Model(2048, 24 * 2048 * (2 * 4096 + 2 * 512), 24 * 4 * 512, 24 * 4 * 4096, 24 * 3 * 2048 * 768, 128, 8)
HYBRID = Model(
    hidden_size=2048,
    dense_weights=2048 * (18 * (2 * 2048 + 3 * 4096) + 6 * (3 * 4096 + 2 * 512) + 24 * 3 * 512),
    kv_bytes=6 * 4 * 512,
    pair_operations=6 * 4 * 4096,
    expert_weights=24 * 3 * 2048 * 512,
    num_experts=128,
    top_k=10,
    state_bytes=18 * 32 * 128 * 128 * 4,
)
LATENT = Model(
    hidden_size=2048,
    dense_weights=14 * (2048 * (16 * 320 + 576) + 512 * 16 * 256) + 3 * 2048 * (11264 + 13 * 2 * 1408),
    kv_bytes=14 * 2 * 576,
    pair_operations=14 * 2 * 16 * 320,
    expert_weights=13 * 3 * 2048 * 1408,
    num_experts=64,
    top_k=6,
)
MODELS = {
    "8B": DENSE,
    "8B FP8": DENSE_FP8,
    "8B AWQ": replace(DENSE, weight_bytes=0.5 + 2.5 / 128),
    "MoE FP8": replace(MOE, weight_bytes=1, fp8=True),
    "Hybrid": HYBRID,
    "MLA": LATENT,
}
LOADS = {
    "single": Load(1, 512, 256),
    "mid": Load(24, 1000, 200),
    "busy": Load(128, 300, 200),
    "16k": Load(1, 16_000, 64),
    # The mean of 7 turns: one with 12,000 new tokens, and six with 2,000.
    "agents": Load(12, 24_000 / 7, 200, cached_tokens=22_600 - 24_000 / 7, shared_tokens=4000),
}


def request_seconds(model: Model, load: Load, bytes_per_s: float, flop_per_s: float) -> tuple[float, float]:
    """What a request adds to the card's work, and what its prompt would take alone."""
    head_weights = VOCAB_SIZE * model.hidden_size

    def products_s(num_tokens: float, num_draws: int) -> float:
        num_read = model.num_experts * (1 - (1 - model.top_k / model.num_experts) ** num_tokens)
        read_s = (model.dense_weights + num_read * model.expert_weights) * model.weight_bytes / bytes_per_s
        operations = 2 * num_tokens * (model.dense_weights + model.top_k * model.expert_weights)
        head_s = 2 * head_weights * max(1 / bytes_per_s, num_draws / flop_per_s)
        return max(read_s, operations / (flop_per_s * (1 + model.fp8))) + head_s

    num_pairs = load.prompt_tokens * (load.cached_tokens + load.prompt_tokens / 2)
    prompt_attention_s = num_pairs * model.pair_operations / flop_per_s
    prompt_s = products_s(load.prompt_tokens, 1) + prompt_attention_s
    context = load.cached_tokens + load.prompt_tokens + load.output_tokens / 2
    context -= load.shared_tokens * (1 - 1 / load.concurrency)
    reads_s = (load.output_tokens - 1) * (context * model.kv_bytes + model.state_bytes) / bytes_per_s
    if load.concurrency == 1:
        return prompt_s + (load.output_tokens - 1) * products_s(1, 1) + reads_s, prompt_s
    step_tokens = load.concurrency * (1 + load.prompt_tokens / load.output_tokens)
    # Prompts may be spread over every step, or gathered in few so that the others read fewer experts.
    spread_s = load.output_tokens * products_s(step_tokens, load.concurrency)
    gathered_s = products_s(load.concurrency * (1 + load.prompt_tokens), load.concurrency)
    gathered_s += (load.output_tokens - 1) * products_s(load.concurrency, load.concurrency)
    return min(spread_s, gathered_s) / load.concurrency + prompt_attention_s + reads_s, prompt_s


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gb-per-s", type=float, default=4260, help="the card's rate of reading")
    parser.add_argument("--tflop-per-s", type=float, default=815, help="in bfloat16; FP8 counts twice that")
    args = parser.parse_args()
    print("| Setting | Load | Output tokens/s | A prompt alone, ms |\n|---|---|---:|---:|")
    for setting, model in MODELS.items():
        for name, load in LOADS.items():
            whole_s, prompt_s = request_seconds(model, load, args.gb_per_s * 1e9, args.tflop_per_s * 1e12)
            print(f"| {setting} | {name} | {load.output_tokens / whole_s:,.0f} | {prompt_s * 1e3:.1f} |")


if __name__ == "__main__":
    main()
