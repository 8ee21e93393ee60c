"""Works out which transports a worker can offer."""

import logging
from collections.abc import Sequence

from torch import Tensor

from kvrelay_core.config import TransportName
from kvrelay_core.errors import StartupError
from kvrelay_kv_transfer.memory.cuda_driver import CudaDriver, CudaError
from kvrelay_kv_transfer.network.ipc import IpcTransport
from kvrelay_kv_transfer.network.nccl import NcclTransport
from kvrelay_kv_transfer.network.nccl_library import Nccl
from kvrelay_kv_transfer.network.ring import Ring
from kvrelay_kv_transfer.network.tcp import TcpTransport
from kvrelay_kv_transfer.network.transport import Transport
from kvrelay_kv_transfer.tiers.reader import PageReader

logger = logging.getLogger(__name__)

# Each ring has two slots, if its pages fit. They are large because every chunk costs a round trip.
_OUTGOING_BYTES = 160 << 20
_INCOMING_BYTES = 80 << 20


def open_transports(
    allowed: Sequence[TransportName], reader: PageReader, pools: Sequence[Tensor], driver: CudaDriver | None
) -> list[Transport]:
    available: list[Transport] = [TcpTransport(reader.buffers, reader.buffer_bytes)]
    largest = reader.sizes.largest
    if driver is not None and {"ipc", "nccl"} & set(allowed) and largest <= _OUTGOING_BYTES:
        try:
            outgoing = Ring(driver.allocate(_OUTGOING_BYTES), max(_OUTGOING_BYTES // 2, largest))
            available.append(IpcTransport(driver, outgoing, pools))
            if "nccl" in allowed and largest <= _INCOMING_BYTES:
                nccl = Nccl()
                incoming = Ring(driver.allocate(_INCOMING_BYTES), max(_INCOMING_BYTES // 2, largest))
                available.append(NcclTransport(nccl, driver, outgoing, incoming))
        except (CudaError, OSError) as error:
            logger.warning("KV can move only by %s: %s.", " or ".join(t.name for t in available), error)
    chosen = [transport for name in allowed for transport in available if transport.name == name]
    if not chosen:
        raise StartupError(
            f"KV cannot move by {' or '.join(allowed)} on this device with this model. Allow tcp as well."
        )
    return chosen
