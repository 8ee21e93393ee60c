"""How many tokens a second one router can stream, and what each open stream costs it.

    python benchmarks/router_ceiling.py [--streams 256,2560] [--tokens 400] [--clients 4]

The router is the real one. Its worker has no model: once every stream is open, it sends one token for
each, step after step, as fast as the router takes them. Every token must arrive as its own event.
The limit is a bare uvloop server that writes the same bytes to as many sockets, and does nothing else.
"""

import argparse
import asyncio
import contextlib
import json
import logging
import multiprocessing
import os
import resource
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import psutil
import uvloop

from kvrelay_cli.supervisor.ports import is_listening, reserve_port
from kvrelay_core.config import ModelSource, RouterConfig
from kvrelay_protos import worker_pb2 as pb
from kvrelay_protos import worker_pb2_grpc
from kvrelay_rpc.logs import configure_logging
from kvrelay_rpc.server import start_server
from kvrelay_rpc.wire import PROTOCOL_VERSION

HOST = "127.0.0.1"
NUM_WORDS = 30_000
PROMPT_TOKENS = 256
END_OF_BODY = b"\r\n0\r\n\r\n"
PROCESSES = multiprocessing.get_context("spawn")


def write_model(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    words = {f"Ġw{number}": number for number in range(NUM_WORDS)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="Ġw0"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text(json.dumps({"vocab_size": NUM_WORDS}))


class FloodingWorker(worker_pb2_grpc.WorkerServiceServicer):
    def __init__(self, num_streams, num_tokens):
        self.num_streams, self.num_tokens = num_streams, num_tokens

    async def Session(self, requests, context):
        handles, num_admitted = [], 0

        async def read():
            async for message in requests:
                handles.extend(start.handle for start in message.starts)

        reader = asyncio.create_task(read())
        sizes = {
            "max_model_len": 1 << 20,
            "capacity_tokens": 1 << 40,
            "page_size": 16,
            "max_num_seqs": 1 << 20,
        }
        info = pb.WorkerInfo(
            protocol_version=PROTOCOL_VERSION, boot_id="flood", model_digest="words", **sizes
        )
        lanes = [pb.LaneStatus(role=role) for role in (pb.ROLE_PREFILL, pb.ROLE_DECODE)]
        status = pb.WorkerStatus(lanes=lanes, pages_total=1 << 36)
        yield pb.SessionResponse(info=info, status=status)
        while not reader.done():
            await asyncio.sleep(0.01)
            started = [pb.Progress(handle=h, num_computed_tokens=PROMPT_TOKENS) for h in handles]
            yield pb.SessionResponse(status=status, progress=started[num_admitted:])
            num_admitted = len(started)
            if len(started) == self.num_streams:
                for step in range(self.num_tokens):
                    token_ids = [(handle * 7919 + step * 31) % NUM_WORDS for handle in handles]
                    positions = [PROMPT_TOKENS + step] * len(handles)
                    yield pb.SessionResponse(
                        tokens=pb.Tokens(handles=handles, positions=positions, token_ids=token_ids)
                    )
                handles.clear()


def run_worker(port, num_streams, num_tokens):
    async def main():
        worker = FloodingWorker(num_streams, num_tokens)
        server = await start_server(
            HOST, port, lambda s: worker_pb2_grpc.add_WorkerServiceServicer_to_server(worker, s), []
        )
        await server.set_serving(True)
        await asyncio.Event().wait()

    uvloop.run(main())


def run_router(config):
    from kvrelay_router.main import run

    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    configure_logging("router")
    logging.root.handlers[0].setStream(sys.stdout)  # each request's line is written, and thrown away
    run([config])


def run_bare_server(port, num_streams, num_tokens):
    choice = {"index": 0, "text": " w12345", "logprobs": None, "finish_reason": None}
    chunk = {"id": "cmpl-" + "0" * 32, "object": "text_completion", "created": 10**9, "model": "words"}
    event = b"data: %b\n\n" % json.dumps(chunk | {"choices": [choice]}, separators=(",", ":")).encode()
    framed = b"%x\r\n%b\r\n" % (len(event), event)
    transports = []

    class Listener(asyncio.Protocol):
        def connection_made(self, transport):
            transports.append(transport)

    async def main():
        await asyncio.get_running_loop().create_server(Listener, HOST, port, backlog=4096)
        while len(streams := [t for t in transports if not t.is_closing()]) < num_streams:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        for _ in range(num_tokens):
            for transport in streams:
                transport.write(framed)
            await asyncio.sleep(0)
        for transport in streams:
            transport.write(END_OF_BODY)
        await asyncio.Event().wait()

    uvloop.run(main())


class CountingClient(asyncio.Protocol):
    def __init__(self):
        self.done = asyncio.get_running_loop().create_future()
        self.first_s, self.num_events, self.tail = None, 0, b""

    def data_received(self, data):
        seen = self.tail + data
        if count := seen.count(b"data: {", max(0, len(self.tail) - 6)):
            self.first_s = self.first_s or time.monotonic()
            self.num_events += count
        self.tail = seen[-len(END_OF_BODY) :]
        if self.tail == END_OF_BODY:
            self.done.set_result(time.monotonic())

    def connection_lost(self, error):
        if not self.done.done():
            self.done.set_exception(ConnectionError("a stream broke"))


def read_streams(port, num_streams, num_tokens):
    """When the first token came, when the last stream ended, and the number of events."""
    body = json.dumps({"prompt": list(range(PROMPT_TOKENS)), "max_tokens": num_tokens, "stream": True})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
    request = (head + body).encode()

    async def main():
        clients = []
        for _ in range(num_streams):
            transport, client = await asyncio.get_running_loop().create_connection(CountingClient, HOST, port)
            transport.write(request)
            clients.append(client)
        ends = await asyncio.gather(*(client.done for client in clients))
        return min(c.first_s for c in clients), max(ends), sum(c.num_events for c in clients)

    return uvloop.run(main())


def measure(server, port, clients, num_clients, num_streams, num_tokens):
    process = psutil.Process(server.pid)
    idle_bytes = peak_bytes = process.memory_info().rss
    cpu_before_s = sum(process.cpu_times()[:2])
    shares = [(port, len(range(i, num_streams, num_clients)), num_tokens) for i in range(num_clients)]
    pending = clients.starmap_async(read_streams, shares, chunksize=1)
    while not pending.ready():
        peak_bytes = max(peak_bytes, process.memory_info().rss)
        pending.wait(0.05)
    firsts, ends, counts = zip(*pending.get(), strict=True)
    total = num_streams * num_tokens
    assert sum(counts) >= 0.99 * total, f"{total} tokens came in only {sum(counts)} events"
    cpu_us = (sum(process.cpu_times()[:2]) - cpu_before_s) / total * 1e6
    return total / (max(ends) - min(firsts)), cpu_us, (peak_bytes - idle_bytes) / num_streams / 1024


@contextlib.contextmanager
def running(target, *arguments):
    process = PROCESSES.Process(target=target, args=arguments)
    process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def wait_until(condition, process):
    while not condition():
        assert process.is_alive(), "the server exited"
        time.sleep(0.1)


def is_healthy(port):
    try:
        with urllib.request.urlopen(f"http://{HOST}:{port}/health"):
            return True
    except OSError:
        return False


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--streams", default="256,2560")
    parser.add_argument("--tokens", type=int, default=400, help="for each stream")
    parser.add_argument("--clients", type=int, default=4, help="processes that read the streams")
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    print("streams   tokens/s   bare tokens/s   ratio   CPU us/token   bare   KiB/stream")
    with tempfile.TemporaryDirectory() as folder, PROCESSES.Pool(args.clients) as clients:
        write_model(Path(folder))
        model = ModelSource("words", Path(folder), "words")
        for num_streams in map(int, args.streams.split(",")):
            load = (num_streams, args.tokens)
            with contextlib.ExitStack() as stack:
                port, worker_port, bare_port = (reserve_port(HOST, stack) for _ in range(3))
                config = RouterConfig(model, "words", (f"{HOST}:{worker_port}",), port=port, grpc_port=0)
                stack.enter_context(running(run_worker, worker_port, *load))
                router = stack.enter_context(running(run_router, config))
                bare = stack.enter_context(running(run_bare_server, bare_port, *load))
                wait_until(lambda port=port: is_healthy(port), router)
                wait_until(lambda port=bare_port: is_listening(HOST, port), bare)
                rate, cpu_us, kib = measure(router, port, clients, args.clients, *load)
                limit, bare_us, _ = measure(bare, bare_port, clients, args.clients, *load)
            print(
                f"{num_streams:7} {rate:10,.0f} {limit:15,.0f} {rate / limit:7.2f} "
                f"{cpu_us:14.1f} {bare_us:6.1f} {kib:12.1f}"
            )


if __name__ == "__main__":
    main()
