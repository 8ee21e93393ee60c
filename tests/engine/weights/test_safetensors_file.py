import contextlib
import functools
import json
import tempfile
from pathlib import Path

import pytest

from kvrelay_core.errors import StartupError
from kvrelay_engine.weights.safetensors_file import list_tensors, read_bytes
from testing.fuzzing import fuzz

DATA = bytes(range(64))


def header(**changes):
    entry = {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]} | changes
    return json.dumps({"__metadata__": {"format": "pt"}, "weight": entry}).encode()


def write(folder, text):
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + DATA)


@pytest.mark.parametrize(
    "text",
    [
        header(shape=[-2, -2]),
        header(shape=[2.0, 2]),
        header(shape=[1] * 10_000 + [4]),
        header(data_offsets=[0.0, 16.0]),
        header(data_offsets=[60, 76]),
        header(shape=[3]),
        header(dtype=["F32"]),
        b"[]",
        b'{"weight":' + b"[" * 100_000,
        b'{"\xff": 1}',
    ],
    ids=lambda text: text[-40:].decode("latin-1"),
)
def test_a_malformed_header_is_refused_with_its_file_s_name(tmp_path, text):
    write(tmp_path, text)
    with pytest.raises(StartupError, match=r"model\.safetensors is not a whole safetensors file"):
        list_tensors(tmp_path)


@functools.cache
def scratch():
    return tempfile.TemporaryDirectory()


def read_any_file(data):
    """The input is tried as a header, and as a whole file."""
    folder = Path(scratch().name)
    for put in (functools.partial(write, folder), (folder / "model.safetensors").write_bytes):
        put(data)
        tensors = {}
        with contextlib.suppress(StartupError):
            tensors = list_tensors(folder)
        for tensor in tensors.values():
            assert all(type(size) is int and size >= 0 for size in tensor.shape)
            assert 8 <= tensor.offset_bytes <= tensor.path.stat().st_size - tensor.size_bytes
            read_bytes(tensor, 0, memoryview(bytearray(tensor.size_bytes)))


@pytest.mark.slow
def test_any_file_is_refused_or_gives_tensors_that_lie_within_it():
    seeds = [
        header(),
        header(dtype="U8", shape=[0], data_offsets=[64, 64]),
        (2).to_bytes(8, "little") + b"{}",
    ]
    tokens = [b'"BF16"', b"-1", b"1e3", b"null", b"[]", b"9223372036854775808"]
    fuzz(read_any_file, instrument=["kvrelay_engine"], seeds=seeds, tokens=tokens, seconds=5, max_bytes=512)
