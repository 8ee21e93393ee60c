"""Builds a worker's connector from real memory, files and sockets."""

import time
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from kvrelay_core.config import TransferConfig
from kvrelay_core.errors import StartupError
from kvrelay_core.layout import CacheLayout
from kvrelay_kv_transfer import metrics
from kvrelay_kv_transfer.connector import TieredConnector
from kvrelay_kv_transfer.memory.cuda_driver import CudaDriver
from kvrelay_kv_transfer.memory.host_memory import HostMemory
from kvrelay_kv_transfer.memory.limits import cpu_tier_bytes, memory_limit_bytes
from kvrelay_kv_transfer.memory.mover import CpuMover, Mover
from kvrelay_kv_transfer.memory.records import RecordSizes, describe_records
from kvrelay_kv_transfer.network.connection import PullSettings
from kvrelay_kv_transfer.network.handshake import Identity
from kvrelay_kv_transfer.network.offer import open_transports
from kvrelay_kv_transfer.network.puller import PagePuller
from kvrelay_kv_transfer.network.server import PageServer, listen
from kvrelay_kv_transfer.tiers.disk import DiskCopier
from kvrelay_kv_transfer.tiers.disk_folder import DiskFolder
from kvrelay_kv_transfer.tiers.disk_format import DiskFormat
from kvrelay_kv_transfer.tiers.host import HostCopier
from kvrelay_kv_transfer.tiers.reader import PageReader
from kvrelay_rpc.credentials import ClusterCredentials

_CLOSE_POLL_S = 0.005
_CLOSE_GRACE_S = 1.0  # for threads to leave the device alone, after their copies have been cancelled


class KVConnector(TieredConnector):
    """The connector, with the threads and sockets that it runs on."""

    def __init__(
        self,
        host: HostCopier | None,
        disk: DiskCopier | None,
        puller: PagePuller,
        server: PageServer,
        timeout_s: float,
        compute_s_per_page: Callable[[], float | None],
        wake: Callable[[], None],
    ) -> None:
        super().__init__(
            host=host,
            disk=disk,
            puller=puller,
            server=server,
            timeout_s=timeout_s,
            compute_s_per_page=compute_s_per_page,
            clock=time.monotonic,
            wake=wake,
        )
        self.port = server.port
        # For each lower tier, by name: the bytes that it holds, and those that it can hold.
        self.tier_usage: dict[str, Callable[[], tuple[int, int]]] = {}
        self.disk_journal = disk.journal if disk else None
        self._parts = host, disk, puller, server

    def close(self, timeout_s: float) -> None:
        """Block until what was stored is on disk, or the time is up, and then stop everything."""
        host, disk, puller, server = self._parts
        deadline_s = time.monotonic() + timeout_s
        threads = server.close()
        if disk is not None:
            self._wait_for_copies(deadline_s)
            disk.close(max(0.0, deadline_s - time.monotonic()))
        self._copies.cancel_all()
        deadline_s = time.monotonic() + _CLOSE_GRACE_S
        self._wait_for_copies(deadline_s)
        if host is not None:
            host.close()
        for thread in [*threads, *puller.close()]:
            thread.join(max(0.0, deadline_s - time.monotonic()))

    def _wait_for_copies(self, deadline_s: float) -> None:
        while self.num_copies and time.monotonic() < deadline_s:
            time.sleep(_CLOSE_POLL_S)
            self.poll()


def open_connector(
    config: TransferConfig,
    layout: CacheLayout,
    pools: Sequence[Tensor],
    *,
    fingerprint: str,
    pairing: Mapping[str, str],
    credentials: ClusterCredentials,
    host: str,
    port: int,
    wake: Callable[[], None],
    compute_s_per_page: Callable[[], float | None],
) -> KVConnector:
    """Start serving pages on `host` and `port`.

    `pools` has a contiguous tensor for each of the layout's groups. A peer must have the same `pairing`
    settings and fingerprint. `wake` is called, from any thread, whenever `poll` has news.
    """
    sizes, records = RecordSizes(layout), describe_records(layout)
    driver = CudaDriver(pools[0].device) if pools[0].is_cuda else None
    folder = _open_folder(config, sizes, {**records, "fingerprint": fingerprint})
    mover = _open_mover(config, layout, pools, driver)
    listener = listen(host, port)
    memory = _open_memory(config, layout, pools, driver)
    reader = PageReader(mover, sizes, memory, folder)
    transports = open_transports(config.transports, reader, driver)
    identity = Identity({**pairing, **records, "the model's fingerprint": fingerprint}, credentials)
    connector = KVConnector(
        HostCopier(memory, mover, sizes, wake) if memory else None,
        DiskCopier(folder, reader, config.timeout_s, wake) if folder else None,
        PagePuller(PullSettings(identity, transports, mover, sizes, config.timeout_s), wake),
        PageServer(listener, identity, transports, reader, config.timeout_s, wake),
        config.timeout_s,
        compute_s_per_page,
        wake,
    )
    if memory is not None:
        tokens, snapshots = connector.host_indexes
        connector.tier_usage["cpu"] = lambda: (
            tokens.num_pages * sizes.of(False) + snapshots.num_pages * sizes.of(True),
            memory.usable_bytes,
        )
    if folder is not None:
        connector.tier_usage["disk"] = lambda: (folder.size_bytes, config.disk_cache_bytes)
    for tier, usage in connector.tier_usage.items():
        metrics.export_tier(tier, usage)
    return connector


def _open_mover(
    config: TransferConfig, layout: CacheLayout, pools: Sequence[Tensor], driver: CudaDriver | None
) -> Mover:
    if driver is None:
        return CpuMover(layout, pools, checksums=config.checksums)
    from kvrelay_kv_transfer.memory.cuda_mover import CudaMover  # it needs Triton

    return CudaMover(driver, layout, pools, checksums=config.checksums)


def _open_memory(
    config: TransferConfig, layout: CacheLayout, pools: Sequence[Tensor], driver: CudaDriver | None
) -> HostMemory | None:
    pool_bytes = 0 if driver else sum(pool.nbytes for pool in pools)
    size_bytes = cpu_tier_bytes(config.cpu_cache_bytes, memory_limit_bytes(), pool_bytes_on_host=pool_bytes)
    memory = HostMemory(layout, size_bytes, driver)
    if config.cpu_cache_bytes and not memory.num_slots:
        raise StartupError(
            f"--cpu-cache-size is {size_bytes:,} bytes, which holds no page of "
            f"{RecordSizes(layout).of(False):,}. Raise it, or give 0 for no CPU tier."
        )
    return memory if memory.num_slots else None


def _open_folder(
    config: TransferConfig, sizes: RecordSizes, settings: Mapping[str, str]
) -> DiskFolder | None:
    if config.disk_cache is None:
        return None
    if config.disk_cache_bytes <= sizes.largest:
        raise StartupError(
            f"--disk-cache-size is {config.disk_cache_bytes:,} bytes, which holds no page of "
            f"{sizes.largest:,}. Raise it, or leave out --disk-cache."
        )
    return DiskFolder(config.disk_cache, config.disk_cache_bytes, DiskFormat(settings))
