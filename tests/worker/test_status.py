"""What a worker says about its memory."""

import pytest

from kvrelay_core.kv_cache.layout import SlidingWindow
from kvrelay_core.request import Goal
from kvrelay_protos import worker_pb2 as pb
from kvrelay_router.fleet.worker import Outbox, RemoteWorker
from kvrelay_worker.status import status_of
from tests.core.rig import Rig, prompt


def test_kv_usage_is_at_most_one_when_pages_and_snapshots_are_all_in_use():
    rig = Rig(2, num_snapshots=2)
    for index, name in enumerate("ab"):
        rig.add(name, prompt(3, first=index), goal=Goal.HAND_OFF)
    rig.run()
    status = status_of([rig.scheduler], None)
    assert (status.pages_in_use, status.pages_total) == (4, 4)


@pytest.mark.parametrize(("length", "num_pages"), [(7, 4 * 2), (99, 25 + 3 * 3)])
def test_a_router_promises_a_pool_with_windows_as_many_sequences_as_it_holds(length, num_pages):
    rig = Rig(10 * num_pages, window=SlidingWindow(9, range(1, 4)), max_model_len=200)
    rig.add("first", prompt(length), 50)
    info = pb.WorkerInfo(capacity_tokens=40 * num_pages, max_num_seqs=100)
    worker = RemoteWorker("worker:1", info, status_of([rig.scheduler], None), Outbox())
    assert worker.load.capacity_tokens == 10 * (length + 1)
