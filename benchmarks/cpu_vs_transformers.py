"""Output tokens per second on the CPU: `kvrelay serve`, over HTTP, beside transformers' generate.

    python -m benchmarks.cpu_vs_transformers [MODEL] [-- FLAGS OF SERVE]

Both are greedy, in float32, and timed from prompt to last token. They take turns, and no prompt is repeated,
so the prefix cache gives nothing. Run it on an idle machine.
"""

import argparse
import random
import statistics
import time

import torch

from testing.oracle import Oracle
from testing.servers import serve
from testing.traffic import at_once


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("flags", nargs="*")
    parser.add_argument("--prompt-tokens", type=int, default=64)
    parser.add_argument("--output-tokens", type=int, default=128)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    model = Oracle(args.model).model
    generator = random.Random(0)

    def generate(prompts, length):
        inputs = torch.tensor(prompts)
        outputs = model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            do_sample=False,
            min_new_tokens=length,
            max_new_tokens=length,
        )
        return outputs[:, inputs.shape[1] :].numel()

    def rate(run, streams, length):
        vocabulary = range(model.config.vocab_size)
        prompts = [generator.choices(vocabulary, k=args.prompt_tokens) for _ in range(streams)]
        started = time.perf_counter()
        num_tokens = run(prompts, length)
        assert num_tokens == streams * length
        return num_tokens / (time.perf_counter() - started)

    with serve(args.model, "--device=cpu", "--dtype=float32", *args.flags) as server:

        def relay(prompts, length):
            def stream(prompt):
                events = server.stream(prompt=prompt, max_tokens=length, ignore_eos=True)
                return sum(len(event["choices"][0].get("token_ids") or ()) for event in events)

            return sum(at_once(stream, prompts))

        cases = {
            "transformers, 1 stream": (generate, 1),
            "kvrelay, 1 stream": (relay, 1),
            f"transformers, a batch of {args.streams}": (generate, args.streams),
            f"kvrelay, {args.streams} streams": (relay, args.streams),
        }
        for run in (generate, relay):
            rate(run, 2, 8)  # warm up
        rounds = [[rate(*case, args.output_tokens) for case in cases.values()] for _ in range(args.rounds)]

    print(
        f"{args.model}: {args.prompt_tokens} tokens in, {args.output_tokens} out, "
        f"{torch.get_num_threads()} threads for transformers, median of {args.rounds} rounds\n"
    )
    baseline = statistics.median(rates[0] for rates in rounds)
    print(f"{'':<30}{'tokens/s':>10}{'range':>18}{'ratio':>8}")
    for name, rates in zip(cases, zip(*rounds, strict=True), strict=True):
        median, spread = statistics.median(rates), f"{min(rates):.1f} to {max(rates):.1f}"
        print(f"{name:<30}{median:>10.1f}{spread:>18}{median / baseline:>8.2f}")


if __name__ == "__main__":
    main()
