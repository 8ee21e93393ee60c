"""Remembers which worker last held which prefix. It is only a guess: a wrong one costs a cache miss."""

from array import array
from collections.abc import Iterator, Sequence

from kvrelay_core.request import Role

_STRIDE_TOKENS = 16
# The stride doubles whenever it falls to this share of the prefix, so a long prefix takes few entries.
_FINEST_SHARE = 64


class AffinityIndex:
    """Entries that were not written again within two generations are forgotten."""

    def __init__(self, entries_per_generation: int = 32768) -> None:
        self._limit = entries_per_generation
        self._young: dict[Role, dict[int, str]] = {role: {} for role in Role}
        self._old: dict[Role, dict[int, str]] = {role: {} for role in Role}

    def record(self, role: Role, boot_id: str, salt: str, token_ids: Sequence[int]) -> None:
        if len(self._young[role]) >= self._limit:
            self._old[role], self._young[role] = self._young[role], {}
        young = self._young[role]
        for _, key in _prefixes(salt, token_ids):
            young[key] = boot_id

    def lookup(self, salt: str, token_ids: Sequence[int]) -> dict[str, int]:
        """How many of the leading tokens each worker has, by boot id."""
        tables = [*self._old.values(), *self._young.values()]
        found: dict[str, int] = {}
        for length, key in _prefixes(salt, token_ids):
            holders = [table[key] for table in tables if key in table]
            if not holders:
                break
            for boot_id in holders:
                found[boot_id] = length
        return found

    def clear(self) -> None:
        for table in (*self._old.values(), *self._young.values()):
            table.clear()


def _prefixes(salt: str, token_ids: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The length and hash of each indexed prefix, shortest first."""
    ids = array("I", token_ids)
    data, width = ids.tobytes(), ids.itemsize
    key, start, stride = hash(salt), 0, _STRIDE_TOKENS
    while (end := start + stride) <= len(ids):
        key = hash((key, data[start * width : end * width]))
        yield end, key
        start = end
        if start >= stride * _FINEST_SHARE:
            stride *= 2
