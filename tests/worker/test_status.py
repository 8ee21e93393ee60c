"""What a worker says about its memory."""

from kvrelay_core.request import Goal
from kvrelay_worker.status import status_of
from tests.core.rig import Rig, prompt


def test_kv_usage_is_at_most_one_when_pages_and_snapshots_are_all_in_use():
    rig = Rig(2, num_snapshots=2)
    for index, name in enumerate("ab"):
        rig.add(name, prompt(3, first=index), goal=Goal.HAND_OFF)
    rig.run()
    status = status_of([rig.scheduler], None)
    assert (status.pages_in_use, status.pages_total) == (4, 4)
