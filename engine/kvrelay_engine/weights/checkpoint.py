"""Finds where each tensor's bytes lie. The safetensors library does not tell, so headers are read here."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import torch

from kvrelay_core.errors import StartupError
from kvrelay_core.weight_files import INDEX_FILE, SINGLE_FILE, weight_files

_LENGTH_BYTES = 8
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_DTYPES = {
    "F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn, "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64, "I32": torch.int32, "U8": torch.uint8,
}  # fmt: skip
DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


@dataclass(frozen=True, slots=True)
class StoredTensor:
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    path: Path
    offset_bytes: int

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for path in _list_shards(folder):
        try:
            shard = _read_header(path)
        except OSError as error:
            raise StartupError(f"Cannot read {path}: {error.strerror}. Download the model again.") from error
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise StartupError(
                f"{path} is not a whole safetensors file ({error}). Download it again; "
                "in a git clone, run `git lfs pull`."
            ) from error
        for tensor in shard:
            if tensor.name in tensors:
                raise StartupError(
                    f"Both {tensors[tensor.name].path} and {path} hold {tensor.name}. "
                    "Save or download the model again, into an empty folder."
                )
            tensors[tensor.name] = tensor
    return tensors


def _list_shards(folder: Path) -> list[Path]:
    if names := weight_files(folder):
        return [folder / name for name in names]
    if (folder / INDEX_FILE).exists():
        raise StartupError(f"{folder / INDEX_FILE} has no readable weight_map. Download it again.")
    raise StartupError(
        f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}. Pickled weights (.bin, .pt) can run "
        "code and are never read: convert them with transformers' save_pretrained."
    )


def _read_header(path: Path) -> list[StoredTensor]:
    file_bytes = path.stat().st_size
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if header_bytes > min(_MAX_HEADER_BYTES, file_bytes - _LENGTH_BYTES):
            raise ValueError("it has no header")
        header = json.loads(file.read(header_bytes))
    header.pop("__metadata__", None)
    data_start = _LENGTH_BYTES + header_bytes
    tensors = []
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise StartupError(
                f"{name} in {path} is stored as {entry['dtype']}, which no supported format uses. "
                "Use another checkpoint of the model."
            )
        begin, end = entry["data_offsets"]
        tensor = StoredTensor(name, _DTYPES[entry["dtype"]], tuple(entry["shape"]), path, data_start + begin)
        if begin < 0 or end - begin != tensor.size_bytes:
            raise ValueError(f"the offsets of {name} do not fit its shape")
        if data_start + end > file_bytes:
            raise ValueError(f"it ends inside {name}")
        tensors.append(tensor)
    return tensors
