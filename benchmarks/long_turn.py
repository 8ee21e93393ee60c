"""What one turn of a long conversation costs a router.

    python -m benchmarks.long_turn [--tokens 200000] [--tokenizer NAME]

The router is the real one, and its worker has no model. The conversation is the source of Python's standard
library, in messages of about 2,000 tokens. A history that is new to the router is compared with the next turn
of one that it has seen, and both with tokenising the whole text once. Times are CPU time.
"""

import argparse
import asyncio
import contextlib
import ctypes
import json
import shutil
import statistics
import sysconfig
import tempfile
import time
from pathlib import Path

import httpx
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from benchmarks.router_ceiling import HOST, is_healthy, run_router, running, wait_until
from kvrelay_cli.supervisor.ports import reserve_port
from kvrelay_core.config import ModelSource, RouterConfig
from testing.scripted_worker import DIGEST, ScriptedWorker

MESSAGE_CHARS = 7000
NUM_TURNS = 9


def conversation(tokenizer, num_tokens):
    """Messages that alternate between the user and the assistant, and end with the user's."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text, messages = "".join(file.read_text("utf-8") for file in files), []
    while num_tokens > 0 or len(messages) % 2 == 0:
        content = text[len(messages) * MESSAGE_CHARS :][:MESSAGE_CHARS]
        messages.append({"role": ("user", "assistant")[len(messages) % 2], "content": content})
        num_tokens -= len(tokenizer.encode(content))
    return messages


def run_worker(port):
    async def main():
        worker = ScriptedWorker(max_model_len=1 << 21, capacity_tokens=1 << 30, chunk_tokens=1 << 21)
        worker.port = port
        await worker.start()
        await asyncio.Event().wait()

    asyncio.run(main())


def cpu_s(pid):
    """Of all the threads of a process, more finely than /proc counts."""
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
    return time.clock_gettime(clock.value)


def cost_of_turn(port, pid, messages, salt):
    body, before_s = {"messages": messages, "max_tokens": 1, "cache_salt": salt}, cpu_s(pid)
    reply = httpx.post(f"http://{HOST}:{port}/v1/chat/completions", json=body, timeout=120)
    return cpu_s(pid) - before_s, reply.raise_for_status().json()["usage"]["prompt_tokens"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, default=200_000)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    args = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(hf_hub_download(args.tokenizer, name), folder / name)
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        (folder / "config.json").write_text(json.dumps({"vocab_size": tokenizer.get_vocab_size()}))
        messages = conversation(tokenizer, args.tokens)
        port, worker_port = (reserve_port(HOST, stack) for _ in range(2))
        model, workers = ModelSource("model", folder, DIGEST), (f"{HOST}:{worker_port}",)
        stack.enter_context(running(run_worker, worker_port))
        config = RouterConfig(model, "model", workers, port=port, grpc_port=0)
        router = stack.enter_context(running(run_router, config))
        wait_until(lambda: is_healthy(port), router)

        new, known, whole = [], [], []
        for turn in range(NUM_TURNS):
            new.append(cost_of_turn(port, router.pid, messages, str(turn))[0])
            more = [{"role": "assistant", "content": "Done."}, messages[2 * turn]]
            seconds, num_tokens = cost_of_turn(port, router.pid, messages + more, str(turn))
            known.append(seconds)
            started_s = time.process_time()
            tokenizer.encode_batch_fast(["".join(message["content"] for message in messages)])
            whole.append(time.process_time() - started_s)
    print(f"{num_tokens:,} tokens in {len(messages) + 2} messages")
    for name, times in (("Tokenising it all", whole), ("A new history", new), ("Its next turn", known)):
        median_s = statistics.median(times)
        print(f"{name:18} {median_s * 1e3:7.1f} ms {median_s / statistics.median(whole):6.2f}")


if __name__ == "__main__":
    main()
