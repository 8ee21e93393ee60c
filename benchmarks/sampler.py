"""Times `Sampler.sample` beside the same draw in plain torch, and beside one read of the logits.

    python benchmarks/sampler.py [--device cpu] [--vocab-size 49152] [--rows 1 16]

On a GPU, a call's time is the device's, with the copy of its result; what the host spends is given apart.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay_core.request import SamplingParams
from kvrelay_core.scheduler.output import Admission
from kvrelay_engine.sampling import Sampler
from kvrelay_kernels.mode import KernelMode

CASES = {
    "greedy": SamplingParams(1, temperature=0),
    "temperature": SamplingParams(1, temperature=0.7),
    "penalty": SamplingParams(1, temperature=0.7, repetition_penalty=1.1),
    "top-p": SamplingParams(1, temperature=0.7, top_p=0.9),
    "top-k, top-p": SamplingParams(1, temperature=0.7, top_k=20, top_p=0.95),
    "5 logprobs": SamplingParams(1, temperature=0, logprobs=5),
}
PROMPT = list(range(0, 2000, 4))
CALLS, REPEATS = 8, 5
LARGER_THAN_L2_BYTES = 256 << 20
HEAD_START_CYCLES = 8_000_000  # the device waits this long, so that the host's launches are not timed


@dataclass(frozen=True)
class Timing:
    call_us: float
    host_us: float


def measure(function: Callable[[Tensor], object], inputs: list[Tensor]) -> Timing:
    on_gpu, batches = inputs[0].is_cuda, itertools.cycle(inputs)
    call_us, host_us = [], []
    for _ in range(REPEATS + 1):
        if on_gpu:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(HEAD_START_CYCLES)
            start.record()
        began = time.perf_counter()
        for logits in itertools.islice(batches, CALLS):
            function(logits)
        host_us.append((time.perf_counter() - began) * 1e6 / CALLS)
        if on_gpu:
            end.record()
            end.synchronize()
        call_us.append(start.elapsed_time(end) * 1e3 / CALLS if on_gpu else host_us[-1])
    return Timing(statistics.median(call_us[1:]), statistics.median(host_us[1:]))


def make_logits(num_rows: int, vocab_size: int, device: torch.device, *, flat: bool) -> list[Tensor]:
    """Zipf's law stands in for a trained model; a random one gives flat logits, the worst case for top-p."""
    on_gpu = device.type == "cuda"
    count = min(CALLS, -(-LARGER_THAN_L2_BYTES // (2 * num_rows * vocab_size))) if on_gpu else 1
    zipf = -1.3 * torch.randperm(vocab_size, device=device).float().log1p()
    batches = (torch.randn(num_rows, vocab_size, device=device) + (0 if flat else zipf) for _ in range(count))
    return [logits.to(torch.bfloat16 if on_gpu else torch.float32) for logits in batches]


def sampler_call(params: SamplingParams, logits: Tensor) -> Callable[[Tensor], object]:
    num_rows, vocab_size = logits.shape
    sampler = Sampler(
        num_rows, vocab_size, logits.device, KernelMode("fast" if logits.is_cuda else "reference")
    )
    rows = list(range(num_rows))
    sampler.admit([Admission(row, PROMPT, len(PROMPT), 0, params, choice=row) for row in rows])
    device_rows = torch.tensor(rows, dtype=torch.int32, device=logits.device)
    positions = torch.full_like(device_rows, len(PROMPT))
    return lambda batch: sampler.sample(batch, rows, device_rows, positions)


def torch_call(params: SamplingParams, logits: Tensor) -> Callable[[Tensor], object]:
    seen = torch.tensor(PROMPT, device=logits.device)

    def draw(batch: Tensor) -> Tensor:
        if params.logprobs:
            batch.log_softmax(-1, dtype=torch.float32).topk(params.logprobs)
        if params.temperature == 0:
            return batch.argmax(-1)
        batch = batch.float() / params.temperature
        if (penalty := params.repetition_penalty) != 1:
            values = batch[:, seen]
            batch[:, seen] = torch.where(values > 0, values / penalty, values * penalty)
        if params.top_p < 1:
            batch = (batch.topk(params.top_k) if params.top_k else batch.sort(descending=True)).values
        weights = batch.softmax(-1)
        if params.top_p < 1:
            weights *= weights.cumsum(-1) - weights < params.top_p
        return (weights / torch.empty_like(weights).exponential_()).argmax(-1)

    return draw


def copy_bytes_per_us(device: torch.device) -> float:
    source = torch.rand(LARGER_THAN_L2_BYTES // 4, device=device)
    return 2 * source.nbytes / measure(torch.empty_like(source).copy_, [source]).call_us


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--vocab-size", type=int, default=151936)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 256])
    parser.add_argument("--flat", action="store_true", help="logits as from random weights")
    args = parser.parse_args()
    bandwidth = copy_bytes_per_us(args.device)
    print(f"{args.device}, vocabulary of {args.vocab_size}; a copy moves {bandwidth / 1e3:.0f} GB/s")
    print(f"{'':<14}{'rows':>6}{'call us':>10}{'host us':>10}{'/ one read':>12}{'/ torch':>10}")
    for num_rows in args.rows:
        inputs = make_logits(num_rows, args.vocab_size, args.device, flat=args.flat)
        for name, params in CASES.items():
            ours = measure(sampler_call(params, inputs[0]), inputs)
            peer = measure(torch_call(params, inputs[0]), inputs)
            print(
                f"{name:<14}{num_rows:>6}{ours.call_us:>10.1f}{ours.host_us:>10.1f}"
                f"{ours.call_us * bandwidth / inputs[0].nbytes:>12.2f}{ours.call_us / peer.call_us:>10.2f}"
            )


if __name__ == "__main__":
    main()
