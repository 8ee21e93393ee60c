"""How the ranks of other nodes find rank 0, in one process."""

import asyncio
import contextlib
import socket
from dataclasses import replace
from pathlib import Path

import pytest
import uvloop

from kvrelay_cli.supervisor.ports import reserve_port
from kvrelay_core.config import EngineConfig, ModelSource, WorkerConfig
from kvrelay_core.errors import StartupError
from kvrelay_worker.ranks import rendezvous
from kvrelay_worker.ranks.channel import STREAMS
from kvrelay_worker.ranks.rendezvous import _MAX_UNAUTHENTICATED, admit_ranks, join_rank_0
from testing.certificates import issue, make_authority


@pytest.fixture
def config():
    with contextlib.ExitStack() as ports:
        yield WorkerConfig(
            ModelSource("tiny", Path(), "digest"),
            EngineConfig(tensor_parallel_size=3),
            num_nodes=3,
            master_port=reserve_port("127.0.0.1", ports),
            cluster_secret="secret",
        )


@contextlib.asynccontextmanager
async def admitting(config):
    """Yields rank 0's task, and its channels by rank and stream."""
    channels = {}
    task = asyncio.create_task(
        admit_ranks(config, lambda rank, stream, channel: channels.update({(rank, stream): channel}))
    )
    try:
        async with asyncio.timeout(120):
            yield task, channels
    finally:
        task.cancel()


async def join_all(config, *ranks):
    return [await join_rank_0(config, rank, stream) for rank in ranks for stream in STREAMS]


def test_a_name_may_resolve_late(config, monkeypatch):
    resolve, failures = socket.getaddrinfo, [socket.gaierror(socket.EAI_NONAME, "unknown")] * 3

    def late(host, *arguments, **options):
        if host == "node0.test" and failures:
            raise failures.pop()
        return resolve("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", late)

    async def run():
        async with admitting(config) as (task, channels):
            named = replace(config, master_addr="node0.test")
            joined = await join_all(named, 2, 1)
            await task
            joined[0].write(b"from 2")
            assert (await channels[2, "control"].read(), failures) == (b"from 2", [])

    asyncio.run(run())  # uvloop has its own resolver


def test_strangers_are_turned_away_and_hold_nobody_up(config):
    async def run():
        async with admitting(config) as (task, channels):
            with pytest.raises(StartupError, match="secrets differ"):
                await join_rank_0(replace(config, cluster_secret="wrong"), 1, "control")
            streams = [await asyncio.open_connection(config.host, config.master_port) for _ in range(2)]
            streams[0][1].write(b"GET / HTTP/1.1\r\n\r\n")  # and the other says nothing
            await streams[0][0].read()
            assert not channels
            rotated = replace(config, accepted_cluster_secret="next")
            joined = await join_all(rotated, 1, 2)
            await task
            assert len(joined) == len(channels) == 4

    uvloop.run(run())


def test_two_nodes_with_one_number_are_refused_at_both_ends(config):
    async def run():
        async with admitting(config) as (task, _):
            first = await join_rank_0(config, 1, "control")
            for end in (join_rank_0(config, 1, "control"), task):
                with pytest.raises(StartupError, match="Two nodes have --node-rank 1"):
                    await end
            first.close()

    uvloop.run(run())


@pytest.mark.needs("openssl")
def test_tls_needs_one_authority(config, tmp_path):
    ours, theirs = (issue(make_authority(tmp_path / name), tmp_path / name / "node") for name in "ab")

    async def run():
        secured = replace(config, cluster_tls=ours)
        async with admitting(secured) as (_, channels):
            with pytest.raises(StartupError, match="same authority"):
                await join_rank_0(replace(config, cluster_tls=theirs), 1, "control")
            channel = await join_rank_0(secured, 1, "control")
            assert channel._writer.get_extra_info("ssl_object") is not None
            assert list(channels) == [(1, "control")]

    uvloop.run(run())


@pytest.mark.needs("openssl")
@pytest.mark.parametrize(
    ("leader", "follower", "outcome"),
    [
        (None, "accept", "clear"),
        ("accept", None, "clear"),
        ("accept", "prefer", "tls"),
        ("prefer", "accept", "clear"),
        ("prefer", "require", "tls"),
        ("require", "prefer", "tls"),
        ("require", "accept", "refused"),
        (None, "prefer", "refused"),
    ],
)
def test_nodes_at_neighbouring_steps_of_a_switch_to_tls_join(
    config, tmp_path, monkeypatch, leader, follower, outcome
):
    folder = issue(make_authority(tmp_path / "ca"), tmp_path / "node")
    if outcome == "clear":
        monkeypatch.setattr(rendezvous, "_TLS_HELLO_S", 0.01)

    def at(mode):
        return replace(config, cluster_tls=folder, cluster_tls_mode=mode) if mode else config

    async def run():
        async with admitting(at(leader)) as (_, channels):
            if outcome == "refused":
                with pytest.raises(StartupError):
                    await join_rank_0(replace(at(follower), distributed_timeout_s=0.3), 1, "control")
                assert not channels
            else:
                channel = await join_rank_0(at(follower), 1, "control")
                assert (channel._writer.get_extra_info("ssl_object") is not None) == (outcome == "tls")

    uvloop.run(run())


def test_a_node_that_never_joins_is_named_at_the_deadline(config):
    async def run():
        async with admitting(replace(config, distributed_timeout_s=2)) as (task, _):
            joined = await join_all(config, 1)
            with pytest.raises(StartupError, match=r"--node-rank 2 did not join .* within 2 s"):
                await task
            assert len(joined) == 2

    uvloop.run(run())


@pytest.mark.parametrize("listens", [False, True], ids=["absent", "silent"])
def test_a_node_gives_up_on_node_0_at_the_deadline(config, listens):
    with socket.create_server((config.host, config.master_port)) as listener:
        if not listens:
            listener.close()
        with pytest.raises(StartupError, match=r"Node 0 did not answer .* within 0.3 s"):
            uvloop.run(join_rank_0(replace(config, distributed_timeout_s=0.3), 1, "control"))


@pytest.mark.parametrize("tls", [False, pytest.param(True, marks=pytest.mark.needs("openssl"))])
def test_silent_connections_are_capped_and_keep_no_rank_out(config, tmp_path, tls):
    if tls:
        config = replace(config, cluster_tls=issue(make_authority(tmp_path / "ca"), tmp_path / "node"))

    async def run():
        async with admitting(config) as (task, channels):
            await asyncio.sleep(0)
            address = config.host, config.master_port
            silent = [await asyncio.open_connection(*address) for _ in range(_MAX_UNAUTHENTICATED + 20)]
            async with asyncio.timeout(15):  # well before their greetings time out
                for reader, _ in silent[:20]:
                    await reader.read()
            assert not any(reader.at_eof() for reader, _ in silent[20:])
            joined = await join_all(config, 1, 2)
            await task
            assert len(joined) == len(channels) == 4

    uvloop.run(run())
