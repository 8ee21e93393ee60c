"""The disk tier's files: their format, and a bounded folder of them that workers may share."""

import contextlib
import errno
import hashlib
import json
import logging
import os
import re
import secrets
import struct
import time
import zlib
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from kvrelay_core.errors import StartupError
from kvrelay_core.kv_cache.events import KVEventQueue
from kvrelay_core.kv_cache.keys import KEY_BYTES, PageKey
from kvrelay_kv_transfer import metrics
from kvrelay_kv_transfer.records import NO_CHECKSUM
from kvrelay_kv_transfer.throttled_log import ThrottledLog

logger = logging.getLogger(__name__)

VERSION = 1
_MAGIC = b"KVRPAGE\0"
# Magic, version, namespace, key, the record's size and the record's checksum. A CRC-32 of those follows.
_FIELDS = struct.Struct(f"<8sI8s{KEY_BYTES}sQQ")
_CRC = struct.Struct("<I")
HEADER_BYTES = _FIELDS.size + _CRC.size

# Every version names its files like this, so that each can count and evict the others'.
PAGE_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{64}\.kv")
PARTIAL_NAME = re.compile(r"[0-9a-f]{32}\.partial")
_REST_PER_SCAN_S = 20.0  # listing a large folder may take no more than a twentieth of the time
_DAMAGE_ERRNOS = (errno.EIO, errno.EBADMSG)  # a bad sector, or the file system's own checksum
_ABANDONED_AFTER_S = 60.0
_MTIME_GRAIN_S = 2.0  # a change this soon after the last may leave the folder's time as it was


class DiskFormat:
    """The names and headers of page files: one file a page, with a header and then the record.

    Files share a namespace if their version, model fingerprint and record layout are all the same.
    """

    def __init__(self, settings: Mapping[str, str]) -> None:
        described = json.dumps([VERSION, sorted(settings.items())])
        self._namespace = hashlib.sha256(described.encode()).digest()[:8]
        self.prefix = f"{self._namespace.hex()}-"

    def name(self, key: PageKey) -> str:
        return f"{self.prefix}{key.hex()}.kv"

    def key(self, name: str) -> PageKey | None:
        """The inverse of `name`. None for a file of another namespace."""
        return bytes.fromhex(name[len(self.prefix) : -len(".kv")]) if name.startswith(self.prefix) else None

    def header(self, key: PageKey, record_bytes: int, checksum: int) -> bytes:
        fields = _FIELDS.pack(_MAGIC, VERSION, self._namespace, key, record_bytes, checksum)
        return fields + _CRC.pack(zlib.crc32(fields))

    def checksum_in(self, header: bytes, key: PageKey, record_bytes: int) -> int | None:
        """None unless the header is whole and is the one for this page."""
        checksum = _FIELDS.unpack_from(header)[-1]
        return checksum if header == self.header(key, record_bytes, checksum) else None


class _File(NamedTuple):
    size_bytes: int
    used_ns: int  # its modification time, which a read renews


