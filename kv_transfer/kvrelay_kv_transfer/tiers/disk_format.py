"""A page on disk: one file, with a header and then the page's record."""

import hashlib
import json
import re
import struct
import zlib
from collections.abc import Mapping

from kvrelay_core.kv_cache.keys import KEY_BYTES, PageKey

VERSION = 1
_MAGIC = b"KVRPAGE\0"
# Magic, version, namespace, key, the record's size and the record's checksum. A CRC-32 of those follows.
_FIELDS = struct.Struct(f"<8sI8s{KEY_BYTES}sQQ")
_CRC = struct.Struct("<I")
HEADER_BYTES = _FIELDS.size + _CRC.size

# Every version names its files like this, so that each can count and evict the others'.
PAGE_NAME = re.compile(r"[0-9a-f]{16}-[0-9a-f]{64}\.kv")
PARTIAL_NAME = re.compile(r"[0-9a-f]{32}\.partial")


class DiskFormat:
    """Files share a namespace if their version, model fingerprint and record layout are all the same."""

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
