"""The facts about a GPU that launchers choose their tiles by."""

from dataclasses import dataclass
from functools import cache

import triton
from triton.runtime import driver


@dataclass(frozen=True, slots=True)
class Card:
    capability: int  # 90 for sm_90
    num_sms: int
    shared_memory_bytes: int  # the most that one program may use


# The interpreter has no card. This one has none of the features that only hardware can run.
_INTERPRETER = Card(capability=80, num_sms=4, shared_memory_bytes=166_912)


def current_card() -> Card:
    """The card that a launch from this thread would compile for."""
    if triton.knobs.runtime.interpret:
        return _INTERPRETER
    return _describe(driver.active, driver.active.get_current_device())


@cache
def _describe(active_driver: "triton.backends.DriverBase", device: int) -> Card:
    properties = active_driver.utils.get_device_properties(device)
    return Card(
        capability=active_driver.get_current_target().arch,
        num_sms=properties["multiprocessor_count"],
        shared_memory_bytes=properties["max_shared_mem"],
    )
