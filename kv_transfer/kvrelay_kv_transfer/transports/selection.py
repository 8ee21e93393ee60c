"""Works out which transports a worker can offer."""

import logging
from collections.abc import Sequence

from torch import Tensor

from kvrelay_core.config import TransportName
from kvrelay_core.errors import StartupError
from kvrelay_kernels.regions import VirtualRegion
from kvrelay_kv_transfer.memory.cuda_driver import CudaDriver, CudaError
from kvrelay_kv_transfer.tiers.reader import PageReader
from kvrelay_kv_transfer.transports.base import StagingRing, Transport
from kvrelay_kv_transfer.transports.ipc import IpcTransport
from kvrelay_kv_transfer.transports.nccl import Nccl, NcclTransport
from kvrelay_kv_transfer.transports.tcp import TcpTransport

logger = logging.getLogger(__name__)

# Each ring has two slots, if its pages fit. They are large because every batch costs a round trip.
_OUTGOING_BYTES = 160 << 20
_INCOMING_BYTES = 80 << 20


def open_transports(
    allowed: Sequence[TransportName],
    reader: PageReader,
    pools: Sequence[Tensor],
    driver: CudaDriver | None,
    region: VirtualRegion | None = None,
) -> list[Transport]:
    available: list[Transport] = [TcpTransport(reader.buffers, reader.buffer_bytes)]
    largest = max(reader.sizes.values())
    if driver is not None and {"ipc", "nccl"} & set(allowed) and largest <= _OUTGOING_BYTES:
        try:
            outgoing = StagingRing(driver.allocate(_OUTGOING_BYTES), max(_OUTGOING_BYTES // 2, largest))
            available.append(IpcTransport(driver, outgoing, pools, region))
            if "nccl" in allowed and largest <= _INCOMING_BYTES:
                nccl = Nccl()
                incoming = StagingRing(driver.allocate(_INCOMING_BYTES), max(_INCOMING_BYTES // 2, largest))
                available.append(NcclTransport(nccl, driver, outgoing, incoming))
        except (CudaError, OSError) as error:
            logger.warning("KV can move only by %s: %s.", " or ".join(t.name for t in available), error)
    chosen = [transport for name in allowed for transport in available if transport.name == name]
    if not chosen:
        raise StartupError(
            f"KV cannot move by {' or '.join(allowed)} on this device with this model. Allow tcp as well."
        )
    return chosen
