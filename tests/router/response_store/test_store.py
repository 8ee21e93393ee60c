"""The store's bounds on space and time, and what it refuses to open."""

import asyncio
import contextlib
import sqlite3
import time

import pytest

from kvrelay_core.errors import StartupError
from kvrelay_router.response_store.redis import RedisDatabase
from kvrelay_router.response_store.sqlite import SqliteDatabase
from kvrelay_router.response_store.store import ResponseStore, StoredTurn
from kvrelay_router.tenants import Tenant
from testing.valkey import PASSWORD, Valkey

LIGHT, HEAVY = Tenant("light", "light"), Tenant("heavy", "heavy")


def run(database, scenario=None):
    async def main():
        store = ResponseStore(database, is_durable=False)
        await store.open()
        if scenario:
            await scenario(store)
        await store.close()

    asyncio.run(main())


def turn(number, previous=None, size_bytes=1000):
    return StoredTurn(f"resp_{number:032x}", previous.lineage if previous else [], b"x" * size_bytes, b"[]")


async def chain(store, tenant, last, renew=False):
    return [found async for _, found in store.chain(tenant, last.id, renew=renew)]


def test_a_long_chain_takes_linear_space_and_a_flood_evicts_only_its_own_tenant():
    async def scenario(store):
        turns = [turn(0)]
        while len(turns) < 300:  # 45 MB, if each held its whole conversation
            turns.append(turn(len(turns), turns[-1]))
        for each in turns:
            assert await store.add(LIGHT, each, b"{}")
        for number in range(100):
            assert await store.add(HEAVY, turn(number, size_bytes=100_000), b"{}")
        assert not await store.add(HEAVY, turn(100, size_bytes=3 << 20), b"{}")
        assert await chain(store, LIGHT, turns[-1]) == turns[::-1]
        kept = [number for number in range(101) if await store.response(HEAVY, turn(number).id)]
        assert kept == list(range(87, 100))

    run(SqliteDatabase(None, 2 << 20, 999), scenario)


def test_open_responses_are_refused_before_they_could_be_evicted():
    async def scenario(store):
        begun = [
            await store.begin(HEAVY, turn(n, size_bytes=100_000), b"{}", b"", store.new_owner())
            for n in range(9)
        ]
        assert begun == [True] * 6 + [False] * 3
        for number in range(10, 30):
            assert await store.add(HEAVY, turn(number, size_bytes=100_000), b"{}")
        assert [bool(await store.response(HEAVY, turn(n).id)) for n in range(9)] == begun

    run(SqliteDatabase(None, 1 << 20, 999), scenario)


def test_a_response_expires_unless_its_conversation_goes_on(monkeypatch):
    async def scenario(store):
        first, idle, start_s = turn(0), turn(1), time.time()
        for each in (first, idle, second := turn(2, first)):
            await store.add(LIGHT, each, b"{}")
        for elapsed_s in (60, 120):
            monkeypatch.setattr(time, "time", lambda elapsed_s=elapsed_s: start_s + elapsed_s)
            assert await chain(store, LIGHT, second, renew=True) == [second, first]
        assert await store.response(LIGHT, idle.id) is None

    run(SqliteDatabase(None, 1 << 20, 100), scenario)


def test_a_file_that_is_not_ours_is_refused_and_left_alone(tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "other.db")) as db:
        db.execute("CREATE TABLE records (name)")
    (tmp_path / "text").write_text("Not a database. " * 99)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for path in (*before, tmp_path / "absent" / "new.db"):
        with pytest.raises(StartupError, match=f"{path} for --response-store"):
            run(SqliteDatabase(path, 1 << 20, 100))
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.needs("valkey-server")
def test_valkey_expires_responses_and_only_a_wrong_password_stops_the_start(tmp_path):
    async def scenario(store):
        assert await store.add(LIGHT, turn(0), b"{}")
        await asyncio.sleep(0.1)
        assert await store.response(LIGHT, turn(0).id) is None

    with Valkey(tmp_path) as valkey:
        run(RedisDatabase(valkey.url.replace("redis", "valkey"), PASSWORD, 0.05), scenario)
        for password in ("wrong", None):
            with pytest.raises(StartupError, match="--response-store-password"):
                run(RedisDatabase(valkey.url, password, 1))
        valkey.kill()
        run(RedisDatabase(valkey.url, PASSWORD, 1))
