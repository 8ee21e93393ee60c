"""A rival router that outranks the real ones, and gives the workers roles at random."""

import asyncio
import contextlib
import random
from collections.abc import Sequence
from typing import NoReturn

import grpc

from kvrelay_protos import worker_pb2 as pb
from kvrelay_protos.worker_pb2_grpc import WorkerServiceStub
from kvrelay_rpc.credentials import secret_metadata
from kvrelay_rpc.server import open_channel

_ID = "0"  # lower than any real router's
_ROLES = ([pb.ROLE_PREFILL], [pb.ROLE_DECODE], [pb.ROLE_PREFILL, pb.ROLE_DECODE])
_SHUFFLES_IN_A_SPELL = 4
_BETWEEN_SHUFFLES_S = 1.0
_BETWEEN_SPELLS_S = 7.0  # in which a real router takes over again
_TIMEOUT_S = 2.0


async def shuffle_roles(addresses: Sequence[str], secret: str, seed: int) -> NoReturn:
    """A real router changes roles too seldom for a short run, and never leaves a fleet without a decoder."""
    rng = random.Random(seed)
    while True:
        for _ in range(_SHUFFLES_IN_A_SPELL):
            await asyncio.gather(*(_assign(address, secret, rng.choice(_ROLES)) for address in addresses))
            await asyncio.sleep(_BETWEEN_SHUFFLES_S)
        await asyncio.sleep(_BETWEEN_SPELLS_S)


async def _assign(address: str, secret: str, roles: list["pb.Role.ValueType"]) -> None:
    assignment = pb.RoleAssignment(router_id=_ID, roles=roles, ttft_s=2.0, tpot_s=0.1)
    with contextlib.suppress(grpc.RpcError, asyncio.InvalidStateError):  # it may be dead or frozen
        async with open_channel(address) as channel:
            call = WorkerServiceStub(channel).Session(metadata=secret_metadata(secret), timeout=_TIMEOUT_S)
            for _ in range(2):  # the first only takes over
                await call.write(pb.SessionRequest(router_boot_id=_ID, assignment=assignment))
            async for response in call:
                if response.status.roles == roles:
                    break
