"""A tier's index, copied into memory that outlives the process."""

import struct
from itertools import count
from zlib import crc32

from kvrelay_core.kv_cache.keys import KEY_BYTES, PageKey

_ENTRY = struct.Struct(f"Q{KEY_BYTES}sQ")  # when it was last used, its key, and a check of key and place
_WORDS = _ENTRY.size // 8
_EMPTY = bytes(_ENTRY.size)
_STALE, _IN_USE = 1, 1 << 63


class Ledger:
    """Which key each page or slot holds, and in what order to evict them. The memory starts as zeros.

    An entry is erased before its page is written to. Whether the page is still intact is for its reader
    to check, since a dying process may have written anywhere.
    """

    def __init__(self, memory: memoryview) -> None:
        self._memory = memory
        self._words = memory.cast("Q")
        self._clock = count(_STALE + 1)

    def record(self, page: int, key: PageKey) -> None:
        _ENTRY.pack_into(self._memory, page * _ENTRY.size, _IN_USE, key, crc32(key, page))

    def erase(self, page: int) -> None:
        self._memory[page * _ENTRY.size : (page + 1) * _ENTRY.size] = _EMPTY

    def mark_in_use(self, page: int) -> None:
        self._words[page * _WORDS] = _IN_USE

    def mark_idle(self, page: int) -> None:
        self._words[page * _WORDS] = next(self._clock)

    def mark_stale(self, page: int) -> None:
        self._words[page * _WORDS] = _STALE

    def read(self, pages: range) -> list[tuple[int, PageKey]]:
        """The entries that pass their check, the least recently used first."""
        entries = _ENTRY.iter_unpack(self._memory[pages.start * _ENTRY.size : pages.stop * _ENTRY.size])
        found = [
            (used, page, key)
            for page, (used, key, check) in zip(pages, entries, strict=True)
            if used and check == crc32(key, page)
        ]
        return [(page, key) for _, page, key in sorted(found)]
