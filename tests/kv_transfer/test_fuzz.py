"""Coverage-guided fuzzing of what a worker reads from its peers and from its disk."""

import contextlib
import functools
import struct
import tempfile
import zlib
from array import array
from pathlib import Path

import pytest
import torch

from kvrelay_kv_transfer.memory.mover import checksum_record
from kvrelay_kv_transfer.peers.handshake import PullSetup, RankEntry, RankTable
from kvrelay_kv_transfer.sharding import LayoutMismatchError, locate_shard, plan_shards
from kvrelay_kv_transfer.tiers.disk_folder import HEADER_BYTES, DiskFolder, DiskFormat
from kvrelay_kv_transfer.transports import frames
from kvrelay_kv_transfer.transports.frames import KVProtocolError, RefusedError
from testing.fuzzing import fuzz
from tests.kv_transfer.teams import HYBRID, LATENT, Shape, replica_layouts
from tests.kv_transfer.test_frames import decode, sealed

pytestmark = pytest.mark.slow

fuzz_kv = functools.partial(fuzz, instrument=["kvrelay_kv_transfer", "kvrelay_core"], seconds=8)
OWN = replica_layouts(HYBRID, Shape(2))[0]
JSON_TOKENS = [b"true", b"false", b"null", b"-1", b"0", b"[]", b"4096", b"99999999999999999999", b'"state"']
KEY, RECORD = bytes(32), bytes(range(64))


def read_a_frame(data):
    """As it is, and as the kind and body of a frame whose CRCs are right."""
    for frame in (data, sealed(int.from_bytes(data[:1]), data[1:])):
        with contextlib.suppress(KVProtocolError, RefusedError, EOFError):
            message = decode(frame)
            again = decode(frames.encode(message))
            assert again == message or isinstance(message, frames.PeerRefusal)  # its text is cut and mended


def test_any_frame_is_a_message_or_a_protocol_error():
    entries = array("I", [0, 2]), array("Q", [7, 9])
    messages = [frames.Hello(KEY), frames.AuthProof(KEY, {"a": "b"}), frames.Pull([KEY]), frames.PullEnd()]
    encoded = list(map(frames.encode, [*messages, frames.PageBatch(*entries), frames.ReadGrant(*entries)]))
    fuzz_kv(read_a_frame, seeds=encoded + [frame[6:7] + frame[frames.HEADER_BYTES :] for frame in encoded])


def plan_from_a_rank_table(data):
    with contextlib.suppress(KVProtocolError, LayoutMismatchError):
        layouts = [entry.layout for entry in RankTable.decode(data).ranks]
        for rank, shard in plan_shards(OWN, [], layouts).items():
            there, here = (locate_shard(shard, layout, layouts[rank]) for layout in (layouts[rank], OWN))
            assert there.sizes == here.sizes


def test_any_rank_table_gives_a_plan_or_a_refusal():
    workers = [(HYBRID, Shape()), (HYBRID, Shape(2, context=2)), (LATENT, Shape(stages=(2, 4)))]
    tables = [
        RankTable("boot", 1, [RankEntry("", 1, layout) for layout in replica_layouts(*each)])
        for each in workers
    ]
    fuzz_kv(plan_from_a_rank_table, seeds=[table.encode() for table in tables], tokens=JSON_TOKENS)


def locate_a_requested_shard(data):
    with contextlib.suppress(KVProtocolError, LayoutMismatchError):
        if (shard := PullSetup.decode(data).shard) is not None:
            sizes = locate_shard(shard, OWN, OWN).sizes
            assert 0 < sum(sizes.values()) <= sum(g.page_bytes for g in OWN.groups)


def test_any_requested_shard_lies_within_a_page_or_is_refused():
    shards = [plan_shards(replica_layouts(HYBRID, Shape(size))[0], [], [OWN])[0] for size in (2, 4)]
    seeds = [PullSetup("boot", "tcp", 1, shard).encode() for shard in (*shards, shards[0] * 2, [])]
    fuzz_kv(locate_a_requested_shard, seeds=seeds, tokens=JSON_TOKENS)


@functools.cache
def disk():
    """A folder, the path of its one page, and that page's true file."""
    directory, format = tempfile.TemporaryDirectory(), DiskFormat({})
    checksum = int(checksum_record(torch.frombuffer(bytearray(RECORD), dtype=torch.uint8)))
    folder = DiskFolder(Path(directory.name), 1 << 20, format, verify=True)
    return (
        folder,
        Path(directory.name, format.name(KEY)),
        format.header(KEY, len(RECORD), checksum) + RECORD,
        directory,
    )


def read_a_file(data):
    """As it is, and with its header's CRC made right."""
    folder, path, true_file, _ = disk()
    fields = data[: HEADER_BYTES - 4]
    for content in (data, fields + struct.pack("<I", zlib.crc32(fields)) + data[HEADER_BYTES:]):
        path.write_bytes(content)
        record = torch.zeros(len(RECORD), dtype=torch.uint8)
        if (checksum := folder.read(KEY, record.numpy().data)) is None:
            assert content != true_file
            assert not path.exists()
        else:
            assert (content[:60], len(content)) == (true_file[:60], len(true_file))
            assert checksum == int.from_bytes(content[60:68], "little") != 0
            assert record.numpy().tobytes() == content[HEADER_BYTES:]


def test_any_file_is_a_whole_record_with_a_checksum_or_a_miss():
    fuzz_kv(read_a_file, seeds=[disk()[2]], max_bytes=256)
