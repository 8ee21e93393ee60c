"""The ranks of other nodes dial rank 0. Both ends prove the cluster secret, and compare their settings."""

import asyncio
import hmac
import logging
import secrets
import ssl
import time
from collections.abc import Callable
from dataclasses import asdict
from importlib import metadata
from typing import TypeVar

import msgspec

from kvrelay_core.config import WorkerConfig
from kvrelay_core.errors import StartupError
from kvrelay_rpc.addresses import join_address
from kvrelay_rpc.credentials import ClusterCredentials
from kvrelay_rpc.tls import CLUSTER_NAME, MISMATCH_REMEDY
from kvrelay_worker.ranks.link import RankLink

logger = logging.getLogger(__name__)

_T = TypeVar("_T")

_GREETING_S = 30.0
_MAX_GREETING_BYTES = 1 << 16
_REDIAL_S = 0.25
_REPORT_EVERY_S = 30.0
_NONCE_BYTES = 32
_MAY_DIFFER = ("cpu_threads", "gpu_memory_utilization", "kv_cache_bytes")
_WRONG_SECRET = "The nodes' cluster secrets differ. Give them all the same KVRELAY_CLUSTER_SECRET."


class _Join(msgspec.Struct, frozen=True):
    nonce: bytes
    proof: bytes
    rank: int
    settings: dict[str, str]


class _Verdict(msgspec.Struct, frozen=True):
    proof: bytes
    refusal: str = ""


async def admit_ranks(config: WorkerConfig, adopt: Callable[[int, RankLink], None]) -> None:
    """On rank 0. The port is open only until all have joined."""
    credentials, settings = ClusterCredentials.of(config), _settings(config)
    awaited = set(range(config.ranks_per_node, config.engine.num_ranks))
    refusals: asyncio.Queue[str] = asyncio.Queue()  # empty for a rank that has joined

    async def greet(link: RankLink) -> None:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        link.send(msgspec.msgpack.encode(nonce))
        join = await _expect(link, _Join)
        secret = _proven(credentials, join.proof, b"follower" + nonce + join.nonce)
        if secret is None:
            link.send(msgspec.msgpack.encode(_Verdict(b"")))
            raise ConnectionError("it lacks the cluster secret")
        refusal = _compare(settings, join.settings)
        if not refusal and join.rank not in awaited:
            refusal = f"Two nodes have --node-rank {join.rank // config.ranks_per_node}. Give each its own."
        link.send(msgspec.msgpack.encode(_Verdict(_proof(secret, b"leader" + nonce + join.nonce), refusal)))
        if not refusal:
            awaited.remove(join.rank)
            adopt(join.rank, link)
        refusals.put_nowait(refusal)

    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            await asyncio.wait_for(greet(RankLink(reader, writer)), _GREETING_S)
        except OSError as error:
            logger.warning("A peer of --master-port was turned away: %s.", str(error) or "it said nothing")
            writer.close()

    tls = credentials.tls.current().server if credentials.tls else None
    address = join_address(config.host, config.master_port)
    try:
        server = await asyncio.start_server(accept, config.host, config.master_port, ssl=tls)
    except OSError as error:
        raise StartupError(f"Cannot listen on {address}: {error}. Choose another --master-port.") from error
    while awaited:
        try:
            if refusal := await asyncio.wait_for(refusals.get(), _REPORT_EVERY_S):
                raise StartupError(refusal)
        except TimeoutError:
            nodes = sorted({rank // config.ranks_per_node for rank in awaited})
            logger.info("Still waiting on %s for nodes %s", address, ", ".join(map(str, nodes)))
    server.close()


async def join_rank_0(config: WorkerConfig, rank: int) -> RankLink:
    """It may start later than this node, and its name resolve later still."""
    credentials, address = ClusterCredentials.of(config), join_address(config.master_addr, config.master_port)
    report_s = time.monotonic() + _REPORT_EVERY_S
    while True:
        try:
            return await asyncio.wait_for(_join(config, rank, credentials), _GREETING_S)
        except OSError as error:
            if isinstance(error, ssl.SSLError) and not isinstance(error, ssl.SSLEOFError):
                raise StartupError(f"TLS to node 0 at {address} failed. {MISMATCH_REMEDY}") from error
            if time.monotonic() >= report_s:
                report_s += _REPORT_EVERY_S
                logger.info("Still waiting for node 0 at %s: %s", address, str(error) or "it says nothing")
        await asyncio.sleep(_REDIAL_S)


async def _join(config: WorkerConfig, rank: int, credentials: ClusterCredentials) -> RankLink:
    tls = credentials.tls.current().client if credentials.tls else None
    streams = await asyncio.open_connection(
        config.master_addr, config.master_port, ssl=tls, server_hostname=CLUSTER_NAME if tls else None
    )
    link, own = RankLink(*streams), secrets.token_bytes(_NONCE_BYTES)
    try:
        nonces = await _expect(link, bytes) + own
        proof = _proof(credentials.secret, b"follower" + nonces)
        link.send(msgspec.msgpack.encode(_Join(own, proof, rank, _settings(config))))
        verdict = await _expect(link, _Verdict)
        if _proven(credentials, verdict.proof, b"leader" + nonces) is None:
            raise StartupError(_WRONG_SECRET)
        if verdict.refusal:
            raise StartupError(verdict.refusal)
    except BaseException:
        link.writer.close()
        raise
    return link


async def _expect(link: RankLink, kind: type[_T]) -> _T:
    try:
        return msgspec.msgpack.decode(await link.receive(_MAX_GREETING_BYTES), type=kind)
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
