"""Matches the tensors that a model asks for with those that a checkpoint holds."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from kvrelay_core.errors import StartupError
from kvrelay_engine.distributed.group import Group
from kvrelay_engine.weights.checkpoint import DTYPE_NAMES, StoredTensor, list_tensors
from kvrelay_engine.weights.pieces import Piece
from kvrelay_engine.weights.reading import read_piece
from kvrelay_engine.weights.streaming import Conversion, Copy, stream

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
        self._copies: list[Copy] = []
        self._conversions: list[Conversion] = []
        self._skipped: set[str] = set()
        self._skipped_modules: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def stored(self, name: str) -> StoredTensor:
        return self._stored[name]

    def claim(self, *pieces: Piece, dtype: torch.dtype | None = None) -> Tensor:
        """One tensor that holds the pieces, one under another."""
        num_rows = [piece.held_shape[0] for piece in pieces]
        shape = sum(num_rows), *pieces[0].held_shape[1:]
        stacked = torch.empty(shape, dtype=dtype or self.dtype, device=self.device_for(pieces))
        self._copies += map(Copy, pieces, stacked.split(num_rows))
        return stacked

    def device_for(self, pieces: Iterable[Piece]) -> torch.device:
        """A wrong config must be reported as that by `load`, and not run out of memory first."""
        return self.device if all(map(self._fits, pieces)) else torch.device("meta")

    def copy(self, piece: Piece, into: Tensor) -> None:
        """`load` will fill this contiguous tensor."""
        self._copies.append(Copy(piece, into))

    def convert(self, pieces: Sequence[Piece], action: Callable[..., None]) -> None:
        """`load` will call the action, on any thread, with each piece as stored, on the device."""
        self._conversions.append(Conversion(pieces, action))

    def peek(self, piece: Piece) -> Tensor:
        """Read a small piece at once, to the CPU."""
        if not self._fits(piece):
            self._refuse([piece], unexpected=[])
        return read_piece(self._stored[piece.name], piece)

    def skip(self, *names: str) -> None:
        """These tensors need not be claimed: they are another rank's, or serve no purpose here."""
        self._skipped.update(names)

    def skip_all(self, *modules: str) -> None:
        """Skip every tensor under these names."""
        self._skipped_modules.update(modules)

    def load(self, world: Group | None = None) -> str:
        """Returns the digest of the whole checkpoint. Every rank of `world` calls this, to hash a share."""
        copies, conversions, self._copies, self._conversions = self._copies, self._conversions, [], []
        pieces = [copy.piece for copy in copies] + [piece for each in conversions for piece in each.pieces]
        claimed = {piece.name for piece in pieces}
        unexpected = [name for name in self._stored if name not in claimed and not self._is_skipped(name)]
        misfits = [piece for piece in pieces if not self._fits(piece)]
        if misfits or unexpected:
            self._refuse(misfits, unexpected)
        return stream(self._stored, copies, conversions, self.device, world or Group())

    def _fits(self, piece: Piece) -> bool:
        stored = self._stored.get(piece.name)
        return stored is not None and stored.shape == piece.shape and stored.dtype in _dtypes_of(piece)

    def _is_skipped(self, name: str) -> bool:
        if name in self._skipped or name.endswith(_DERIVED_SUFFIX):
            return True
        while name := name.rpartition(".")[0]:
            if name in self._skipped_modules:
                return True
        return False

    def _refuse(self, misfits: Sequence[Piece], unexpected: Sequence[str]) -> None:
        stored, pieces = self._stored, {piece.name: piece for piece in misfits}
        present = [(stored[name], piece) for name, piece in pieces.items() if name in stored]
        faults = {
            "Missing": [name for name in pieces if name not in stored],
            "Unexpected": unexpected,
            "Misshapen": [
                f"{piece.name} (is {list(tensor.shape)}, should be {list(piece.shape)})"
                for tensor, piece in present
                if tensor.shape != piece.shape
            ],
            "Of the wrong type": [
                f"{piece.name} (is {DTYPE_NAMES[tensor.dtype]}, not {DTYPE_NAMES[_dtypes_of(piece)[0]]})"
                for tensor, piece in present
                if tensor.dtype not in _dtypes_of(piece)
            ],
        }
        listing = " ".join(f"{kind}: {_abridge(names)}." for kind, names in faults.items() if names)
        raise StartupError(
            f"The weights in {self._folder} do not match the model's config. {listing} "
            "Check --hf-overrides, and that config.json and the weights are of one revision."
        )


def _dtypes_of(piece: Piece) -> Sequence[torch.dtype]:
    return _PLAIN_DTYPES if piece.dtype is None else (piece.dtype,)


def _abridge(names: Sequence[str]) -> str:
    shown = ", ".join(names[:_MAX_NAMES_SHOWN])
    return shown if len(names) <= _MAX_NAMES_SHOWN else f"{shown} and {len(names) - _MAX_NAMES_SHOWN} more"
