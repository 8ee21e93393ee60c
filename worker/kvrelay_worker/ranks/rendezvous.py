"""The ranks of other nodes dial rank 0. Both ends prove the cluster secret, and compare their settings."""

import asyncio
import hmac
import logging
import secrets
import socket
import ssl
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from importlib import metadata
from itertools import product
from typing import TypeVar

import msgspec

from kvrelay_core.config import WorkerConfig
from kvrelay_core.errors import StartupError
from kvrelay_kv_transfer.throttled_log import ThrottledLog
from kvrelay_rpc.addresses import join_address, listen
from kvrelay_rpc.credentials import ClusterCredentials
from kvrelay_rpc.tls import CLUSTER_NAME, MISMATCH_REMEDY, ClusterTls, begins_tls
from kvrelay_worker.ranks.channel import STREAMS, SocketChannel, StreamName

logger = logging.getLogger(__name__)

_T = TypeVar("_T")

_GREETING_S = 30.0
_TLS_HELLO_S = 2.0
_MAX_GREETING_BYTES = 1 << 16
_MAX_UNAUTHENTICATED = 128  # connections; the oldest makes way for a new one
_REDIAL_S = 0.25
_REPORT_EVERY_S = 30.0
_NONCE_BYTES = 32
_MAY_DIFFER = ("cpu_threads", "gpu_memory_utilization", "kv_cache_bytes")
_TIMEOUT_REMEDY = (
    "Check the other nodes' logs, --master-addr and --master-port, or raise --distributed-timeout-seconds."
)
_WRONG_SECRET = "The nodes' cluster secrets differ. Give them all the same KVRELAY_CLUSTER_SECRET."


class _Join(msgspec.Struct, frozen=True):
    nonce: bytes
    proof: bytes
    rank: int
    settings: dict[str, str]
    stream: StreamName


class _Verdict(msgspec.Struct, frozen=True):
    proof: bytes
    refusal: str = ""


