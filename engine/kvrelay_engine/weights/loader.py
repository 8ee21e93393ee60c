"""Matches the tensors that a model asks for with those that a checkpoint holds."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from kvrelay_core.errors import StartupError
from kvrelay_engine.weights.checkpoint import list_tensors
from kvrelay_engine.weights.streaming import stream_tensors

_DERIVED_SUFFIX = "rotary_emb.inv_freq"  # older checkpoints store it, though it follows from the config
_MAX_NAMES_SHOWN = 6


class WeightLoader:
    """A model claims its tensors while it is built, and gets them empty. `load` then fills them all."""

    def __init__(self, folder: Path, dtype: torch.dtype, device: torch.device) -> None:
        self._folder = folder
        self._dtype = dtype
        self._device = device
        self._stored = list_tensors(folder)
        self._claimed: dict[str, Tensor] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def claim(self, name: str, *shape: int) -> Tensor:
        return self.claim_stacked({name: shape[0]}, *shape[1:])

    def claim_stacked(self, num_rows: Mapping[str, int], *row_shape: int) -> Tensor:
        """One tensor that holds the named ones, one under another."""
        matches = all(
            name in self._stored and self._stored[name].shape == (rows, *row_shape)
            for name, rows in num_rows.items()
        )
        # A wrong config must be reported as that by `load`, and not run out of memory first.
        device = self._device if matches else torch.device("meta")
        stacked = torch.empty(sum(num_rows.values()), *row_shape, dtype=self._dtype, device=device)
        self._claimed.update(zip(num_rows, stacked.split(list(num_rows.values())), strict=True))
        return stacked

    def load(self) -> str:
        """Returns the digest of the whole checkpoint."""
        self._check_claims()
        claimed, self._claimed = self._claimed, {}
        return stream_tensors(self._stored.values(), claimed, self._device)

    def _check_claims(self) -> None:
        stored, claimed = self._stored, self._claimed
        faults = {
            "Missing": [name for name in claimed if name not in stored],
            "Unexpected": [
                name for name in stored if name not in claimed and not name.endswith(_DERIVED_SUFFIX)
            ],
            "Misshapen": [
                f"{name} (is {list(stored[name].shape)}, should be {list(tensor.shape)})"
                for name, tensor in claimed.items()
                if name in stored and stored[name].shape != tensor.shape
            ],
        }
        if any(faults.values()):
            listing = " ".join(f"{kind}: {_abridge(names)}." for kind, names in faults.items() if names)
            raise StartupError(
                f"The weights in {self._folder} do not match the model's config. {listing} "
                "Check --hf-overrides, and that config.json and the weights are of one revision."
            )


def _abridge(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_MAX_NAMES_SHOWN])
    return shown if len(names) <= _MAX_NAMES_SHOWN else f"{shown} and {len(names) - _MAX_NAMES_SHOWN} more"
