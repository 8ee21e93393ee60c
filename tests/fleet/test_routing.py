from dataclasses import dataclass

from kvrelay_core.request import Role
from kvrelay_router.fleet.affinity import AffinityIndex
from kvrelay_router.fleet.routing import Demand, Load, cheapest_to_decode, cheapest_to_prefill


@dataclass
class Simulated:
    boot_id: str
    load: Load


def worker(boot_id, **load):
    return Simulated(boot_id, Load(capacity_tokens=100_000, max_num_seqs=64, **load))


def test_a_cached_prefix_is_worth_a_queue_of_its_own_length():
    demand = Demand(3000, {"warm": 2000})
    assert (
        cheapest_to_prefill([worker("cold"), worker("warm", backlog_tokens=1900)], demand).boot_id == "warm"
    )
    assert (
        cheapest_to_prefill([worker("cold"), worker("warm", backlog_tokens=2100)], demand).boot_id == "cold"
    )


def test_the_sequences_of_other_routers_count():
    workers = [worker("shared", foreign_sequences=9), worker("ours", own_sequences=3)]
    assert cheapest_to_decode(workers, Demand(100, {})).boot_id == "ours"


def test_affinity_finds_all_but_a_sliver_of_a_common_prefix():
    index, history = AffinityIndex(), list(range(100_000))
    index.record(Role.DECODE, "author", "", history)
    for length in (16, 1000, 5000, 99_999):
        found = index.lookup("", [*history[:length], *[0] * 5000])["author"]
        assert length - max(16, length / 32) < found <= length
    assert index.lookup("", [1, *history[1:]]) == {}


def test_affinity_forgets_the_oldest():
    index = AffinityIndex(entries_per_generation=10)
    for number in range(100):
        index.record(Role.DECODE, "author", "", [number] * 16)
    assert [number for number in range(100) if index.lookup("", [number] * 16)] == list(range(80, 100))
