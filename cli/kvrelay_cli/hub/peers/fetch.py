"""Chooses between the Hub and the peers by measuring them, and copies from a peer for as long as it wins."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import grpc

from kvrelay_cli.hub.download import PARALLEL_DOWNLOADS, HubFile, Repository
from kvrelay_cli.hub.peers.peer import Peer, explain, find_peers
from kvrelay_cli.hub.peers.rates import Meter, SlowError, in_mb, measure
from kvrelay_cli.hub.peers.staging import DamagedError, Staging, staging_folder
from kvrelay_core.model_files import snapshot_name
from kvrelay_rpc.credentials import ClusterCredentials

logger = logging.getLogger(__name__)

HUB_SAMPLE_S, PEER_SAMPLE_S = 2.0, 1.0
_MAX_PEERS = 4  # drawn at random, so that workers that start together spread out
_HUB_ANSWERS_S = 10.0
_HUB_THREADS = 16


async def fetch_weights(
    repository: Repository, names: Iterable[str], credentials: ClusterCredentials, *, hub_has_failed: bool
) -> None:
    """Adds to the repository's folder whatever peers sent that is verified, which may be nothing."""
    snapshot = snapshot_name(repository.folder)
    assert snapshot is not None
    with staging_folder(repository.folder) as folder:
        if repository.has_weights():  # from a worker that shares the cache
            return
        peers = await find_peers(names, snapshot, credentials)
        peers = [peer for peer in peers if repository.could_be_weights(peer.sizes)]
        if not peers:
            logger.info("No peer of --weights-from has these weights.")
            return
        peers = random.sample(peers, min(len(peers), _MAX_PEERS))
        on_hub = await _describe(repository, {name for peer in peers for name in peer.sizes})
        hub_rate = 0.0 if hub_has_failed else await _measure_hub(repository, on_hub)
        staging = Staging(folder, repository.folder, on_hub)
        try:
            for peer, next_rate in await _rank(peers):
                if await _try_peer(peer, staging, on_hub, max(hub_rate, next_rate)):
                    return
        finally:
            staging.publish()


async def _describe(repository: Repository, names: Iterable[str]) -> dict[str, HubFile]:
    """Those that the Hub tells of in time."""
    loop, pool = asyncio.get_running_loop(), ThreadPoolExecutor(_HUB_THREADS)
    asked = {name: loop.run_in_executor(pool, repository.describe, name) for name in names}
    await asyncio.wait(asked.values(), timeout=_HUB_ANSWERS_S)
    described = {name: file for name, answer in asked.items() if answer.done() and (file := answer.result())}
    pool.shutdown(wait=False, cancel_futures=True)
    return described


async def _measure_hub(repository: Repository, on_hub: Mapping[str, HubFile]) -> float:
    if not on_hub:
        return 0.0
    name = max(on_hub, key=lambda name: on_hub[name].size_bytes)
    size_bytes = on_hub[name].size_bytes
    loop, pool = asyncio.get_running_loop(), ThreadPoolExecutor(PARALLEL_DOWNLOADS)
    deadline_s, step = time.monotonic() + HUB_SAMPLE_S, size_bytes // PARALLEL_DOWNLOADS + 1

    def read(start: int, meter: Meter) -> None:
        with contextlib.closing(repository.read(name, range(start, min(start + step, size_bytes)))) as chunks:
            for data in chunks:
                meter.num_bytes += len(data)
                if time.monotonic() > deadline_s:
                    return

    rate = await measure(
        lambda meter: [loop.run_in_executor(pool, read, at, meter) for at in range(0, size_bytes, step)],
        HUB_SAMPLE_S,
    )
    pool.shutdown(wait=False)
    logger.info("The Hub sends the weights at %s.", in_mb(rate))
    return rate


async def _rank(peers: Sequence[Peer]) -> list[tuple[Peer, float]]:
    """The fastest first, each with the rate of the next. They are measured at once, which understates it."""

    async def read(peer: Peer, meter: Meter) -> None:
        async with contextlib.aclosing(peer.read(max(peer.sizes, key=peer.sizes.__getitem__))) as chunks:
            async for data in chunks:
                meter.num_bytes += len(data)

    async def rate_of(peer: Peer) -> tuple[float, Peer]:
        return await measure(lambda meter: [read(peer, meter)], PEER_SAMPLE_S), peer

    if len(peers) == 1:
        return [(peers[0], 0.0)]
    rates, ranked = zip(
        *sorted(await asyncio.gather(*map(rate_of, peers)), key=lambda pair: -pair[0]), strict=True
    )
    return list(zip(ranked, [*rates[1:], 0.0], strict=True))


async def _try_peer(peer: Peer, staging: Staging, on_hub: Mapping[str, HubFile], rival_rate: float) -> bool:
    started_s, meter = time.monotonic(), Meter()
    try:
        if any(on_hub[name].size_bytes != peer.sizes[name] for name in on_hub.keys() & peer.sizes):
            raise DamagedError("its files do not have the Hub's sizes")
        logger.info("Fetching the weights from %s", peer.address)
        await _copy(peer, staging, meter, rival_rate)
        rate = meter.num_bytes / (time.monotonic() - started_s)
        staging.verify(peer.weights_digest)
    except (grpc.aio.AioRpcError, DamagedError, SlowError) as error:
        why = explain(error) if isinstance(error, grpc.aio.AioRpcError) else error
        logger.warning("Gave up on the weights of %s: %s.", peer.address, why)
        return False
    logger.info("Fetched the weights from %s at %s. They match its fingerprint.", peer.address, in_mb(rate))
    return True


async def _copy(peer: Peer, staging: Staging, meter: Meter, rival_rate: float) -> None:
    names = staging.begin(sorted(peer.sizes))
    queue = iter(names)
    try:
        async with asyncio.TaskGroup() as tasks:
            watch = tasks.create_task(meter.watch(sum(peer.sizes[name] for name in names), rival_rate))
            copies = [_copy_files(peer, queue, staging, meter) for _ in range(PARALLEL_DOWNLOADS)]
            await asyncio.wait(map(tasks.create_task, copies))
            watch.cancel()
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


async def _copy_files(peer: Peer, names: Iterator[str], staging: Staging, meter: Meter) -> None:
    async def on_disk(action: Callable[..., None], *arguments: bytes) -> None:
        with meter.writing():
            await asyncio.get_running_loop().run_in_executor(thread, action, *arguments)

    for name in names:
        # Leaving the pool waits for its thread, so nothing writes to a file that was given up.
        with (
            contextlib.closing(staging.create(name, peer.sizes[name])) as file,
            ThreadPoolExecutor(1) as thread,
        ):
            async with contextlib.aclosing(peer.read(name)) as chunks:
                async for data in chunks:
                    meter.num_bytes += len(data)
                    await on_disk(file.write, data)
            await on_disk(file.finish)
        meter.kept_bytes += peer.sizes[name] * staging.complete(name)
