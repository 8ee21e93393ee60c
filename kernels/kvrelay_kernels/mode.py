"""The sets of kernels that a worker can run. Each family of kernels has a `select` that takes one."""

from enum import StrEnum


class KernelMode(StrEnum):
    REFERENCE = "reference"  # plain torch, which is the CPU path
    REFERENCE_DETERMINISTIC = "reference-deterministic"
    FAST = "fast"
    DETERMINISTIC = "deterministic"

    @property
    def uses_triton(self) -> bool:
        return self in (KernelMode.FAST, KernelMode.DETERMINISTIC)

    @property
    def batch_invariant(self) -> bool:
        """A token's result is the same, bit for bit, whatever else is in its step and however it is cut."""
        return self in (KernelMode.REFERENCE_DETERMINISTIC, KernelMode.DETERMINISTIC)
