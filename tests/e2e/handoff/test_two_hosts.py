"""Prefill on one host, and decode, the router and the client on another, with a bad link between."""

import math

import pytest

from testing.namespaces import two_hosts
from testing.servers import Cluster
from testing.traffic import assert_greedy_at_once, counting
from tests.e2e.handoff.deployment import PAGE_BYTES, Deployment, fresh_prompt, proxied_worker, worker_flags

FLAGS = worker_flags(4096, "--cpu-cache-size=0", "--kv-timeout=3")


@pytest.fixture(scope="module")
def hosts():
    with two_hosts() as hosts:
        yield hosts


@pytest.fixture(scope="module")
def far(hosts):
    return hosts[0]


@pytest.fixture(scope="module")
def spread_pair(hosts, checkpoint, oracle):
    far, near = hosts
    with Cluster(checkpoint(), host=far.ip) as there, Cluster(checkpoint(), host=near.ip) as here:
        here.secret = there.secret
        with far.entered():
            prefill, link = proxied_worker(there, "prefill", *FLAGS)
        with near.entered():
            decode = here.worker("decode", *FLAGS)
            here.host = "127.0.0.1"  # /admin is open to loopback
            server = here.router(prefill, decode)
        yield Deployment(server, oracle(checkpoint()), prefill, decode, link)


@pytest.fixture
def pair(spread_pair, hosts):
    with hosts[1].entered():
        spread_pair.server.wait_ready()
        with spread_pair.checked():
            yield spread_pair


def run_load(pair):
    """Returns how many tokens decode was sent, and how many it had to compute, of the prompts' 1,260."""
    with counting(pair.server) as growth:
        prompts = [fresh_prompt(length) for length in (10, 150, 400, 700)]
        assert_greedy_at_once(pair.server, pair.oracle, prompts, max_tokens=12)
    return growth["decode", "received_tokens"], growth["decode", "prefilled_tokens"]


def test_kv_crosses_a_slow_link(pair, far):
    with far.shaped("tbf rate 8mbit burst 16kb latency 50ms"):
        assert run_load(pair) == (1260, 0)


@pytest.mark.parametrize("kind", ["cut", "flip"])
def test_a_passing_fault_costs_only_a_retry(pair, kind):
    with pair.link.fault(kind, after_bytes=10 * PAGE_BYTES):
        assert run_load(pair) == (1260, 0)


@pytest.mark.parametrize("after_bytes", [70, PAGE_BYTES // 2], ids=["in frames", "in pages"])
@pytest.mark.parametrize("kind", ["cut", "flip"])
def test_a_lasting_fault_costs_only_a_recompute(pair, kind, after_bytes):
    """The proxy damages bytes behind TCP's checksum, as a bad card or middlebox does."""
    with pair.link.fault(kind, after_bytes=after_bytes, times=math.inf):
        received, computed = run_load(pair)
    assert computed > 0
    assert received + computed >= 1260


def test_a_stall_shorter_than_every_timeout_costs_nothing(pair, far):
    with counting(pair.server) as growth:
        with pair.link.fault("stall", after_bytes=2 * PAGE_BYTES) as stall:
            stream = pair.begin(fresh_prompt(200), 12)
            pair.server.wait_for(lambda: stall.num_strikes, "the transfer to begin")
            with far.unplugged():
                stall.over.set()  # the rest is sent into the void, and TCP must repeat it
                pair.server.wait_for(lambda: far.is_waiting_to_resend(pair.link.port), "packets to be lost")
        pair.finish(stream)
    assert (growth["decode", "received_tokens"], growth["decode", "prefilled_tokens"]) == (200, 0)


def test_a_cable_pulled_during_a_transfer_loses_no_request(pair, far):
    with counting(pair.server) as growth:
        with pair.link.fault("stall", after_bytes=2 * PAGE_BYTES) as stall:
            stream = pair.begin(fresh_prompt(200), 12)
            pair.server.wait_for(lambda: stall.num_strikes, "the transfer to begin")
            with far.unplugged():
                stall.over.set()
                late = pair.begin(fresh_prompt(100), 12)  # sent to prefill, before that is missed
                pair.finish(stream)
                pair.finish(late)
                pair.wait_for_lane("prefill", lambda lane: lane["state"] == "down", "be missed")
        pair.server.wait_ready()
    assert growth["decode", "prefilled_tokens"] >= 300
    assert run_load(pair) == (1260, 0)
