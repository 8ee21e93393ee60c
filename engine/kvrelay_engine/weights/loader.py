"""Matches the tensors that a model asks for with those that a checkpoint holds."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from kvrelay_core.errors import StartupError
from kvrelay_engine.distributed.group import Group
from kvrelay_engine.weights.checkpoint import DTYPE_NAMES, StoredTensor, list_tensors
from kvrelay_engine.weights.reading import read_shard
from kvrelay_engine.weights.shards import WeightShard
from kvrelay_engine.weights.streaming import Conversion, ShardCopy, stream

_DERIVED_SUFFIX = "rotary_emb.inv_freq"  # older checkpoints store it, though it follows from the config
_PLAIN_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_MAX_NAMES_SHOWN = 6


class WeightLoader:
    """A model claims its tensors while it is built, and gets them empty. `load` then fills them all."""

    def __init__(self, folder: Path, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        self._folder = folder
        self._stored = list_tensors(folder)
        self._copies: list[ShardCopy] = []
        self._conversions: list[Conversion] = []
        self._skipped: set[str] = set()
        self._skipped_modules: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def stored(self, name: str) -> StoredTensor:
        return self._stored[name]

    def claim(self, *shards: WeightShard, dtype: torch.dtype | None = None) -> Tensor:
        """One tensor that holds the shards, one under another."""
        num_rows = [shard.held_shape[0] for shard in shards]
        shape = sum(num_rows), *shards[0].held_shape[1:]
        stacked = torch.empty(shape, dtype=dtype or self.dtype, device=self.device_for(shards))
        self._copies += map(ShardCopy, shards, stacked.split(num_rows))
        return stacked

    def device_for(self, shards: Iterable[WeightShard]) -> torch.device:
        """A wrong config must be reported as that by `load`, and not run out of memory first."""
        return self.device if all(map(self._fits, shards)) else torch.device("meta")

    def copy(self, shard: WeightShard, into: Tensor) -> None:
        """`load` will fill this contiguous tensor."""
        self._copies.append(ShardCopy(shard, into))

    def convert(self, shards: Sequence[WeightShard], action: Callable[..., None]) -> None:
        """`load` will call the action, on any thread, with each shard as stored, on the device."""
        self._conversions.append(Conversion(shards, action))

    def peek(self, shard: WeightShard) -> Tensor:
        """Read a small shard at once, to the CPU."""
        if not self._fits(shard):
            self._refuse([shard], unexpected=[])
        return read_shard(self._stored[shard.name], shard)

    def skip(self, *names: str) -> None:
        """These tensors need not be claimed: they are another rank's, or serve no purpose here."""
        self._skipped.update(names)

    def skip_all(self, *modules: str) -> None:
        """Skip every tensor under these names."""
        self._skipped_modules.update(modules)

    def load(self, world: Group | None = None) -> str:
        """Returns the digest of the whole checkpoint. Every rank of `world` calls this, to hash a share."""
        copies, conversions, self._copies, self._conversions = self._copies, self._conversions, [], []
        shards = [copy.shard for copy in copies] + [shard for each in conversions for shard in each.shards]
        claimed = {shard.name for shard in shards}
        unexpected = [name for name in self._stored if name not in claimed and not self._is_skipped(name)]
        misfits = [shard for shard in shards if not self._fits(shard)]
        if misfits or unexpected:
            self._refuse(misfits, unexpected)
        return stream(self._stored, copies, conversions, self.device, world or Group())

    def _fits(self, shard: WeightShard) -> bool:
        stored = self._stored.get(shard.name)
        return stored is not None and stored.shape == shard.shape and stored.dtype in _dtypes_of(shard)

    def _is_skipped(self, name: str) -> bool:
        if name in self._skipped or name.endswith(_DERIVED_SUFFIX):
            return True
        while name := name.rpartition(".")[0]:
            if name in self._skipped_modules:
                return True
        return False

    def _refuse(self, misfits: Sequence[WeightShard], unexpected: Sequence[str]) -> None:
        stored, shards = self._stored, {shard.name: shard for shard in misfits}
        present = [(stored[name], shard) for name, shard in shards.items() if name in stored]
        faults = {
            "Missing": [name for name in shards if name not in stored],
            "Unexpected": unexpected,
            "Misshapen": [
                f"{shard.name} (is {list(tensor.shape)}, should be {list(shard.shape)})"
                for tensor, shard in present
                if tensor.shape != shard.shape
            ],
            "Of the wrong type": [
                f"{shard.name} (is {DTYPE_NAMES[tensor.dtype]}, not {DTYPE_NAMES[_dtypes_of(shard)[0]]})"
                for tensor, shard in present
                if tensor.dtype not in _dtypes_of(shard)
            ],
        }
        listing = " ".join(f"{kind}: {_abridge(names)}." for kind, names in faults.items() if names)
        raise StartupError(
            f"The weights in {self._folder} do not match the model's config. {listing} "
            "Check --hf-overrides, and that config.json and the weights are of one revision."
        )


def _dtypes_of(shard: WeightShard) -> Sequence[torch.dtype]:
    return _PLAIN_DTYPES if shard.dtype is None else (shard.dtype,)


def _abridge(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_MAX_NAMES_SHOWN])
    return shown if len(names) <= _MAX_NAMES_SHOWN else f"{shown} and {len(names) - _MAX_NAMES_SHOWN} more"
