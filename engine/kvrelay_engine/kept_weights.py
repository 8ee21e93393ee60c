"""Weights that one process loads and its successors map."""

import json
from dataclasses import dataclass

import torch
import xxhash

from kvrelay_core.errors import DamagedMemoryError, StartupError
from kvrelay_engine.allocator import CHECKPOINT_CHANGED, Allocator, Arena
from kvrelay_engine.copier import Copier
from kvrelay_engine.models import CausalLM
from kvrelay_engine.models.causal_lm import WeightsIdentity
from kvrelay_engine.seals import Checksums
from kvrelay_kernels.regions import GRANULE_BYTES, KeptMemory

_TOPIC = "weights"


@dataclass(frozen=True, slots=True)
class _Seal:
    identity: WeightsIdentity
    description: str
    checksum: str


class KeptWeights:
    """A model is built with `allocator`. Then it is loaded and sealed or, if `are_loaded`, attached."""

    def __init__(self, kept: KeptMemory) -> None:
        self._kept = kept
        self._seal = kept.recall(_TOPIC, _Seal)
        self.are_loaded = self._seal is not None
        self._arena = Arena(kept.on_device(_TOPIC), is_filled=self.are_loaded)
        self.allocator = Allocator(kept.device, self._arena)
        if self.are_loaded:
            self._arena.region.set_writable(False)

    @property
    def size_bytes(self) -> int:
        return self._arena.region.size_bytes

    def seal(self, model: CausalLM) -> None:
        self._arena.region.set_writable(False)
        self._seal = _Seal(model.weights_identity, self._describe(model), self._checksum())
        self._kept.remember(_TOPIC, self._seal)

    def attach(self, model: CausalLM) -> None:
        assert self._seal is not None
        if self._describe(model) != self._seal.description:
            raise StartupError(CHECKPOINT_CHANGED)
        self.verify()  # before the CPU's kernels make copies in their own layout
        model.adopt_weights(self._seal.identity)

    def verify(self) -> None:
        assert self._seal is not None
        if self._checksum() != self._seal.checksum:
            raise DamagedMemoryError("The weights in memory no longer have their checksum.")

    def _describe(self, model: CausalLM) -> str:
        """A digest of what each process reads from the files for itself, and computes by."""
        config = json.dumps(dict(model.config.hf.fields), sort_keys=True, default=str)
        return xxhash.xxh3_128_hexdigest(f"{config} {self._arena.placement}".encode())

    def _checksum(self) -> str:
        count = -(-self._arena.used_bytes // GRANULE_BYTES)
        blocks = self._arena.region.tensor(0, count * GRANULE_BYTES).view(count, GRANULE_BYTES)
        sums = [own for _, own in Checksums([blocks], Copier(self._kept.device))(range(count))]
        return xxhash.xxh3_128_hexdigest(torch.cat(sums).cpu().numpy().tobytes())
