"""Finds the ready workers that have a snapshot, and reads their files."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Iterable, Mapping
from dataclasses import dataclass

import grpc

from kvrelay_protos import weights_pb2 as pb
from kvrelay_protos.weights_pb2_grpc import WeightsServiceStub
from kvrelay_router.fleet.discovery import resolve
from kvrelay_rpc.credentials import ClusterCredentials, secret_metadata
from kvrelay_rpc.server import open_channel

logger = logging.getLogger(__name__)

ANSWER_S = 3.0


@dataclass(frozen=True, slots=True)
class Peer:
    address: str
    credentials: ClusterCredentials
    snapshot: str
    sizes: Mapping[str, int]  # of its files, by name
    weights_digest: str

    async def read(self, name: str) -> AsyncGenerator[bytes, None]:
        """Each read has a connection of its own, since clouds limit the rate of one."""
        request = pb.ReadWeightsRequest(snapshot=self.snapshot, name=name)
        async with open_channel(self.address, self.credentials.tls) as channel:
            call = WeightsServiceStub(channel).ReadWeights(
                request, metadata=secret_metadata(self.credentials.secret)
            )
            async for response in call:
                yield response.data


async def find_peers(names: Iterable[str], snapshot: str, credentials: ClusterCredentials) -> list[Peer]:
    """This worker's own address may be among them. It does not listen yet, so it is passed over."""
    addresses = {address for found in await asyncio.gather(*map(_look_up, names)) for address in found}
    answers = await asyncio.gather(*(_ask(address, snapshot, credentials) for address in addresses))
    return [peer for peer in answers if peer is not None]


def explain(error: grpc.aio.AioRpcError) -> str:
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return "it is not a worker, or its release serves no weights"
    return " ".join((error.details() or error.code().name).rpartition("last error: ")[2].split()).rstrip(".")


async def _look_up(name: str) -> set[str]:
    try:
        return await asyncio.wait_for(resolve(name), ANSWER_S)
    except (OSError, UnicodeError) as error:
        logger.warning("Could not look up %s (--weights-from): %s.", name, str(error) or "no answer")
        return set()


async def _ask(address: str, snapshot: str, credentials: ClusterCredentials) -> Peer | None:
    request, metadata = pb.ListWeightsRequest(snapshot=snapshot), secret_metadata(credentials.secret)
    try:
        async with open_channel(address, credentials.tls) as channel:
            listed = await WeightsServiceStub(channel).ListWeights(
                request, metadata=metadata, timeout=ANSWER_S
            )
    except grpc.aio.AioRpcError as error:
        logger.info("%s offers no weights: %s.", address, explain(error))
        return None
    return Peer(address, credentials, snapshot, dict(listed.sizes), listed.weights_digest)
