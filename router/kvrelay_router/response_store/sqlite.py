"""Records in SQLite, in a file or in memory, within a limit on their size."""

import asyncio
import contextlib
import sqlite3
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from kvrelay_core.errors import StartupError
from kvrelay_router.response_store.database import OWNER, DatabaseError, Fields

T = TypeVar("T")

_APPLICATION_ID, _VERSION = int.from_bytes(b"kvrs"), 1
_ROW_BYTES = 96  # what a field counts for, beyond its value
_SWEEP_PERIOD_S = 60.0
_LOCK_TIMEOUT_S = 2.0
_SCHEMA = f"""
BEGIN IMMEDIATE;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {_VERSION};
CREATE TABLE IF NOT EXISTS records (
    id INTEGER PRIMARY KEY, tenant TEXT, key TEXT, size INTEGER, expires_at REAL, is_open INTEGER,
    UNIQUE (tenant, key));
CREATE TABLE IF NOT EXISTS fields (
    record INTEGER REFERENCES records ON DELETE CASCADE, name TEXT, value BLOB, UNIQUE (record, name));
CREATE TABLE IF NOT EXISTS tenants (tenant TEXT PRIMARY KEY, size INTEGER);
CREATE INDEX IF NOT EXISTS by_expiry ON records (expires_at);
CREATE INDEX IF NOT EXISTS by_tenant ON records (tenant, is_open, expires_at, size);
CREATE TRIGGER IF NOT EXISTS resized AFTER UPDATE OF size ON records BEGIN
    INSERT INTO tenants VALUES (new.tenant, new.size - old.size)
        ON CONFLICT (tenant) DO UPDATE SET size = size + excluded.size;
END;
CREATE TRIGGER IF NOT EXISTS deleted AFTER DELETE ON records BEGIN
    UPDATE tenants SET size = size - old.size WHERE tenant = old.tenant;
END;
COMMIT;
"""


class SqliteDatabase:
    """When it is full, the tenant that holds the most loses the record that it used least recently.

    Open records are work that was accepted. They go last, and a tenant may begin none past half of the limit.
    """

    _db: sqlite3.Connection

    def __init__(self, path: Path | None, limit_bytes: int, ttl_s: float) -> None:
        """Without a path, nothing reaches a disk."""
        self._path = path
        self._limit_bytes = limit_bytes
        self._ttl_s = ttl_s
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="response-store")

    async def open(self) -> None:
        try:
            await self._run(self._open)
        except DatabaseError as error:
            raise StartupError(
                f"Cannot use {self._path} for --response-store: {error}. Name another file, in a folder "
                "that exists."
            ) from None
        self._sweeper = asyncio.create_task(self._sweep_for_ever())

    async def read(
        self, tenant: str, keys: Sequence[str], names: Sequence[str], *, renew: bool = False
    ) -> list[Fields]:
        def read() -> list[Fields]:
            with self._db:
                self._db.execute("BEGIN IMMEDIATE" if renew else "BEGIN")
                records = [self._find(tenant, key) for key in keys]
                for record in records if renew else ():
                    self._renew(record, 0)
                return [self._fields(record, names) for record in records]

        return await self._run(read)

    async def write(self, tenant: str, key: str, fields: Mapping[str, bytes], if_owner: bytes | None) -> bool:
        def write() -> bool:
            if _size_bytes(fields) > self._limit_bytes:  # it would only push out all the others
                return False
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                self._delete_expired()
                if if_owner is None:
                    if fields.get(OWNER) and self._open_bytes(tenant) > self._limit_bytes / 2:
                        return False
                    query = "INSERT OR IGNORE INTO records VALUES (NULL, ?, ?, 0, 9e999, FALSE)"
                    self._db.execute(query, (tenant, key))
                record = self._find(tenant, key)
                if if_owner is not None and self._fields(record, [OWNER]).get(OWNER) != if_owner:
                    return False
                self._renew(record, _size_bytes(fields) - _size_bytes(self._fields(record, list(fields))))
                if OWNER in fields:
                    query = "UPDATE records SET is_open = ? WHERE id = ?"
                    self._db.execute(query, (bool(fields[OWNER]), record))
                rows = [(record, name, value) for name, value in fields.items()]
                self._db.executemany("INSERT OR REPLACE INTO fields VALUES (?, ?, ?)", rows)
                self._evict()
                return self._find(tenant, key) is not None

        return await self._run(write)

    async def delete(self, tenant: str, key: str) -> bool:
        def delete() -> bool:
            cursor = self._db.execute("DELETE FROM records WHERE id = ?", (self._find(tenant, key),))
            if was_there := cursor.rowcount > 0:
                self._empty_journal()
            return was_there

        return await self._run(delete)

    async def close(self) -> None:
        self._sweeper.cancel()
        await self._run(self._db.close)
        self._thread.shutdown()

    async def _run(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        except (sqlite3.Error, OSError) as error:
            raise DatabaseError(error) from None

    def _open(self) -> None:
        if self._path is not None:
            self._path.touch(0o600)
        db = self._db = sqlite3.connect(self._path or ":memory:", _LOCK_TIMEOUT_S, isolation_level=None)
        kind = tuple(
            db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("application_id", "user_version")
        )
        if kind != (_APPLICATION_ID, _VERSION) and db.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise DatabaseError("another program wrote it, or a newer kvrelay")
        for setting in (
            "journal_mode = WAL", "synchronous = NORMAL", "temp_store = MEMORY", "secure_delete = ON",
            "foreign_keys = ON",
        ):  # fmt: skip
            db.execute(f"PRAGMA {setting}")
        db.executescript(_SCHEMA)

    async def _sweep_for_ever(self) -> None:
        while True:
            with contextlib.suppress(DatabaseError):
                await self._run(self._delete_expired)
                await self._run(self._empty_journal)
            await asyncio.sleep(_SWEEP_PERIOD_S)

    def _empty_journal(self) -> None:
        """It holds copies of what has been deleted."""
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _delete_expired(self) -> None:
        self._db.execute("DELETE FROM records WHERE expires_at <= ?", (time.time(),))

    def _evict(self) -> None:
        while self._db.execute("SELECT total(size) FROM tenants").fetchone()[0] > self._limit_bytes:
            self._db.execute(
                """DELETE FROM records WHERE id = (
                    SELECT id FROM records WHERE tenant = (SELECT tenant FROM tenants ORDER BY size DESC)
                    ORDER BY is_open, expires_at LIMIT 1)"""
            )

    def _open_bytes(self, tenant: str) -> float:
        query = "SELECT total(size) FROM records WHERE tenant = ? AND is_open = 1"
        return self._db.execute(query, (tenant,)).fetchone()[0]

    def _find(self, tenant: str, key: str) -> int | None:
        query = "SELECT id FROM records WHERE tenant = ? AND key = ? AND expires_at > ?"
        row = self._db.execute(query, (tenant, key, time.time())).fetchone()
        return row and row[0]

    def _fields(self, record: int | None, names: Sequence[str]) -> Fields:
        query = f"SELECT name, value FROM fields WHERE record = ? AND name IN ({','.join('?' * len(names))})"
        return dict(self._db.execute(query, (record, *names)))

    def _renew(self, record: int | None, growth_bytes: int) -> None:
        query = "UPDATE records SET expires_at = ?, size = size + ? WHERE id = ?"
        self._db.execute(query, (time.time() + self._ttl_s, growth_bytes, record))


def _size_bytes(fields: Mapping[str, bytes]) -> int:
    return sum(len(value) + _ROW_BYTES for value in fields.values())
