"""What a puller learns about a worker's ranks, and what it then asks of each."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, astuple, dataclass
from typing import Any

from kvrelay_core.kv_cache.layout import CacheGroup, CacheLayout
from kvrelay_kv_transfer.network.frames import ProtocolError
from kvrelay_kv_transfer.pieces import Box, Piece
from kvrelay_rpc.addresses import join_address, split_address


@dataclass(frozen=True, slots=True)
class RankEntry:
    host: str  # empty on rank 0's node, which the puller has already found a way to
    port: int
    layout: CacheLayout


@dataclass(frozen=True, slots=True)
class Directory:
    boot_id: str
    num_replicas: int
    ranks: Sequence[RankEntry]

    @property
    def replicas(self) -> list[range]:
        size = len(self.ranks) // self.num_replicas
        return [range(first, first + size) for first in range(0, len(self.ranks), size)]

    def address(self, rank: int, dialled: str) -> str:
        """`dialled` led to rank 0, perhaps through a translation that its own port would miss."""
        entry = self.ranks[rank]
        return join_address(entry.host or split_address(dialled)[0], entry.port) if rank else dialled

    def encode(self) -> bytes:
        ranks = [(entry.host, entry.port, layout_to_json(entry.layout)) for entry in self.ranks]
        return json.dumps([self.boot_id, self.num_replicas, ranks], separators=(",", ":")).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Directory":
        with _parsing("table of ranks"):
            boot_id, num_replicas, ranks = json.loads(data)
            entries = [RankEntry(str(host), int(port), layout_from_json(each)) for host, port, each in ranks]
            if not 0 < num_replicas <= len(entries) or len(entries) % num_replicas:
                raise ValueError
            return cls(str(boot_id), int(num_replicas), entries)


@dataclass(frozen=True, slots=True)
class Order:
    """Holds for every pull on a connection."""

    boot_id: str  # a port in an old directory may be another worker's by now
    transport: str
    max_chunk_bytes: int
    piece: Piece | None  # None: whole records

    def encode(self) -> bytes:
        return json.dumps(astuple(self), separators=(",", ":")).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Order":
        with _parsing("order"):
            boot_id, transport, max_chunk_bytes, boxes = json.loads(data)
            piece = None if boxes is None else [Box(name, *map(_numbers, axes)) for name, *axes in boxes]
            return cls(str(boot_id), str(transport), int(max_chunk_bytes), piece)


def layout_to_json(layout: CacheLayout) -> dict[str, Any]:
    groups = [{**asdict(group), "heads": (group.heads.start, group.heads.stop)} for group in layout.groups]
    return {**asdict(layout), "groups": groups}


def layout_from_json(fields: Mapping[str, Any]) -> CacheLayout:
    groups = tuple(
        CacheGroup(**{**group, "layers": _numbers(group["layers"]), "heads": range(*group["heads"])})
        for group in fields["groups"]
    )
    return CacheLayout(**{**fields, "groups": groups})


def _numbers(values: Sequence[int]) -> tuple[int, ...]:
    if not values or len(set(values)) != len(values):
        raise ValueError
    return tuple(map(int, values))


@contextmanager
def _parsing(what: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        raise ProtocolError(f"the {what} is malformed") from None
