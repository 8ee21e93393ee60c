import os
import resource
import shutil
import struct
import zlib

import pytest

from kvrelay_core.errors import StartupError
from kvrelay_core.kv_cache.connector import Source
from kvrelay_kv_transfer.tiers.disk_folder import HEADER_BYTES
from testing.kv_nodes import RECORD_BYTES, make_keys, make_snapshot_key, wait_until
from tests.kv_transfer.teams import DENSE, HYBRID, LATENT, NUM_PAGES, Shape

DISK = Source.DISK
FILE_BYTES = HEADER_BYTES + RECORD_BYTES


def save(worker, keys):
    pages = range(1, len(keys) + 1)
    worker.publish(keys, pages)
    worker.store(keys, pages)
    worker.wipe()


def file_of(folder, key):
    [path] = folder.glob(f"*-{key.hex()}.kv")
    return path


def on_disk(folder, keys):
    return [any(folder.glob(f"*-{key.hex()}.kv")) for key in keys]


@pytest.mark.parametrize("cpu_cache_bytes", [0, 8 << 20])
def test_it_is_warm_after_a_restart_but_not_for_another_model(node, tmp_path, cpu_cache_bytes):
    keys, pages = [*make_keys(30), make_snapshot_key()], [*range(1, 31), 64]
    first = node(disk_cache=tmp_path, cpu_cache_bytes=cpu_cache_bytes)
    first.publish(keys, pages)
    first.store(keys, pages)
    first.close()

    second = node(disk_cache=tmp_path)
    assert second.load(keys, pages) == [DISK] * 31
    assert all(second.has(keys, pages))
    assert node(disk_cache=tmp_path, fingerprint="other").load(keys, pages) == [None] * 31


def test_a_file_is_laid_out_as_documented_and_is_private(node, tmp_path):
    worker, [key] = node(disk_cache=tmp_path), make_keys(1)
    worker.publish([key], [1])
    worker.store([key], [1])

    path = file_of(tmp_path, key)
    data = path.read_bytes()
    magic, version, namespace, own_key, size, _, crc = struct.unpack_from("<8sI8s32sQQI", data)
    assert (magic, version, own_key, size, crc) == (b"KVRPAGE\0", 1, key, RECORD_BYTES, zlib.crc32(data[:68]))
    assert path.name == f"{namespace.hex()}-{key.hex()}.kv"
    assert data[72:] == b"".join(slab.cpu().numpy().tobytes() for slab in worker.slabs(1))
    assert path.stat().st_mode & 0o077 == 0


def flip(data, offset):
    return data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda data, other: flip(data, 8), id="version"),
        pytest.param(lambda data, other: flip(data, 60), id="checksum"),
        pytest.param(lambda data, other: flip(data, FILE_BYTES - 1), id="record"),
        pytest.param(lambda data, other: data[:-1], id="cut short"),
        pytest.param(lambda data, other: data + b"\0", id="too long"),
        pytest.param(lambda data, other: b"", id="empty"),
        pytest.param(lambda data, other: bytes(len(data)), id="zeros"),
        pytest.param(lambda data, other: other, id="another page"),
    ],
)
@pytest.mark.parametrize("checksums", [True, False], ids=["written with checksums", "written without"])
def test_damage_is_a_miss_and_a_warning_and_heals(node, tmp_path, caplog, damage, checksums):
    keys = make_keys(3)
    save(node(disk_cache=tmp_path, checksums=checksums), keys)
    worker = node(disk_cache=tmp_path)
    path = file_of(tmp_path, keys[1])
    path.write_bytes(damage(path.read_bytes(), file_of(tmp_path, keys[0]).read_bytes()))

    assert worker.load(keys, [1, 2, 3]) == [DISK, None, DISK]
    assert worker.has(keys[::2], [1, 3]) == [True, True]
    assert f"{path} is damaged" in caplog.text
    assert not path.exists()

    save(worker, keys)
    assert worker.load(keys, [1, 2, 3]) == [DISK] * 3


def strip_checksum(path):
    """Make it the file that 0.1.0 wrote under --no-kv-checksums."""
    data = path.read_bytes()
    fields = data[:60] + bytes(8)
    path.write_bytes(fields + struct.pack("<I", zlib.crc32(fields)) + data[HEADER_BYTES:])


def test_a_file_with_no_checksum_is_read_with_checksums_off_and_otherwise_replaced(node, tmp_path):
    keys = make_keys(1)
    save(node(disk_cache=tmp_path), keys)
    path = file_of(tmp_path, keys[0])
    whole = path.read_bytes()
    strip_checksum(path)
    careful, trusting = node(disk_cache=tmp_path), node(disk_cache=tmp_path, checksums=False)

    assert trusting.load(keys, [1]) == [DISK]
    assert all(trusting.has(keys, [1]))
    assert careful.load(keys, [1]) == [None]
    assert not careful.call("holds", keys[0])
    assert not path.exists()

    save(careful, keys)
    assert path.read_bytes() == whole
    assert careful.load(keys, [1]) == [DISK]
    assert careful.connector.tier_usage["disk"]()[0] == FILE_BYTES


