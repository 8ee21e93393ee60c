"""The properties of a GPU by which launchers choose kernels and tiles."""

import logging
from dataclasses import dataclass
from functools import cache

import triton
from triton.runtime import driver

logger = logging.getLogger(__name__)

# Gluon is experimental, and changes between releases. A test compiles the kernels with each of these.
GLUON_RELEASES = ("3.6", "3.7", "3.8", "3.9")


@dataclass(frozen=True, slots=True)
class Card:
    capability: int  # 90 for sm_90
    num_sms: int
    shared_memory_bytes: int  # the most that one program may use

    @property
    def runs_gluon(self) -> bool:
        """Whether the kernels that are written for Hopper can be used."""
        return self.capability == 90 and _has_known_gluon(triton.__version__)

    @property
    def suits_portable_fp8(self) -> bool:
        """Whether plain Triton multiplies FP8 in blocks well, as it does where sums stay in registers.

        On sm_90 it was slower than dequantising for cuBLAS, and on sm_100 each block's sums would have to
        come out of tensor memory.
        """
        return self.capability == 89 or self.capability >= 120


# The interpreter has no card. This one has none of the features that only hardware can run.
_INTERPRETER = Card(capability=80, num_sms=4, shared_memory_bytes=166_912)


def current_card() -> Card:
    """The card that a launch from this thread would compile for."""
    if triton.knobs.runtime.interpret:
        return _INTERPRETER
    return _describe(driver.active, driver.active.get_current_device())


@cache
def _has_known_gluon(version: str) -> bool:
    known = ".".join(version.split(".")[:2]) in GLUON_RELEASES
    if not known:
        logger.warning(
            "The Hopper kernels are off, because they are not known to compile with Triton %s. Prompts, "
            "latent attention, experts and quantised models run on slower kernels. To turn them on, install "
            "a torch that comes with Triton %s to %s.",
            *(version, GLUON_RELEASES[0], GLUON_RELEASES[-1]),
        )
    return known


@cache
def _describe(active_driver: "triton.backends.DriverBase", device: int) -> Card:
    properties = active_driver.utils.get_device_properties(device)
    return Card(
        capability=active_driver.get_current_target().arch,
        num_sms=properties["multiprocessor_count"],
        shared_memory_bytes=properties["max_shared_mem"],
    )
