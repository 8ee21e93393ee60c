"""`kvrelay drain`: asks a worker to hand its sequences over and exit."""

import asyncio

import grpc

from kvrelay_cli.supervisor.drain_socket import drain_through_supervisor
from kvrelay_cli.supervisor.ports import is_listening
from kvrelay_core.errors import StartupError
from kvrelay_protos import worker_pb2, worker_pb2_grpc
from kvrelay_rpc.addresses import split_address
from kvrelay_rpc.credentials import ClusterCredentials, secret_metadata
from kvrelay_rpc.server import open_channel

_CALL_TIMEOUT_S = 10.0
_POLL_S = 0.1


async def drain_worker(address: str, credentials: ClusterCredentials, wait_s: float) -> None:
    try:
        host, port = split_address(address)
    except ValueError as error:
        raise StartupError(str(error)) from None
    if credentials.secret or not await asyncio.to_thread(drain_through_supervisor, host, port):
        await _call_drain(address, credentials)
    print(f"{address} is draining.", flush=True)
    if not wait_s:
        return
    try:
        async with asyncio.timeout(wait_s):
            while await asyncio.to_thread(is_listening, host, port):  # noqa: ASYNC110
                await asyncio.sleep(_POLL_S)
    except TimeoutError:
        raise StartupError(f"{address} is still draining after {wait_s:g} s. Raise --wait.") from None
    print(f"{address} has stopped.")


async def _call_drain(address: str, credentials: ClusterCredentials) -> None:
    async with open_channel(address, credentials.tls) as channel:
        try:
            await worker_pb2_grpc.WorkerServiceStub(channel).Drain(
                worker_pb2.DrainRequest(),
                metadata=secret_metadata(credentials.secret),
                timeout=_CALL_TIMEOUT_S,
            )
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                raise StartupError(
                    f"{address} wants the cluster secret. Set KVRELAY_CLUSTER_SECRET to the one that it was "
                    "started with, or send SIGTERM to its pid, which drains it too."
                ) from None
            raise StartupError(
                f"No worker answered at {address} ({error.code().name}). GET /admin/workers on a router "
                "lists their addresses. If it has --cluster-tls, give that here too."
            ) from None