@pytest.mark.parametrize("ranks", [1, 2], ids=["whole", "sharded"])
@pytest.mark.parametrize("checksums", [True, False])
def test_a_peer_gets_no_damaged_or_unverifiable_file_and_the_damaged_one_is_removed(
    team, tmp_path, ranks, checksums
):
    holder, keys = team(DENSE, Shape(), disk_cache=tmp_path, checksums=checksums), make_keys(3)
    save(holder[0], keys)
    damaged = file_of(tmp_path, keys[0])
    damaged.write_bytes(flip(damaged.read_bytes(), 1000))
    strip_checksum(file_of(tmp_path, keys[1]))

    puller = team(DENSE, Shape(ranks))[0]
    assert puller.load(keys, [1, 2, 3], holder.address) == [None, None, Source.PEER]
    assert all(puller.has(keys[2:], [3]))
    assert on_disk(tmp_path, keys) == [False, not checksums, True]


def test_a_disk_that_takes_no_more_is_a_warning_and_leaves_no_litter(node, tmp_path, caplog):
    worker, keys = node(disk_cache=tmp_path), make_keys(2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (FILE_BYTES // 2, limits[1]))
    try:
        save(worker, keys)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert "Cannot write to the disk cache" in caplog.text
    assert worker.load(keys, [1, 2]) == [None, None]
    assert not list(tmp_path.iterdir())
    save(worker, keys)
    assert worker.load(keys, [1, 2]) == [DISK, DISK]


def test_a_disk_that_hangs_holds_no_page_and_is_passed_over_until_it_recovers(node, tmp_path):
    folder, keys = tmp_path / "cache", make_keys(5)
    worker = node(disk_cache=folder, timeout_s=1)
    save(worker, keys)
    paths = [file_of(folder, key) for key in keys[:4]]
    for path in paths:  # opening a pipe blocks until it has a writer
        os.mkfifo(tmp_path / "pipe")
        (tmp_path / "pipe").replace(path)

    copies = [worker.call("load", [key], [page], []) for page, key in enumerate(keys[:4], start=1)]
    assert [worker.wait(copy) for copy in copies] == [[None]] * 4
    wait_until(lambda: not worker.call("holds", keys[4]))

    for path in paths:
        path.write_bytes(b"late")
    wait_until(lambda: worker.load(keys[4:], [5]) == [DISK])


def test_the_least_recently_used_files_make_way_whoever_wrote_or_read_them(node, tmp_path):
    (tmp_path / "notes.txt").write_text("not ours")
    keys = make_keys(6)
    writer, reader = (node(disk_cache=tmp_path, disk_cache_bytes=4 * FILE_BYTES) for _ in range(2))
    save(writer, keys[:4])
    os.utime(file_of(tmp_path, keys[3]))
    wait_until(lambda: all(reader.call("holds", key) for key in keys[:4]))
    assert reader.load(keys[:1], [1]) == [DISK]

    save(writer, keys[4:])
    assert on_disk(tmp_path, keys) == [True, False, False, True, True, True]

    save(
        node(disk_cache=tmp_path, disk_cache_bytes=4 * FILE_BYTES, fingerprint="other"),
        make_keys(4, start=10),
    )
    assert not any(on_disk(tmp_path, keys))
    assert (tmp_path / "notes.txt").exists()


def test_it_outlives_the_deletion_of_its_folder(node, tmp_path):
    folder, keys = tmp_path / "cache", make_keys(2)
    worker = node(disk_cache=folder)
    save(worker, keys)

    shutil.rmtree(folder, ignore_errors=True)
    assert worker.load(keys, [1, 2]) == [None, None]

    wait_until(folder.exists)
    save(worker, keys)
    assert worker.load(keys, [1, 2]) == [DISK, DISK]


def test_what_a_killed_writer_left_is_cleared_away(node, tmp_path):
    old, fresh = (tmp_path / f"{digit * 32}.partial" for digit in "01")
    old.touch()
    os.utime(old, (0, 0))
    fresh.touch()
    node(disk_cache=tmp_path)
    wait_until(lambda: not old.exists())
    assert fresh.exists()


def test_an_unusable_folder_or_size_is_refused_at_start(node, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match="--disk-cache: File exists"):
        node(disk_cache=tmp_path / "file")
    with pytest.raises(StartupError, match="--disk-cache-size is 100 bytes"):
        node(disk_cache=tmp_path, disk_cache_bytes=100)


# Those that release 0.1.0 gave to a token page and to its snapshot.
KEY_TAIL = "3f619804a92fdb4057192dc43dd748ea778adc52bc498ce80524c014b81119"
RELEASED_NAMES = [
    (DENSE, Shape(), ["f26968bcc5568bd3-54"]),
    (LATENT, Shape(2, context=2), ["c8ea3b0c8af0e191-54", "f7814fb5add51cf5-54"]),
    (HYBRID, Shape(stages=(2, 4)), ["5c48e7c91cacda37-53", "638641cb98b9efed-53", "638641cb98b9efed-54"]),
]


@pytest.mark.parametrize(("model", "shape", "prefixes"), RELEASED_NAMES, ids=["dense", "latent", "hybrid"])
def test_files_are_named_as_in_the_first_release(team, tmp_path, model, shape, prefixes):
    worker, count = team(model, shape, disk_cache=tmp_path)[0], 2 if model is HYBRID else 1
    keys = [bytes.fromhex(kind + KEY_TAIL) for kind in ("54", "53")][:count]
    worker.store(keys, [1, NUM_PAGES][:count])
    assert sorted(os.listdir(tmp_path)) == [f"{prefix}{KEY_TAIL}.kv" for prefix in prefixes]
