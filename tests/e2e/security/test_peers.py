"""Who is let in, on real gRPC servers and real connectors."""

import asyncio
import itertools
import random
import shutil
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from types import SimpleNamespace

import grpc
import pytest
import uvloop
from grpc_health.v1 import health_pb2, health_pb2_grpc

from kvrelay_core.config import RouterConfig
from kvrelay_core.errors import StartupError
from kvrelay_core.kv_cache.connector import Source
from kvrelay_kv_transfer.transports.channel import PeerChannel
from kvrelay_router.fleet import Fleet
from kvrelay_rpc.credentials import ClusterCredentials, secret_metadata
from kvrelay_rpc.server import open_channel, start_server
from kvrelay_rpc.tls import ClusterTls
from testing.certificates import issue, make_authority
from testing.kv_nodes import PATIENCE_S, Node, make_keys
from tests.router.fleet.rig import MODEL, until

pytestmark = pytest.mark.needs("openssl")

KEYS, PAGES = make_keys(4), [1, 2, 3, 4]


async def is_answered(port, client):
    async with open_channel(f"127.0.0.1:{port}", client.tls) as channel:
        call = channel.unary_unary("/test.Echo/Echo")
        try:
            return await call(b"hi", metadata=secret_metadata(client.secret), timeout=PATIENCE_S) == b"hi"
        except grpc.aio.AioRpcError as error:
            refusal = error.code()
    assert refusal in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.UNAVAILABLE)
    return False


