"""How fast the connector moves scattered Qwen3-8B pages, with checksums, beside each link's limit.

Run it from the repository's root, on a GPU: python -m benchmarks.kv_transfer
"""

import argparse
import itertools
import random
import socket
import statistics
import threading
import time
from contextlib import closing
from functools import partial

import torch

from kvrelay_kernels.small_copy import copy_words
from testing.kv_nodes import Node, Remote, make_keys, qwen3_8b_layout

NUM_PAGES = 128  # an 8k-token prompt
LAYOUT = qwen3_8b_layout(2 * NUM_PAGES)
PAGE_BYTES = LAYOUT.groups[0].page_bytes
TOTAL_BYTES = NUM_PAGES * PAGE_BYTES
KEYS = make_keys(NUM_PAGES)
SOURCE, TARGET = (random.Random(seed).sample(range(1, LAYOUT.num_pages), NUM_PAGES) for seed in (0, 1))
PAGES_PER_STORE = 32  # as the scheduler does it
IPC_TOKENS = (4 << 10, 32 << 10, 128 << 10)
IPC_LAYOUT = qwen3_8b_layout(2112)  # 19 GiB in each of two processes
SOCKET_BUFFER_BYTES = 32 << 20


class Holder(Node):
    def open_plain_socket(self):
        """A port that answers each byte with TOTAL_BYTES."""
        listener = socket.create_server(("127.0.0.1", 0))
        data = memoryview(b"x" * SOCKET_BUFFER_BYTES)

        def serve():
            connection, _ = listener.accept()
            while connection.recv(1):
                for start in range(0, TOTAL_BYTES, len(data)):
                    connection.sendall(data[: TOTAL_BYTES - start])

        threading.Thread(target=serve, daemon=True).start()
        return listener.getsockname()[1]


class DecodeSteps:
    """The matrix products of a third of the model's layers for 32 sequences, thrice, as a CUDA graph.

    As in a worker, each step also has a small upload and download.
    """

    def __init__(self):
        shapes = [(6144, 4096), (4096, 4096), (24576, 4096), (4096, 12288)] * 12
        self._weights = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]
        self._inputs = {n: torch.randn(32, n, dtype=torch.bfloat16, device="cuda") for n in (4096, 12288)}
        self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        self._on_host = torch.zeros(2, 1024, dtype=torch.int32, pin_memory=True)
        self._on_device = self._on_host.cuda()
        copy_words(self._on_device[0], self._on_host[0])
        self._forward()
        with torch.cuda.graph(self._graph, stream=self._stream):
            for _ in range(3):
                self._forward()

    def times_s(self, keep_going):
        """The time from each step's end to the next's, with one step launched ahead as in a worker."""
        ends = []
        with torch.cuda.stream(self._stream):
            while len(ends) < 3 or keep_going():
                copy_words(self._on_device[0], self._on_host[0])
                self._graph.replay()
                copy_words(self._on_host[1], self._on_device[1])
                ends.append(self._stream.record_event(torch.cuda.Event(enable_timing=True)))
                if len(ends) > 1:
                    ends[-2].synchronize()
        ends[-1].synchronize()
        return [start.elapsed_time(end) / 1000 for start, end in itertools.pairwise(ends)]

    def times_for_s(self, duration_s):
        deadline_s = time.monotonic() + duration_s
        return self.times_s(lambda: time.monotonic() < deadline_s)

    def _forward(self):
        for weight in self._weights:
            torch.nn.functional.linear(self._inputs[weight.shape[1]], weight)


def compare(name, copy, limit_name, limit, repeats, total_bytes=TOTAL_BYTES):
    """Time the two in turns, after a round that warms up."""
    rounds = [[seconds(copy), seconds(limit)] for _ in range(repeats + 1)][1:]
    own, best = (total_bytes / statistics.median(times) / 1e9 for times in zip(*rounds, strict=True))
    own_ms = total_bytes / own / 1e6
    print(
        f"{name:<11} {own_ms:6.2f} ms, {own:6.1f} GB/s, {own / best:4.0%} of {limit_name} ({best:.1f} GB/s)"
    )


def seconds(action):
    started_s = time.perf_counter()
    action()
    return time.perf_counter() - started_s


def plain_copy(target_device, source_device):
    target, source = (
        torch.zeros(TOTAL_BYTES, dtype=torch.uint8, device=device, pin_memory=device == "cpu")
        for device in (target_device, source_device)
    )

    def copy():
        target.copy_(source, non_blocking=True)
        torch.cuda.current_stream().synchronize()

    return copy


def plain_socket(port):
    connection = socket.create_connection(("127.0.0.1", port))
    buffer = bytearray(SOCKET_BUFFER_BYTES)

    def receive():
        connection.sendall(b"?")
        for start in range(0, TOTAL_BYTES, len(buffer)):
            connection.recv_into(buffer, min(len(buffer), TOTAL_BYTES - start), socket.MSG_WAITALL)

    return receive


