"""What --cluster-tls costs each KV transport and a router's link, between two processes on loopback.

Run it from the repository's root, with openssl on PATH: python -m benchmarks.cluster_tls
On a GPU, add: --device cuda --transports tcp,ipc,nccl
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import threading
import time
from contextlib import closing
from pathlib import Path

import grpc
import uvloop

from kvrelay_core.errors import StartupError
from kvrelay_rpc.credentials import ClusterCredentials
from kvrelay_rpc.server import open_channel, start_server
from kvrelay_rpc.tls import ClusterTls
from testing.certificates import issue, make_authority
from testing.kv_nodes import Node, Remote, make_keys, nccl_on_one_card, qwen3_8b_layout

NUM_PAGES = 32  # a prompt of 2,048 tokens
LAYOUT = qwen3_8b_layout(NUM_PAGES + 8)
TOTAL_BYTES = NUM_PAGES * LAYOUT.groups[0].page_bytes
KEYS = make_keys(NUM_PAGES)
SOURCE, TARGET = (random.Random(seed).sample(range(1, LAYOUT.num_pages), NUM_PAGES) for seed in (0, 1))
MESSAGE, NUM_MESSAGES = bytes(512), 200  # about a step's tokens for 32 streams


class End:
    """One of the two processes. It has a connector with TLS and one without, so that they can take turns."""

    def __init__(self, certificates, device):
        self._certificates, self._device, self._nodes = certificates, device, {}

    def open(self, transport):
        """Returns why it cannot, if so."""
        for node in self._nodes.values():
            node.close()
        self._nodes = {}
        try:
            for mode in (None, "require"):
                options = {"transports": (transport,), "credentials": self._credentials(mode)}
                self._nodes[mode] = Node(LAYOUT, device=self._device, **options)
        except StartupError as error:
            return str(error)
        return None

    def publish(self):
        for node in self._nodes.values():
            node.publish(KEYS, SOURCE)
        return {mode: node.address for mode, node in self._nodes.items()}

    def pull(self, mode, address):
        """Seconds, or None if it failed."""
        started_s = time.perf_counter()
        sources = self._nodes[mode].load(KEYS, TARGET, address)
        return None if None in sources else time.perf_counter() - started_s

    def has_every_page(self):
        return all(all(node.has(KEYS, TARGET)) for node in self._nodes.values())

    def cpu_s(self):
        return time.process_time()

    def serve_echoes(self, modes):
        async def echo(requests, context):
            async for request in requests:
                await context.write(request)

        def register(server):
            methods = {"Echo": grpc.stream_stream_rpc_method_handler(echo)}
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Echo", methods)])

        loop = uvloop.new_event_loop()
        self._servers = {
            mode: loop.run_until_complete(start_server("127.0.0.1", 0, register, [], self._credentials(mode)))
            for mode in modes
        }
        threading.Thread(target=loop.run_forever, daemon=True).start()
        return {mode: server.port for mode, server in self._servers.items()}

    def _credentials(self, mode):
        return ClusterCredentials(tls=mode and ClusterTls(self._certificates, mode))


def measure_transport(transport, holder, puller, repeats):
    if refusal := holder.open(transport) or puller.open(transport):
        print(f"{transport}: {refusal}")
        return
    addresses = holder.publish()
    times_s, cpu_s = ({mode: [] for mode in addresses} for _ in range(2))
    for _ in range(repeats + 1):  # the first also connects
        for mode, address in addresses.items():
            before_s = holder.cpu_s() + puller.cpu_s()
            times_s[mode].append(puller.pull(mode, address))
            cpu_s[mode].append(holder.cpu_s() + puller.cpu_s() - before_s)
            assert times_s[mode][-1], f"a pull over {transport} failed"
    assert puller.has_every_page()
    clear_s = statistics.median(times_s[None][1:])
    for mode in addresses:
        own_s, core_s = (statistics.median(each[mode][1:]) for each in (times_s, cpu_s))
        print(
            f"{transport:<5}{'TLS' if mode else 'clear':<6}{own_s * 1e3:8.2f} ms, "
            f"{TOTAL_BYTES / own_s / 1e9:6.2f} GB/s, {clear_s / own_s:4.0%} of the clear rate, "
            f"{core_s / TOTAL_BYTES * 1e9:.2f} CPU-seconds a GB"
        )


async def measure_round_trips(ports, certificates, repeats):
    channels = {
        mode: open_channel(f"127.0.0.1:{port}", mode and ClusterTls(certificates, mode))
        for mode, port in ports.items()
    }
    calls = {mode: channel.stream_stream("/Echo/Echo")() for mode, channel in channels.items()}
    times_s = {mode: [] for mode in ports}
    for _ in range(repeats * NUM_MESSAGES):
        for mode, call in calls.items():
            started_s = time.perf_counter()
            await call.write(MESSAGE)
            assert await call.read() == MESSAGE
            times_s[mode].append(time.perf_counter() - started_s)
    await asyncio.gather(*(channel.close() for channel in channels.values()))
    for mode, times in times_s.items():
        print(f"gRPC {mode or 'clear':<8}{statistics.median(times) * 1e6:5.0f} us a round trip")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--transports", default="tcp")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    print(f"{arguments.device}: {NUM_PAGES} scattered Qwen3-8B pages, {TOTAL_BYTES / 1e9:.2f} GB")
    with tempfile.TemporaryDirectory() as scratch:
        certificates = issue(make_authority(Path(scratch, "ca")), Path(scratch, "tls"))
        holder, puller = (
            Remote(End, certificates, arguments.device, env=nccl_on_one_card(name))
            for name in ("holder", "puller")
        )
        with closing(holder), closing(puller):
            ports = holder.serve_echoes([None, "accept", "prefer", "require"])
            uvloop.run(measure_round_trips(ports, certificates, arguments.repeats))
            for transport in arguments.transports.split(","):
                measure_transport(transport, holder, puller, arguments.repeats)


if __name__ == "__main__":
    main()
