"""gRPC servers and channels, set up the same way in every role."""

from collections.abc import Callable, Sequence

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from kvrelay_core.errors import StartupError
from kvrelay_rpc.addresses import join_address

MAX_MESSAGE_BYTES = 256 << 20

_MESSAGE_OPTIONS = (
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
)
_SERVER_OPTIONS = (
    *_MESSAGE_OPTIONS,
    # By default two servers may bind one port, and each then gets some of the other's calls.
    ("grpc.so_reuseport", 0),
    # Clients may ping as often as once a second to learn that this process has frozen.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
)
_CHANNEL_OPTIONS = (
    *_MESSAGE_OPTIONS,
    # Traffic inside the fleet must not follow http_proxy.
    ("grpc.enable_http_proxy", 0),
    # A new channel gets a new connection, rather than a shared one that is dead or backing off.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
)


class RpcServer:
    """A running server with the standard health and reflection services."""

    def __init__(self, server: grpc.aio.Server, port: int, service_names: Sequence[str]) -> None:
        self.port = port
        self._server = server
        self._service_names = ("", *service_names)  # "" is the server as a whole
        self._health = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        reflection.enable_server_reflection(
            (*service_names, health.SERVICE_NAME, reflection.SERVICE_NAME), server
        )

    async def set_serving(self, serving: bool) -> None:
        statuses = health_pb2.HealthCheckResponse
        for name in self._service_names:
            await self._health.set(name, statuses.SERVING if serving else statuses.NOT_SERVING)

    async def stop(self, grace_s: float) -> None:
        """Refuse new calls, and cancel those that are still running after `grace_s`."""
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace_s)


async def start_server(
    host: str, port: int, register: Callable[[grpc.aio.Server], None], service_names: Sequence[str]
) -> RpcServer:
    """Listen, as yet not serving. `register` adds the role's servicers. Port 0 takes a free port."""
    server = grpc.aio.server(options=_SERVER_OPTIONS)
    register(server)
    address = join_address(host, port)
    try:
        bound_port = server.add_insecure_port(address)
    except RuntimeError as error:
        raise StartupError(
            f"Cannot listen for gRPC on {address}: the port is taken, or the host is not this machine's. "
            "Stop what uses the port, or choose another."
        ) from error
    rpc_server = RpcServer(server, bound_port, service_names)
    await rpc_server.set_serving(False)
    await server.start()
    return rpc_server


def open_channel(address: str) -> grpc.aio.Channel:
    # The scheme is explicit, or a host named "unix" or "dns" would be taken for one.
    return grpc.aio.insecure_channel(f"dns:///{address}", options=_CHANNEL_OPTIONS)
