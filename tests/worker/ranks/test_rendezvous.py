"""How the ranks of other nodes find rank 0, in one process."""

import asyncio
import contextlib
import socket
from dataclasses import replace
from pathlib import Path

import pytest

from kvrelay_cli.supervisor.ports import reserve_port
from kvrelay_core.config import EngineConfig, ModelSource, WorkerConfig
from kvrelay_core.errors import StartupError
from kvrelay_worker.ranks.rendezvous import admit_ranks, join_rank_0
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
    """Yields rank 0's task, and its links by rank."""
    links = {}
    task = asyncio.create_task(admit_ranks(config, links.__setitem__))
    try:
        async with asyncio.timeout(120):
            yield task, links
    finally:
        task.cancel()


def test_a_name_may_resolve_late(config, monkeypatch):
    resolve, failures = socket.getaddrinfo, [socket.gaierror(socket.EAI_NONAME, "unknown")] * 3

    def late(host, *arguments, **options):
        if host == "node0.test" and failures:
            raise failures.pop()
        return resolve("127.0.0.1", *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", late)

    async def run():
        async with admitting(config) as (task, links):
            named = replace(config, master_addr="node0.test")
            joined = [await join_rank_0(named, rank) for rank in (2, 1)]
            await task
            joined[0].send(b"from 2")
            assert (await links[2].receive(), failures) == (b"from 2", [])

    asyncio.run(run())


def test_strangers_are_turned_away_and_hold_nobody_up(config):
    async def run():
        async with admitting(config) as (task, links):
            with pytest.raises(StartupError, match="secrets differ"):
                await join_rank_0(replace(config, cluster_secret="wrong"), 1)
            streams = [await asyncio.open_connection(config.host, config.master_port) for _ in range(2)]
            streams[0][1].write(b"GET / HTTP/1.1\r\n\r\n")  # and the other says nothing
            await streams[0][0].read()
            assert not links
            rotated = replace(config, accepted_cluster_secret="next")
            joined = [await join_rank_0(rotated, rank) for rank in (1, 2)]
            await task
            assert len(joined) == len(links) == 2

    asyncio.run(run())


def test_two_nodes_with_one_number_are_refused_at_both_ends(config):
    async def run():
        async with admitting(config) as (task, _):
            first = await join_rank_0(config, 1)
            for end in (join_rank_0(config, 1), task):
                with pytest.raises(StartupError, match="Two nodes have --node-rank 1"):
                    await end
            first.writer.close()

    asyncio.run(run())


@pytest.mark.needs("openssl")
def test_tls_needs_one_authority(config, tmp_path):
    ours, theirs = (issue(make_authority(tmp_path / name), tmp_path / name / "node") for name in "ab")

    async def run():
        secured = replace(config, cluster_tls=ours)
        async with admitting(secured) as (_, links):
            with pytest.raises(StartupError, match="same authority"):
                await join_rank_0(replace(config, cluster_tls=theirs), 1)
            link = await join_rank_0(secured, 1)
            assert link.writer.get_extra_info("ssl_object") is not None
            assert list(links) == [1]

    asyncio.run(run())