async def admit_ranks(config: WorkerConfig, adopt: Callable[[int, StreamName, SocketChannel], None]) -> None:
    """Accept the ranks of the other nodes, on rank 0. The port is open only until all have joined."""
    credentials, settings = ClusterCredentials.of(config), _settings(config)
    awaited = set(product(range(config.ranks_per_node, config.engine.num_ranks), STREAMS))
    outcome: asyncio.Future[str] = asyncio.get_running_loop().create_future()  # a refusal, or empty

    async def greet(channel: SocketChannel) -> None:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        channel.write(msgspec.msgpack.encode(nonce))
        join = await _expect(channel, _Join)
        secret = _proven(credentials, join.proof, b"follower" + nonce + join.nonce)
        if secret is None:
            channel.write(msgspec.msgpack.encode(_Verdict(b"")))
            raise ConnectionError("it lacks the cluster secret")
        refusal = _compare(settings, join.settings)
        if not refusal and (join.rank, join.stream) not in awaited:
            refusal = f"Two nodes have --node-rank {join.rank // config.ranks_per_node}. Give each its own."
        proof = _proof(secret, b"leader" + nonce + join.nonce)
        channel.write(msgspec.msgpack.encode(_Verdict(proof, refusal)))
        if not refusal:
            awaited.remove((join.rank, join.stream))
            adopt(join.rank, join.stream, channel)
        if (refusal or not awaited) and not outcome.done():
            outcome.set_result(refusal)

    address = join_address(config.host, config.master_port)
    try:
        listener = listen(config.host, config.master_port)
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot listen on {address}: {error}. Choose another --master-port.") from error
    accepting = asyncio.create_task(_accept(listener, credentials.tls, greet))
    deadline_s = time.monotonic() + config.distributed_timeout_s
    try:
        while True:
            await asyncio.wait([outcome], timeout=min(_REPORT_EVERY_S, deadline_s - time.monotonic()))
            if outcome.done():
                break
            nodes = ", ".join(map(str, sorted({rank // config.ranks_per_node for rank, _ in awaited})))
            if time.monotonic() >= deadline_s:
                raise StartupError(
                    f"The nodes with --node-rank {nodes} did not join on {address} within "
                    f"{config.distributed_timeout_s:g} s. {_TIMEOUT_REMEDY}"
                )
            logger.info("Still waiting on %s for nodes %s", address, nodes)
    finally:
        accepting.cancel()
    if refusal := outcome.result():
        raise StartupError(refusal)


async def _accept(
    listener: socket.socket, tls: ClusterTls | None, greet: Callable[[SocketChannel], Awaitable[None]]
) -> None:
    """Greet every connection. asyncio's own server would not let the cap count TLS handshakes."""
    loop, log = asyncio.get_running_loop(), ThrottledLog(logger)
    greetings: list[asyncio.Task[None]] = []  # the oldest first

    async def welcome(connection: socket.socket) -> None:
        with ExitStack() as on_failure:
            try:
                async with asyncio.timeout(_GREETING_S):
                    on_failure.callback(connection.close)
                    uses_tls = tls is not None and (tls.is_required or await _offers_tls(connection))
                    context = tls.current().server if tls and uses_tls else None
                    on_failure.pop_all()  # the transport closes it from here on
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    reader = asyncio.StreamReader()
                    transport, protocol = await loop.connect_accepted_socket(
                        partial(asyncio.StreamReaderProtocol, reader), connection, ssl=context
                    )
                    on_failure.callback(transport.close)
                    await greet(
                        SocketChannel(reader, asyncio.StreamWriter(transport, protocol, reader, loop))
                    )
                on_failure.pop_all()
            except OSError as error:
                problem = str(error) or "it said nothing"
                log.warn(type(error).__name__, f"A peer of --master-port was turned away: {problem}.")

    try:
        listener.setblocking(False)
        while True:
            try:
                connection, _ = await loop.sock_accept(listener)
            except OSError as error:  # out of descriptors
                log.warn("accept", f"Cannot accept a connection on --master-port: {error}.")
                await asyncio.sleep(_REDIAL_S)
                continue
            greetings = [task for task in greetings if not task.done()]
            if len(greetings) >= _MAX_UNAUTHENTICATED:
                greetings.pop(0).cancel()  # if that was a rank, it dials again
            greetings.append(asyncio.create_task(welcome(connection)))
            await asyncio.sleep(0)  # accepting need not suspend, and a flood would starve the greetings
    finally:
        listener.close()
        for task in greetings:
            task.cancel()


async def _offers_tls(connection: socket.socket) -> bool:
    """A rank that uses TLS speaks at once. One that does not waits for rank 0 to speak."""
    loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(connection.fileno(), is_readable.set)
    try:
        await asyncio.wait_for(is_readable.wait(), _TLS_HELLO_S)
    except TimeoutError:
        return False
    finally:
        loop.remove_reader(connection.fileno())
    return begins_tls(connection.recv(1, socket.MSG_PEEK))


async def join_rank_0(config: WorkerConfig, rank: int, stream: StreamName) -> SocketChannel:
    """Dial rank 0 until it answers. It may start later than this node, and its name resolve later still."""
    credentials, address = ClusterCredentials.of(config), join_address(config.master_addr, config.master_port)
    report_s, deadline_s = (time.monotonic() + s for s in (_REPORT_EVERY_S, config.distributed_timeout_s))
    while True:
        try:
            async with asyncio.timeout(min(_GREETING_S, config.distributed_timeout_s)):
                return await _join(config, rank, stream, credentials)
        except OSError as error:
            if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError):
                raise StartupError(f"TLS to node 0 at {address} failed. {MISMATCH_REMEDY}") from error
            problem = str(error) or "it says nothing"
        if time.monotonic() >= deadline_s:
            raise StartupError(
                f"Node 0 did not answer at {address} within {config.distributed_timeout_s:g} s ({problem}). "
                f"{_TIMEOUT_REMEDY}"
            )
        if time.monotonic() >= report_s:
            report_s += _REPORT_EVERY_S
            logger.info("Still waiting for node 0 at %s: %s", address, problem)
        await asyncio.sleep(_REDIAL_S)


async def _join(
    config: WorkerConfig, rank: int, stream: StreamName, credentials: ClusterCredentials
) -> SocketChannel:
    tls = credentials.tls.current().client if credentials.tls and credentials.tls.dials else None
    reader, writer = await asyncio.open_connection(
        config.master_addr, config.master_port, ssl=tls, server_hostname=CLUSTER_NAME if tls else None
    )
    channel, own = SocketChannel(reader, writer), secrets.token_bytes(_NONCE_BYTES)
    try:
        nonces = await _expect(channel, bytes) + own
        proof = _proof(credentials.secret, b"follower" + nonces)
        channel.write(msgspec.msgpack.encode(_Join(own, proof, rank, _settings(config), stream)))
        verdict = await _expect(channel, _Verdict)
        if _proven(credentials, verdict.proof, b"leader" + nonces) is None:
            raise StartupError(_WRONG_SECRET)
        if verdict.refusal:
            raise StartupError(verdict.refusal)
    except BaseException:
        writer.close()
        raise
    return channel


async def _expect(channel: SocketChannel, kind: type[_T]) -> _T:
    try:
        return msgspec.msgpack.decode(await channel.read(_MAX_GREETING_BYTES), type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        raise ConnectionError("the peer is not a kvrelay rank") from None


def _proof(secret: str, subject: bytes) -> bytes:
    return hmac.digest(secret.encode(), b"kvrelay rank " + subject, "sha256")


def _proven(credentials: ClusterCredentials, proof: bytes, subject: bytes) -> str | None:
    return next((s for s in credentials.accepted if hmac.compare_digest(proof, _proof(s, subject))), None)


def _settings(config: WorkerConfig) -> dict[str, str]:
    try:
        version = metadata.version("kvrelay")
    except metadata.PackageNotFoundError:  # run from a checkout
        version = "unknown"
    engine = {name: value for name, value in asdict(config.engine).items() if name not in _MAY_DIFFER}
    settings = {
        "kvrelay's version": version,
        "the model's digest": config.model.digest,
        "--nnodes": config.num_nodes,
        "--standby": config.standby,
        **{f"the setting {name}": value for name, value in engine.items()},
        "--kv-checksums": config.transfer.checksums,
        "the use of --disk-cache": config.transfer.disk_cache is not None,
    }
    return {name: str(value) for name, value in settings.items()}


def _compare(own: dict[str, str], theirs: dict[str, str]) -> str:
    for name, value in own.items():
        if theirs.get(name) != value:
            return (
                f"Node 0 has {value} for {name}, but another node has {theirs.get(name)}. "
                "Start every node with the same model and flags, apart from --node-rank and --host."
            )
    return ""