def offload(node):
    node.call("forget", None)
    parts = [slice(start, start + PAGES_PER_STORE) for start in range(0, NUM_PAGES, PAGES_PER_STORE)]
    for copy in [node.call("store", KEYS[part], SOURCE[part]) for part in parts]:
        node.wait(copy)


def load(node, *peers):
    assert None not in node.load(KEYS, TARGET, *peers)


def measure_cpu_tier(repeats, owner):
    steps = DecodeSteps()
    with closing(
        Node(LAYOUT, device="cuda", cpu_cache_bytes=4 << 30, transports=("tcp",), owner=owner)
    ) as node:
        started_s = time.monotonic()
        while_pinning = steps.times_s(node.is_pinning)
        print(f"Pinning 4 GiB took {time.monotonic() - started_s:.1f} s")
        node.publish(KEYS, SOURCE)
        compare("GPU to CPU", lambda: offload(node), "a pinned copy", plain_copy("cpu", "cuda"), repeats)
        compare("CPU to GPU", lambda: load(node), "a pinned copy", plain_copy("cuda", "cpu"), repeats)
        assert all(node.has(KEYS, TARGET))

        compare_steps(steps, node, while_pinning, repeats)


def compare_steps(steps, node, while_pinning, repeats):
    """Copies run back to back, which is more than any worker asks for."""
    times_s = {"alone": [], "pinning": while_pinning, "offloading": [], "restoring": []}
    for _ in range(repeats):
        times_s["alone"] += steps.times_for_s(0.2)
        for name, copy in (("offloading", offload), ("restoring", load)):
            copier = threading.Thread(target=lambda copy=copy: [copy(node) for _ in range(10)])
            copier.start()
            times_s[name] += steps.times_s(copier.is_alive)
    usual_s = statistics.mean(times_s["alone"])
    for name, times in times_s.items():
        mean_s, longest_ms = statistics.mean(times), max(times) * 1e3
        print(f"Step, {name:<10} {mean_s * 1e3:.2f} ms, {mean_s / usual_s - 1:+.1%}, max {longest_ms:.1f}")


def measure_tcp(repeats):
    with (
        closing(Remote(Holder, LAYOUT, device="cuda")) as holder,
        closing(Node(LAYOUT, device="cuda", transports=("tcp",))) as node,
    ):
        holder.publish(KEYS, SOURCE)
        address, limit = holder.address(), plain_socket(holder.open_plain_socket())
        compare("TCP", lambda: load(node, address), "plain sockets", limit, repeats)
        assert all(node.has(KEYS, TARGET))


class IpcPair:
    """A holder in another process on the same card, and a puller in this one."""

    def __init__(self, owner=None):
        count = max(IPC_TOKENS) // IPC_LAYOUT.page_size
        self.keys = make_keys(count)
        source, self.target = (
            random.Random(seed).sample(range(1, IPC_LAYOUT.num_pages), count) for seed in (0, 1)
        )
        self.holder = Remote(Holder, IPC_LAYOUT, device="cuda", transports=("ipc",), owner=owner)
        self.node = Node(IPC_LAYOUT, device="cuda", transports=("ipc",), owner=owner)
        self.holder.publish(self.keys, source)
        self.address = self.holder.address()

    def pull(self, num_pages):
        assert None not in self.node.load(self.keys[:num_pages], self.target[:num_pages], self.address)

    def plain_copy(self, num_pages):
        """As many bytes, from one half of the puller's pool to the other: in two copies if they need it."""
        source, target = self.node.pools[0].chunk(2)
        for start in range(0, num_pages, len(source)):
            target[: num_pages - start].copy_(source[: num_pages - start])
        torch.cuda.current_stream().synchronize()

    def measure(self, repeats):
        print(f"Connecting and mapping the pool took {seconds(lambda: self.pull(1)) * 1e3:.1f} ms")
        for num_tokens in IPC_TOKENS:
            count = num_tokens // IPC_LAYOUT.page_size
            pull, limit = partial(self.pull, count), partial(self.plain_copy, count)
            compare(f"IPC, {num_tokens >> 10}k", pull, "a device copy", limit, repeats, count * PAGE_BYTES)
        self.node.wipe()
        self.pull(len(self.keys))
        assert all(self.node.has(self.keys, self.target))

    def close(self):
        self.node.close()
        self.holder.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--standby", action="store_const", const=True, help="in memory as a standby needs it")
    args = parser.parse_args()
    repeats = args.repeats
    print(f"{torch.cuda.get_device_name()}: {NUM_PAGES} pages, {TOTAL_BYTES / 1e9:.2f} GB")
    measure_cpu_tier(repeats, args.standby)
    torch.cuda.empty_cache()
    measure_tcp(repeats)
    torch.cuda.empty_cache()
    with closing(IpcPair(args.standby)) as pair:
        pair.measure(5 * repeats)


if __name__ == "__main__":
    main()