class DiskFolder:
    """A folder of page files with a size limit, which evicts the least recently used.

    Workers need no lock: a file appears whole, by a rename, and any of them may delete any file.

    Nothing is synced, since checksums expose what a power cut leaves behind. One thread keeps the
    index; `holds`, `read` and `discard` may be called from any.
    """

    def __init__(self, path: Path, capacity_bytes: int, format: DiskFormat, *, verify: bool) -> None:
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise StartupError(
                f"Cannot use {path} for --disk-cache: {error.strerror}. Name a folder that is writable."
            ) from error
        if not os.access(path, os.R_OK | os.W_OK | os.X_OK):
            raise StartupError(f"Cannot write to {path}. Give --disk-cache a folder that is writable.")
        self._path = path
        self._capacity_bytes = capacity_bytes
        self._format = format
        self._verify = verify
        self._files: OrderedDict[str, _File] = OrderedDict()  # least recently used first
        self._gone: set[str] = set()  # what other threads have found missing or damaged
        self._next_scan_s = 0.0
        self._scanned_mtime: float | None = None
        self._log = ThrottledLog(logger)
        self.size_bytes = 0
        self.kv_events = KVEventQueue(lambda: filter(None, map(format.key, list(self._files))))

    def holds(self, key: PageKey) -> bool:
        name = self._format.name(key)
        return name in self._files and name not in self._gone

    def read(self, key: PageKey, record: memoryview) -> int | None:
        """Fill the record, and return the checksum that it should have."""
        name, header = self._format.name(key), bytearray(HEADER_BYTES)
        try:
            with open(self._path / name, "rb", buffering=0) as file:
                # One more byte shows a file that is too long.
                size_bytes = os.readv(file.fileno(), [header, record, bytearray(1)])
                with contextlib.suppress(OSError):
                    os.utime(file.fileno())
        except FileNotFoundError:
            self._gone.add(name)  # another worker has evicted it
            return None
        except OSError as error:
            self._report("read", f"Cannot read from the disk cache in {self._path}: {error.strerror}.")
            if error.errno in _DAMAGE_ERRNOS:
                self._unlink(name)
            self._gone.add(name)
            return None
        checksum = self._format.checksum_in(bytes(header), key, len(record))
        if checksum is None or size_bytes != HEADER_BYTES + len(record):
            self.discard(key)
            return None
        if checksum == NO_CHECKSUM and self._verify:  # 0.1.0 wrote these, and damage to one cannot be seen
            self._log.warn(
                "unverifiable",
                f"{self._path} has pages that were stored with --no-kv-checksums and cannot be checked. Each "
                "is deleted when a request needs it, computed again, and stored with a checksum.",
            )
            self._remove(name)
            return None
        return checksum

    def discard(self, key: PageKey) -> None:
        name = self._format.name(key)
        self._report("checksum", f"{self._path / name} is damaged. It is deleted and will be recomputed.")
        self._remove(name)

    def write(self, key: PageKey, record: memoryview, checksum: int) -> bool:
        self._drop_gone()
        name, size_bytes = self._format.name(key), HEADER_BYTES + len(record)
        if name in self._files:
            return True
        if size_bytes > self._capacity_bytes:
            return False
        self._evict_down_to(self._capacity_bytes - size_bytes)
        partial = f"{secrets.token_hex(16)}.partial"
        try:
            with open(self._path / partial, "xb", opener=_open_private) as file:
                file.write(self._format.header(key, len(record), checksum))
                file.write(record)
            used_ns = time.time_ns()  # the kernel's own stamps are too coarse to keep a batch in order
            os.utime(self._path / partial, ns=(used_ns, used_ns))
            os.replace(self._path / partial, self._path / name)
        except OSError as error:
            self._report(
                "write",
                f"Cannot write to the disk cache in {self._path}: {error.strerror}. Pages that are not saved "
                "will be recomputed. Free some space or lower --disk-cache-size.",
            )
            self._unlink(partial)
            return False
        self._add(name, _File(size_bytes, used_ns))
        return True

    def delete(self, keys: Iterable[PageKey] | None) -> None:
        """Delete these pages, or all of this model's."""
        if keys is None:
            self._scan()
            names = [name for name in self._files if name.startswith(self._format.prefix)]
        else:
            names = [self._format.name(key) for key in keys]
        for name in names:
            self._unlink(name)
            self._drop(name)

    def refresh(self) -> None:
        """Take in what other workers have written and deleted, and get back within the bound."""
        self._drop_gone()
        if (started_s := time.monotonic()) >= self._next_scan_s:
            started_cpu_s = time.thread_time()
            self._scan()
            self._next_scan_s = started_s + (time.thread_time() - started_cpu_s) * _REST_PER_SCAN_S
            self._evict_down_to(self._capacity_bytes)

    def _scan(self) -> None:
        try:
            self._path.mkdir(mode=0o700, parents=True, exist_ok=True)  # someone may have deleted it
            mtime = self._path.stat().st_mtime
            if mtime == self._scanned_mtime:
                return
            settled = time.time() - mtime > _MTIME_GRAIN_S
            names = set(os.listdir(self._path))
        except OSError as error:
            self._report("read", f"Cannot list the disk cache in {self._path}: {error.strerror}.")
            return
        for name in self._files.keys() - names:
            self._drop(name)
        found = []
        for name in names - self._files.keys():
            if PAGE_NAME.fullmatch(name) and (file := self._stat(name)):
                found.append((name, file))
            elif PARTIAL_NAME.fullmatch(name) and (file := self._stat(name)):
                settled = False
                if time.time() - file.used_ns / 1e9 > _ABANDONED_AFTER_S:
                    self._unlink(name)
        for name, file in sorted(found, key=lambda entry: entry[1].used_ns):
            self._add(name, file)
        self._scanned_mtime = mtime if settled else None

    def _evict_down_to(self, size_bytes: int) -> None:
        while self.size_bytes > size_bytes:
            name, known = next(iter(self._files.items()))
            file = self._stat(name)
            if file is not None and file.used_ns > known.used_ns:  # some worker has read it since
                self._files[name] = known._replace(used_ns=file.used_ns)
                self._files.move_to_end(name)
            else:
                self._unlink(name)
                self._drop(name)

    def _add(self, name: str, file: _File) -> None:
        self._files[name] = file
        self.size_bytes += file.size_bytes
        self._note(name, held=True)

    def _drop(self, name: str) -> None:
        if file := self._files.pop(name, None):
            self.size_bytes -= file.size_bytes
            self._note(name, held=False)

    def _note(self, name: str, *, held: bool) -> None:
        if key := self._format.key(name):
            self.kv_events.note(key, held=held)

    def _remove(self, name: str) -> None:
        """Delete a file, from any thread."""
        self._unlink(name)
        self._gone.add(name)

    def _drop_gone(self) -> None:
        for name in list(self._gone):
            self._drop(name)
            self._gone.discard(name)

    def _stat(self, name: str) -> _File | None:
        try:
            status = os.stat(self._path / name)
        except OSError:
            return None
        return _File(status.st_size, status.st_mtime_ns)

    def _unlink(self, name: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path / name)

    def _report(self, reason: str, message: str) -> None:
        metrics.FAILURES.labels("disk", reason).inc()
        self._log.warn(reason, message)


def _open_private(path: str, flags: int) -> int:
    """Opens a file that only its owner may read, since prompts can be recovered from their KV."""
    return os.open(path, flags, 0o600)
