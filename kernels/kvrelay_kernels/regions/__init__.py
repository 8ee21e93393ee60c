"""Memory that outlives the process that uses it, because an owner holds its descriptors."""

from kvrelay_kernels.regions.kept import KeptMemory, Region
from kvrelay_kernels.regions.virtual import GRANULE_BYTES, VirtualRange, VirtualRegion, why_unshareable

__all__ = ["GRANULE_BYTES", "KeptMemory", "Region", "VirtualRange", "VirtualRegion", "why_unshareable"]