async def start_echo(credentials):
    async def echo(request, context):
        return request

    def register(server):
        methods = {"Echo": grpc.unary_unary_rpc_method_handler(echo)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test.Echo", methods)])

    return await start_server("127.0.0.1", 0, register, [], credentials)


def over_grpc(server, client):
    async def scenario():
        running = await start_echo(server)
        try:
            return await is_answered(running.port, client)
        finally:
            await running.stop(0)

    return asyncio.run(scenario())


def over_kv(server, client):
    with ExitStack() as stack:
        holder, puller = (
            stack.enter_context(closing(Node(credentials=own, transports=("tcp",))))
            for own in (server, client)
        )
        holder.publish(KEYS, PAGES)
        sources = puller.load(KEYS, PAGES, holder.address)
        assert puller.has(KEYS, PAGES) == [source is Source.PEER for source in sources]
        return any(sources)


@pytest.fixture(params=[over_grpc, over_kv])
def admits(request):
    return request.param


def test_neighbouring_stages_of_a_rotation_work_together_and_the_old_secret_then_stops(admits):
    stages = [ClusterCredentials(*secrets) for secrets in (["old"], ["old", "new"], ["new", "old"], ["new"])]
    for earlier, later in itertools.pairwise(stages):
        assert admits(earlier, later)
        assert admits(later, earlier)
    assert not admits(stages[-1], stages[0])
    assert not admits(stages[0], ClusterCredentials())


def test_tls_needs_both_the_certificate_and_the_secret(admits, certificates, tmp_path):
    tls = ClusterTls(certificates)
    member = ClusterCredentials("s", tls=tls)
    # It trusts our authority too, so that only one of the two ends objects.
    foreign = issue(make_authority(tmp_path / "ca"), tmp_path / "tls")
    with (foreign / "ca.crt").open("a") as trusted:
        trusted.write((certificates / "ca.crt").read_text())

    assert admits(member, member)
    assert not admits(member, ClusterCredentials("wrong", tls=tls))
    for stranger in (ClusterCredentials("s"), ClusterCredentials("s", tls=ClusterTls(foreign))):
        assert not admits(member, stranger)
        assert not admits(stranger, member)


def test_neighbouring_steps_of_the_switch_work_together_and_require_is_never_talked_down(
    admits, certificates
):
    off = ClusterCredentials("s")
    accept, prefer, require = (
        ClusterCredentials("s", tls=ClusterTls(certificates, mode))
        for mode in ("accept", "prefer", "require")
    )
    for earlier, later in itertools.pairwise([off, accept, prefer, require]):
        assert admits(earlier, later)
        assert admits(later, earlier)
    assert not admits(require, accept)
    assert not admits(off, prefer)


def test_a_port_that_takes_both_still_checks_the_secret_and_any_certificate(admits, certificates, tmp_path):
    server = ClusterCredentials("s", tls=ClusterTls(certificates, "prefer"))
    foreign = issue(make_authority(tmp_path / "ca"), tmp_path / "tls")
    with (foreign / "ca.crt").open("a") as trusted:
        trusted.write((certificates / "ca.crt").read_text())
    assert not admits(server, ClusterCredentials("wrong"))
    assert not admits(server, ClusterCredentials("s", tls=ClusterTls(foreign, "prefer")))


def test_a_port_that_takes_both_carries_large_messages_and_closes_with_its_server(certificates):
    tls, large = ClusterTls(certificates, "prefer"), random.Random(0).randbytes(8 << 20)

    async def scenario():
        server = await start_echo(ClusterCredentials(tls=tls))
        silent, hang_up = await asyncio.open_connection("127.0.0.1", server.port)
        with pytest.raises(StartupError, match="port is taken"):
            await start_server("127.0.0.1", server.port, lambda _: None, [], ClusterCredentials(tls=tls))
        for own in (None, tls):
            async with open_channel(f"127.0.0.1:{server.port}", own) as channel:
                assert await channel.unary_unary("/test.Echo/Echo")(large, timeout=PATIENCE_S) == large
        await server.stop(0)
        assert await asyncio.wait_for(silent.read(), 5) == b""
        hang_up.close()
        assert not await is_answered(server.port, ClusterCredentials())

    uvloop.run(scenario())


def test_a_client_without_a_certificate_is_refused(certificates):
    member = ClusterCredentials("s", tls=ClusterTls(certificates))
    authority = (certificates / "ca.crt").read_bytes()
    context = ssl.create_default_context(cadata=authority.decode())
    bare = SimpleNamespace(authority=authority, key=None, chain=None, client=context)
    tls = SimpleNamespace(current=lambda: bare, dials=True, is_required=True)

    assert not over_grpc(member, ClusterCredentials("s", tls=tls))
    with (
        closing(Node(credentials=member)) as holder,
        closing(PeerChannel.dial(holder.address, 30, tls)) as channel,
    ):
        assert not channel.is_hung_up()
        with pytest.raises(ssl.SSLError, match="CERTIFICATE_REQUIRED"):
            channel.receive()


def test_a_running_server_takes_up_renewed_certificates_and_survives_broken_ones(certificates, tmp_path):
    folder = shutil.copytree(certificates, tmp_path / "live")
    renewed = issue(make_authority(tmp_path / "ca"), tmp_path / "renewed")
    old, new = (ClusterCredentials("s", tls=ClusterTls(path)) for path in (certificates, renewed))

    async def scenario():
        server = await start_echo(ClusterCredentials("s", tls=ClusterTls(folder)))
        shutil.copy(renewed / "tls.key", folder)
        assert [await is_answered(server.port, client) for client in (old, new)] == [True, False]
        shutil.copytree(renewed, folder, dirs_exist_ok=True)
        assert [await is_answered(server.port, client) for client in (old, new)] == [False, True]
        await server.stop(0)

    asyncio.run(scenario())


def test_a_health_check_needs_no_secret_but_watching_and_reflection_do():
    async def scenario():
        server = await start_echo(ClusterCredentials("s"))
        async with open_channel(f"127.0.0.1:{server.port}") as channel:
            reply = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
            unread = await channel.unary_unary("/grpc.health.v1.Health/Check")(b"not a request")
            assert unread == reply.SerializeToString()
            for method in (
                "health.v1.Health/Watch",
                "reflection.v1alpha.ServerReflection/ServerReflectionInfo",
            ):
                call = channel.unary_stream(f"/grpc.{method}")
                with pytest.raises(grpc.aio.AioRpcError, match="UNAUTHENTICATED"):
                    await call(b"", timeout=PATIENCE_S).read()
                assert await call(b"", metadata=secret_metadata("s"), timeout=PATIENCE_S).read()
        await server.stop(0)
        assert reply.status == reply.NOT_SERVING

    asyncio.run(scenario())


def test_a_tls_channel_carries_a_large_chunk_and_can_time_out_or_be_interrupted(certificates):
    tls, sent, received = ClusterTls(certificates), random.Random(0).randbytes(8 << 20), bytearray(8 << 20)
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        address, pool = f"127.0.0.1:{listener.getsockname()[1]}", stack.enter_context(ThreadPoolExecutor(1))
        puller = stack.enter_context(closing(PeerChannel.dial(address, PATIENCE_S, tls)))
        server = stack.enter_context(closing(PeerChannel.accept(listener.accept()[0], PATIENCE_S, tls)))
        pool.submit(server.send_bytes, memoryview(sent))
        puller.receive_bytes(memoryview(received))
        assert received == sent
        assert not puller.wait_readable(0)

        waiting = pool.submit(puller.receive)
        puller.interrupt()
        assert isinstance(waiting.exception(PATIENCE_S / 2), OSError)
        with closing(PeerChannel.dial(address, 0.05, tls)) as unanswered, pytest.raises(TimeoutError):
            unanswered.receive()


def test_a_router_names_a_tls_mismatch(certificates):
    async def scenario():
        plain = await start_echo(ClusterCredentials("s"))
        fleet = Fleet(RouterConfig(MODEL, "tiny", (f"127.0.0.1:{plain.port}",), cluster_tls=certificates))
        await fleet.start()
        try:
            await until(lambda: "--cluster-tls" in fleet.problem())
        finally:
            await fleet.close()
            await plain.stop(0)

    asyncio.run(scenario())
