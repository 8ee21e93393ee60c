"""Real workers that hand KV off over a chosen transport, for tests and benchmarks."""

import itertools
import time
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

from kvrelay_cli.supervisor.ports import reserve_port
from testing.checkpoints import random_prompt
from testing.kv_nodes import nccl_on_one_card, wait_until


class MeteredWorker:
    def __init__(self, cluster, role, *flags):
        self._metrics_port = reserve_port(cluster.host, cluster)
        env = nccl_on_one_card(f"machine-{self._metrics_port}")
        self.process = cluster.worker(role, "--metrics-port", self._metrics_port, *flags, env=env)
        self.address = self.process.address

    def metric(self, name, prefix="kvrelay_kv_", **labels):
        """The sum of the samples that have these labels."""
        with urllib.request.urlopen(f"http://127.0.0.1:{self._metrics_port}/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        return sum(
            sample.value
            for family in families
            for sample in family.samples
            if sample.name == prefix + name and labels.items() <= sample.labels.items()
        )

    def received_bytes(self, route):
        return self.metric("bytes_total", route=route, direction="in")


def transport_flags(route):
    return "--kv-transports", ",".join(dict.fromkeys([route, "tcp"]))


def warm_up(server, decode, route):
    """Send short prompts until one's KV comes by this route: NCCL connects in the background."""

    def hand_off():
        before = decode.received_bytes(route)
        server.complete(random_prompt(100), max_tokens=2, ignore_eos=True, cache_salt=str(time.time_ns()))
        time.sleep(0.1)
        return decode.received_bytes(route) > before

    decode.process.wait_ready()  # this says why, if it has exited
    wait_until(hand_off)


def gaps_s(events):
    """The times between the events of a stream that carry tokens."""
    times_s = (time.perf_counter() for event in events if any(c.get("token_ids") for c in event["choices"]))
    return (later - earlier for earlier, later in itertools.pairwise(times_s))
