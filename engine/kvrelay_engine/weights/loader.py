"""Matches the tensors that a model asks for with those that a checkpoint holds."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from kvrelay_core.errors import StartupError
from kvrelay_engine.weights.checkpoint import list_tensors
from kvrelay_engine.weights.pieces import Piece
from kvrelay_engine.weights.streaming import copy_pieces, stream_tensors

_DERIVED_SUFFIX = "rotary_emb.inv_freq"  # older checkpoints store it, though it follows from the config
_MAX_NAMES_SHOWN = 6


class WeightLoader:
    """A model claims its tensors while it is built, and gets them empty. `load` then fills them all."""

    def __init__(self, folder: Path, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        self._folder = folder
        self._stored = list_tensors(folder)
        self._claims: list[tuple[Piece, Tensor]] = []
        self._skipped: set[str] = set()
        self._skipped_modules: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def claim(self, *pieces: Piece, dtype: torch.dtype | None = None) -> Tensor:
        """One tensor that holds the pieces, one under another."""
        num_rows = [piece.held_shape[0] for piece in pieces]
        # A wrong config must be reported as that by `load`, and not run out of memory first.
        device = self.device if all(map(self._fits, pieces)) else torch.device("meta")
        shape = sum(num_rows), *pieces[0].held_shape[1:]
        stacked = torch.empty(shape, dtype=dtype or self.dtype, device=device)
        self._claims += zip(pieces, stacked.split(num_rows), strict=True)
        return stacked

    def skip(self, *names: str) -> None:
        """These tensors need not be claimed: they are another rank's, or serve no purpose here."""
        self._skipped.update(names)

    def skip_all(self, *modules: str) -> None:
        """Skip every tensor under these names."""
        self._skipped_modules.update(modules)

    def load(self) -> str:
        """Returns the digest of the whole checkpoint."""
        self._check_claims()
        claims, self._claims = self._claims, []
        whole = {piece.name: into for piece, into in claims if piece.is_whole}
        digest = stream_tensors(self._stored.values(), whole, self.device)
        rest = [(piece, into) for piece, into in claims if whole.get(piece.name) is not into]
        copy_pieces(self._stored, rest)
        return digest

    def _fits(self, piece: Piece) -> bool:
        return piece.name in self._stored and self._stored[piece.name].shape == piece.shape

    def _is_skipped(self, name: str) -> bool:
        modules = (name[:end] for end, character in enumerate(name) if character == ".")
        return (
            name in self._skipped
            or name.endswith(_DERIVED_SUFFIX)
            or not self._skipped_modules.isdisjoint(modules)
        )

    def _check_claims(self) -> None:
        stored, claimed = self._stored, {piece.name: piece for piece, _ in self._claims}
        faults = {
            "Missing": [name for name in claimed if name not in stored],
            "Unexpected": [name for name in stored if name not in claimed and not self._is_skipped(name)],
            "Misshapen": [
                f"{name} (is {list(stored[name].shape)}, should be {list(piece.shape)})"
                for name, piece in claimed.items()
                if name in stored and not self._fits(piece)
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
